"""Serving a folder that another process saves to."""

import time
from os import PathLike, fspath

from tensorhold import _native
from tensorhold._reading import Snapshot, Table, Unpicklable
from tensorhold._settings import dtype_name


class StoreFollower(Unpicklable):
    """Serves the newest save in the folder ``path``, and keeps up with a trainer that saves there.

    A follower is read-only, and holds weights but no optimiser state. Call ``poll`` to load newer
    saves. If the folder has no save yet, the follower has no tables until ``poll`` finds one.

    ``dtype`` is the type that all tables are kept in: "float32", "float16", "bfloat16", "int8" or
    "int4". By default each table keeps the type that it was saved in.

    ``cache`` is a folder on a local disk. The follower then keeps its rows in memory-mapped files
    there, so all followers of one model and ``dtype`` share one copy. The files are private to
    their owner, and may be deleted at any time. Nothing else may write to a file while it is
    mapped. On Windows the files inherit the folder's permissions, so choose a private folder.

    Raises the errors of ``poll``, and ``OSError`` if the folder ``path`` does not exist.
    """

    _ranks = None

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        cache: str | PathLike[str] | None = None,
        dtype: object = None,
    ) -> None:
        if cache is not None and not fspath(cache):
            raise ValueError("`cache` is empty; give it a folder, or None")
        self._native = _native.Follower(path, cache, None if dtype is None else dtype_name(dtype))

    def poll(self) -> bool:
        """Loads any new saves, and returns whether there were any. It never blocks readers.

        Raises ``OSError`` if a file is missing or the cache's disk is full. Raises ``ValueError``
        if a file is damaged, or if the newest save is from another training run and lacks a table
        that is being served. After an error the follower goes on serving the same step as before
        the call.
        """
        return self._native.poll()

    def snapshot(self) -> Snapshot:
        """Returns a snapshot of the save that is being served. Later polls do not change it."""
        return Snapshot(self._native.snapshot(), _follower=self)

    def table(self, name: str) -> Table:
        """Returns the table named ``name``, or raises ``KeyError`` if there is none.

        The result stays valid through later saves. If the trainer drops the table, reading it
        raises ``KeyError`` until a save again has a table with the same name and width.
        """
        return Table(self._native.table(name), _follower=self)

    @property
    def step(self) -> int | None:
        """The step of the save that is being served, or ``None`` before the first save."""
        return self._native.status()[0]

    @property
    def save_age(self) -> float | None:
        """The age in seconds of the save that is being served, or ``None`` before the first save.

        The age is measured from the modification time of the save's manifest file.
        """
        finished = self._native.status()[1]
        return None if finished is None else max(0.0, time.time() - finished)

    @property
    def last_error(self) -> str | None:
        """The error message of the last ``poll``, or ``None`` if that poll succeeded."""
        return self._native.status()[2]
