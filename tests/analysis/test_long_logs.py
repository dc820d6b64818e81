"""A long kuji log is read in blocks and into compact types, which must not change any result."""

import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kuji
from kuji.tables import long_logs

ROW_COUNT = 600


@pytest.fixture
def log(monkeypatch):
    """The arm c is added halfway, and d only among the pending rows."""
    monkeypatch.setattr(long_logs, "_BLOCK_BYTES", 2**15)
    rng, rows = np.random.default_rng(0), []
    for row in range(ROW_COUNT):
        arms = list("ab" if row < 300 else "abc" if row < 590 else "abcd")
        shares = dict(zip(arms, rng.dirichlet([30] * len(arms)).tolist(), strict=True))
        arm, is_closed = str(rng.choice(arms, p=list(shares.values()))), row < 590
        rows.append(
            {
                "id": f"id-{row}",
                "time": f"2030-01-0{1 + row // 200}T10:00:00.{row:06}Z",
                "device": ["phone", "desktop"][row % 2],
                "age": 20.5,
                "arm": arm,
                "probability": shares[arm],
                "reward": float(rng.random() < 0.3) if is_closed else None,
                "eligible": json.dumps(arms),
                "probabilities": json.dumps(shares),
                "late": row % 50 == 0,
                "decision_status": "closed" if is_closed else "pending",
            }
        )
    return pl.DataFrame(rows)


@pytest.mark.parametrize("device", ["phone", "a\n" * 50 + "phone"], ids=["plain", "with line breaks"])
def test_a_file_gives_the_same_results_as_its_frame(log, tmp_path, device):
    log = log.with_columns(pl.col("device").replace("phone", device))
    log.write_csv(path := tmp_path / "log.csv")
    assert ("id" in long_logs.read_for_analysis(path, []).columns) == (device != "phone")
    from_file, from_frame = kuji.report(path), kuji.report(log)
    assert_frame_equal(from_file.arms, from_frame.arms)
    assert_frame_equal(from_file.periods, from_frame.periods)
    assert from_file.audiences.keys() == from_frame.audiences.keys()
    assert long_logs.read_for_analysis(path, []).numbers("age").mean() == 20.5
    shares_by_id = log.select("id", "arm", share=1.0)
    for target in "random", shares_by_id:
        assert_frame_equal(*(kuji.evaluate(source, target, estimators="snips") for source in (path, log)))


@pytest.mark.parametrize(
    ("column", "cell"),
    [("probabilities", '{"a": 1.5, "b": 0.2, "c": 0.1}'), ("probabilities", "{oops"), ("reward", "x")],
)
def test_an_invalid_cell_is_located_by_its_line(log, tmp_path, column, cell):
    log = log.with_columns(log[column].cast(pl.String).scatter(500, cell))
    log.write_csv(path := tmp_path / "log.csv")
    for run_analysis in kuji.report, lambda path: kuji.evaluate(path, "random"):
        with pytest.raises(kuji.KujiError, match=f"line 502, column '{column}'"):
            run_analysis(path)
