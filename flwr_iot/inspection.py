"""Describes a table and its clients before any training."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .datasets.audit import add_quick_model
from .datasets.dataset import Dataset
from .reports import facts
from .reports.data_figures import draw_client_rows, draw_client_targets, draw_features
from .reports.devices import client_data_table
from .reports.drawing import Gallery
from .reports.page import Section, page_files
from .reports.scores import Summary, client_word
from .reports.tables import NO_FIGURE, TextTable, counted, number
from .run.setup import Setup, prepare
from .run.summary import audit_of, describe_data
from .run.table import read
from .seeds import generator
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
    config = config.but(unsupervised=True) if loaded.data.target is None else config
    return prepare(config.but(quantiles=bool(config.quantiles), window=config.window or 0, personal="none"), loaded)


def inspect(config: Config) -> Inspection:
    """Audit the table that `config` names, and write `report.html` and `inspection.json` to its `out`."""
    if config.out:
        refuse_used(config.out)
    setup = _prepared(config)
    add_quick_model(audit := audit_of(setup), setup.data, generator(config.seed, "audit"))
    summary: dict[str, Any] = describe_data(setup) | {"audit": asdict(audit), "findings": audit.findings}
    shown, clients = [_feature_table(setup.data), _class_table(summary)], client_data_table(summary)
    checks, gallery = facts.audit_table(summary), Gallery(setup.data.synthetic)

    lines = [facts.audit_line(summary), summary["split_explanation"]]
    sections = [Section(checks.title, lines=lines, tables=[checks], warnings=audit.findings)]
    draw_features(gallery, setup.data, _MOST_DRAWN_FEATURES)
    sections.append(Section("Data", lines=facts.data_lines(summary), tables=shown, drawings=gallery.take()))
    draw_client_rows(gallery, summary)
    draw_client_targets(gallery, summary)
    title = f"{counted(len(setup.clients), client_word(summary))} ({setup.settings.config.partition})"
    sections.append(Section(title, drawings=gallery.take(), folded=[clients]))
    files = page_files(
        f"A look at {facts.data_name(config, summary)}",
        "Inspected before any training",
        [summary["synthetic_notice"]],
        [replace(section, synthetic=setup.data.synthetic) for section in sections],
    )

    folder = config.out or new_folder(f"inspect-{setup.data.task or 'table'}")
    with owned(folder):
        refuse_used(folder)
        write_files(folder, files | {"inspection.json": json.dumps(summary, indent=1).encode()})
    return Inspection(summary, [table for table in (*shown, clients, checks) if table and table.rows], folder)
