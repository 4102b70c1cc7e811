"""Places a figure's panels by the widths of their tick labels. matplotlib's layouts cost as much as the drawing."""

import math
from collections.abc import Iterable
from typing import Any

from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

FONT_SIZE = 9.5
# Lengths are in points.
_LINE, _GAP, _EDGE = 13.0, 7.0, 12.0
_LEGEND_HANDLE = 4 * FONT_SIZE


def _widest(texts: Iterable[str]) -> float:
    font = FontProperties(size=FONT_SIZE)
    longest = sorted(texts, key=len)[-3:]
    return max((text_to_path.get_text_width_height_descent(text, font, False)[0] for text in longest), default=0.0)


def _tick_labels(axis: Any) -> list[str]:
    return list(axis.get_major_formatter().format_ticks(axis.get_majorticklocs()))


def _below(axes: Any) -> float:
    """Return how far the tick labels reach below a panel."""
    tilt = math.radians(axes.xaxis.majorTicks[0].label1.get_rotation())
    return _LINE + (math.sin(tilt) * _widest(_tick_labels(axes.xaxis)) if tilt else 0.0)


def _add_legend(figure: Any, grid: list[Any], width: float, title: str) -> float:
    """Return the height that it takes."""
    entries = {label: handle for axes in grid for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if not entries:
        return 0.0
    entries = ({f"{title}:": Line2D([], [], linestyle="")} if title else {}) | entries
    mean_width = sum(_widest([label]) for label in entries) / len(entries)
    in_one_row = len(entries) * (mean_width + _LEGEND_HANDLE) <= width
    columns = len(entries) if in_one_row else max(1, int(width // (_widest(entries) + _LEGEND_HANDLE)))
    figure.legend(
        entries.values(), entries.keys(), loc="lower center", ncols=columns, borderaxespad=0,
        columnspacing=1.2, handlelength=1.7, handletextpad=0.5,
    )  # fmt: skip
    return -(-len(entries) // columns) * (_LINE + 2) + 2


def lay_out(figure: Any, grid: list[Any], across: int, legend_title: str) -> None:
    width, height = figure.get_size_inches() * 72
    down, legend = -(-len(grid) // across), _add_legend(figure, grid, width, legend_title)
    height += max(0.0, legend - 2 * _LINE)  # a long legend adds to the figure, and takes nothing from the panels
    figure.set_size_inches(width / 72, height / 72)
    beside = [_widest(_tick_labels(axes.yaxis)) + _GAP for axes in grid]
    below = [_below(axes) + _GAP for axes in grid]
    top = _LINE + _GAP if any(axes.get_title() for axes in grid) else _GAP * (down > 1)
    cell_width, cell_height = width / across, (height - legend - _LINE) / down
    for index, axes in enumerate(grid):
        row, column = divmod(index, across)
        left = max(beside[column::across]) + _LINE
        bottom = max(below[row * across : (row + 1) * across]) + _LINE + 2
        wide, high = cell_width - left - _EDGE, cell_height - bottom - top
        x, y = column * cell_width + left, legend + (down - 1 - row) * cell_height + bottom
        axes.set_position((x / width, y / height, wide / width, high / height))
        axes.xaxis.set_label_coords(0.5, -below[index] / high)
        axes.yaxis.set_label_coords(-beside[index] / wide, 0.5)
