"""The one error that bad data raises, and the limits past which data is refused."""

import difflib
from collections.abc import Iterable, Sequence

MOST_ROWS = 50_000_000
MOST_COLUMNS = 5_000
MOST_CELLS = 1_000_000_000
MOST_BYTES = 16 << 30
MOST_INPUTS = 20_000
MOST_CLASSES = 1_000


class DataError(ValueError):
    """The data cannot be used as asked. The message names the cause."""


def refuse_above(count: int, limit: int, what: str, where: str, advice: str = "") -> None:
    if count > limit:
        raise DataError(f"{where} has more than {limit:,} {what}, which is the limit. {advice}".strip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[object], most: int = 5) -> str:
    """Quote the first few, and count the others."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def suggestion(wanted: str, names: Iterable[str]) -> str:
    """Point to the name nearest to `wanted`, or else list a few."""
    by_case = {name.casefold(): name for name in names}
    if near := difflib.get_close_matches(wanted.casefold(), by_case, n=1):
        return f"Did you mean {by_case[near[0]]!r}?"
    shown = list(by_case.values())
    return f"Choose from: {', '.join(shown[:16])}{', …' if len(shown) > 16 else ''}."
