"""Embedding tables by any 64-bit id, served and saved while they train.

Writers read rows and commit gradients. A step sums them, runs each table's optimiser and publishes.
A snapshot reads one whole step of all tables, on any thread. The same seed and the same commits
give the same bits on any number of threads. ``tensorhold.torch`` has modules for PyTorch.

Ids may be of any integer type and shape: arrays, lists, pandas columns or tensors. Signed ones are
taken bit for bit as 64-bit numbers, so -1 is 2**64 - 1. For text, use ``hash_ids``.
"""

from importlib.metadata import version as _version

from tensorhold._arrays import hash_ids
from tensorhold._follower import StoreFollower
from tensorhold._reading import Snapshot, Table, TableStats
from tensorhold._saves import SaveInfo, SaveReport, StoreFolder, TableInfo, VerifyReport
from tensorhold._settings import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Ftrl,
    Normal,
    RowwiseAdagrad,
    TableConfig,
    Uniform,
    Zeros,
)
from tensorhold._store import EmbeddingStore, StepReport, get_num_threads, set_num_threads
from tensorhold._writer import Writer

__version__ = _version("tensorhold")
__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "EmbeddingStore",
    "Ftrl",
    "Normal",
    "RowwiseAdagrad",
    "SaveInfo",
    "SaveReport",
    "Snapshot",
    "StepReport",
    "StoreFolder",
    "StoreFollower",
    "Table",
    "TableConfig",
    "TableInfo",
    "TableStats",
    "Uniform",
    "VerifyReport",
    "Writer",
    "Zeros",
    "__version__",
    "get_num_threads",
    "hash_ids",
    "set_num_threads",
]
