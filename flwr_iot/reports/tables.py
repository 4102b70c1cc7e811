"""Tables of text, which the terminal, the pages, CSV and LaTeX all show."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ..store.folder import csv_bytes
from ..tasks.metrics import LABELS

_LATEX = str.maketrans({
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "²": r"$^2$",
    "–": "--", "−": "$-$", "\n": " ", "\r": " ",
})  # fmt: skip


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files."""
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1
    """How many columns, from the left, hold words. The rest hold numbers."""
    note: str = ""

    def files(self) -> dict[str, bytes]:
        lines = [" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in [self.header, *self.rows]]
        columns = "".join("l" if index < self.text_columns else "r" for index in range(len(self.header)))
        latex = [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\hline",
            lines[0],
            r"\hline",
            *lines[1:],
            r"\hline",
            "\\end{tabular}\n",
        ]
        return {
            f"tables/{self.name}.csv": csv_bytes([self.header, *self.rows]),
            f"tables/{self.name}.tex": "\n".join(latex).encode(),
        }


def printable(text: str) -> str:
    """Drop the control characters from a user's text."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "", text)


def number(value: float | None, like: float = 0.0) -> str:
    """Write a figure to about three places, or to the places of the larger figure that it is `like`."""
    if value is None or value != value:
        return "–"
    size = max(abs(value), abs(like))
    if size >= 1e7 or 0 < size < 0.0005:
        return f"{value:.1e}"
    return f"{value:,.0f}" if size >= 1000 else f"{value:.3f}" if size < 10 else f"{value:.1f}"


def metric_table(title: str, columns: Mapping[str, Mapping[str, Any]], note: str = "") -> Table:
    names = [name for name in LABELS if name in next(iter(columns.values()))]
    rows = [[LABELS[name], *(number(column[name]) for column in columns.values())] for name in names]
    return Table("scores", title, ["", *columns], rows, note=note)


def score_table(summary: Mapping[str, Any]) -> Table:
    scored = "Global test set" if summary["selected_on"] else "Hold-out"
    columns = {scored: summary["holdout"], "Unseen rows": summary["unseen"], "Baseline": summary["baseline"]}
    note = (
        f"Unseen rows are those whose features stand in no training row. The baseline is {summary['baseline']['name']}."
    )
    table = metric_table("Final scores" + " on SYNTHETIC data" * summary["synthetic"], columns, note)
    total = summary["rows"]["holdout"] or summary["rows"]["global_test"]
    table.rows.append(["Rows", f"{total:,}", f"{summary['unseen']['rows']:,}", f"{total:,}"])
    for label, scores in list(summary.get("per_class", {}).items())[:20]:
        counts = (scores["rows"], summary["unseen"]["classes"][label], scores["rows"])
        table.rows.append(
            [
                f"  of class {label}{' (anomaly)' * (label == summary.get('anomaly'))}",
                *(f"{count:,}" for count in counts),
            ]
        )
    return table


def class_table(summary: Mapping[str, Any]) -> Table:
    rows = [
        [label, *(number(scores[name]) for name in ("precision", "recall", "f1")), f"{scores['rows']:,}"]
        for label, scores in summary["per_class"].items()
    ]
    return Table(
        "classes",
        "Scores by class",
        ["Class", "Precision", "Recall", "F1", "Rows"],
        rows,
        note="The final scores are their macro means.",
    )


def all_clear(findings: list[str]) -> list[str]:
    return [] if findings else ["The audit passed: it found no leak."]


def audit_table(audit: Mapping[str, Any], kind: str) -> Table:
    rows = [["Test rows that also stand in training", f"{audit['seen_share']:.1%}"]]
    if audit["conflicting_share"] is not None:
        rows.append(["Rows with a twin of another label", f"{audit['conflicting_share']:.1%}"])
    rows.append(["Columns that alone predict the target", ", ".join(audit["giveaways"]) or "none"])
    if quick := audit["quick_scores"]:
        name = "R²" if kind == "regression" else "ROC AUC"
        rows.append([f"Quick model's {name}, random split", number(quick["random"])])
        rows.append([f"Quick model's {name}, equal rows kept together", number(quick["grouped"])])
    return Table("audit", "Leak audit", ["Check", "Result"], rows)


def client_table(summary: Mapping[str, Any]) -> Table:
    columns: dict[str, list[str]] = {
        "Client": summary["client_names"],
        "Rows": [f"{rows:,}" for rows in summary["client_rows"]],
    }
    for index, label in enumerate(list(summary.get("classes", ()))[:10]):
        columns[f"Class {label}"] = [f"{counts[index]:,}" for counts in summary["client_classes"]]
    for index, name in enumerate(("Lowest", "Median", "Highest") if "client_targets" in summary else ()):
        columns[name] = [number(values[index]) for values in summary["client_targets"]]
    if "client_scores" in summary:
        columns["MAE" if summary["kind"] == "regression" else "F1"] = list(map(number, summary["client_scores"]))
        columns |= {
            status.capitalize(): list(map(str, counts))
            for status, counts in summary["attendance"].items()
            if any(counts)
        }
    return Table("clients", "Clients", list(columns), list(map(list, zip(*columns.values(), strict=True))))


def data_lines(summary: Mapping[str, Any]) -> list[str]:
    """Say what was read, and what became of every column."""
    rows, target = summary["rows"], f"Target: {summary['target']}, {summary['kind']}."
    if "anomaly" in summary:
        share = summary["classes"][summary["anomaly"]] / rows["total"]
        target += f" The anomaly is {summary['anomaly']!r}, {share:.1%} of the rows."
    elif "classes" in summary:
        target += f" {len(summary['classes'])} classes."
    lines = [
        f"Rows: {rows['total']:,}, of which {rows['train']:,} train, {rows['global_test']:,} are the global test set "
        f"and {rows['holdout']:,} are held out.",
        summary["split_explanation"],
        target,
        f"Features: {', '.join(summary['features'])} ({summary['inputs']:,} inputs).",
    ]
    for reason in dict.fromkeys(summary["left_out"].values()):
        lines.append(
            f"Left out: {', '.join(name for name, why in summary['left_out'].items() if why == reason)} ({reason})."
        )
    return [*lines, *summary["notes"]]


def settings_table(settings: Mapping[str, Any]) -> Table:
    # A page is for showing to others, who have no use for the folders above the file.
    shown = dict(settings) | ({"data": PurePath(settings["data"]).name} if "data" in settings else {})
    return Table("settings", "Settings", ["Setting", "Value"], [[name, str(value)] for name, value in shown.items()], 2)
