"""The pieces of a C header: numbers and users' text as C99 constants, tables of them, and code with its needs."""

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..tasks import Units

if TYPE_CHECKING:  # a node that only trains loads no library for tables
    from ..datasets.dataset import Column
    from ..datasets.encode import Bins, Categories, Standard

CELL_BYTES = 4  # of a float, an int and a pointer, on a 32-bit processor

_LARGEST, _SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_HARMLESS = frozenset((string.ascii_letters + string.digits + " !#%&'()+,-./:;<=>[]^_{|}~").encode())
_LONGEST_STRING = 4095  # that C99 obliges a compiler to take
_LINE = 116


def real(value: float) -> str:
    """Return the nearest finite float."""
    return f"{np.float32(min(max(value, -_LARGEST), _LARGEST))!s}f"


def divisor(value: float) -> str:
    return real(max(value, _SMALLEST))


def pair(value: float) -> str:
    """Return a `model_pair`: the nearest float, and what that leaves over."""
    high = float(np.float32(min(max(value, -_LARGEST), _LARGEST)))
    return f"{{{real(high)}, {real(value - high)}}}"


def text(value: str) -> str:
    """Return a string in UTF-8. Octal escapes end after three digits, and can form no trigraph or comment."""
    encoded = value.encode(errors="replace")
    if len(encoded) > _LONGEST_STRING:
        return "(const char[]){" + "".join(f"'\\{byte:03o}', " for byte in encoded) + "0}"
    return '"' + "".join(chr(byte) if byte in _HARMLESS else f"\\{byte:03o}" for byte in encoded) + '"'


def listed(items: Iterable[object]) -> str:
    """Return an array's initialiser, in lines that break only between items."""
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(str(item)) > _LINE - 2:
            lines.append("")
        lines[-1] += f" {item},"
    return "{\n" + "".join(f"   {line}\n" for line in lines) + "}"


@dataclass(frozen=True)
class CArray:
    """The initialisers of one array. C has no empty array, so a template leaves out the code for an empty one."""

    rows: list[str]
    size: int
    """In bytes."""

    def __len__(self) -> int:
        return len(self.rows)


def floats(values: Iterable[float]) -> CArray:
    rows = list(map(real, values))
    return CArray(rows, CELL_BYTES * len(rows))


def records(rows: Sequence[tuple[Any, ...]], cells: int) -> CArray:
    return CArray([f"{{{', '.join(map(str, row))}}}" for row in rows], CELL_BYTES * cells * len(rows))


def texts(words: Sequence[str]) -> CArray:
    padded = sum(len(each.encode(errors="replace")) // CELL_BYTES + 1 for each in words)
    return CArray([*map(text, words), "0"], CELL_BYTES * (len(words) + 1 + padded))


@dataclass(frozen=True)
class FeatureSource:
    """Where a feature comes from, and where its inputs go."""

    feature: "Standard | Bins | Categories"
    column: "Column"
    reading: int
    """Its place among the table's features, which is not its place in the encoder."""
    first_input: int
    units: Units
    """The device's own scale, which comes before the encoding."""

    def raw(self, value: float) -> str:
        """Undo the device's scale here, in doubles, so that the device subtracts only once from a large reading."""
        return pair(self.units.centre + self.units.spread * value)


def rendered(template: str, folder: Path | None = None, **values: Any) -> str:
    """Fill a Jinja template in, which may import those in `folder`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder or []),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"real": real, "pair": pair, "listed": listed}
    return environment.from_string(template).render(values)


@dataclass(frozen=True)
class CForm:
    """Some C, with the most bytes that it needs on a Cortex-M4."""

    text: str = ""
    flash: int = 0
    stack: int = 0

    def followed_by(self, template: str, flash: int = 0, stack: int = 0, **values: Any) -> "CForm":
        """`flash` is for the template's code. The tables among `values` count by themselves."""
        flash += sum(value.size for value in values.values() if isinstance(value, CArray))
        return CForm(self.text + rendered(template, **values), self.flash + flash, self.stack + stack)
