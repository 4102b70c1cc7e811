"""Figures of a table and of its clients."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.dataset import Dataset
from .drawing import BLUE, COLOURS, GREY, Gallery, line_style, short, whole_ticks

MOST_FEATURES = 12
_MOST_POINTS = 3000
_MOST_NAMED_CLIENTS = 12
_MOST_BARS = 60
_MOST_BANDS = 100
_MOST_CLASSES = len(COLOURS)


def thinned(count: int, most: int = _MOST_POINTS) -> NDArray[np.intp]:
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def per_client(axes: Any, summary: Mapping[str, Any], top: Any, bottom: Any = 0, rank: Any = None, **style: Any) -> Any:
    """Draw a bar for each client, and return their order. Many are sorted by `rank`, and merged into bands."""
    names = summary["client_names"]
    top, bottom = np.broadcast_arrays(np.asarray(top, float), np.asarray(bottom, float))
    axes.grid(axis="x", visible=False)
    if len(names) <= _MOST_BARS:
        axes.bar(np.arange(len(names)), top - bottom, bottom=bottom, **style)
        client_axis(axes.xaxis, names)
        return np.arange(len(names))
    order = np.argsort(-(top if rank is None else rank), kind="stable")
    bands = np.array_split(order, min(len(names), _MOST_BANDS))
    top, bottom = (np.nan_to_num([np.nanmean(ends[band]) for band in bands]) for ends in (top, bottom))
    axes.stairs(top, np.cumsum([0, *map(len, bands)]) - 0.5, baseline=bottom, fill=True, **style)
    axes.set_xlabel("Clients, sorted")
    return order


def client_axis(axis: Any, names: list[str]) -> None:
    axis.set_label_text("Client")
    if len(names) > _MOST_NAMED_CLIENTS:
        whole_ticks(axis)
        return
    tilted = axis.axis_name == "x" and sum(map(len, names)) > 36
    axis.set_ticks(
        range(len(names)), [short(name, 18) for name in names], **({"rotation": 30, "ha": "right"} if tilted else {})
    )


def _commonest_classes(counts: NDArray[Any]) -> NDArray[np.intp]:
    return np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLASSES])


def draw_clients(gallery: Gallery, summary: Mapping[str, Any]) -> None:
    if "classes" not in summary:
        with gallery.figure("client-rows", "Each client's training rows.") as figure:
            per_client(axes := figure.subplots(), summary, summary["client_rows"], color=BLUE)
            axes.set_ylabel("Rows")
        with gallery.figure("client-targets", "The range of each client's target, with its median.") as figure:
            low, median, high = np.array(summary["client_targets"], float).T
            order = per_client(axes := figure.subplots(), summary, high, low, median, color=BLUE, alpha=0.35)
            axes.plot(median[order], "o" if len(median) <= _MOST_BARS else "-", color=BLUE, markersize=5)
            axes.set_ylabel(short(summary["target"]))
        return
    counts, labels = np.array(summary["client_classes"], float), list(summary["classes"])
    shown = _commonest_classes(counts.sum(axis=0))
    layers = [
        (short(labels[label], 16), counts[:, label], colour) for label, colour in zip(shown, COLOURS, strict=False)
    ]
    if len(shown) < len(labels):
        layers.append(("others", counts.sum(axis=1) - counts[:, shown].sum(axis=1), GREY))
    views = (
        ("client-rows", "Each client's training rows, by class.", "Rows", 1),
        ("client-classes", "Each client's classes, as shares of its rows.", "Share", np.maximum(counts.sum(axis=1), 1)),
    )
    for name, caption, unit, whole in views:
        with gallery.figure(name, caption) as figure:
            axes, bottom = figure.subplots(), np.zeros(len(counts))
            rank = counts.sum(axis=1) if unit == "Rows" else counts[:, counts.sum(axis=0).argmax()] / whole
            for label, rows, colour in layers:
                per_client(axes, summary, bottom + rows / whole, bottom, rank, color=colour, label=label)
                bottom = bottom + rows / whole
            axes.set_ylabel(unit)
            figure.legend(loc="outside right center", title=short(summary["target"], 16))


def _density(axes: Any, values: NDArray[Any], span: tuple[float, float], **style: Any) -> None:
    """Draw a Gaussian kernel density estimate with Scott's bandwidth, computed on a fine histogram."""
    from scipy.ndimage import gaussian_filter1d

    values = values[(span[0] <= values) & (values <= span[1])]
    if len(values):
        heights, edges = np.histogram(values, 200, span, density=True)
        smooth = gaussian_filter1d(heights, max(1.0, values.std() * len(values) ** -0.2 / (edges[1] - edges[0])))
        axes.plot((edges[1:] + edges[:-1]) / 2, smooth, **style)


