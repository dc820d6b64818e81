"""Side-by-side timing on one core, as Markdown. Import this first: it limits the libraries' threads."""

import math
import os
import sys
import time

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ.setdefault(variable, "1")
os.environ.setdefault("KUJI_WAIT_FOR_COMPILER", "1")  # so that no turn is interpreted


def measure_interleaved(repeat_count=5, **workloads):
    """Return each workload's minimum seconds per operation. A workload returns its number of operations."""
    best = dict.fromkeys(workloads, math.inf)
    for _ in range(repeat_count):
        for name, workload in workloads.items():
            start = time.perf_counter()
            operation_count = workload()
            best[name] = min(best[name], (time.perf_counter() - start) / operation_count)
    return best


def create_workload(operation_count, function, *arguments, **options):
    """Return a workload that calls `function`, and counts as `operation_count` operations."""

    def run_workload():
        function(*arguments, **options)
        return operation_count

    return run_workload


def format_duration(seconds):
    unit, size = next(
        (pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= pair[1]), ("ns", 1e-9)
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row("---", *["--:"] * (len(names) - 1))


def run_sections(*sections):
    """Run the functions that the command line names, without their `measure_` prefix, or else all."""
    for section in sections:
        if section.__name__.removeprefix("measure_") in sys.argv[1:] or not sys.argv[1:]:
            section()
