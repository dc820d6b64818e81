"""Reads the TOML file of `kuji create`."""

import tomllib
from pathlib import Path
from typing import Any

from kuji.errors import KujiError, build_unknown_name_error
from kuji.validation import convert_value

_KEYS = (
    *(
        "name",
        "arms",
        "attributes",
        "window",
        "policy",
        "context",
        "reward",
        "minimize",
        "metrics",
        "holdout",
    ),
    *("caps", "terms", "sticky", "seed", "history", "history_columns"),
)


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return arguments for `Experiment.create`. `arms` and `context` may also be written as in a scenario."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise KujiError(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise KujiError(f"{path} is not valid TOML: {error}") from None
    for key in settings:
        if key not in _KEYS:
            raise KujiError(f"{path}: {build_unknown_name_error('key', key, _KEYS)}")
    if isinstance(arms := settings.get("arms"), dict):
        caps = convert_value(settings.get("caps", {}), dict[str, Any], "caps")
        for name, arm_table in arms.items():
            attributes = convert_value(arm_table, dict[str, Any], f"arm {name!r}")
            nested_attributes = attributes.pop("attributes", {})
            attributes |= convert_value(nested_attributes, dict[str, Any], f"attributes of arm {name!r}")
            if "cap" in attributes:
                caps[name] = attributes.pop("cap")
            arms[name] = attributes
        settings["caps"] = caps
    if isinstance(fields := settings.get("context"), dict):  # a scenario lists a category's values
        fields |= {name: "category" for name, kind in fields.items() if isinstance(kind, list | dict)}
    convert_value(settings.get("history_columns", {}), dict[str, Any], "history_columns")
    if "history" in settings:
        settings["history"] = path.parent / convert_value(settings["history"], str, "history")
    return settings
