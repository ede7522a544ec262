"""``EmbeddingStore``, and the number of threads that all stores use."""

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
    """Returns the number of threads for large steps, and for writers' large reads and pushes.

    The default is ``RAYON_NUM_THREADS``, or else ``OMP_NUM_THREADS``, which ``torchrun`` sets, or
    else one thread for each core. If a variable holds a list, its first number is used. A variable
    that is not a positive number is ignored.
    """
    return _native.get_num_threads()


def set_num_threads(threads: int) -> None:
    """Sets the number of threads that all stores use, overriding the environment variables.

    The number does not affect any result. Raises ``ValueError`` unless it is from 1 to 1,024.
    """
    if not 1 <= count("threads", threads) <= _MOST_THREADS:
        raise ValueError(f"`threads` must be from 1 to {_MOST_THREADS}, not {threads}")
    _native.set_num_threads(threads)


@dataclass(frozen=True)
class StepReport:
    """What one step did, summed over all tables.

    - ``step``: the number of steps that the store has taken, including this one.
    - ``commits``: the number of writers' commits that were applied.
    - ``updated``: the rows that an optimiser updated, including new ones.
    - ``admitted``: the rows that a gradient created.
    - ``assigned`` and ``removed``: the rows that writers assigned and removed.
    - ``evicted``: the rows that ``max_rows`` or ``evict_idle`` removed.
    - ``dropped``: the ids waiting for admission that ``max_waiting`` or ``evict_idle`` dropped.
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
    """Embedding tables keyed by 64-bit id, which writers train while snapshots serve them.

    ``seed`` determines the initial rows and stochastic rounding. Any thread may call any method.

    With ``ranks``, a ``tensorhold.torch.Ranks``, the store is *sharded*: each process holds a share
    of the rows. All processes must give the same seed and add the same tables. ``fetch``, ``step``,
    ``save`` and ``restore`` are then *collective*: all ranks call them in the same order, on the
    thread that made ``ranks``. If one rank fails, all raise ``RuntimeError``. If the ranks
    disagree, for example in their settings, all raise ``ValueError``.

    Pickling or copying a store copies everything in its newest step, through a temporary folder.

    If you set the attribute ``on_evict`` to a function, each step that evicts rows calls it with a
    dictionary from table name to evicted ids. Unlike ``step(return_evicted=True)``, this also
    covers the steps that a PyTorch optimiser takes.
    """

    on_evict: Callable[[Evicted], object] | None = None
    # `publish_dense` sets this hook, so that `save` first publishes any newer dense weights.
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
        # The names of the tables that the user has frozen, and of the tables whose learning rates a
        # PyTorch optimiser has set.
        self._frozen: set[str] = set()
        self._scheduled: set[str] = set()
        # Whether the store's first PyTorch optimiser keeps the tables' optimiser state, as it does
        # after `restore`, instead of resetting it.
        self._is_resumed = False
        # The errors that writers of a sharded store have raised. They make the next step fail on
        # all ranks.
        self._refusals: list[str] = []

    @classmethod
    def restore(
        cls, path: str | PathLike[str], step: int | None = None, *, ranks: Ranks | None = None
    ) -> "EmbeddingStore":
        """Returns a store loaded from the newest save in a folder, or from the save of ``step``.

        Training continues bit for bit as it would have in the saved store. Any number of ``ranks``
        can restore any folder. Raises ``OSError`` if a file is missing, and ``ValueError`` if a
        file is damaged or the folder has no such save.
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
        """Adds an empty table whose rows have ``dim`` weights, and returns it.

        - ``init``: how a new row is initialised, by ``Zeros``, ``Uniform`` or ``Normal``.
        - ``optimizer``: how rows are updated. Without one, the table follows the PyTorch optimiser
          that holds its module's parameter, or else uses ``SGD(0.01)``.
        - ``dtype``: how weights are stored: float32, float16 or bfloat16, by name or as a NumPy or
          PyTorch type. Reads always return float32.
        - ``admit_after``: an id gets a row in the step by which it has been pushed this many times.
          Until then the id is *waiting*.
        - ``evict_idle``: a row or a waiting id is evicted after this many steps with no update.
        - ``max_rows``: the most rows that the table keeps after a step.
        - ``evict_by``: which rows ``max_rows`` evicts. "recency" evicts the least recently updated,
          and "frequency" those that have been pushed least often in recent steps.
        - ``max_waiting``: the most waiting ids that the table keeps after a step. The default is
          ``max_rows``, or else 4,194,304.
        - ``frozen``: the table ignores gradients, and its steps do not count towards
          ``evict_idle``.
        - ``exist_ok``: if a table has this name, as after ``restore``, it is given the settings of
          this call, defaults included, and returned. It must have the same ``dim``.

        Raises ``ValueError`` if the name is taken or a setting is out of range. So that it can be
        saved, a store has at most 4,096 tables, and a name has at most 1,024 bytes.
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
        """Changes any of ``add_table``'s settings except ``dim``, from the next step on.

        Passing ``None`` for a limit removes it. A different kind of ``optimizer`` keeps the weights
        and resets the optimiser state, while new settings for the same kind keep the state. In both
        cases the learning rate becomes the optimiser's ``lr``. A different ``dtype`` rounds the
        weights. A lower limit evicts in the next step, and returns the spare memory to the system.

        Existing snapshots are not affected. In a sharded store, all ranks must make the same call.
        Raises ``TypeError`` for an unknown setting, and ``ValueError`` for one that is out of
        range.
        """
        self._reconfigure(table, to_native(settings))
        self._note_settings(table, settings)
        if settings.get("optimizer") is not None:
            self.set_learning_rate(table, settings["optimizer"].lr)

    def _note_settings(self, table: Table, settings: Mapping[str, object]) -> None:
        """Records whether the user froze the table, and tells the trainer that settings changed."""
        if "frozen" in settings:
            (self._frozen.add if settings["frozen"] else self._frozen.discard)(table.name)
        if self._trainer is not None:
            self._trainer.note_new_settings()

    def _reconfigure(self, table: Table, changes: dict[str, object]) -> None:
        """Applies `changes`, in the native form, on top of the table's current settings."""
        handle = native(table)
        self._native.reconfigure(handle, self._native.config(handle) | changes)

    def restart_optimizer(self, table: Table) -> None:
        """Makes the next step reset the table's optimiser state. The weights are kept."""
        self._native.restart_optimizer(native(table))

    def drop_table(self, table: Table) -> None:
        """Removes a table, and frees its name for reuse.

        Reading the table from a later snapshot or writer raises ``KeyError``. Earlier snapshots and
        writers can still read it. Once they are all gone, the next step frees the table's memory.
        """
        self._native.drop_table(native(table))

    def table(self, name: str) -> Table:
        """Returns the table named ``name``, or raises ``KeyError`` if there is none."""
        return Table(self._native.table(name), self)

    def learning_rate(self, table: Table) -> float:
        """Returns the learning rate that the table's next step will use."""
        return self._native.learning_rate(native(table))

    def set_learning_rate(self, table: Table, lr: float) -> None:
        """Sets the table's learning rate for the steps that begin from now on.

        This also updates the table's parameter group in any ``StoreOptimizer``. Raises
        ``ValueError`` if ``lr`` is negative or not finite, or if the table follows the rate of a
        PyTorch optimiser.
        """
        handle = native(table)
        if self._trainer is not None:
            self._trainer.check_that_it_has_its_own_rate(table)
        self._native.set_learning_rate(handle, lr)
        self._scheduled.discard(table.name)
        if self._trainer is not None:
            self._trainer.note_a_rate(table, lr)

    def fetch(self, ids: Mapping[Table, ArrayLike]) -> Snapshot:
        """Fetches rows from the ranks that hold them, and returns a snapshot that can read them.

        ``ids`` maps each table to the ids to fetch. Writers and snapshots that are opened before
        the next fetch or step can read those ids too, so make one call for all of a rank's writers.
        The modules of ``tensorhold.torch`` fetch for themselves.

        The call is collective. In a store that is not sharded, it just returns ``snapshot()``.
        """
        with before_a_collective_call(self._ranks, "fetch", self):
            wanted = [(native(table), as_ids(of).flatten()) for table, of in ids.items()]
        if self._ranks is None:
            return self.snapshot()
        return Snapshot(self._native.fetch(self._ranks, wanted), Origin(self, self._native))

    def writer(self, key: int | None = None) -> Writer:
        """Opens a writer that reads the newest step.

        ``key`` identifies the logical worker. A step sums commits in the order of their keys, so
        that its result does not depend on thread timing. Two ranks must not use the same key. The
        default is this rank's number, or 0 if the store is not sharded.
        """
        rank = 0 if self._ranks is None else self._ranks.rank
        origin = Origin(self, self._native)
        return Writer(origin.native.writer(rank if key is None else count("key", key)), origin)

    def snapshot(self) -> Snapshot:
        """Returns a snapshot of all tables at the newest step. No rows are copied."""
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
        """Applies the pending commits, publishes all tables at once, and returns a ``StepReport``.

        ``dense`` has the model's other weights, by name. Copies of them are published and saved
        with this step, and with later steps until one is given new dense weights.

        Set ``is_load`` for a step that loads earlier or pretrained weights. Such a step does not
        count towards any table's ``evict_idle``.

        With ``return_evicted``, the result is ``(report, evicted)``. ``evicted`` maps the name of
        each table that lost rows to the ids that were evicted on this rank.

        Raises ``ValueError`` if a row would overflow. The step then publishes nothing, and its
        commits stay pending. Raises ``RuntimeError`` if another step is running.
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
        """Takes a step, and returns its number, the counts for `StepReport` and the evicted ids.

        `dense` returns the weights to publish. `prepare` returns lists of the modules' gradients,
        which the step empties if it succeeds. Both are callbacks so that their errors reach all
        ranks.
        """
        with before_a_collective_call(self._ranks, "step", self, is_load):
            if self._refusals:
                raise ValueError(f"{self._refusals[0]}; call `discard_gradients` on every rank")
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
        """Drops the commits that no step has applied, including their assignments and removals."""
        self._native.discard_pending()
        self._note_a_discard()

    def discard_gradients(self) -> None:
        """Drops the gradients of the pending commits, and keeps their assignments and removals."""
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
        """Saves the newest step to the folder ``path``, and reports what it wrote.

        This is ``StoreFolder.save`` with the default retention, which keeps the last two full saves
        and their deltas. See that method for ``metadata`` and the errors. If the folder holds
        another training run, this raises ``ValueError``: ``restore`` that run to resume it, or pass
        ``overwrite=True`` to replace it.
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
    """Unpickles a store. Existing pickles refer to this function by name, so do not rename it."""
    with as_folder(files) as folder:
        store = EmbeddingStore.restore(folder)
    store._frozen, store._scheduled, store._is_resumed = {*frozen}, {*scheduled}, False
    return store
