"""Regular expressions, in RE2's syntax, for the cells that the reader takes for one word.

ONNX cannot normalise text, so a pattern lists the characters that the reader's `word` turns into each letter.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from ..datasets.reading.cells import level, word

_LONGEST_WORD = 250  # the pattern of a much longer one would be more than RE2 compiles
_LONGEST_GROUP = 4  # of letters that one character stands for, as ß does for ss
_NOTHING = r"[^\x00-\x{10ffff}]"


def pattern_for(levels: Iterable[str]) -> str:
    """Match each cell whose `word` is among `levels`, where a whole number may end in `.0`."""
    options = []
    for text in sorted(levels):
        is_whole_number = text and level(f"{text}.0") == text
        options.append(_spellings(text) + (f"(?:{_letter('.')}{_letter('0')}+)?" if is_whole_number else ""))
    return f"{_one_of(' ')}*(?:{'|'.join(options)}){_one_of(' ')}*" if options else _NOTHING


@cache
def _stand_ins() -> dict[str, str]:
    """Return the characters that read as another text, by that text."""
    characters, found = list(map(chr, range(1, 0x20000))), defaultdict[str, str](str)
    for character, text in zip(characters, word("|" + "\0".join(characters) + "|")[1:-1].split("\0"), strict=True):
        if text != character:
            found[text] += character
    return dict(found)


def _spellings(text: str) -> str:
    if len(text) > _LONGEST_WORD:
        return f"(?i:{_escaped(text)})"
    pattern = ""
    while text:
        groups = (text[:size] for size in range(_LONGEST_GROUP, 1, -1))
        group = next((each for each in groups if each in _stand_ins()), text[0])
        letters, text = "".join(map(_letter, group)), text[len(group) :]
        pattern += f"(?:{letters}|[{_escaped(_stand_ins()[group])}])" if len(group) > 1 else letters
    return pattern


def _letter(letter: str) -> str:
    if (parts := unicodedata.normalize("NFD", letter)) != letter:
        return f"(?:{_one_of(letter)}|{''.join(map(_one_of, parts))})"
    return _one_of(letter) + "+" * (letter == " ")


def _one_of(letter: str) -> str:
    return f"[{_escaped(letter + _stand_ins().get(letter, ''))}]"


def _escaped(characters: str) -> str:
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in characters)
