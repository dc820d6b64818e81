"""Results display as HTML with their figures, and convert from and to pandas."""

import pandas as pd
import polars as pl
import pytest

import kuji

LOG = pd.DataFrame({"arm": ["a", "<i>"] * 200, "reward": [1, 0, 0, 0] * 100, "probability": 0.5})


@pytest.mark.parametrize(
    ("compute_result", "expected_text"),
    [
        (lambda: kuji.report(LOG), "a is the winner."),
        (lambda: kuji.evaluate(LOG, [{"<i>": 1}, {"absent": 1}]), "the log cannot answer"),
        (lambda: kuji.simulate([0.1, 0.5], "thompson", runs=2, horizon=100, workers=1), "2 runs of 100"),
    ],
)
def test_a_result_displays_as_an_escaped_fragment_with_a_figure(compute_result, expected_text):
    fragment = compute_result()._repr_html_()
    assert expected_text in fragment
    assert fragment.count("<img") == fragment.count("<table") == 1
    assert "<html" not in fragment
    assert "<i>" not in fragment


def test_an_evaluation_is_still_a_polars_frame():
    estimates = kuji.evaluate(LOG, "random")
    assert len(pl.concat([estimates, estimates.filter(estimator="ips")])) == 5
    assert "<img" not in estimates[["target", "value"]]._repr_html_()


def test_frames_convert_to_pandas():
    pytest.importorskip("pyarrow")
    assert kuji.report(LOG).arms.to_pandas().set_index("arm").loc["a", "rate"] == 0.5
    assert kuji.evaluate(LOG, {"a": 1}).to_pandas().set_index("estimator").loc["snips", "value"] == 0.5
    assert kuji.split(LOG, "thompson").to_pandas()["share"].sum() == pytest.approx(1)
