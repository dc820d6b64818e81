"""Selects the context fields that define a report's audiences, and names the audiences."""

from collections.abc import Iterable, Mapping, Sequence

MAX_AUDIENCES = 200
MAX_FIELD_CARDINALITY = 20  # for a field that the user did not name


def select_audience_fields(cardinalities: Mapping[str, int]) -> list[str]:
    """Select fields in order, given each one's number of distinct values, while both limits hold."""
    fields, audience_count = [], 1
    for name, cardinality in cardinalities.items():
        if cardinality <= MAX_FIELD_CARDINALITY and audience_count * cardinality <= MAX_AUDIENCES:
            fields.append(name)
            audience_count *= cardinality
    return fields


def describe_omitted_fields(names: Sequence[str]) -> str | None:
    """Explain why the categories `names` make no audiences. Return None if there are none."""
    if not names:
        return None
    return (
        f"Audiences are not split by {', '.join(map(repr, names))}: a field may have at most "
        f"{MAX_FIELD_CARDINALITY} values, and a report {MAX_AUDIENCES} audiences. A contextual policy still "
        "uses every field, and targeting rules can group the values."
    )


def format_audience_name(fields: Iterable[str], values: Iterable[object]) -> str:
    pairs = zip(fields, values, strict=True)
    return ", ".join(f"{name}={'' if value is None else value}" for name, value in pairs)


def find_shared_values(names: Sequence[str]) -> list[str]:
    """Return the `field=value` parts that all these audiences' names have."""
    first, *others = (name.split(", ") for name in names)
    return [part for part in first if "=" in part and all(part in parts for parts in others)]
