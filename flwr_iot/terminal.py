"""What the commands print."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table as RichTable

from .reports import facts, scores
from .reports.tables import TextTable, counted, number, printable
from .store.layout import REPORT_FILE
from .tasks import metrics

if TYPE_CHECKING:
    from .inspection import Inspection
    from .prediction import Prediction
    from .server.setup import Setup
    from .settings.resolved import Settings
    from .store.results import Results
    from .studies.analysis import StudyResult

_MOST_ROWS, _MOST_CLASSES = 40, 12
_LONGEST_FIGURE, _COLUMN_GAP = 20, 3
_SECONDS_A_LINE = 10

# Markup is off, and control characters are dropped, so that a column's name is printed as it is.
console = Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal:
    console.width = 160  # a log has no edge to wrap at


def _say(lines: Iterable[str | None], style: str = "") -> None:
    for line in filter(None, lines):
        console.print(printable(line), style=style, soft_wrap=True)


def _show(table: TextTable | None) -> None:
    if not table or not table.rows:
        return
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(table.header):
        words = index < table.text_columns or any(len(row[index]) > _LONGEST_FIGURE for row in table.rows)
        drawn.add_column(
            printable(name),
            justify="left" if index < table.text_columns else "right",
            overflow="fold",
            no_wrap=not words,
        )
    for row in table.rows[:_MOST_ROWS]:
        drawn.add_row(*(printable(cell) for cell in row))
    console.print()
    _say([table.title], "bold")
    console.print(drawn)
    hidden = len(table.rows) - _MOST_ROWS
    _say([f"The report has {hidden:,} more rows." if hidden > 0 else None, table.note], "dim")


def _show_data(summary: dict[str, Any]) -> None:
    _say([summary["synthetic_notice"]], "yellow")
    _say(facts.data_lines(summary))


def show_setup(setup: "Setup") -> None:
    from .evaluation.summary import describe_clients, describe_plan

    config, summary = setup.settings.config, {**describe_plan(setup), **describe_clients(setup)}
    sizes = [size.train for size in setup.fleet.sizes.values()]
    _show_data(summary)
    rows = f"{min(sizes):,} to {max(sizes):,}" if min(sizes) < max(sizes) else f"{sizes[0]:,}"
    shared = "one for each device" if config.partition == "column" else f"{config.partition} partition"
    method = f"Method: {facts.method_name(config)}."
    if not config.detector:
        method += f" Preset: {config.preset}. Rebalancing: {setup.settings.local.rebalance}."
    _say([f"Clients: {len(sizes):,} ({shared}), each with {rows} training rows.", f"{method} Engine: {config.engine}."])


@contextmanager
def _bar(unit: str, done: int, total: int | None) -> Iterator[Callable[[str, int, int, str], None]]:
    """Show a progress bar; where the output is not a terminal, a line now and then."""
    columns = (
        progress.TextColumn("{task.fields[unit]}"), progress.MofNCompleteColumn(), progress.BarColumn(),
        progress.TextColumn("{task.description}"), progress.TimeRemainingColumn(), progress.TextColumn("left"),
    )  # fmt: skip
    with progress.Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=4, transient=True
    ) as bar:
        task, printed = bar.add_task("starting", total=total, completed=done, unit=unit), -float(_SECONDS_A_LINE)

        def update(unit: str, done: int, total: int, status: str) -> None:
            nonlocal printed
            bar.update(task, completed=done, total=total, description=status, unit=unit)
            if not console.is_terminal and (done == total or time.monotonic() - printed >= _SECONDS_A_LINE):
                printed, left = time.monotonic(), bar.tasks[0].time_remaining
                _say(
                    ["  ".join(filter(None, [f"{unit} {done}/{total}", status, f"{left:.0f} s left" if left else ""]))]
                )

        yield update


@contextmanager
def run_bar(settings: "Settings", done: int) -> Iterator[tuple[Callable[..., None], Callable[..., None]]]:
    """Yield what to call after each round, and after each piece of the comparison."""
    name, total = settings.task.watched, settings.schedule.rounds
    with _bar("Round", done, total) as update:
        yield (
            lambda row: update("Round", row["round"], total, f"validation {metrics.LABELS[name]} {number(row[name])}"),
            lambda ended, pieces: update("Comparison", ended, pieces, ""),
        )


@contextmanager
def study_bar() -> Iterator[Callable[[int, int, int], None]]:
    with _bar("Run", 0, None) as update:
        yield lambda done, total, failed: update("Run", done, total, f"{failed} failed" if failed else "")


def _narrowed(table: TextTable) -> TextTable:
    """Leave out the last columns, rather than wrap the rows of a narrow terminal."""
    widths = (max(map(len, column)) for column in zip(table.header, *table.rows, strict=True))
    ends = accumulate(width + _COLUMN_GAP for width in widths)
    kept = max(2, sum(end - _COLUMN_GAP <= console.width for end in ends))
    return replace(table, header=table.header[:kept], rows=[row[:kept] for row in table.rows])


def _warn(findings: Iterable[str]) -> None:
    _say((f"! {finding}" for finding in findings), "yellow")


def show_results(results: "Results") -> None:
    summary = results.summary
    verdict, classes = scores.verdict_of(summary), scores.class_table(summary)
    _say(summary.get("events") or (), "dim")
    _show(classes if classes and len(classes.rows) <= _MOST_CLASSES else None)
    console.print()
    _say([scores.about_test_rows(summary)])
    _warn(summary.get("findings") or ())
    if comparison := scores.comparison_table(summary):
        _show(_narrowed(comparison))
    console.print()
    _say([scores.alarm_line(summary), scores.interval_line(summary)])
    _say([verdict.text], "bold")
    took = f"{counted(summary['rounds'], 'round')} took {summary['seconds']:.1f} s"
    _say([verdict.detail, verdict.meaning, f"{took}. Report: {results.folder / REPORT_FILE}"])


def show_inspection(inspection: "Inspection") -> None:
    summary = inspection.summary
    _show_data(summary)
    _say([summary["split_explanation"]])
    for table in inspection.tables:
        _show(table)
    console.print()
    _warn(summary["findings"])
    _say([facts.audit_line(summary), f"Report: {inspection.folder / REPORT_FILE}"])


def show_study(result: "StudyResult") -> None:
    _say(result.notices, "yellow")
    for comparison in result.comparisons:
        title = comparison.experiment.title + (" (SYNTHETIC data)" if comparison.synthetic else "")
        _show(replace(comparison.headline_table(), title=title))
        _say(comparison.best_lines(), "bold")
        _show(comparison.sweep_table())
    _say((f"! {name} failed: {cause}" for name, cause in result.failures.items()), "red")
    _say([f"Report: {result.folder / REPORT_FILE}"])


def show_prediction(prediction: "Prediction", out: Path) -> None:
    _say(prediction.notes)
    measured = prediction.scores or {}
    rows = [[label, number(measured[name])] for name, label in metrics.LABELS.items() if name in measured]
    _show(TextTable("scores", "Scores against the table's own target", ["Metric", "Score"], rows))
    _say([f"Wrote {prediction.rows:,} predictions to {out}"])
