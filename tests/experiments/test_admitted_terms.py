import numpy as np
import polars as pl
from polars.testing import assert_frame_equal


def test_handles_and_a_rebuild_agree_on_a_curve(
    sqlite_path, clock, create_experiment, open_experiment, reward_decisions
):
    experiment = create_experiment(sqlite_path, policy="auto:floor=0.5", context={"age": float})
    rng = np.random.default_rng(0)
    for _ in range(4):
        ages = rng.uniform(20, 70, 600)
        decisions = experiment.choose_many(pl.DataFrame({"age": ages}))
        rates = np.where(decisions["arm"] == "b", 0.45, np.where(abs(ages - 45) < 10, 0.7, 0.2))
        reward_decisions(experiment, decisions["id"].filter(rng.random(len(ages)) < rates).to_list())
        clock.advance(2 * 3_600)
    expected = experiment.estimates({"age": 45})
    assert expected["mean"][0] > experiment.estimates({"age": 25})["mean"][0] + 0.25
    assert_frame_equal(open_experiment(sqlite_path).estimates({"age": 45}), expected, rel_tol=1e-4)
    experiment.rebuild()
    assert_frame_equal(experiment.estimates({"age": 45}), expected, rel_tol=1e-4)
