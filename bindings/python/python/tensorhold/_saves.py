"""Saving a store to a folder."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tensorhold import _native
from tensorhold._arrays import count
from tensorhold._ranks import before_a_collective_call
from tensorhold._reading import Snapshot, Unpicklable
from tensorhold._settings import TableConfig, from_native


@dataclass(frozen=True)
class SaveReport:
    """What one save wrote.

    - ``step``: the step that was saved.
    - ``is_full``: true for a full save, and false for a delta, which has only the changes.
    - ``rows``: the number of rows that were written.
    - ``removed``: the number of ids that a delta records as removed or evicted.
    - ``bytes``: the size of the new files of rows and of dense weights.
    - ``damaged_step``: the step of an earlier save that this one found to have a damaged or missing
      file, or ``None``. This save is then full, so it does not depend on the damaged one.
    """

    step: int
    is_full: bool
    rows: int
    removed: int
    bytes: int
    damaged_step: int | None


@dataclass(frozen=True)
class VerifyReport:
    """What ``StoreFolder.verify`` found.

    - ``sound_steps``: the steps that can be restored.
    - ``damaged``: a message for each file that is damaged, missing or unreadable.
    - ``bytes``: the total size of the undamaged files.
    """

    sound_steps: list[int]
    damaged: list[str]
    bytes: int


@dataclass(frozen=True)
class TableInfo:
    """One table as a save recorded it.

    ``config`` and ``learning_rate`` are those for the table's next step. ``rows`` counts the ids
    that have a row, and ``waiting`` the ids that have not yet reached ``admit_after``.
    """

    name: str
    config: TableConfig
    learning_rate: float
    rows: int
    waiting: int


@dataclass(frozen=True)
class SaveInfo:
    """A description of one save in a folder.

    ``is_full`` is false for a delta. ``bytes`` is the size of the save's files without the dense
    weights. ``dense_bytes`` is the size of the dense weights' file, which several saves may share,
    or ``None`` if there are no dense weights.
    """

    step: int
    is_full: bool
    bytes: int
    dense_bytes: int | None
    metadata: dict[str, str]
    tables: list[TableInfo]


class StoreFolder(Unpicklable):
    """A folder that snapshots are saved to. It is created if it does not exist.

    Most saves are deltas, which hold only the changes since the save before. At most ``max_deltas``
    deltas follow a full save. The folder keeps the newest full save and ``keep_older`` earlier
    ones, each with its deltas, and a save deletes the rest. The save that a store was restored from
    is kept until that store has made ``keep_older + 1`` full saves.

    A folder belongs to one training *run*: a new store, and the stores that are restored from its
    saves or from its optimiser's ``state_dict``. The last of those stores to begin saving in the
    folder takes it over, and the others can no longer save there.

    Raises ``OSError`` if the folder cannot be created or read, and ``ValueError`` if its manifest,
    the file that lists the saves, is damaged.
    """

    def __init__(
        self, path: str | PathLike[str], *, max_deltas: int = 100, keep_older: int = 1
    ) -> None:
        limits = count("max_deltas", max_deltas), count("keep_older", keep_older)
        self._native = _native.Folder(path, *limits)

    def steps(self) -> list[int]:
        """Returns the steps that the folder has saves of, in the order that they were saved."""
        return self._native.steps()

    def saves(self) -> list[SaveInfo]:
        """Describes the folder's saves, in the order that they were made. It reads no rows."""
        return [
            SaveInfo(
                *save[:5],
                [TableInfo(name, from_native(config), *rest) for name, config, *rest in save[5]],
            )
            for save in self._native.saves()
        ]

    def verify(self, progress: Callable[[int, int], object] | None = None) -> VerifyReport:
        """Reads every file of every save in the folder, and checks it against the manifest.

        Damaged files are listed in the report, and only a damaged manifest raises ``ValueError``.
        ``progress(bytes_read, total_bytes)`` is called before each file and at the end.
        """
        return VerifyReport(*self._native.verify(progress))

    def save(
        self,
        snapshot: Snapshot,
        metadata: Mapping[str, str] | None = None,
        *,
        overwrite: bool = False,
    ) -> SaveReport:
        """Saves ``snapshot``, with everything needed to resume training, and reports what it wrote.

        Any thread may call this while steps go on. ``metadata`` is your own text, which comes back
        as ``Snapshot.metadata`` in a restored store or a follower. If an earlier save turns out to
        be damaged, this makes a full save and issues a ``RuntimeWarning``.

        Raises ``ValueError`` if the folder holds another run, or another store has taken it over.
        With ``overwrite``, this save takes the folder anyway, and deletes any other run's saves.
        Raises ``OSError`` if the disk fails, and ``ValueError`` if the manifest is damaged. Neither
        an error nor a crash spoils an earlier save.

        In a sharded store this call is collective, so make it between two steps. All ranks must
        share the folder, and rank 0's metadata is saved.
        """
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"expected a Snapshot, not {snapshot!r}")
        with before_a_collective_call(snapshot._ranks, "save"):
            pairs = dict(metadata or {})
            for key, value in pairs.items():
                if not (isinstance(key, str) and isinstance(value, str)):
                    raise TypeError(f"metadata must be text, and it has {key!r}: {value!r}")
                (key + value).encode()  # It refuses half of a surrogate pair.
            if not isinstance(overwrite, bool):
                raise TypeError(f"`overwrite` must be True or False, not {overwrite!r}")
        report = SaveReport(*self._native.save(snapshot._native, pairs, overwrite, snapshot._ranks))
        if report.damaged_step is not None:
            warnings.warn(
                f"the save of step {report.damaged_step} is damaged, so that of step {report.step} "
                "was made full; `StoreFolder.verify` names the file",
                RuntimeWarning,
                stacklevel=2,
            )
        return report


def as_files(snapshot: Snapshot) -> dict[str, NDArray[np.uint8]]:
    """Makes a full save in a temporary folder, and returns the bytes of each file by name."""
    with tempfile.TemporaryDirectory() as folder:
        StoreFolder(folder).save(snapshot)
        return {file.name: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}


@contextmanager
def as_folder(files: Mapping[str, NDArray[np.uint8]]) -> Iterator[str]:
    """Writes the result of `as_files` to a temporary folder, and yields the folder's path."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if Path(name).name != name:
                raise ValueError(f"the saved store names a file outside its folder: {name!r}")
            data.tofile(Path(folder, name))
        yield folder
