"""The report of a study."""

from dataclasses import replace

from ..reports.data_figures import draw_client_rows, draw_client_targets, draw_features
from ..reports.drawing import Gallery
from ..reports.facts import settings_table
from ..reports.page import Section, page_files
from ..reports.scores import MEANINGS
from ..reports.tables import TextTable, counted
from ..store.folder import csv_bytes
from .analysis import StudyResult
from .comparison import ExperimentResult
from .figures import draw_comparison
from .styles import Style, method_styles


def _settings(comparison: ExperimentResult) -> TextTable:
    """List what all methods share, and then what is each one's own, as its first seed had it."""
    stored: dict[str, dict[str, object]] = {}
    for run in (run for run in comparison.runs if not run.trial.baseline):
        if (key := ", ".join(filter(None, (run.entry.case, run.entry.method)))) not in stored:
            settings = run.results.config.stored()
            stored[key] = {name: value for name, value in settings.items() if name not in ("seed", "derived")}
    first = next(iter(stored.values()), {})
    shared = {name: value for name, value in first.items() if all(own.get(name) == value for own in stored.values())}
    table = settings_table(shared)
    for key, own in stored.items():
        if rest := settings_table({name: value for name, value in own.items() if name not in shared}).rows:
            table.rows.append([key, "; ".join(map(" ".join, rest))])
    return replace(table, name=f"{comparison.number}-settings")


def _section(comparison: ExperimentResult, styles: dict[str, Style]) -> Section:
    first, gallery = comparison.runs[0], Gallery(comparison.synthetic, f"{comparison.number}-", pdf=True)
    if comparison.experiment.show_data:
        draw_features(gallery, next(first.trial.loaded.blocks()).data)
        draw_client_rows(gallery, first.results.summary)
        draw_client_targets(gallery, first.results.summary)
    draw_comparison(gallery, comparison, styles)
    findings: dict[str, list[str]] = {}
    for run in comparison.runs:
        if audit := (summary := run.results.summary).get("audit"):
            findings.setdefault(summary["task"] or summary["target"] or "The table", audit["findings"])
    return Section(
        comparison.experiment.title,
        lines=[comparison.experiment.note, *comparison.best_lines()],
        tables=[comparison.headline_table(), comparison.sweep_table()],
        warnings=[f"{name}: {finding}" for name, own in findings.items() for finding in own],
        drawings=gallery.take(),
        folded=[comparison.metric_table(), comparison.cost_table(), comparison.pair_table(), _settings(comparison)],
        synthetic=comparison.synthetic,
    )


def study_report(result: StudyResult) -> dict[str, bytes]:
    sections, warned, styles = [], set[str](), method_styles(result.comparisons)
    for section in (_section(comparison, styles) for comparison in result.comparisons):
        section.warnings = [warning for warning in section.warnings if warning not in warned]
        warned.update(section.warnings)
        sections.append(section)
    if result.failures:
        failed = TextTable("failures", "Failed runs", ["Run", "Cause"], list(map(list, result.failures.items())), 2)
        sections.insert(0, Section("Failures", lines=["These runs are missing from the means below."], tables=[failed]))
    frame = result.frame.astype(object).where(result.frame.notna(), None)
    scored = (metric for each in result.comparisons for _, metric, runs in each.cases() if runs[metric].notna().any())
    meanings = " ".join(MEANINGS.get(metric, "") for metric in dict.fromkeys(scored))
    subtitle = (
        f"{result.study.note} Each method ran with {counted(frame['seed'].nunique(), 'seed')}. It is called better or "
        f"worse only if a paired t-test, with Holm's correction, finds a difference at the 95% level. {meanings}"
    )
    files = page_files(result.study.title, subtitle.strip(), result.notices, sections)
    return files | {"results.csv": csv_bytes([list(frame), *frame.itertuples(index=False)])}
