"""The Jinja environment of all HTML that kuji renders. It does not import Matplotlib."""

import base64

import jinja2

from kuji.plots.text import split_at_break_points

# Another package renders its own templates through `ENVIRONMENT.overlay(loader=...)`.
ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("kuji.plots"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.filters |= {
    "base64": lambda data: base64.b64encode(data).decode("ascii"),
    "split_at_break_points": split_at_break_points,
    "thousands": "{:,}".format,
}
