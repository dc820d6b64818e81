"""What a `Bandit` keeps about pending decisions beyond the engine's entries: their slots and candidates."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Singles
from kuji.bandit.slots import NO_SLOT, Placement
from kuji.engine.state import Statistics, read_statistic
from kuji.features.attributes import ArmName

NO_PLACEMENT = Placement(0, 1.0, NO_SLOT, 0.0, NO_SLOT, 0.0)
_NO_ITEM = -1
_MIN_SHARING_DECISIONS = 256  # with fewer pending, finding equal items is not worth its time


@dataclass(eq=False, slots=True, weakref_slot=True)
class ShownItem:
    """A candidate as it was shown. Many decisions that showed equal ones share it."""

    name: ArmName
    keys: Floats  # one row, as is `values`
    values: Singles


class ShownDecision(NamedTuple):
    placement: Placement
    item: ShownItem | None  # None for a declared arm


class ShownDecisions(dict[int, ShownDecision]):
    """By decision id. A plain decision among declared arms has no record here."""

    def __init__(self) -> None:
        self._items: weakref.WeakValueDictionary[Any, ShownItem] = weakref.WeakValueDictionary()

    def share_item(self, name: ArmName, keys: Floats, values: Singles) -> ShownItem:
        """Return a copy of one row of each array, or an equal earlier copy."""
        if len(self) < _MIN_SHARING_DECISIONS:
            return ShownItem(name, keys.copy(), values.copy())
        key = name, keys.tobytes(), values.tobytes()
        if (item := self._items.get(key)) is None:
            rows = np.frombuffer(key[1])[None], np.frombuffer(key[2], np.float32)[None]
            item = self._items[key] = ShownItem(name, *rows)
        return item

    def export_records(self) -> tuple[list[ArmName], dict[str, NDArray[Any]]]:
        """Return the distinct items' names, and the arrays of a saved bandit."""
        items = dict.fromkeys(record.item for record in self.values() if record.item)
        indices: dict[ShownItem | None, int] = {item: index for index, item in enumerate(items)}
        return [item.name for item in items], {
            "shown.ids": np.array(list(self), np.int64),
            "shown.placements": np.array([record.placement for record in self.values()]).reshape(-1, 6),
            "shown.items": np.array([indices.get(each.item, _NO_ITEM) for each in self.values()], np.int64),
            "shown.item_keys": np.frombuffer(b"".join(item.keys.data for item in items)),
            "shown.item_values": np.frombuffer(b"".join(item.values.data for item in items), np.float32),
        }

    def import_records(
        self, names: list[ArmName], statistics: Statistics, key_count: int, value_count: int
    ) -> None:
        """Invert `export_records`. Raises `LookupError` or `ValueError` for an invalid array."""
        ids = read_statistic(statistics, "shown.ids", np.int64, (None,))
        placements = read_statistic(statistics, "shown.placements", np.float64, (len(ids), 6))
        indices = read_statistic(statistics, "shown.items", np.int64, (len(ids),))
        keys = read_statistic(statistics, "shown.item_keys", np.float64, (None,))
        values = read_statistic(statistics, "shown.item_values", np.float32, (None,))
        if not (np.isfinite(placements).all() and (placements[:, 1] > 0).all()):
            raise ValueError("shown.placements is out of range")
        rows = keys.reshape(len(names), 1, key_count), values.reshape(len(names), 1, value_count)
        items = list(map(self.share_item, names, *rows, strict=True))
        for decision_id, row, index in zip(ids.tolist(), placements.tolist(), indices.tolist(), strict=True):
            placement = Placement(int(row[0]), row[1], int(row[2]), row[3], int(row[4]), row[5])
            self[decision_id] = ShownDecision(placement, None if index == _NO_ITEM else items[index])
