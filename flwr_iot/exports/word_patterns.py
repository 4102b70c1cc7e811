"""Regular expressions, in RE2's syntax, for all the cells that the reader takes for one word.

ONNX cannot normalise text, so a pattern lists the spellings. They are proposed from Unicode's tables, and each is kept
only if the reader's own `word` confirms it.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import combinations

from ..datasets.reading.cells import level, word

_CASED_OR_COMPOSED = range(1, 0x30000)  # no character of a later plane has another spelling
_MOST_PARTS = 4  # of a letter with its marks; their orders grow as a factorial
_LONGEST_TANGLE = 16
_LONGEST_WORD = 250  # the pattern of a much longer one would be more than RE2 compiles
_NOTHING = r"[^\x00-\x{10ffff}]"

_Spans = dict[tuple[int, int], str]
"""The pattern for the letters from one place up to another, where one character begins them all."""


def pattern_for(levels: Iterable[str]) -> str:
    """Match each cell whose `word` is among `levels`, where a whole number may end in `.0`."""
    options = []
    for text in sorted(levels):
        options.append(_spellings(text))
        if text and unicodedata.combining(text[0]):  # a spacing accent is a space and a mark
            options.append(_spellings(" " + text))
        if text and level(f"{text}.0") == text:
            options.append(f"{_spellings(text + '.')}{_spellings('0')}+")
    return f"{_spaces()}{_either(options)}{_spaces()}" if options else _NOTHING


def _inner_word(text: str) -> str:
    """Like `word`, but for the middle of a cell, where a space counts."""
    return word(f"|{text}|")[1:-1]


@cache
def _stand_ins() -> dict[str, list[str]]:
    """Return the characters that read as a text, by that text taken apart."""
    characters, found = list(map(chr, _CASED_OR_COMPOSED)), defaultdict(list)
    images = unicodedata.normalize("NFD", _inner_word("\0".join(characters))).split("\0")
    for character, image in zip(characters, images, strict=True):
        if image != character:
            found[image].append(character)
    return dict(found)


@cache
def _most_letters() -> int:
    return max(map(len, _stand_ins()))


def _characters(image: str) -> list[str]:
    return _stand_ins().get(image, []) + [image] * (len(image) == 1)


def _spaces() -> str:
    return _one_of(_characters(" ")) + "*"


def _spellings(text: str) -> str:
    if len(text) > _LONGEST_WORD:
        return f"(?i:{_escaped(text)})"
    letters: list[str] = []
    for character in text:
        if letters and unicodedata.combining(character):
            letters[-1] += character
        else:
            letters.append(character)
    spans = {
        (start, end): pattern
        for start in range(len(letters))
        for end in range(start + 1, min(len(letters), start + _most_letters()) + 1)
        if (pattern := _span("".join(letters[start : end - 1]), letters[end - 1]))
    }
    return _paths(spans, 0, len(letters))


@lru_cache(maxsize=1 << 16)
def _span(before: str, letter: str) -> str:
    """Match a character that stands for all `before` and for part of the `letter`, and then the rest of that."""
    text, heads = before + letter, defaultdict(set)
    parts = unicodedata.normalize("NFD", letter)
    if len(parts) <= _MOST_PARTS:
        proposed = list(_arrangements(unicodedata.normalize("NFD", before), parts))
    else:
        proposed = [
            head + form[1:] for form in (letter, parts) for head in _characters(unicodedata.normalize("NFD", form[0]))
        ]
    for spelling in proposed:
        if _inner_word(spelling) == text:
            heads[spelling[1:]].add(spelling[0])
    if not heads:
        return "" if before else _NOTHING  # as for the last letter of a folded ß with a mark
    options = [_one_of(firsts) + _escaped(rest) for rest, firsts in sorted(heads.items())]
    return _spaces() * text.startswith(" ") + _either(options)


def _arrangements(before: str, parts: str) -> Iterator[str]:
    """Yield the texts that hold `before` in their first character, and the `parts` in any order and grouping."""
    if not parts:
        yield ""
    for size in range(1, len(parts) + 1):
        for chosen in combinations(range(len(parts)), size):
            if heads := _characters(before + "".join(parts[place] for place in chosen)):
                others = "".join(part for place, part in enumerate(parts) if place not in chosen)
                yield from (head + rest for rest in _arrangements("", others) for head in heads)


def _paths(spans: _Spans, start: int, end: int) -> str:
    """Match every way to cover the letters with spans. Cutting in the middle keeps `ssss`, with its `ß`s, short."""
    if end - start <= 1:
        return spans.get((start, end), "")
    spans = {(first, last): pattern for (first, last), pattern in spans.items() if start <= first and last <= end}
    crossed = {place for first, last in spans for place in range(first + 1, last)}
    cut = min(range(start + 1, end), key=lambda place: (place in crossed, abs(2 * place - start - end)))
    options = [_paths(spans, start, cut) + _paths(spans, cut, end)]
    for (first, last), pattern in spans.items():
        if first < cut < last and (end - start <= _LONGEST_TANGLE or (first, last) == (start, end)):
            options.append(_paths(spans, start, first) + pattern + _paths(spans, last, end))
    return _either(options)


def _either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _one_of(characters: Iterable[str]) -> str:
    return f"[{_escaped(sorted(characters))}]"


def _escaped(characters: Iterable[str]) -> str:
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in characters)
