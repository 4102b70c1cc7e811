"""Spells numbers and users' text as C99 constants."""

import string
from collections.abc import Iterable

import numpy as np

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
