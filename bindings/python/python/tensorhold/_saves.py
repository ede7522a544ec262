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
    """What one save wrote. ``is_full`` is false for a delta.

    ``damaged_step`` is that of an earlier save in which this one found a file damaged or missing.
    This save is then full, and sound.
    """

    step: int
    is_full: bool
    rows: int
    removed: int
    bytes: int
    damaged_step: int | None


@dataclass(frozen=True)
class VerifyReport:
    """The steps that can be restored, a message for each bad file, and the others' size."""

    sound_steps: list[int]
    damaged: list[str]
    bytes: int


@dataclass(frozen=True)
class TableInfo:
    """One table as of one save. Its settings and its rate are those for its next step."""

    name: str
    config: TableConfig
    learning_rate: float
    rows: int
    waiting: int


@dataclass(frozen=True)
class SaveInfo:
    """One save that a folder keeps. ``bytes`` leaves out the dense weights, whose file saves may share."""

    step: int
    is_full: bool
    bytes: int
    dense_bytes: int | None
    metadata: dict[str, str]
    tables: list[TableInfo]


class StoreFolder(Unpicklable):
    """A folder that snapshots are saved to, mostly as deltas. It is created if need be.

    At most ``max_deltas`` follow a full save. The newest full save and ``keep_older`` before it are
    kept, each with its deltas, and a save deletes the rest. The save that a store was restored from
    stays until the store has made ``keep_older`` full saves and one more.

    A folder belongs to one run: a new store, and the stores that are restored from its saves or
    from its optimiser's ``state_dict``. The last of them to begin saving there has taken it over.
    """

    def __init__(
        self, path: str | PathLike[str], *, max_deltas: int = 100, keep_older: int = 1
    ) -> None:
        limits = count("max_deltas", max_deltas), count("keep_older", keep_older)
        self._native = _native.Folder(path, *limits)

    def steps(self) -> list[int]:
        """The steps that are kept, in the order that they were saved."""
        return self._native.steps()

    def saves(self) -> list[SaveInfo]:
        """Describes the saves that are kept, in the order that they were made. It reads no row."""
        return [
            SaveInfo(
                *save[:5],
                [TableInfo(name, from_native(config), *rest) for name, config, *rest in save[5]],
            )
            for save in self._native.saves()
        ]

    def verify(self, progress: Callable[[int, int], object] | None = None) -> VerifyReport:
        """Reads every file of every save that is kept, and checks it against the manifest.

        Before each file and at the end, ``progress`` gets the bytes that have been read and their total.
        """
        return VerifyReport(*self._native.verify(progress))

    def save(
        self,
        snapshot: Snapshot,
        metadata: Mapping[str, str] | None = None,
        *,
        overwrite: bool = False,
    ) -> SaveReport:
        """Saves all that later steps depend on, from any thread, while steps go on.

        It is a ``ValueError`` if the folder has another run, or another store has taken it over.
        With ``overwrite``, this save takes the folder anyway, and deletes any other run's saves.

        A failure is an ``OSError``, or a ``ValueError`` for a damaged manifest. Neither it nor a
        crash spoils an earlier save. If it finds an earlier save damaged, it makes a full one and
        gives a ``RuntimeWarning``. Across ranks it is collective, so make it between two steps.
        All must share the folder, and rank 0's metadata is saved.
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
    """The files of a full save, by name."""
    with tempfile.TemporaryDirectory() as folder:
        StoreFolder(folder).save(snapshot)
        return {file.name: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}


@contextmanager
def as_folder(files: Mapping[str, NDArray[np.uint8]]) -> Iterator[str]:
    """A temporary folder that has those files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if Path(name).name != name:
                raise ValueError(f"the saved store names a file outside its folder: {name!r}")
            data.tofile(Path(folder, name))
        yield folder
