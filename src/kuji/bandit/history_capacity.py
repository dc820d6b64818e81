"""When a logistic model may compress its history.

Compression permanently expands the likelihood at the current mode, so that mode must be nearly right. It is
not if clicks have been learned and their zeros have not. The history then grows instead, up to a limit.
"""

import math

from kuji.engine.models.regression import Regression

MAX_ELEMENTS = 2**25
_MAX_LOG_ODDS_SHIFT = 0.5  # between the most recent rows and all rows


def should_compress(model: Regression, base_capacity: int) -> bool:
    """Return whether the history has reached `base_capacity`, and its recent rows are representative."""
    history, rewards = model.history, model.rewards
    row_count = history.table.row_count
    if row_count < base_capacity:
        return False
    recent = slice(row_count - base_capacity // 2, row_count)
    count, clicks = history.counts[recent].sum(), history.totals[recent].sum()
    if not (0 < clicks < count and 0 < rewards.total < rewards.count):
        return False
    odds_ratio = clicks / (count - clicks) * (rewards.count - rewards.total) / rewards.total
    return abs(math.log(odds_ratio)) < _MAX_LOG_ODDS_SHIFT


def resize_history(model: Regression, base_capacity: int, new_row_count: int) -> bool:
    """Grow or shrink the history for more rows. If it returns True, the buckets must be rebuilt."""
    table = model.history.table
    required = table.row_count + new_row_count
    capacity = base_capacity if required < base_capacity else required + max(table.row_count // 2, 1)
    capacity = min(capacity, get_max_capacity(model, base_capacity))
    capacity = max(capacity, base_capacity, table.row_count)
    needs_resize = required >= len(table.tags) or 2 * capacity < len(table.tags)
    if needs_resize:
        set_capacity(model, capacity)
    return needs_resize


def get_max_capacity(model: Regression, base_capacity: int) -> int:
    return max(base_capacity, MAX_ELEMENTS // (int(model.history.table.contexts.shape[1]) + 4))


def set_capacity(model: Regression, capacity: int) -> None:
    model.resize(rows=capacity).history.table.set_capacity(capacity)
