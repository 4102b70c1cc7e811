"""Read, split, encode, partition and audit IoT tables. Nothing here depends on Flower."""

from .dataset import Dataset, load
from .encode import Encoder, fit_encoder
from .errors import DataError
from .known import KNOWN_TABLES
from .partition import PARTITIONS, partition
from .split import SPLITS, Split, split
from .statistics import describe, merge
from .target import Target

__all__ = [
    "KNOWN_TABLES",
    "PARTITIONS",
    "SPLITS",
    "DataError",
    "Dataset",
    "Encoder",
    "Split",
    "Target",
    "describe",
    "fit_encoder",
    "load",
    "merge",
    "partition",
    "split",
]
