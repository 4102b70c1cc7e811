"""One look for every figure, and the files that a figure becomes."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

from .layout import FONT_SIZE, lay_out
from .tables import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, VERMILION = "#0072B2", "#D55E00"
COLOURS = (BLUE, VERMILION, "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
GREY = "#8a939f"
TILTED = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
_DASHES = ("-", "--", ":", "-.")
_NARROW, _WIDE = 5.2, 10.6  # inches
_MOST_POINTS = 3000
_MOST_DOTTED_ROUNDS = 11

_STYLE: Any = {
    "font.size": FONT_SIZE,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # left open, it is found by measuring all that the axes hold
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "axes.axisbelow": True,
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.major.pad": 1,
    "ytick.major.pad": 1,
    "legend.frameon": False,
    "legend.fontsize": FONT_SIZE,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "flwr-iot",
    "svg.image_inline": True,
    # Names and labels stay text, and a dollar sign in one starts no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
}


@dataclass
class Drawing:
    name: str
    caption: str
    wide: bool
    formats: dict[str, bytes]
    """The files' contents, by their suffix."""

    @property
    def inline(self) -> str:
        svg = self.formats["svg"]
        return svg[svg.index(b"<svg") :].decode()

    def files(self) -> dict[str, bytes]:
        return {f"figures/{self.name}.{suffix}": content for suffix, content in self.formats.items()}


class Gallery:
    """Collects drawings. Each of synthetic data says so, since a figure travels without its page."""

    def __init__(self, synthetic: bool, prefix: str = "", pdf: bool = False) -> None:
        self.synthetic, self.prefix = synthetic, prefix
        self._writers = {"svg": _svg, "png": _png} | ({"pdf": _pdf} if pdf else {})
        self._drawings: list[Drawing] = []

    def take(self) -> list[Drawing]:
        taken, self._drawings = self._drawings, []
        return taken

    @contextmanager
    def chart(self, name: str, caption: str, legend_title: str = "") -> Iterator[Any]:
        with self.panels(name, caption, 1, legend_title=legend_title) as (axes,):
            yield axes

    @contextmanager
    def panels(
        self, name: str, caption: str, count: int, most_across: int = 3, height: float = 2.9, legend_title: str = ""
    ) -> Iterator[list[Any]]:
        """Yield the axes of one figure. All that is drawn with a label goes into one legend below them."""
        down = -(-count // most_across)
        across = -(-count // down)
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
            figure = Figure((_WIDE if count > 1 else _NARROW, 0.4 + height * down), dpi=130)
            grid = [figure.add_axes((0, 0, 1 / across, 1 / down)) for _ in range(count)]
            for axes in grid:
                axes.locator_params(
                    nbins=5 if across < 4 else 4, min_n_ticks=3
                )  # ticks are most of what a figure costs
            yield grid
            lay_out(figure, grid, across, legend_title)
            if self.synthetic:
                figure.text(0.995, 0.995, "synthetic data", ha="right", va="top", color=GREY, fontsize=8)
            formats = {suffix: write(figure) for suffix, write in self._writers.items()}
            self._drawings.append(Drawing(self.prefix + name, caption, count > 1, formats))


def _png(figure: Figure) -> bytes:
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    file, pixels = io.BytesIO(), Image.fromarray(np.asarray(canvas.buffer_rgba()))
    pixels.convert("RGB").save(file, "png", compress_level=1, dpi=(figure.dpi, figure.dpi))
    return file.getvalue()


def _svg(figure: Figure) -> bytes:
    canvas: Any = FigureCanvasSVG(figure)
    file, dpi = io.BytesIO(), figure.dpi
    canvas.print_svg(file, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    figure.dpi = dpi  # the SVG canvas leaves its own
    return file.getvalue()


def _pdf(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="pdf", dpi=300, metadata=dict.fromkeys(("CreationDate", "Creator", "Producer")))
    return file.getvalue()


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)]}


def short(text: str, most: int = 28) -> str:
    """Fit a user's text into a figure. matplotlib would hide a legend entry that starts with an underscore."""
    text = re.sub("^_", " _", printable(text))
    return text if len(text) <= most else text[: most - 1] + "…"


def whole_ticks(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def plot_rounds(axes: Any, by_round: Any, **style: Any) -> None:
    """Draw a series whose index is the round."""
    known = by_round.dropna()
    axes.plot(known.index, known.to_numpy(float), marker="o" * (len(known) <= _MOST_DOTTED_ROUNDS), **style)
    axes.set_xlabel("Round")
    whole_ticks(axes.xaxis)


def scatter(axes: Any, x: Any, y: Any) -> None:
    """Draw a cloud of points, as one picture inside the SVG file."""
    size = 3 if len(x) > 300 else 7
    axes.plot(x, y, ".", color=BLUE, alpha=0.45, markersize=size, markeredgewidth=0, rasterized=len(x) > 300)


def thinned(count: int, most: int = _MOST_POINTS) -> NDArray[np.intp]:
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def sample_note(drawn: int, rows: int) -> str:
    """Return what a caption adds when its figure does not show every row."""
    return f" A random sample of {drawn:,} of the {rows:,} rows." if drawn < rows else ""
