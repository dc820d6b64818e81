import numpy as np
import pytest

from kuji.arrays import Floats
from kuji.engine.jit import bind, copy_state
from kuji.engine.state import State, array, stored_as


class Inner(State):
    grid: Floats = array("rows", 2, fill=-1, stored_as="cells")
    call_count: int = 0

    def increment_cell(self, row: int, amount: float):
        self.grid[row, 1] += amount
        self.call_count += 1
        return self.grid.sum()


class Outer(State):
    inner: Inner = stored_as("nested.")
    weight: float = stored_as("mass", 0.5)


class Pair(State):
    target: Outer
    source: Outer

    def copy_source(self):
        copy_state(self.target, self.source)


def test_python_and_compiled_code_share_fields_across_a_resize():
    inner = Inner().resize(rows=1)
    increment_cell = bind(inner.increment_cell)
    assert increment_cell(0, 3.0) == 1
    inner.resize(rows=2)
    assert increment_cell(1, 1.0) == 0
    assert inner.call_count == 2
    np.testing.assert_array_equal(inner.grid, [[-1, 2], [-1, 0]])


def test_a_clone_is_independent_until_it_is_overwritten():
    first = Outer(inner=Inner()).resize(rows=2)
    second = first.clone()
    first.weight, first.inner.call_count, first.inner.grid[1, 0] = 9.0, 4, 7
    assert (second.weight, second.inner.grid[1, 0]) == (0.5, -1)
    pair = Pair(target=second, source=first)
    bind(pair.copy_source)()
    assert (second.weight, second.inner.call_count, second.inner.grid[1, 0]) == (9, 4, 7)


def test_only_declared_fields_are_exported_under_their_declared_names():
    statistics = Outer(inner=Inner(call_count=3)).resize(rows=1).export_statistics()
    assert {name: values.tolist() for name, values in statistics.items()} == {
        "nested.cells": [[-1, -1]],
        "mass": [0.5],
    }


def test_a_misspelt_field_is_refused():
    with pytest.raises(TypeError, match="wieght"):
        Outer(inner=Inner(), wieght=1)
