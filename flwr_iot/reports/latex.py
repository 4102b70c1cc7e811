"""Tables that pdflatex compiles with no package, whatever their cells hold."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

_LONGEST_CELL = 120  # TeX cannot measure a table that is more than a few metres wide
_SPELT = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", '"': r"\texttt{\char34}",
    "`": r"\`{}", "±": r"$\pm$", "²": "$^2$", "³": "$^3$", "°": r"$^\circ$", "×": r"$\times$", "·": r"$\cdot$",
    "–": r"\textendash{}", "—": r"\textemdash{}", "−": "$-$", "…": r"\dots{}", "’": "'", "ß": r"\ss{}", "æ": r"\ae{}",
    "Æ": r"\AE{}", "œ": r"\oe{}", "Œ": r"\OE{}", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}",
    "δ": r"$\delta$", "ε": r"$\varepsilon$", "μ": r"$\mu$", "Δ": r"$\Delta$", "Ω": r"$\Omega$",
}  # fmt: skip
_ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0304": "=", "\u0306": "u", "\u0307": ".",
    "\u0308": '"', "\u030a": "r", "\u030b": "H", "\u030c": "v", "\u0327": "c",
}  # fmt: skip


@cache
def _character(character: str) -> str:
    """What TeX's own fonts lack is written as its code point, so that different names stay different."""
    if character in _SPELT or " " <= character <= "~":
        return _SPELT.get(character, character)
    parts = unicodedata.normalize("NFKD", character)
    base, marks = parts[0], parts[1:]
    if not marks and base != character:
        return _character(base)
    if marks in _ACCENTS and base.isascii() and base.isalpha():
        return f"\\{_ACCENTS[marks]}{{{base}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _cell(text: str) -> str:
    text = unicodedata.normalize("NFC", text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…")
    return re.sub("-(?=-)", "-{}", "".join(map(_character, text)))


def tabular(rows: Sequence[Sequence[str]], text_columns: int, footnotes: Sequence[str] = ()) -> str:
    """The first row is the header."""
    header, *body = (" & ".join(map(_cell, row)) + r" \\" for row in rows)
    columns = "".join("l" if index < text_columns else "r" for index in range(len(rows[0])))
    notes = [rf"\multicolumn{{{len(columns)}}}{{l}}{{{_cell(note)}}} \\" for note in footnotes]
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline", *notes]
    return "\n".join([*lines, "\\end{tabular}\n"])
