"""Serving a folder that another process saves to."""

import time
from os import PathLike, fspath

from tensorhold import _native
from tensorhold._reading import Snapshot, Table, Unpicklable
from tensorhold._settings import dtype_name


class StoreFollower(Unpicklable):
    """Serves the newest save in a folder, and keeps up with a trainer that saves there.

    It holds only weights. If the folder has no save yet, it has no table until ``poll`` finds one.

    ``dtype`` is the type that all tables are served in: "float32", "float16", "bfloat16", "int8" or
    "int4". By default each keeps its own.

    ``cache`` is a folder on a local disk. The follower then keeps its rows in files there, and maps
    them, so all followers of one model and ``dtype`` share one copy. The files are private to their
    owner, and may be deleted at any time. Nothing else may write to one while it is mapped.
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
        """Applies the saves that are new, and says whether it moved on. It holds up no reader.

        A missing file or a full cache is an ``OSError``, and a damaged file a ``ValueError``. The
        follower then goes on serving what it did before the call.
        """
        return self._native.poll()

    def snapshot(self) -> Snapshot:
        """Exactly one saved step."""
        return Snapshot(self._native.snapshot(), _follower=self)

    def table(self, name: str) -> Table:
        """The table named ``name``, or else a ``KeyError``.

        It stays valid through later saves. While the trainer has dropped it, reads are a ``KeyError``.
        """
        return Table(self._native.table(name), _follower=self)

    @property
    def step(self) -> int | None:
        """The step of the save that is being served, if there is one."""
        return self._native.status()[0]

    @property
    def save_age(self) -> float | None:
        """The seconds since that save was finished, by the time of its manifest."""
        finished = self._native.status()[1]
        return None if finished is None else max(0.0, time.time() - finished)

    @property
    def last_error(self) -> str | None:
        """The message of the last ``poll``'s error, unless that poll succeeded."""
        return self._native.status()[2]
