"""The columns of an exported log that describe each decision's candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import polars as pl

from kuji.experiments.db.probabilities import unpack_distribution, unpack_eligible
from kuji.experiments.db.records import DecisionPage
from kuji.experiments.items import unpack_attributes
from kuji.experiments.transaction import Transaction
from kuji.features.context import CATEGORY
from kuji.tables.logs import ATTRIBUTE_PREFIX

_encode_json = msgspec.json.Encoder().encode


class ArmColumns(NamedTuple):
    """The columns of a page that depend on whether its arms are declared."""

    arms: pl.Series
    eligible: Sequence[str]
    distributions: Sequence[str | None]
    is_after_finish: Sequence[bool]
    attributes: list[pl.Series]


def read_candidate_columns(transaction: Transaction, page: DecisionPage) -> ArmColumns:
    """The candidates' ids are text, even those that were given as integers."""
    items = transaction.repository.items
    first_keys = [ranking_key or key for ranking_key, key in zip(page.ranking_keys, page.keys, strict=True)]
    lists, shown_by_key = items.find_candidate_lists(first_keys), items.find_shown_decisions(page.keys)
    eligible, distributions = [], []
    for key, first_key, mask in zip(page.keys, first_keys, page.eligible_masks, strict=True):
        all_names, packed = lists[first_key]
        indices = unpack_eligible(mask)
        names = list(map(all_names.__getitem__, indices))
        probabilities = unpack_distribution(packed).reshape(-1, len(all_names))[key - first_key, indices]
        eligible.append(_encode_json(names).decode())
        distributions.append(_encode_json(dict(zip(names, probabilities.tolist(), strict=True))).decode())
    shown = list(map(shown_by_key.__getitem__, page.keys))
    records = [unpack_attributes(each.attributes) for each in shown if each.attributes]
    attributes = [
        pl.Series(
            ATTRIBUTE_PREFIX + name,
            [record[name] for record in records],
            pl.String if kind == CATEGORY else pl.Float64,
        )
        for name, kind in transaction.settings.scalar_attributes.items()
    ]
    arms = pl.Series("arm", [each.name for each in shown], pl.String)
    return ArmColumns(arms, eligible, distributions, [False] * len(shown), attributes)
