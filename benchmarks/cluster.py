"""Two one-thread Dask workers on loopback against two local cores: `python benchmarks/cluster.py [SECONDS]`.

Each job is sized to take that long on the local cores, a minute by default. The target is 85%.
"""

from timing import format_duration, measure_interleaved, print_header, print_row

# isort: split

import math
import sys
from functools import partial

from distributed import LocalCluster

import kuji

EPSILONS = [step / 100 for step in range(1, 41)]
JOBS = {
    "`ten-arms`": partial(kuji.simulate, "ten-arms"),
    "`ads`": partial(kuji.simulate, "ads"),
    "A sweep of 40 values": partial(kuji.sweep, "ten-arms", "epsilon-greedy", "epsilon", EPSILONS),
}


def run_job(job, runs, results, **executor_options):
    results.append(job(runs=runs, seed=1, **executor_options).runs)
    return 1


def calibrate_run_count(job, seconds):
    runs = 8
    while (
        elapsed := measure_interleaved(1, trial=partial(run_job, job, runs, [], workers=2))["trial"]
    ) < seconds / 8:
        runs *= 2
    return math.ceil(runs * seconds / elapsed)


def compare_executors(address, seconds):
    print_header("Job", "Runs", "Two cores", "Two workers", "Speed")
    for name, job in JOBS.items():
        for executor_options in ({}, {"cluster": address}):
            run_job(job, 8, [], **executor_options)  # a warm-up, so that compiling is not timed
        runs, results = calibrate_run_count(job, seconds), []
        run_calibrated = partial(run_job, job, runs, results)
        local, remote = measure_interleaved(
            2, local=partial(run_calibrated, workers=2), remote=partial(run_calibrated, cluster=address)
        ).values()
        assert all(result.equals(results[0]) for result in results)
        print_row(name, f"{runs:,}", format_duration(local), format_duration(remote), f"{local / remote:.0%}")


if __name__ == "__main__":
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        compare_executors(cluster.scheduler_address, float(sys.argv[1]) if sys.argv[1:] else 60)
