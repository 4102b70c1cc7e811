"""Figures of a table and of its clients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.dataset import Dataset
from .drawing import BLUE, COLOURS, GREY, TILTED, Gallery, line_style, sample_note, scatter, short, thinned, whole_ticks
from .scores import Summary, client_word

MOST_FEATURES = 12
_MOST_NAMED_CLIENTS = 12
_MOST_BANDS = 100
_MOST_CLASSES = len(COLOURS)


def per_client(axes: Any, summary: Summary, top: Any, bottom: Any = 0, rank: Any = None, **style: Any) -> Any:
    """Draw a bar for each client, and return their order. Many are sorted by `rank`, and merged into bands."""
    top, bottom = np.broadcast_arrays(np.asarray(top, float), np.asarray(bottom, float))
    axes.grid(axis="x", visible=False)
    if len(top) <= _MOST_NAMED_CLIENTS:
        axes.bar(np.arange(len(top)), top - bottom, bottom=bottom, **style)
        client_axis(axes.xaxis, summary)
        return np.arange(len(top))
    order = np.argsort(-(top if rank is None else rank), kind="stable")
    order = order[~np.isnan(top[order])]
    bands = np.array_split(order, min(len(order), _MOST_BANDS))
    top, bottom = (np.array([ends[band].mean() for band in bands]) for ends in (top, bottom))
    axes.stairs(top, np.cumsum([0, *map(len, bands)]), baseline=bottom, fill=True, **style)
    axes.set_xlabel(f"{client_word(summary).capitalize()}s, sorted")
    whole_ticks(axes.xaxis)
    return order


def client_axis(axis: Any, summary: Summary) -> None:
    names = summary.get("client_names", ())
    if not 0 < len(names) <= _MOST_NAMED_CLIENTS:
        axis.set_label_text("Client number")
        whole_ticks(axis)
        return
    axis.set_label_text(client_word(summary).capitalize())
    tilted = axis.axis_name == "x" and max(map(len, names)) * len(names) > 44
    style = TILTED if tilted else {}
    axis.set_ticks(range(len(names)), [short(name, 14) for name in names], **style)


def _commonest_classes(counts: NDArray[Any]) -> NDArray[np.intp]:
    return np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLASSES])


def _class_bars(axes: Any, summary: Summary, counts: NDArray[Any], rank: NDArray[Any]) -> None:
    labels, shown = list(summary["classes"]), _commonest_classes(counts.sum(axis=0))
    layers = [(short(labels[each], 16), counts[:, each], colour) for each, colour in zip(shown, COLOURS, strict=False)]
    if len(shown) < len(labels):
        layers.append(("others", counts.sum(axis=1) - counts[:, shown].sum(axis=1), GREY))
    bottom = np.zeros(len(counts))
    for label, rows, colour in layers:
        per_client(axes, summary, bottom + rows, bottom, rank, color=colour, label=label)
        bottom = bottom + rows


def _class_counts(summary: Summary) -> NDArray[Any] | None:
    known = summary.get("classes") and summary.get("client_classes")
    return np.array(summary["client_classes"], float) if known else None


def draw_client_rows(gallery: Gallery, summary: Summary) -> None:
    counts = _class_counts(summary)
    caption = f"Each {client_word(summary)}'s training rows{', by class' * (counts is not None)}."
    with gallery.chart("client-rows", caption, short(summary.get("target") or "", 16)) as axes:
        if counts is None:
            per_client(axes, summary, summary["client_rows"], color=BLUE)
        else:
            rows = counts.sum(axis=1)
            _class_bars(axes, summary, counts, rows + counts[:, 0] / (1 + rows))  # equal clients go by their classes
        axes.set_ylabel("Rows")


def draw_client_targets(gallery: Gallery, summary: Summary) -> None:
    word, target = client_word(summary), summary.get("target") or ""
    if (counts := _class_counts(summary)) is not None:
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        with gallery.chart("client-classes", f"Each {word}'s classes, as shares of its rows.", short(target)) as axes:
            _class_bars(axes, summary, shares, shares[:, counts.sum(axis=0).argmax()])
            axes.set_ylabel("Share")
    elif summary.get("client_targets"):
        with gallery.chart("client-targets", f"The range of each {word}'s target, with its median.") as axes:
            low, median, high = np.array(summary["client_targets"], float).T
            order = per_client(axes, summary, high, low, median, color=BLUE, alpha=0.35)
            named = len(median) <= _MOST_NAMED_CLIENTS
            axes.plot(np.arange(len(order)) + 0.5 * (not named), median[order], "o" if named else "-", color=BLUE)
            axes.set_ylabel(short(target))


def _density(axes: Any, values: NDArray[Any], span: tuple[float, float], **style: Any) -> None:
    """Draw a Gaussian kernel density estimate with Scott's bandwidth, computed on a fine histogram."""
    if not len(values):
        return
    places = (values - span[0]) / (span[1] - span[0])  # on a high level, the readings' own bins could have no width
    heights, edges = np.histogram(places, 200, (0, 1), density=True)
    centres, bandwidth = (edges[1:] + edges[:-1]) / 2, max(edges[1], places.std() * len(places) ** -0.2)
    kernel = np.exp(-0.5 * ((centres[:, None] - centres) / bandwidth) ** 2)
    axes.plot(span[0] + centres * (span[1] - span[0]), kernel @ heights / kernel.sum(axis=1), **style)


