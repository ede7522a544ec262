"""The store."""

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorhold import _forks, _native
from tensorhold._arrays import as_dense, as_ids, count
from tensorhold._ranks import Ranks, before_a_collective_call, check_ranks
from tensorhold._reading import Origin, Snapshot, Table, native
from tensorhold._saves import SaveReport, StoreFolder, as_files, as_folder
from tensorhold._settings import SGD, EvictBy, Init, Optimizer, Uniform, flag, to_native
from tensorhold._writer import Writer

_DEFAULT_INIT = Uniform(-0.05, 0.05)
_DEFAULT_OPTIMIZER = to_native({"optimizer": SGD(0.01)})
_MOST_THREADS = 1024

Evicted: TypeAlias = dict[str, NDArray[np.int64]]


def get_num_threads() -> int:
    """The threads that large steps, and large reads and pushes by writers, use.

    The default is ``RAYON_NUM_THREADS``, or else ``OMP_NUM_THREADS``, which ``torchrun`` sets, or
    else one for each core. The first number of a list counts, and other values are ignored.
    """
    return _native.get_num_threads()


def set_num_threads(threads: int) -> None:
    """Sets that number, from 1 to 1,024, for all stores and whatever the environment says.

    It changes no result.
    """
    if not 1 <= count("threads", threads) <= _MOST_THREADS:
        raise ValueError(f"`threads` must be from 1 to {_MOST_THREADS}, not {threads}")
    _native.set_num_threads(threads)


@dataclass(frozen=True)
class StepReport:
    """A step's number, the commits that it applied, and what it did to the rows of all tables.

    ``dropped`` counts the waiting ids that ``max_waiting`` or ``evict_idle`` dropped.
    """

    step: int
    commits: int
    updated: int
    admitted: int
    assigned: int
    removed: int
    evicted: int
    dropped: int


