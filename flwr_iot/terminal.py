"""What the commands print."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table as RichTable

from . import metrics
from .reports import tables

if TYPE_CHECKING:
    from .config import Config
    from .inspection import Inspection
    from .job import Job
    from .prediction import Prediction
    from .results import Results
    from .studies.analysis import Outcome

_MOST_ROWS = 40
_LONGEST_FIGURE = 20
_SECONDS_A_LINE = 10

# Markup is off, and control characters are dropped, so that a column's name is printed as it is.
console = Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal:
    console.width = 160  # a log has no edge to wrap at


def _say(lines: Iterable[str | None], style: str = "") -> None:
    for line in filter(None, lines):
        console.print(tables.printable(line), style=style, soft_wrap=True)


def _show(table: tables.Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(table.header):
        words = index < table.text_columns or any(len(row[index]) > _LONGEST_FIGURE for row in table.rows)
        drawn.add_column(
            tables.printable(name),
            justify="left" if index < table.text_columns else "right",
            overflow="fold",
            no_wrap=not words,
        )
    for row in table.rows[:_MOST_ROWS]:
        drawn.add_row(*(tables.printable(cell) for cell in row))
    console.print()
    _say([table.title], "bold")
    console.print(drawn)
    hidden = len(table.rows) - _MOST_ROWS
    _say([f"The report has {hidden:,} more rows." if hidden > 0 else None, table.note], "dim")


def _show_data(summary: dict[str, Any]) -> None:
    _say([summary["synthetic_notice"]], "yellow")
    _say(tables.data_lines(summary))


def show_job(job: "Job") -> None:
    from .summary import describe_data

    config, sizes = job.config, list(map(len, job.parts))
    _show_data(describe_data(job))
    _say([
        f"Clients: {len(sizes):,} ({config.partition}), with {min(sizes):,} to {max(sizes):,} rows. Strategy: "
        f"{config.strategy}. "
        f"Rebalancing: {config.rebalance}. Engine: {config.engine}. Trainer: {config.trainer}."
    ])  # fmt: skip


@contextmanager
def _bar(unit: str, done: int, total: int | None) -> Iterator[Callable[[int, int, str], None]]:
    """Show a progress bar; where the output is not a terminal, a line now and then."""
    columns = (
        progress.TextColumn(unit), progress.MofNCompleteColumn(), progress.BarColumn(),
        progress.TextColumn("{task.description}"), progress.TimeRemainingColumn(), progress.TextColumn("left"),
    )  # fmt: skip
    with progress.Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=4, transient=True
    ) as bar:
        task, printed = bar.add_task("starting", total=total, completed=done), -float(_SECONDS_A_LINE)

        def update(done: int, total: int, status: str) -> None:
            nonlocal printed
            bar.update(task, completed=done, total=total, description=status)
            if not console.is_terminal and (done == total or time.monotonic() - printed >= _SECONDS_A_LINE):
                printed, left = time.monotonic(), bar.tasks[0].time_remaining
                _say([f"{unit} {done}/{total}  {status}" + (f"  {left:.0f} s left" if left else "")])

        yield update


@contextmanager
def round_bar(config: "Config", done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    name, total = metrics.headline(config.kind or "binary"), config.rounds or 0
    with _bar("Round", done, total) as update:
        yield lambda row: update(row["round"], total, f"{metrics.LABELS[name]} {tables.number(row[name])}")


@contextmanager
def study_bar() -> Iterator[Callable[[int, int, int], None]]:
    with _bar("Run", 0, None) as update:
        yield lambda done, total, failed: update(done, total, f"{failed} failed" if failed else "")


def show_results(results: "Results") -> None:
    summary = results.summary
    _show(tables.score_table(summary))
    if summary["kind"] == "multiclass":
        _show(tables.class_table(summary))
    console.print()
    _say((f"! {finding}" for finding in summary["findings"]), "yellow")
    _say(summary["events"])
    _say([f"{summary['rounds']} rounds took {summary['seconds']:.1f} s. Report: {results.folder / 'report.html'}"])


def show_inspection(inspection: "Inspection") -> None:
    summary = inspection.summary
    _show_data(summary)
    for table in inspection.tables:
        _show(table)
    console.print()
    _say((f"! {finding}" for finding in summary["findings"]), "yellow")
    _say([*tables.all_clear(summary["findings"]), f"Report: {inspection.folder / 'report.html'}"])


def show_study(outcome: "Outcome") -> None:
    _say(outcome.notices, "yellow")
    for comparison in outcome.comparisons:
        _show(replace(comparison.headline_table(), title=comparison.experiment.title))
    _say((f"! {name} failed: {cause}" for name, cause in outcome.failures.items()), "red")
    _say([f"Report: {outcome.folder / 'report.html'}"])


def show_prediction(prediction: "Prediction", out: Path) -> None:
    _say(prediction.notes)
    if prediction.scores:
        _show(tables.metric_table("Scores against the table's own target", {"": prediction.scores}))
    _say([f"Wrote {prediction.rows:,} predictions to {out}"])
