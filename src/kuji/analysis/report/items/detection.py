"""Whether a log needs a report on items. The modules that build one are slow to import."""

from kuji.analysis.report.pairs import MAX_ARMS
from kuji.analysis.slots import Slots
from kuji.tables.logs import list_attribute_columns
from kuji.tables.objects import count_sampled_keys
from kuji.tables.outcomes import Outcomes
from kuji.tables.table import get_category_names


def is_item_log(outcomes: Outcomes, slots: Slots | None) -> bool:
    """Whether the rows have slots, more than `MAX_ARMS` arms, or changing candidates.

    Declared arms can be ineligible too. So unless the table has attributes or is known to have candidates,
    no row may list even half of the arms.
    """
    table = outcomes.table
    if slots is not None or len(get_category_names(outcomes.arms)) > MAX_ARMS:
        return True
    if (
        "probabilities" in table.columns
        and count_sampled_keys(table.frame["probabilities"]).distinct > MAX_ARMS
    ):
        return True
    if "eligible" not in table.columns:
        return False
    counts = count_sampled_keys(table.frame["eligible"])
    if table.has_candidates or list_attribute_columns(table):
        return counts.distinct > counts.shortest
    return outcomes.live_arms is None and counts.distinct > 2 * counts.longest
