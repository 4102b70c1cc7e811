"""Describes a table and its clients before any training."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .datasets.audit import add_quick_model
from .datasets.dataset import Dataset
from .reports import tables
from .reports.data_figures import draw_clients, draw_features
from .reports.drawing import Gallery
from .reports.page import Section, page_files
from .reports.tables import Table
from .run.setup import prepare
from .run.summary import audit_of, describe_data
from .seeds import generator
from .settings.config import Config
from .store.folder import new_folder, owned, refuse_used, write_files

_MOST_DRAWN_FEATURES = 120


@dataclass
class Inspection:
    summary: dict[str, Any]
    tables: list[Table]
    folder: Path


def _feature_table(data: Dataset) -> Table:
    rows = []
    for name, column in data.features.items():
        distinct = column.nunique()
        if column.dtype == "category":
            kind, figures = "category", ["–"] * 3
        else:
            kind = "boolean" if distinct <= 2 and np.isin(column.dropna().unique(), (0, 1)).all() else "number"
            figures = [tables.number(figure) for figure in (column.min(), column.mean(), column.max())]
        rows.append([name, kind, f"{distinct:,}", f"{column.isna().sum():,}", *figures])
    return Table(
        "features", "Features", ["Feature", "Type", "Distinct", "Missing", "Lowest", "Mean", "Highest"], rows, 2
    )


def inspect(config: Config) -> Inspection:
    """Audit the table that `config` names, and write `report.html` and `inspection.json` to its `out`."""
    if config.out:
        refuse_used(config.out)
    setup = prepare(config.but(quantiles=bool(config.quantiles), window=config.window or 0, personal="none"))
    add_quick_model(audit := audit_of(setup), setup.data, generator(config.seed, "audit"))
    summary: dict[str, Any] = describe_data(setup) | {"audit": asdict(audit), "findings": audit.findings}
    features, clients = _feature_table(setup.data), tables.client_table(summary)
    checks, gallery = tables.audit_table(summary["audit"], summary["kind"]), Gallery(setup.data.synthetic)
    shown = [features]
    if "classes" in summary:
        rows = [
            [label, f"{count:,}", f"{count / len(setup.data.y):.1%}"] for label, count in summary["classes"].items()
        ]
        shown.append(Table("classes", "Classes", ["Class", "Rows", "Share"], rows))

    sections = [Section("Audit", tables.all_clear(audit.findings), audit.findings, [checks])]
    draw_features(gallery, setup.data, _MOST_DRAWN_FEATURES)
    sections.append(Section("Data", tables.data_lines(summary), tables=shown, drawings=gallery.take()))
    draw_clients(gallery, summary)
    sections.append(
        Section(
            f"{len(setup.clients):,} clients ({setup.settings.config.partition})",
            drawings=gallery.take(),
            folded=[clients],
        )
    )
    title = Path(config.data).name if isinstance(config.data, str) else setup.data.task or "The DataFrame"
    files = page_files(title, "Inspected before any training", [summary["synthetic_notice"]], sections)

    folder = config.out or new_folder(f"inspect-{setup.data.task or 'table'}")
    with owned(folder):
        refuse_used(folder)
        write_files(folder, files | {"inspection.json": json.dumps(summary, indent=1).encode()})
    return Inspection(summary, [*shown, clients, checks], folder)
