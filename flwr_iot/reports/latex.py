"""Tables for a paper, which pdflatex compiles whatever their cells hold."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .tables import TextTable

_LONGEST_CELL = 120  # TeX cannot measure a table that is more than a few metres wide
_RULES = (
    r"% Load booktabs for its rules. Without it, they are plain lines.",
    r"\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}",
)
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


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_character, unicodedata.normalize("NFC", text))))


def _cell(text: str) -> str:
    return _escaped(text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…")


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _body(table: "TextTable", first: int) -> Iterator[str]:
    """A group's name gets a line of its own, which keeps the table narrow."""
    for place, row in enumerate(table.rows):
        if table.grouped and (not place or row[0] != table.rows[place - 1][0]):
            yield from [r"\midrule"] * bool(place)
            yield _line([rf"\multicolumn{{{len(row) - 1}}}{{l}}{{\emph{{{_cell(row[0])}}}}}"])
        cells = list(map(_cell, row[first:]))
        yield _line([rf"\textbf{{{cell}}}" for cell in cells] if place in table.best else cells)


def latex_table(table: "TextTable", footnotes: Sequence[str]) -> str:
    first = int(table.grouped)
    columns = "".join("l" if index < table.text_columns else "r" for index in range(first, len(table.header)))
    notes = filter(None, (table.note, "The best method is in bold." * bool(table.best), *footnotes))
    caption = " ".join([f"{_cell(table.title)}.", *map(_escaped, notes)])
    lines = [
        r"\begin{table}[htbp]", r"\centering\small", *_RULES,
        rf"\caption{{{caption}}}", rf"\label{{tab:{table.name}}}", r"\smallskip",
        rf"\begin{{tabular}}{{{columns}}}", r"\toprule", _line(list(map(_cell, table.header[first:]))), r"\midrule",
        *_body(table, first), r"\bottomrule", r"\end{tabular}", r"\end{table}",
    ]  # fmt: skip
    return "\n".join(lines) + "\n"
