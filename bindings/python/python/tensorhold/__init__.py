"""Embedding tables keyed by any 64-bit id, which can be served and saved while they train.

An ``EmbeddingStore`` holds the tables. Writers read rows and commit gradients. A *step* sums the
committed gradients, runs each table's optimiser and publishes the new rows. A snapshot reads all
tables as of one step, on any thread. The same seed and the same commits give bit-identical results
on any number of threads. ``tensorhold.torch`` has modules for PyTorch.

Ids may be of any integer type and shape: arrays, lists, pandas columns or tensors. Signed ids are
reinterpreted as unsigned 64-bit numbers, so -1 is 2**64 - 1. For text, use ``hash_ids``.

Besides the errors that each call lists, an argument of the wrong type raises ``TypeError``, and one
with a wrong shape or value raises ``ValueError``. An id that does not fit in 64 bits raises
``OverflowError``, an unknown or dropped table ``KeyError``, and a lack of memory ``MemoryError``.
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
