"""Describes a table and its clients before any training."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .datasets.audit import add_quick_model, audit
from .datasets.dataset import Dataset
from .evaluation.sample import sample_of, setting_of
from .evaluation.summary import describe_clients, describe_plan
from .reports import facts
from .reports.data_figures import draw_client_rows, draw_client_targets, draw_features
from .reports.devices import client_data_table
from .reports.drawing import Gallery
from .reports.page import Section, page_files
from .reports.scores import Summary, client_word
from .reports.tables import NO_FIGURE, TextTable, counted, number
from .seeds import generator
from .server.setup import Setup, prepare
from .server.table import read
from .settings.config import Config
from .store.folder import new_folder, owned, refuse_used, write_files

_MOST_DRAWN_FEATURES = 120


@dataclass
class Inspection:
    summary: dict[str, Any]
    tables: list[TextTable]
    folder: Path


def _feature_table(data: Dataset) -> TextTable:
    rows = []
    for name, column in data.features.items():
        distinct = column.nunique()
        if column.dtype == "category":
            kind, figures = "category", [NO_FIGURE] * 3
        else:
            kind = "boolean" if distinct <= 2 and np.isin(column.dropna().unique(), (0, 1)).all() else "number"
            figures = [number(figure) for figure in (column.min(), column.mean(), column.max())]
        rows.append([name, kind, f"{distinct:,}", f"{column.isna().sum():,}", *figures])
    return TextTable(
        "features", "Features", ["Feature", "Type", "Distinct", "Missing", "Lowest", "Mean", "Highest"], rows, 2
    )


def _class_table(summary: Summary) -> TextTable:
    classes = summary.get("classes", {})
    labelled = max(1, sum(classes.values()))
    rows = [[label, f"{count:,}", f"{count / labelled:.1%}"] for label, count in classes.items()]
    return TextTable("classes", "Classes", ["Class", "Rows", "Share"], rows)


def _prepared(config: Config) -> Setup:
    """Make none of the choices that need training. A table with no target is seen as --unsupervised would see it."""
    untargeted = config.data is not None and not (config.target or config.label_from_file or config.autoencoder)
    loaded = read(config.but(unsupervised=True) if untargeted else config)
    config = config.but(unsupervised=True) if loaded.head.target is None else config
    return prepare(config.but(quantiles=bool(config.quantiles), window=config.window or 0, personal="none"), loaded)


def inspect(config: Config) -> Inspection:
    """Audit the table that `config` names, and write `report.html` and `inspection.json` to its `out`."""
    if config.out:
        refuse_used(config.out)
    setup = _prepared(config)
    data, streams, splits, _ = sample_of(setup, np.inf)
    add_quick_model(audited := audit(data, streams, splits, setting_of(setup)), data, generator(config.seed, "audit"))
    summary: dict[str, Any] = {**describe_plan(setup), **describe_clients(setup)}
    summary |= {"audit": asdict(audited), "findings": audited.findings}
    shown, clients = [_feature_table(data), _class_table(summary)], client_data_table(summary)
    checks, gallery = facts.audit_table(summary), Gallery(data.synthetic)

    lines = [facts.audit_line(summary), summary["split_explanation"]]
    sections = [Section(checks.title, lines=lines, tables=[checks], warnings=audited.findings)]
    draw_features(gallery, data, _MOST_DRAWN_FEATURES)
    sections.append(Section("Data", lines=facts.data_lines(summary), tables=shown, drawings=gallery.take()))
    draw_client_rows(gallery, summary)
    draw_client_targets(gallery, summary)
    title = f"{counted(len(setup.names), client_word(summary))} ({setup.settings.config.partition})"
    sections.append(Section(title, drawings=gallery.take(), folded=[clients]))
    files = page_files(
        f"A look at {facts.data_name(config, summary)}",
        "Inspected before any training",
        [summary["synthetic_notice"]],
        [replace(section, synthetic=data.synthetic) for section in sections],
    )

    folder = config.out or new_folder(f"inspect-{data.task or 'table'}")
    with owned(folder):
        refuse_used(folder)
        write_files(folder, files | {"inspection.json": json.dumps(summary, indent=1).encode()})
    return Inspection(summary, [table for table in (*shown, clients, checks) if table and table.rows], folder)
