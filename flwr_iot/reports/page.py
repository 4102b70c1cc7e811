"""One self-contained page, with each of its figures and tables also as files."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from .drawing import Drawing
from .links import ALARMS, Links, in_time_order
from .scores import Verdict
from .tables import LONGEST_WORD, TextTable, printable
from .timelines import HEIGHT, WIDTH, Timeline


@dataclass
class Section:
    """The page shows these in the order in which they stand here, and leaves out a section that has none."""

    title: str
    verdict: Verdict | None = None
    lines: Sequence[str] = ()
    tables: Sequence[TextTable | None] = ()
    warnings: Sequence[str] = ()
    timelines: Sequence[Timeline] = ()
    drawings: Sequence[Drawing] = ()
    folded: Sequence[TextTable | None] = ()
    """Tables that open on a click."""
    synthetic: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.lines = list(filter(None, self.lines))
        self.tables, self.folded = ([t for t in each if t and t.rows] for each in (self.tables, self.folded))

    def __bool__(self) -> bool:
        return any((self.verdict, self.lines, self.tables, self.warnings, self.timelines, self.drawings, self.folded))

    @property
    def alarms(self) -> TextTable | None:
        return next((table for table in self.tables if table and table.name == ALARMS), None)

    def files(self) -> dict[str, bytes]:
        parts = [table.files(self.synthetic) for table in (*self.tables, *self.folded) if table]
        parts += [drawing.files() for drawing in self.drawings]
        return {name: content for part in parts for name, content in part.items()}


def _as_text(value: Any) -> Any:
    return printable(value) if type(value) is str else value


@cache
def template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
    )
    environment.globals |= {"longest_word": LONGEST_WORD, "lane_box": f"0 0 {WIDTH} {HEIGHT}"}
    for name in ("table.html", "timeline.html"):
        environment.get_template(name)
    return environment.get_template("page.html")


def _with_time_order(section: Section) -> Section:
    if section.alarms and len(section.alarms.rows) > 1:
        return replace(section, folded=[in_time_order(section.alarms), *section.folded])
    return section


def page_files(title: str, subtitle: str, notices: Sequence[str | None], sections: list[Section]) -> dict[str, bytes]:
    sections = [_with_time_order(section) for section in sections if section]
    links = Links(
        [timeline.name for section in sections for timeline in section.timelines],
        next((section.alarms for section in sections if section.alarms), None),
    )
    notices = list(filter(None, notices))
    html = template().render(title=title, subtitle=subtitle, notices=notices, sections=sections, links=links)
    files = {"report.html": html.encode()}
    for section in sections:
        files |= section.files()
    return files
