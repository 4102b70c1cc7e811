"""Shows the warnings of Ray's workers to the user as they happen, and each only once however many workers give it."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..errors import LOG
from .private import clear_notes, post_note, posted_notes

_LOOK_SECONDS = 0.5


class Poster(logging.Handler):
    """A worker's side."""

    def __init__(self, board: str) -> None:
        super().__init__(logging.WARNING)
        self.board = board

    def emit(self, record: logging.LogRecord) -> None:
        post_note(self.board, record.getMessage())


@contextmanager
def warnings_relayed() -> Iterator[str]:
    """Yield the board for the workers' `Poster`s, and log what they put there."""
    board, shown, ended = f"flwr-iot/{secrets.token_hex(8)}/", set[str](), threading.Event()

    def follow() -> None:
        is_last_look = False
        with suppress(Exception):  # the run itself reports a cluster that is lost
            while not is_last_look:
                is_last_look = ended.wait(_LOOK_SECONDS)
                for text in sorted(set(posted_notes(board)) - shown):
                    shown.add(text)
                    LOG.warning("%s", text)
            clear_notes(board)

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield board
    finally:
        ended.set()
        follower.join(4 * _LOOK_SECONDS)  # a cluster that is gone would never answer
