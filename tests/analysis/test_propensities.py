"""`report` and `evaluate` apply the same checks to logged probabilities."""

import pytest

import kuji

VALID_ROW = {"arm": "a", "reward": 1, "probability": 0.5, "probabilities": '{"a":0.5,"b":0.5}'}


@pytest.mark.parametrize(
    ("column", "cell", "problem"),
    [
        ("probability", 0.0, "is not a probability above 0 and up to 1"),
        ("probability", 1.4, "is not a probability above 0 and up to 1"),
        ("probabilities", "{oops", "is not an object of probabilities"),
        ("probabilities", '{"a":1.4,"b":-0.4}', "holds a probability that is not from 0 to 1"),
        ("probabilities", '{"a":0,"b":1}', "gives the row's own arm no chance"),
        ("probabilities", '{"b":1}', "gives the row's own arm no chance"),
    ],
)
def test_both_analyses_raise_the_same_error(column, cell, problem):
    rows = [VALID_ROW, VALID_ROW | {"arm": "b"}, VALID_ROW | {column: cell}]
    with pytest.raises(kuji.KujiError, match=f"row 3, column '{column}': .* {problem}") as report_error:
        kuji.report(rows)
    with pytest.raises(kuji.KujiError) as evaluate_error:
        kuji.evaluate(rows, "random")
    assert str(evaluate_error.value) == str(report_error.value)


@pytest.mark.parametrize("cell", ['{"a":0.5}', None, ""])
def test_only_report_needs_every_arms_probability_in_every_row(cell):
    rows = [VALID_ROW, VALID_ROW | {"arm": "b"}] * 10 + [VALID_ROW | {"probabilities": cell}]
    assert kuji.evaluate(rows, "random", estimators="snips")["value"].item() == 1
    with pytest.raises(kuji.KujiError, match="row 21, column 'probabilities'"):
        kuji.report(rows)
