"""What a run's summary says of its result, in the words and tables that the terminal and the page share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..datasets.split import SHUFFLED
from ..tasks.metrics import LABELS, signed
from .tables import TextTable, counted, duration, number, numbers

Summary = Mapping[str, Any]
"""A deployment's lacks all that needs the devices' rows, so any key but `headline` may be missing."""

_FEW_SEEN = 0.05
_NEW_DEVICES = ("client", "given")
_RIVALS = {"label_free_detector": "label-free detector", "best_column": "copy of a column"}
MEANINGS = {
    "f1": "F1 runs from 0 to 1. It is high only if the model finds most of the true cases and raises few false ones.",
    "mae": "MAE is how far a prediction is from the true value on average, in the target's own units. 0 is perfect.",
}


class Verdict(NamedTuple):
    text: str
    detail: str
    name: str
    """The summary's word for it, if it has one."""
    meaning: str = ""
    """Of the score that it quotes, for a reader who has not met it."""


def client_word(summary: Summary) -> str:
    """Clients that are only numbered were made by a partition, and are no devices."""
    return "client" if all(name == str(at) for at, name in enumerate(summary.get("client_names", ()))) else "device"


def has_scores(summary: Summary) -> bool:
    return any(value is not None for value in (summary.get("holdout") or {}).values())


def alarms_of(summary: Summary) -> Mapping[str, Any]:
    """Among shuffled test rows there are no incidents and no episodes, only single rows."""
    alarms = summary.get("alarms") or {}
    return {"false_alarm_rate": alarms.get("false_alarm_rate")} if summary.get("split") in SHUFFLED else alarms


def verdict_of(summary: Summary) -> Verdict:
    verdict, headline = _plain_verdict(summary), summary["headline"]
    if has_scores(summary):
        verdict = verdict._replace(meaning=MEANINGS.get(headline, ""))
    doubted = has_scores(summary) and (summary.get("audit") or {}).get("findings")
    doubt = "The leak audit found reason to doubt these scores, so read its warnings."
    return verdict._replace(detail=f"{verdict.detail} {doubt}".strip()) if doubted else verdict


def _plain_verdict(summary: Summary) -> Verdict:
    if text := summary.get("verdict_text"):
        return Verdict(text, summary.get("verdict_devices") or "", summary.get("verdict") or "")
    name, baseline = summary["headline"], summary.get("baseline") or {}
    if not has_scores(summary):
        return Verdict("No test row has a label, so this run claims no accuracy.", "", "")
    if summary.get("alarms") and summary["holdout"].get("recall") is None:
        return Verdict("The test rows hold no anomaly, so they only show how often the model alarms wrongly.", "", "")
    text = f"The model has {LABELS[name]} {number(summary['holdout'].get(name))} on the test rows"
    if baseline.get(name) is not None:
        text += f", where the trivial baseline has {number(baseline[name])}"
    if summary.get("kept_alone"):
        return Verdict(f"{text}.", "Each device trained its model alone.", "")
    alone = not summary.get("comparison") and len(summary.get("client_names", ())) > 1
    return Verdict(f"{text}.", "It was not compared with training alone." * alone, "")


def _test_rows(summary: Summary) -> int:
    rows = summary.get("rows") or {}
    return int(rows.get("holdout") or rows.get("global_test") or 0)


def many_were_seen(summary: Summary) -> bool:
    """Tell whether so many test rows also stand in training that the others deserve scores of their own."""
    unseen = (summary.get("unseen") or {}).get("rows")
    return unseen is not None and bool(unseen < (1 - _FEW_SEEN) * _test_rows(summary))


def about_test_rows(summary: Summary) -> str:
    amount = ""
    if total := _test_rows(summary):
        anomalous = (summary.get("per_class") or {}).get(summary.get("anomaly"), {}).get("rows")
        amount = f"The model was tested on {counted(total, 'row')}" + (
            f", {anomalous:,} of them anomalous." if anomalous else "."
        )
    return f"{summary.get('split_explanation') or ''} {amount}".strip()


def which_way(metric: str) -> str:
    return f"A {'lower' if signed(metric, 1) < 0 else 'higher'} {LABELS[metric]} is better."


