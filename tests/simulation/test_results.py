import numpy as np
import pytest
from scipy import stats

import kuji


@pytest.fixture(scope="module")
def result():
    return kuji.simulate(
        [0.1, 0.3], ["random", "thompson", "thompson:prior=[1.01,1]"], runs=40, horizon=333, seed=2
    )


def get_regrets(result, policy):
    return result.runs.filter(policy=policy)["regret"].to_numpy()


def test_intervals_are_students(result):
    row = result.summary.row(1, named=True)
    expected = stats.ttest_1samp(get_regrets(result, "thompson"), 0).confidence_interval()
    assert (row["regret_low"], row["regret_high"]) == pytest.approx(expected)
    assert row["regret_p95"] == pytest.approx(np.percentile(get_regrets(result, "thompson"), 95))


def test_curves_end_at_the_summary(result):
    columns = ["policy", "reward", "reward_low", "regret", "regret_high"]
    for end, total in zip(
        result.curves.filter(round=333)[columns].rows(), result.summary[columns].rows(), strict=True
    ):
        assert end == pytest.approx(total)


def test_differences_are_paired(result):
    row = result.differences.filter(policy="thompson", rival="random").row(0, named=True)
    expected = stats.ttest_rel(
        get_regrets(result, "random"), get_regrets(result, "thompson")
    ).confidence_interval()
    assert (row["gain_low"], row["gain_high"]) == pytest.approx(expected)
    assert row["verdict"] == "better"


def test_twins_are_not_distinguishable():
    twins = kuji.simulate([0.1, 0.3], ["ucb", "ucb"], runs=5, horizon=50)
    assert twins.differences["verdict"].to_list() == ["not distinguishable"]


def test_one_run_of_one_round_has_no_interval():
    summary = kuji.simulate([0.5], "ucb", runs=1, horizon=1).summary
    assert summary.select("regret", "regret_low", "best_arm_rate").row(0) == (0, None, 1)


def test_a_sweep_has_a_row_for_each_value():
    result = kuji.sweep(
        [0.0, 1.0], "epsilon-greedy", "epsilon", [0.1, 0.5, 1], runs=50, horizon=1_000, seed=1
    )
    assert result.sweep["value"].to_list() == [0.1, 0.5, 1]
    assert result.sweep["regret"].to_list() == pytest.approx([50, 250, 500], abs=10)
    assert list(result.plot().axes[0].lines[0].get_xdata()) == [0.1, 0.5, 1]


def test_progress_ends_at_the_total():
    calls = []
    kuji.simulate(
        [0.1, 0.2], ["ucb", "random"], runs=30, horizon=70, progress=lambda *call: calls.append(call)
    )
    assert calls[-1] == (4_200, 4_200)
