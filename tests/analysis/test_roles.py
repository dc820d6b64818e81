"""A column has one role."""

from functools import partial

import pytest

import kuji

TABLE = {"variant": list("ABAB"), "clicks": [1, 0, 1, 1], "views": [1] * 4, "propensity": [0.5] * 4}
ANALYSES = [kuji.report, kuji.split, partial(kuji.evaluate, target="random")]


@pytest.mark.parametrize("run_analysis", ANALYSES)
@pytest.mark.parametrize(
    "roles",
    [
        {"period": "variant"},
        {"period": "Clicks"},
        {"period": "views"},
        {"arm": "clicks"},
        {"count": "clicks"},
        {"reward": "views", "count": "views"},
        {"arm": "variant", "context": "variant"},
    ],
    ids=str,
)
def test_two_roles_on_one_column_are_rejected(run_analysis, roles):
    with pytest.raises(kuji.KujiError, match="cannot be both the"):
        run_analysis(TABLE, **roles)


def test_probabilities_need_a_column_of_their_own():
    for roles in {"probability": "views"}, {"period": "propensity"}:
        for run_analysis in ANALYSES[::2]:
            with pytest.raises(kuji.KujiError, match="cannot be both the"):
                run_analysis(TABLE, **roles)
    with pytest.raises(kuji.KujiError, match="both the reward and the target's probability"):
        kuji.evaluate(TABLE, target_probability="clicks")
    assert kuji.evaluate(TABLE, target_probability="propensity")["value"][0] == 0.75


def test_a_named_column_loses_the_role_of_its_usual_name():
    log = {"day": ["Mon", "Tue"] * 2, "visits": [1, 0, 1, 1]}
    assert kuji.report(log, arm="day", reward="visits").arms["rate"].to_list() == [1, 0.5]
    assert kuji.split(log, arm="day", reward="visits")["rate"].to_list() == [1, 0.5]
