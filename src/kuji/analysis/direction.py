"""Whether an analysis minimizes the reward."""

from kuji.tables.logs import is_kuji_log, list_declared_fields
from kuji.tables.outcomes import Outcomes
from kuji.validation import convert_value


def resolve_minimize(outcomes: Outcomes, minimize: bool | None) -> bool:
    """Return `minimize` or, if it is None, whether the table is the log of an experiment that minimizes."""
    if minimize is not None:
        return bool(convert_value(minimize, bool, "minimize"))
    table = outcomes.table
    is_stated = (
        is_kuji_log(table) and "minimize" in table.columns and "minimize" not in list_declared_fields(table)
    )
    is_objective = outcomes.roles.get_column("reward") == "reward"
    return is_stated and is_objective and bool(table.head(1).numbers("minimize", missing=True).sum())
