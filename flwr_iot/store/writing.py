"""Ends the writing of a run's folder, for a simulation and for a deployment."""

import errno
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import RunFailedError
from .folder import write_files
from .layout import SUMMARY_FILE

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


@contextmanager
def disk_errors_explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        raise RunFailedError(
            f"Cannot write: {error.strerror}. Make room, then carry on with --resume {folder}"
        ) from None


def write_run(folder: Path, files: dict[str, bytes]) -> None:
    """The summary goes last, because it marks a run as finished."""
    write_files(folder, dict(sorted(files.items(), key=lambda file: file[0] == SUMMARY_FILE)))


def write_results(folder: Path, files: dict[str, bytes], summary: Mapping[str, Any]) -> None:
    write_run(folder, files | {SUMMARY_FILE: json.dumps(summary, indent=1, allow_nan=False).encode()})
