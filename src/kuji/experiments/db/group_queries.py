"""The statements that only a group commit runs."""

import sqlalchemy as sa

from kuji.experiments.db.queries import list_columns
from kuji.experiments.db.records import Head
from kuji.experiments.db.schema import decisions, heads, leases
from kuji.experiments.db.statements import CompiledQuery, build_values_table, is_in_experiment, is_in_values

_HEAD_COLUMNS = heads.c.experiment, *heads.c[list_columns(Head)]
_HEADS_QUERY = sa.select(*_HEAD_COLUMNS).where(is_in_values(heads.c.experiment))
_IDS = build_values_table()
# Outer joins spare SQLite the temporary indexes of IN. An experiment that is missing gives a row of nulls.
SELECT_UNLEASED_HEADS = CompiledQuery(
    sa.select(*_HEAD_COLUMNS)
    .select_from(
        _IDS.outerjoin(heads, heads.c.experiment == _IDS.c.value).outerjoin(
            leases, leases.c.experiment == _IDS.c.value
        )
    )
    .where(leases.c.token.is_(None))
)
# All processes lock experiments in the same order, which prevents deadlocks.
LOCK_HEADS = CompiledQuery(_HEADS_QUERY.order_by(heads.c.experiment).with_for_update())
LOCK_FREE_HEADS = CompiledQuery(_HEADS_QUERY.with_for_update(skip_locked=True))

_NUMBER_QUERY = (
    sa.select(decisions.c.number)
    .where(is_in_experiment(decisions))
    .where(decisions.c.key > sa.bindparam("after_key"), decisions.c.key <= sa.bindparam("last_key"))
    .limit(sa.literal_column("1"))
)
SELECT_NUMBER_RANGE = CompiledQuery(
    sa.select(
        _NUMBER_QUERY.order_by(decisions.c.key).scalar_subquery(),
        _NUMBER_QUERY.order_by(decisions.c.key.desc()).scalar_subquery(),
    )
)
