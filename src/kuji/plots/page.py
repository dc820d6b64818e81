"""Self-contained HTML pages: no scripts and no external assets, so that they can be mailed or printed."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

lazy import polars as pl
lazy from matplotlib.figure import Figure

from kuji.plots.templating import ENVIRONMENT

_DOTS_PER_INCH = 160


@dataclass(frozen=True)
class Section:
    """A heading, followed by optional paragraphs, a table and an image.

    Attributes:
        heading: The section's heading.
        text: One paragraph, or several.
        table: Formatted strings. The first column is left-aligned, and the others are right-aligned.
        text_columns: Further columns to left-align.
        image: The content of a PNG file.
        alt: The image's alternative text. By default, the heading.
        is_collapsed: Whether only the heading shows until it is clicked.
        narrow_image: The same figure as `image`, laid out for a phone. Without it, `image` scrolls there.
    """

    heading: str
    text: str | Sequence[str] = ()
    table: pl.DataFrame | None = None
    text_columns: Sequence[str] = ()
    image: bytes | None = None
    alt: str = ""
    is_collapsed: bool = False
    narrow_image: bytes | None = None


def render_png(figure: Figure) -> bytes:
    """Return the content of a PNG file, at a resolution that suits a slide."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DOTS_PER_INCH)
    return buffer.getvalue()


def render_page(title: str, lead: str, sections: Sequence[Section]) -> str:
    """Return an HTML document, to be saved as UTF-8. `lead` is its first paragraph. All text is escaped."""
    return ENVIRONMENT.get_template("page.html").render(title=title, lead=lead, sections=sections)


def render_sections(sections: Sequence[Section]) -> str:
    """Return an HTML fragment, for a document that includes page.css."""
    return ENVIRONMENT.get_template("sections.html").render(sections=sections)


def render_notebook_html(title: str, lead: str, sections: Sequence[Section]) -> str:
    """Return the content of `render_page` as a fragment with scoped styles, for a `_repr_html_` method."""
    return ENVIRONMENT.get_template("notebook.html").render(title=title, lead=lead, sections=sections)