def draw_features(gallery: Gallery, data: Dataset, most: int | None = MOST_FEATURES) -> None:
    """The paper's density by class, or the poster's target against each feature, twelve features to a figure."""
    rows = thinned(len(data.y), 100_000 if data.target.classes else _MOST_POINTS)
    names, y = list(data.features)[:most], data.y[rows]
    caption = "Each feature's density, by class." if data.target.classes else "The target against each feature."
    if len(names) < data.features.shape[1]:
        caption += f" The first {len(names)} of {data.features.shape[1]} features."
    for first in range(0, len(names), MOST_FEATURES):
        page = names[first : first + MOST_FEATURES]
        panels = len(page) + (not data.target.classes and not first)
        across = min(4, panels) if panels != 13 else 5
        down = -(-panels // across)
        with gallery.figure(
            f"features-{first // MOST_FEATURES + 1}", caption, wide=panels > 1, height=0.6 + 2.3 * down
        ) as figure:
            grid = [figure.add_subplot(down, across, index + 1) for index in range(panels)]
            if panels > len(page):
                grid[-1].hist(y, 40, color=GREY)
                grid[-1].set(xlabel=short(data.target.name), ylabel="Rows")
            for name, axes in zip(page, grid, strict=False):
                _draw_feature(axes, data, data.features[name].iloc[rows], y)
                axes.set_xlabel(short(name))
            if data.target.classes:
                entries = dict(zip(*grid[0].get_legend_handles_labels()[::-1], strict=True))
                figure.legend(
                    entries.values(), entries.keys(), loc="outside right center", title=short(data.target.name, 16)
                )


def _draw_feature(axes: Any, data: Dataset, column: Any, y: NDArray[Any]) -> None:
    if column.dtype == "category" or column.nunique() <= 4:
        levels = column.value_counts().index[:8].sort_values()
        values = np.where((places := levels.get_indexer(column)) < 0, np.nan, places)
        axes.set_xticks(
            range(len(levels)), [short(str(level), 10) for level in levels], rotation=30 * (len(levels) > 3)
        )
    else:
        levels, values = None, column.to_numpy()
        axes.locator_params(axis="x", nbins=4)
    if not data.target.classes:
        axes.plot(values, y, ".", color=BLUE, alpha=0.35, markersize=3, markeredgewidth=0, rasterized=True)
        axes.set_ylabel(short(data.target.name, 20))
        return
    shown = _commonest_classes(np.bincount(y, minlength=len(data.target.classes)))
    for index, label in enumerate(shown):
        own, name = values[(y == label) & ~np.isnan(values)], short(data.target.classes[label], 16)
        if levels is None:
            _density(axes, own, (np.nanmin(values), np.nanmax(values)), label=name, **line_style(index))
        else:
            shares, width = np.bincount(own.astype(int), minlength=len(levels)) / max(1, len(own)), 0.8 / len(shown)
            axes.bar(
                np.arange(len(levels)) - 0.4 + (index + 0.5) * width, shares, width, label=name, color=COLOURS[index]
            )
    axes.set_ylim(bottom=0)
    axes.set(ylabel="Share of the class") if levels is not None else axes.set(ylabel="Density", yticks=[])
