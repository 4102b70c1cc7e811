"""One look for every figure, and the files that a figure becomes."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .tables import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, VERMILION = "#0072B2", "#D55E00"
COLOURS = (BLUE, VERMILION, "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
GREY = "#8a939f"
_DASHES = ("-", "--", ":", "-.")

_STYLE: Any = {
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.6,
    "axes.formatter.useoffset": False,
    "svg.hashsalt": "flwr-iot",
    # Names and labels stay text, and a dollar sign in one starts no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
}


@dataclass
class Drawing:
    name: str
    caption: str
    wide: bool = False
    svg: bytes = b""
    png: bytes = b""

    @property
    def inline(self) -> str:
        return self.svg[self.svg.index(b"<svg") :].decode()

    def files(self) -> dict[str, bytes]:
        return {f"figures/{self.name}.svg": self.svg, f"figures/{self.name}.png": self.png}


class Gallery:
    """Collects drawings. Each of synthetic data says so, since a figure travels without its page."""

    def __init__(self, synthetic: bool) -> None:
        self.synthetic = synthetic
        self._drawings: list[Drawing] = []

    def take(self) -> list[Drawing]:
        taken, self._drawings = self._drawings, []
        return taken

    @contextmanager
    def figure(self, name: str, caption: str, wide: bool = False, height: float = 3.3) -> Iterator[Any]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
            figure = Figure((10.6 if wide else 5.2, height), dpi=130, layout="constrained")
            yield figure
            if self.synthetic:
                figure.suptitle("synthetic data", x=0.995, ha="right", color=GREY, fontsize=8)
            png, svg = io.BytesIO(), io.BytesIO()
            figure.draw_without_rendering()
            figure.set_layout_engine(None)  # laid out once for both formats
            figure.savefig(png, format="png", pil_kwargs={"compress_level": 1})
            figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        self._drawings.append(Drawing(name, caption, wide, svg.getvalue(), png.getvalue()))


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)]}


def short(text: str, most: int = 28) -> str:
    """Fit a user's text into a figure. matplotlib would hide a legend entry that starts with an underscore."""
    text = re.sub("^_", " _", printable(text))
    return text if len(text) <= most else text[: most - 1] + "…"


def whole_ticks(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