def draw_features(gallery: Gallery, data: Dataset, most: int = MOST_FEATURES) -> None:
    """The paper's density by class, or the poster's target against each feature, twelve features to a figure."""
    labelled = np.flatnonzero(~np.isnan(data.y))
    target = data.target if len(labelled) else None
    rows = labelled if target else np.arange(len(data.y))
    all_rows = rows
    if quantity := short(target.name, 20) if target and not target.classes else None:
        rows, groups, caption = rows[thinned(len(rows))], [], "The target against each feature."
    else:
        rows, caption = rows[thinned(len(rows), 100_000)], f"Each feature's density{', by class' * bool(target)}."
        groups = [("", np.ones(len(rows), bool))]
        if target:
            shown = _commonest_classes(np.bincount(data.y[rows].astype(np.intp), None, len(target.classes)))
            groups = [(short(target.classes[label], 16), data.y[rows] == label) for label in shown]
    caption += sample_note(len(rows), len(all_rows))
    names = list(data.features)[:most]
    if len(names) < data.features.shape[1]:
        caption += f" The first {len(names)} of {data.features.shape[1]} features."
    for first in range(0, len(names), MOST_FEATURES):
        page = names[first : first + MOST_FEATURES]
        count, name = len(page) + bool(quantity and not first), f"features-{first // MOST_FEATURES + 1}"
        with gallery.panels(name, caption, count, 4, 2.3, short(target.name) if target else "") as grid:
            if count > len(page):
                grid[-1].stairs(*np.histogram(data.y[all_rows], 40), fill=True, color=GREY)
                grid[-1].set(xlabel=quantity, ylabel="All rows")
            for feature, axes in zip(page, grid, strict=False):
                values, levels = _on_axis(axes, data.features[feature].iloc[rows], feature)
                if quantity:
                    scatter(axes, values, data.y[rows])
                    axes.set_ylabel(quantity)
                else:
                    _distributions(axes, values, levels, groups)


def _on_axis(axes: Any, column: Any, name: str) -> tuple[NDArray[Any], int]:
    """Return where each reading lies, and for a column of words or few values how many of them are shown."""
    axes.set_xlabel(short(name, 24))
    if column.dtype != "category" and column.nunique() > 4:
        axes.locator_params(axis="x", nbins=3)
        return column.to_numpy(), 0
    levels = column.value_counts().index[:8].sort_values()
    labels = [short(str(level), 10) for level in levels]
    style = TILTED if sum(map(len, labels)) > 16 else {}
    axes.set_xticks(range(len(levels)), labels, **style)
    return np.where((places := levels.get_indexer(column)) < 0, np.nan, places), max(1, len(levels))


def _distributions(axes: Any, values: NDArray[Any], levels: int, groups: list[tuple[str, NDArray[Any]]]) -> None:
    for index, (label, members) in enumerate(groups):
        own = values[members & ~np.isnan(values)]
        if levels:
            shares, width = np.bincount(own.astype(int), None, levels) / max(1, len(own)), 0.8 / len(groups)
            axes.bar(np.arange(levels) - 0.4 + (index + 0.5) * width, shares, width, label=label, color=COLOURS[index])
        else:
            _density(axes, own, (np.nanmin(values), np.nanmax(values)), label=label, **line_style(index))
    axes.set_ylim(bottom=0)
    axes.set(**({"ylabel": "Share"} if levels else {"ylabel": "Density", "yticks": []}))
