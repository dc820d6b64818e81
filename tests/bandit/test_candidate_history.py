"""Tables of history for a bandit with candidates."""

import numpy as np
import polars as pl
import pytest

import kuji
from kuji import KujiError
from kuji.tables import read_table

OUTCOMES = {"arm": ["a", "b", "c"], "reward": [1, 0, 1]}
VECTORS = [[0.0, 1.0], [0.5, 0.25], [2.0, 0.75]]


def learn_history(table, attributes, **options):
    bandit = kuji.Bandit(attributes=attributes, policy="thompson")
    bandit.learn_many(table, **options)
    return bandit


def get_counts(bandit, names, attributes=()):
    return bandit.estimates(candidates={name: dict.fromkeys(attributes) for name in names})["count"].to_list()


@pytest.mark.parametrize(
    "column",
    [
        [[0, 1], [0.5, 0.25], [2, 0.75]],
        [(0, 1), np.array([0.5, 0.25], np.float32), [2, 0.75]],
        np.array(VECTORS),
        ["[0, 1]", "[0.5,0.25]", "[2.0, 7.5e-1]"],
    ],
)
def test_every_form_of_a_vector_column_trains_the_same_model(column):
    candidates = {"new": {"embedding": [0.5, 0.5]}}
    actual, expected = (
        learn_history(OUTCOMES | {"embedding": each}, {"embedding": 2}).estimates(candidates=candidates)
        for each in (column, VECTORS)
    )
    assert actual.equals(expected)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_vector_column_may_have_missing_rows(missing):
    table = read_table({"embedding": [missing, [0, 1], np.array([0.5, 2])]})
    assert table.frame["embedding"].to_list() == [None, [0, 1], [0.5, 2]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"embedding": ["[1, 2]", "[1, x]", "[1, 2]"]}, "row 2, column 'embedding'.*vector of 2 finite"),
        ({"embedding": [1.0, 2.0, 3.0]}, "row 1, column 'embedding'.*vector of 2 finite"),
        ({f"embedding[{index}]": [1, 2, 3] for index in range(3)}, r"embedding\[2\].*vector of 2"),
    ],
)
def test_an_invalid_vector_column_is_named(columns, message):
    with pytest.raises(KujiError, match=message):
        learn_history(OUTCOMES | columns, {"embedding": 2})


@pytest.mark.parametrize("name", ["impressions", "count", "user_id"])
def test_an_attribute_gets_no_other_role(name):
    bandit = learn_history(
        {"arm": ["a", "b"] * 10, "clicks": [1, 0] * 10, name: [50, 60] * 10}, {name: float}
    )
    assert get_counts(bandit, "ab", [name]) == pytest.approx([10, 10])


@pytest.mark.parametrize(("kind", "column"), [(float, [1, 2, 3]), (2, VECTORS)])
def test_a_context_column_is_not_read_as_the_attribute_of_the_same_name(kind, column):
    bandit = kuji.Bandit(attributes={"taste": kind}, context={"taste": kind}, policy="thompson")
    with pytest.raises(KujiError, match=r"no column 'attribute\.taste'"):
        bandit.learn_many(OUTCOMES | {"taste": column})
    bandit.learn_many(OUTCOMES | {"taste": column, "attribute.taste": column})


def test_users_who_saw_several_items_are_kept():
    history = pl.DataFrame({"arm": ["a", "b"] * 20, "reward": [1, 0] * 20, "user_id": [0, 0, *range(1, 39)]})
    assert get_counts(learn_history(history, None), "ab") == pytest.approx([20, 20])


def test_the_arm_column_may_be_called_id():
    bandit = learn_history({"id": [2**40, 2**41], "reward": [1, 0]}, None, arm="id")
    assert get_counts(bandit, [2**40, 2**41]) == pytest.approx([1, 1])
