"""Tells which client each row belongs to, from a column or from its file's path."""

from collections.abc import Collection
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import DataError
from .cells import level
from .options import Reading
from .sources import Source, folder_of
from .table import Table

client_key = partial(level, missing=())  # NA may be North America


def owners_by_column(table: Table, name: str, known: dict[str, str]) -> pd.Categorical:
    """`known` gives the spelling of each `client_key` that a model has met."""
    words, spellings = table.words(name, client_key)
    numbers = pd.to_numeric(words.categories, errors="coerce")
    if (np.abs(numbers) >= 2**53).any() and pa.types.is_floating(table.cells(name).type):
        raise DataError(f"{table.name}, column {name!r}: ids this long lose digits as floats. Store them as text.")
    words = words.rename_categories([known.get(key, spellings[key]) for key in words.categories])
    return words.reorder_categories(words.categories[np.argsort(numbers, kind="stable")])


def owners_by_path(
    table: Table, source: Source, reading: Reading, known: Collection[str] | None
) -> pd.Categorical | None:
    """Make a client of each file or subfolder. `known` holds a model's clients, if the table is read for one."""
    if not (reading.client_per_file or reading.client_per_folder):
        return None
    files, per_folder = table.files(), reading.client_per_folder
    paths = [PurePosixPath(name).parts for name in files.categories]
    while min(map(len, paths)) > 2 and len({parts[0] for parts in paths}) == 1:  # a zip often wraps all in one folder
        paths = [parts[1:] for parts in paths]
    names = [parts[0] for parts in paths] if per_folder else list(files.categories)
    if known is not None:
        if isinstance(source, pd.DataFrame):
            return None
        root = folder_of(source)
        if per_folder and Path(source).expanduser().is_dir():
            names = [parts[0] if len(parts) > 1 else root.name for parts in paths]
        names = [
            _known_name(root / file, per_folder, known) or name
            for file, name in zip(files.categories, names, strict=True)
        ]
    elif per_folder and (loose := [parts[0] for parts in paths if len(parts) == 1]):
        raise DataError(
            f"--client-per-folder needs each table in a subfolder of {table.name}, but {loose[0]} is in none. "
            "--client-per-file makes each file a client."
        )
    codes, clients = pd.factorize(pd.Index(names))
    return pd.Categorical.from_codes(codes[files.codes], clients)


def _known_name(path: Path, per_folder: bool, known: Collection[str]) -> str | None:
    """Return the name that a file's client had in the folder that the model was trained on."""
    tails = ("/".join(path.parts[start:]) for start in range(1, len(path.parts)))
    return next((name for name in (path.parts[-2::-1] if per_folder else tails) if name in known), None)
