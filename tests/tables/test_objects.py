"""Decoding a column of JSON objects."""

import json

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from kuji.tables.objects import decode_objects


@pytest.mark.parametrize(
    "last_cell",
    [
        '{"b":0.25,"a":0.75}',
        '{"a":1}',
        '{"a":0.5,"b":0.25,"c":0.25}',
        '{ "a": 1e-3, "b": 1 }',
        '{"a,b:":1}',
        r'{"say \"hi\"":1}',
        '{"a":null,"b":0.5}',
        "{}",
    ],
)
@pytest.mark.parametrize("distinct_count", [1, 100])
def test_a_cell_may_have_other_keys_or_formatting(last_cell, distinct_count):
    cells = [f'{{"a":{row % distinct_count},"b":0.5}}' for row in range(100)] + [last_cell]
    assert_frame_equal(
        decode_objects(pl.Series(cells)),
        pl.DataFrame(list(map(json.loads, cells)), infer_schema_length=None).cast(pl.Float64),
        check_column_order=False,
    )


@pytest.mark.parametrize("prefix", ["arm", "arm: a, b", '"arm", ', "見出し"])
def test_many_keys_keep_their_order_and_values_across_batches(prefix):
    keys = [f"{prefix}{index}" for index in range(40)]
    rows = [dict.fromkeys(keys, row / 7) for row in range(5_000)]
    assert_frame_equal(decode_objects(pl.Series(map(json.dumps, rows))), pl.DataFrame(rows), check_exact=True)


def test_a_key_outside_the_sample_is_decoded():
    cells = [f'{{"a":{row}}}' for row in range(1_000)]
    cells[1] = '{"a":1,"b":2}'
    assert decode_objects(pl.Series(cells)).row(1, named=True) == {"a": 1, "b": 2}


@pytest.mark.parametrize("cell", ["", '{"a":1}{"a":2}', '{"a":1', '{"a":"x"}', "[1]"])
def test_an_invalid_cell_outside_the_sample_is_detected(cell):
    cells = [f'{{"a":{row}}}' for row in range(1_000)]
    cells[1] = cell
    assert decode_objects(pl.Series(cells)) is None