def comparison_table(summary: Summary) -> TextTable | None:
    """Set the model beside each way of going alone, pooling and the trivial baseline, as far as the run has those."""
    if not has_scores(summary):
        return None
    compared, rivals, baseline = (summary.get(key) or {} for key in ("comparison", "rivals", "baseline"))
    headline, word = summary["headline"], client_word(summary)
    first = "Federated" if len(summary.get("client_names", ())) != 1 else "One client"
    rows = {f"Each {word}'s own model" if summary.get("kept_alone") else first: summary["holdout"]}
    if many_were_seen(summary):
        rows[f"  on {counted(summary['unseen']['rows'], 'unseen row')}"] = summary["unseen"]
    rows[f"The {'private ' * bool(summary.get('privacy'))}global model by itself"] = summary.get("global_model")
    rows[f"Each {word} alone"] = compared.get("alone")
    if compared:
        rows |= {f"  alone: {_RIVALS.get(name, name.replace('_', ' '))}": scores for name, scores in rivals.items()}
    rows |= {"All rows pooled": compared.get("pooled"), f"Baseline: {baseline.get('name')}": baseline}
    if not compared and "constant" in rivals and rivals["constant"][headline] != baseline.get(headline):
        rows["Baseline: each device's best constant"] = rivals["constant"]
    rows = {label: row for label, row in rows.items() if row}
    notes = {
        which_way(headline): True,
        "No rows were held out, so these scores are from the validation set.": summary.get("selected_on"),
        "Unseen rows are the test rows that are not copies of a training row.": many_were_seen(summary),
        "Alone uses whichever of the models under it did best on the validation rows.": compared and rivals,
        "Its ROC AUC and average precision are means over the devices.": compared and rivals and "roc_auc" in baseline,
        "Pooled is one model that was trained on all rows in one place.": compared.get("pooled"),
        "A new device has no rows to train on alone, so it borrows another device's model.": compared
        and summary.get("split") in _NEW_DEVICES,
    }
    names = sorted((name for name in LABELS if name in summary["holdout"]), key=lambda name: name != headline)
    columns = {LABELS[name]: numbers([row.get(name) for row in rows.values()]) for name in names}
    title = "Scores" + " on SYNTHETIC data" * bool(summary.get("synthetic"))
    note = " ".join(note for note, applies in notes.items() if applies)
    lengths = [row.get(headline) or 0.0 for row in rows.values()]
    table = TextTable.of("scores", title, {"Model": list(rows)} | columns, note=note)
    return replace(table, bars=[length / (max(lengths) or 1) for length in lengths])


def class_table(summary: Summary) -> TextTable | None:
    if not summary.get("per_class") or "anomaly" in summary:
        return None
    names = ("precision", "recall", "f1")
    rows = [
        [label, *(number(scores[name]) for name in names), f"{scores['rows']:,}"]
        for label, scores in summary["per_class"].items()
    ]
    header = ["Class", *(LABELS[name] for name in names), "Rows"]
    return TextTable(
        "classes", "Scores by class", header, rows, note="The overall scores are the unweighted means of these."
    )


def alarm_line(summary: Summary, opening: str = "Alarms") -> str:
    alarms, parts = alarms_of(summary), []
    if alarms.get("incidents"):
        seconds, rows = alarms.get("median_delay_seconds"), alarms.get("median_delay_rows")
        delay = duration(seconds) if seconds is not None else "" if rows is None else counted(round(rows), "row")
        caught = f"{alarms.get('caught', 0):,} of {counted(alarms['incidents'], 'incident')} caught"
        parts.append(caught + f", with a median delay of {delay}" * bool(delay))
    false = alarms.get("false_alarms")
    if (count := alarms.get("episodes") if false is None else false) is not None:
        days = alarms.get("device_days")
        daily = f", or {round(count / days, 2):,.4g} per device per day" if days and count else ""
        parts.append(counted(count, "episode" if false is None else "false episode") + daily)
    if (rate := alarms.get("false_alarm_rate")) is not None:
        parts.append(f"{rate:.1%} of the normal rows alarm")
    return f"{opening}: {'; '.join(parts)}." if parts else ""


def interval_line(summary: Summary) -> str:
    sentences, forecast = [], summary.get("forecast") or {}
    if forecast:
        step, cycle, dated = forecast["step"], forecast["cycle"], forecast["dated"]
        each = "one row" if step is None else duration(step) if dated else f"{step:g}"
        found = f"a cycle of {counted(cycle, 'step')}" if cycle else "no cycle"
        sentences.append(
            f"A forecast has {counted(forecast['horizon'], 'step')} of {each}, and the target has {found}."
        )
    if intervals := summary.get("intervals"):
        sentences.append(
            f"The {intervals['level']:.0%} intervals contain {intervals['coverage']:.0%} of the test values."
        )
    if (bias := forecast.get("bias")) is not None:
        sentences.append(f"On average a forecast is {number(abs(bias))} too {'high' if bias > 0 else 'low'}.")
    return " ".join(sentences)
