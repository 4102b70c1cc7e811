"""One self-contained page, with each of its figures and tables also as files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from .drawing import Drawing
from .tables import Table

_MOST_ROWS_SHOWN = 200


@dataclass
class Section:
    title: str
    lines: Sequence[str] = ()
    warnings: Sequence[str] = ()
    tables: list[Table] = field(default_factory=list)
    drawings: list[Drawing] = field(default_factory=list)
    folded: list[Table] = field(default_factory=list)
    """Tables that open on a click."""


def page_files(title: str, subtitle: str, notices: Sequence[str | None], sections: list[Section]) -> dict[str, bytes]:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(
        "page.html"
    )
    html = template.render(
        title=title, subtitle=subtitle, notices=list(filter(None, notices)), sections=sections, most=_MOST_ROWS_SHOWN
    )
    files = {"report.html": html.encode()}
    for section in sections:
        parts: list[Table | Drawing] = [*section.tables, *section.folded, *section.drawings]
        for part in parts:
            files |= part.files()
    return files