class EmbeddingStore:
    """Tables of rows by 64-bit id, which writers train while snapshots serve them.

    ``seed`` decides initial rows and stochastic rounding. Any thread may call any method.

    With ``ranks``, each process holds its share of the rows, and gives the same seed and tables.
    ``fetch``, ``step``, ``save`` and ``restore`` are then collective: all ranks call them in the
    same order, on the thread that made ``ranks``. One rank's failure is a ``RuntimeError`` on all,
    and a difference between them a ``ValueError``.

    Pickling or copying a store copies its newest step whole, through a temporary folder.

    Set ``on_evict`` to a function, and each step that evicts rows calls it with what
    ``step(return_evicted=True)`` would return. That reaches the steps that an optimiser takes.
    """

    on_evict: Callable[[Evicted], object] | None = None
    _before_a_save: Callable[["EmbeddingStore"], None] | None = None

    def __init__(self, seed: int = 0, *, ranks: Ranks | None = None) -> None:
        self._ranks = check_ranks(ranks)
        self._native = _native.Store(count("seed", seed), self._ranks)
        self._folders: dict[str, StoreFolder] = {}
        self._pages = _forks.Pages()
        if self._ranks is not None:
            self._ranks._stores.append(weakref.ref(self))
        # The `Trainer` of `tensorhold.torch`, once the store has a module or an optimiser.
        self._trainer: Any = None
        # The tables that the user has frozen, and those whose rates an optimiser has set.
        self._frozen: set[str] = set()
        self._scheduled: set[str] = set()
        # Whether its first optimiser goes on from the state that the tables have.
        self._is_resumed = False
        # What writers have refused, for the next step to tell the other ranks.
        self._refusals: list[str] = []

    @classmethod
    def restore(
        cls, path: str | PathLike[str], step: int | None = None, *, ranks: Ranks | None = None
    ) -> "EmbeddingStore":
        """The store of the newest save in a folder, or of ``step``. It goes on to the same bits.

        Any number of ``ranks`` can restore any folder. A missing file is an ``OSError``, and a
        damaged one or a folder with no such save a ``ValueError``.
        """
        store = cls(ranks=ranks)
        store._is_resumed = True
        with before_a_collective_call(store._ranks, "save"):
            path, step = os.fspath(path), None if step is None else count("step", step)
        store._native = _native.Store.restore(path, step, store._ranks)
        return store

    def add_table(
        self,
        name: str,
        dim: int,
        *,
        init: Init = _DEFAULT_INIT,
        optimizer: Optimizer | None = None,
        dtype: object = "float32",
        admit_after: int = 1,
        evict_idle: int | None = None,
        max_rows: int | None = None,
        evict_by: EvictBy = "recency",
        max_waiting: int | None = None,
        frozen: bool = False,
        exist_ok: bool = False,
    ) -> Table:
        """Adds an empty table with rows of ``dim`` weights.

        A store has at most 4,096 tables, and a name at most 1,024 bytes, so that it can be saved.

        ``dtype`` is float32, float16 or bfloat16, by name or as NumPy's or PyTorch's type. Arrays
        that are read are always float32. An id gets its row in the step that brings its pushed
        occurrences to ``admit_after``, and waits until then. A row goes after ``evict_idle`` steps
        with no update. Beyond ``max_waiting`` waiting ids, some go. Beyond ``max_rows`` rows, those go
        that were updated longest ago, or with ``evict_by="frequency"`` those that have been pushed
        least often of late. A ``frozen`` table takes no gradient, and its rows do not grow idle.

        A table with no ``optimizer`` learns by ``SGD(0.01)``, or by the rule of the PyTorch optimiser
        that holds its module's parameter.

        With ``exist_ok``, a table that has this name, as after ``restore``, is returned with the
        settings that this call gives, defaults included. It must have the same ``dim``.
        """
        given = {
            "dim": dim,
            "init": init,
            "optimizer": optimizer,
            "dtype": dtype,
            "admit_after": admit_after,
            "evict_idle": evict_idle,
            "max_rows": max_rows,
            "evict_by": evict_by,
            "max_waiting": max_waiting,
            "frozen": frozen,
        }
        if flag("exist_ok", exist_ok) and name in self.snapshot().table_names():
            table = self.table(name)
            self._reconfigure(table, to_native(given))
        else:
            table = Table(self._native.add_table(name, _DEFAULT_OPTIMIZER | to_native(given)), self)
        self._note_settings(table, given)
        return table

    def reconfigure(self, table: Table, **settings: Any) -> None:
        """Changes any of ``add_table``'s settings but ``dim``, from the next step on.

        ``None`` lifts a limit. A new kind of ``optimizer`` keeps the weights and starts its state
        afresh, and new settings for the same kind keep the state. Either sets the learning rate.
        Another ``dtype`` rounds the weights. A lower limit evicts in that step, and gives the
        memory back. Older snapshots read as before. Across ranks, all make the same call.
        """
        self._reconfigure(table, to_native(settings))
        self._note_settings(table, settings)
        if settings.get("optimizer") is not None:
            self.set_learning_rate(table, settings["optimizer"].lr)

    def _note_settings(self, table: Table, settings: Mapping[str, object]) -> None:
        if "frozen" in settings:
            (self._frozen.add if settings["frozen"] else self._frozen.discard)(table.name)
        if self._trainer is not None:
            self._trainer.note_new_settings()

    def _reconfigure(self, table: Table, changes: dict[str, object]) -> None:
        handle = native(table)
        self._native.reconfigure(handle, self._native.config(handle) | changes)

    def restart_optimizer(self, table: Table) -> None:
        """Has the next step start the table's optimiser afresh. The weights stay."""
        self._native.restart_optimizer(native(table))

    def drop_table(self, table: Table) -> None:
        """Removes a table, and frees its name. Later snapshots and writers raise a ``KeyError`` for it.

        Earlier ones still read it. The first step after the last of those has gone frees its memory.
        """
        self._native.drop_table(native(table))

    def table(self, name: str) -> Table:
        """The table named ``name``, or else a ``KeyError``."""
        return Table(self._native.table(name), self)

    def learning_rate(self, table: Table) -> float:
        """The learning rate of the table's next step."""
        return self._native.learning_rate(native(table))

    def set_learning_rate(self, table: Table, lr: float) -> None:
        """Sets it, for the steps that begin from now on, and in any ``StoreOptimizer``'s group.

        A table that follows the rate of a PyTorch optimiser is a ``ValueError``.
        """
        handle = native(table)
        if self._trainer is not None:
            self._trainer.check_that_it_has_its_own_rate(table)
        self._native.set_learning_rate(handle, lr)
        self._scheduled.discard(table.name)
        if self._trainer is not None:
            self._trainer.note_a_rate(table, lr)

    def fetch(self, ids: Mapping[Table, ArrayLike]) -> Snapshot:
        """A snapshot that can read each table's ``ids``, whichever ranks hold them.

        So can writers and snapshots that are opened before the next fetch or step. Make one call
        for all of a rank's writers. The torch modules make their own.
        """
        with before_a_collective_call(self._ranks, "fetch", self):
            wanted = [(native(table), as_ids(of).flatten()) for table, of in ids.items()]
        if self._ranks is None:
            return self.snapshot()
        return Snapshot(self._native.fetch(self._ranks, wanted), Origin(self, self._native))

    def writer(self, key: int | None = None) -> Writer:
        """Opens a writer on the newest step. A step adds up commits in the order of their keys.

        A key belongs to one rank, and the default is the rank's number, which is 0 in one process.
        """
        rank = 0 if self._ranks is None else self._ranks.rank
        origin = Origin(self, self._native)
        return Writer(origin.native.writer(rank if key is None else count("key", key)), origin)

    def snapshot(self) -> Snapshot:
        """The newest step of all tables. It copies nothing."""
        origin = Origin(self, self._native)
        return Snapshot(origin.native.snapshot(), origin)

    @overload
    def step(
        self,
        dense: Mapping[str, ArrayLike] | None = None,
        *,
        is_load: bool = False,
        return_evicted: Literal[False] = False,
    ) -> StepReport: ...
    @overload
    def step(
        self,
        dense: Mapping[str, ArrayLike] | None = None,
        *,
        is_load: bool = False,
        return_evicted: Literal[True],
    ) -> tuple[StepReport, Evicted]: ...
    def step(
        self,
        dense: Mapping[str, ArrayLike] | None = None,
        *,
        is_load: bool = False,
        return_evicted: bool = False,
    ) -> StepReport | tuple[StepReport, Evicted]:
        """Applies the pending commits and publishes the result, for all tables at once.

        Copies of the ``dense`` weights are published and saved with it, and with later steps until
        one is given others. A step that ``is_load``, of earlier or pretrained weights, counts towards
        no table's ``evict_idle``. With ``return_evicted`` it also returns this rank's evicted ids, by
        the name of each table that lost any.

        A step that would overflow a row is a ``ValueError``: it publishes nothing and keeps its
        commits. One that overlaps another is a ``RuntimeError``.
        """
        step, counts, evicted = self._step(lambda: dense, list, is_load, return_evicted)
        return (StepReport(step, *counts), evicted) if return_evicted else StepReport(step, *counts)

    def _step(
        self,
        dense: Callable[[], Mapping[str, ArrayLike] | None] | None,
        prepare: Callable[[], list[list[_native.Gradients]]],
        is_load: bool = False,
        lists_evicted: bool = False,
    ) -> tuple[int, list[int], Evicted]:
        """`prepare` gives lists of the modules' gradients, which the step empties if it succeeds."""
        with before_a_collective_call(self._ranks, "step", self, is_load):
            if self._refusals:
                raise ValueError(f"{self._refusals[0]}; discard the gradients on every rank")
            weights = None if dense is None else dense()
            tensors, gradients = None if weights is None else as_dense(weights), prepare()
            if self._trainer is not None:
                self._trainer.before_a_step()
        lists_evicted = lists_evicted or self.on_evict is not None
        step, counts, lists = self._native.step(
            tensors, gradients, is_load, lists_evicted, self._ranks
        )
        if self._pages.forks != _forks.count:
            self._pages.regain(self._native)
        evicted = {name: ids.view(np.int64) for name, ids in lists}
        if evicted and self.on_evict is not None:
            self.on_evict(evicted)
        return step, counts, evicted

    def discard_pending(self) -> None:
        """Drops the commits that no step has applied, with their assignments and removals."""
        self._native.discard_pending()
        self._note_a_discard()

    def discard_gradients(self) -> None:
        """Drops the gradients of those commits, and keeps their assignments and removals."""
        self._native.discard_gradients()
        self._note_a_discard()

    def _note_a_discard(self) -> None:
        self._refusals.clear()
        if self._trainer is not None:
            self._trainer.note_a_discard()

    def save(
        self,
        path: str | PathLike[str],
        metadata: Mapping[str, str] | None = None,
        *,
        overwrite: bool = False,
    ) -> SaveReport:
        """Saves the newest step to a folder, as a ``StoreFolder`` with its defaults does.

        It keeps the last two full saves, with their deltas. A folder that has another run is a
        ``ValueError``: ``restore`` that run to resume it, or give ``overwrite`` to replace it.
        """
        with before_a_collective_call(self._ranks):
            if not os.fspath(path):
                raise ValueError("the path is empty")
            key = os.path.realpath(path)
            if key not in self._folders:
                self._folders[key] = StoreFolder(key)
        if self._before_a_save is not None:
            self._before_a_save(self)
        return self._folders[key].save(self.snapshot(), metadata, overwrite=overwrite)

    def __reduce__(self) -> Any:
        if self._ranks is not None:
            raise TypeError("a store that spans ranks cannot be pickled or copied; use its `save`")
        return _from_files, (as_files(self.snapshot()), self._frozen, self._scheduled)

    def __repr__(self) -> str:
        snapshot = self.snapshot()
        return f"EmbeddingStore(step={snapshot.step}, tables={snapshot.table_names()})"


def _from_files(
    files: Mapping[str, NDArray[np.uint8]], frozen: set[str], scheduled: set[str]
) -> EmbeddingStore:
    """Pickles name this function."""
    with as_folder(files) as folder:
        store = EmbeddingStore.restore(folder)
    store._frozen, store._scheduled, store._is_resumed = {*frozen}, {*scheduled}, False
    return store
