"""The spellings under which words and column names are equal."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

MISSING_WORDS = frozenset({"", "na", "n/a", "nan", "null", "<na>", "#n/a"})
MISSING_NUMBERS = MISSING_WORDS | {
    *("none", "nil", "missing", "-", "--", "–", "—", "?", ".", "inf", "+inf", "-inf", "infinity", "-infinity"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
BOOLEANS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}

_WHOLE_WITH_POINT = re.compile(r"(-?[0-9]+)\.0+")
_SERIAL = re.compile(r"(?<![^\W_])[A-Z]{0,4}\d{3,}[\dA-Z]*(?![^\W_])")
_LONG_SERIAL = 5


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


def without_serial(names: Collection[str]) -> dict[str, str]:
    """Return each name without the device's serial number, which is a long number or one that several names share.

    >>> list(without_serial(["time", "heat (unit 501)", "501_load", "pm 100"]).values())
    ['time', 'heat', 'load', 'pm 100']
    """
    found = Counter(serial for name in names for serial in set(_SERIAL.findall(name)))
    serials = [serial for serial, count in found.items() if count > 1 or len(serial) >= _LONG_SERIAL]
    if len(serials) != 1:
        return {name: name for name in names}
    tag = re.compile(rf"[(\[][^()\[\]]*{serials[0]}[^()\[\]]*[)\]]|[_.:#/ -]*{serials[0]}(?!\d)")
    stripped = {name: tag.sub("", name).strip("_.:#/- ") for name in names if serials[0] in name}
    return {name: stripped.get(name) or name for name in names}


def match_names(wanted: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """Pair names one to one. Punctuation and serial numbers count only where they tell two apart."""
    sides, pairs = (list(wanted), list(present)), dict[str, str]()
    unpaired = sides
    for key, stripping in ((word, False), (name_key, False), (name_key, True)):
        if not all(unpaired):
            break
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, names in enumerate(unpaired):
            stripped = without_serial(sides[side]) if stripping else {}
            for name in names:
                groups[key(stripped.get(name, name))][side].append(name)
        pairs |= {one[0]: other[0] for one, other in groups.values() if len(one) == len(other) == 1}
        rest = [group for group in groups.values() if not len(group[0]) == len(group[1]) == 1]
        unpaired = [name for group in rest for name in group[0]], [name for group in rest for name in group[1]]
    return pairs


def common_names(headers: Iterable[Collection[str]]) -> dict[str, str]:
    """Return the names that differ between headers only by a serial number, with what is left of each."""
    carrying: dict[str, dict[str, str]] = defaultdict(dict)
    for header in headers:
        for name, stripped in without_serial(header).items():
            carrying[name_key(stripped)][name] = stripped
    return {
        name: stripped
        for alike in carrying.values()
        if len(set(map(name_key, alike))) > 1
        for name, stripped in alike.items()
        if name != stripped
    }
