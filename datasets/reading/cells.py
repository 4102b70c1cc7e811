"""The spellings under which words and column names are equal."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

MISSING_WORDS = frozenset({"", "na", "n/a", "nan", "null", "<na>", "#n/a"})
MISSING_NUMBERS = MISSING_WORDS | {
    *("none", "nil", "missing", "-", "--", "–", "—", "?", ".", "inf", "+inf", "-inf", "infinity", "-infinity"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
BOOLEANS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}

_WHOLE_WITH_POINT = re.compile(r"(-?[0-9]+)\.0+")


def plain(cell: str) -> str:
    """Return a cell with ordinary characters and single spaces, in its own letter case."""
    return " ".join(unicodedata.normalize("NFKC", cell).replace("−", "-").split())


def word(cell: str) -> str:
    """Return the spelling under which `High `, `HIGH` and `high` are one word."""
    return plain(cell).casefold()


def level(cell: str, missing: Collection[str] = MISSING_WORDS) -> str:
    """Return the category that a cell stands for: its `word`, with `3.0` as `3`, or "" if it is missing."""
    if (text := word(cell)) in missing:
        return ""
    return whole[1] if (whole := _WHOLE_WITH_POINT.fullmatch(text)) else text


def name_key(name: str) -> str:
    """Return the spelling under which `Mote ID` and `mote_id` are one column."""
    return "".join(filter(str.isalnum, word(name))) or word(name)


def match_names(wanted: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """Pair names one to one. Punctuation counts only where it tells two apart, as in `rain` and `rain %`."""
    pairs: dict[str, str] = {}
    for key in (word, name_key):
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, names in enumerate((wanted, present)):
            for name in names:
                groups[key(name)][side].append(name)
        pairs |= {one[0]: other[0] for one, other in groups.values() if len(one) == len(other) == 1}
        unpaired = [group for group in groups.values() if not len(group[0]) == len(group[1]) == 1]
        wanted, present = ([name for group in unpaired for name in group[side]] for side in (0, 1))
    return pairs
