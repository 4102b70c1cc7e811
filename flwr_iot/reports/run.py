"""The report of one run."""

from collections.abc import Callable
from dataclasses import replace

from ..evaluation.assessment import Assessment
from ..store.results import Results
from . import facts, scores
from .alarms import Episodes
from .curves import draw_rounds, own_metric_table
from .data_figures import draw_client_rows, draw_client_targets
from .devices import DeviceScores, client_data_table
from .drawing import Gallery
from .forecasts import forecast_section
from .page import Section, page_files
from .score_figures import draw_scores
from .scores import Summary
from .tables import counted
from .timelines import timelines


def _answer(summary: Summary) -> Section:
    lines = [scores.about_test_rows(summary), "" if scores.has_scores(summary) else scores.alarm_line(summary)]
    lines.append("" if summary.get("forecast") else scores.interval_line(summary))
    tables = [scores.comparison_table(summary)]
    return Section("Verdict", scores.verdict_of(summary), lines, tables, summary.get("findings") or ())


def _devices(gallery: Gallery, devices: DeviceScores, episodes: Episodes | None) -> Section:
    title = f"{devices.word.capitalize()}s"
    if len(devices.names) < 2:
        return Section(title)
    devices.draw(gallery)
    if any(devices.summary.get("client_rows") or ()):
        (draw_client_targets if devices.summary.get("client_targets") else draw_client_rows)(gallery, devices.summary)
    table = devices.table(episodes.by_client() if episodes and episodes.assessment.clients == devices.names else None)
    return Section(title, lines=[devices.held_back_line()], tables=[table], drawings=gallery.take())


def _timelines(assessment: Assessment, devices: DeviceScores, episodes: Episodes | None) -> Section:
    drawn, tested = timelines(assessment, devices, episodes)
    line = (
        "All of each device's rows were tested, by a model that had never seen it."
        if assessment.planned.division.folds
        else "The top strip shows all of a device's rows in time order. The charts below it zoom in on the test rows."
    )
    line += " The sensors shown are those that " + (
        "drove its alarms, or best match the score." if episodes else "best match the prediction."
    )
    if len(drawn) < tested:
        line += f" These are the first {len(drawn)} of {tested:,}."
    return Section("Timelines", lines=[line], timelines=drawn)


def run_report(
    summary: Summary, results: Results, assessment: Assessment | None = None, release: Callable[[], object] = tuple
) -> dict[str, bytes]:
    """Return the page and its files. With no `assessment`, all that needs test rows is left out.

    `release` is called as soon as the devices' logs have been read, so that workers can end while figures are drawn.
    """
    config, synthetic = results.config, bool(summary.get("synthetic"))
    gallery, devices = Gallery(synthetic), DeviceScores(summary)
    in_order = assessment if assessment and assessment.planned.division.in_order else None
    episodes = Episodes.of(in_order) if in_order and summary.get("alarms") else None
    over_time = _timelines(in_order, devices, episodes) if in_order and not summary.get("forecast") else None
    release()
    sections = [_answer(summary), _devices(gallery, devices, episodes)]
    if summary.get("forecast"):
        sections.append(forecast_section(gallery, summary, assessment))
    elif over_time is not None:
        sections.append(over_time)
    sections.append(
        Section(
            "Alarms",
            lines=[scores.alarm_line(summary, "On the test rows")],
            tables=[episodes.table() if episodes else None],
        )
    )
    draw_scores(gallery, summary, assessment)
    sections.append(Section("Scores in detail", tables=[scores.class_table(summary)], drawings=gallery.take()))
    draw_rounds(gallery, devices.summary, results)
    events, own_metrics = summary.get("events") or (), own_metric_table(results.rounds)
    sections.append(Section("Training", lines=events, drawings=gallery.take(), folded=[own_metrics]))
    by_client = client_data_table(devices.summary) if devices.names else None
    sections.append(Section("Data", lines=facts.data_lines(summary), folded=[by_client]))
    if summary.get("audit"):
        sections.append(Section("Leak audit", lines=[facts.audit_line(summary)], tables=[facts.audit_table(summary)]))
    sections += [
        Section("Privacy", lines=facts.privacy_lines(summary)),
        Section("Cost", tables=[facts.cost_table(summary)]),
        Section(
            "Settings", folded=[replace(facts.settings_table(config.but(derived=None).stored()), title="Every setting")]
        ),
    ]
    about = [
        f"Target: {summary['target']}" if summary.get("target") else "",
        counted(len(devices.names), devices.word) * bool(devices.names),
        facts.method_name(config),
        counted(len(results.rounds), "round"),
    ]
    return page_files(
        f"Federated learning on {facts.data_name(config, summary)}",
        " · ".join(filter(None, about)),
        [summary.get("synthetic_notice") or "This is SYNTHETIC data." * synthetic],
        [replace(section, synthetic=synthetic) for section in sections],
    )
