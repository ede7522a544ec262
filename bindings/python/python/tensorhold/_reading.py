"""Tables, snapshots, and the reads that snapshots and writers share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from os import PathLike
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorhold import _native
from tensorhold._arrays import Floats, Ids, Mode, as_bags, as_ids, is_mean
from tensorhold._native import Batch as _NativeBatch
from tensorhold._native import Snapshot as _NativeSnapshot
from tensorhold._ranking import top_k
from tensorhold._ranks import Ranks
from tensorhold._settings import TableConfig, dtype_name, from_native


class Unpicklable:
    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"this {type(self).__name__} cannot be pickled or copied; "
            "save the store, or copy the store itself"
        )


class Origin(NamedTuple):
    """A reader's store, and what was then behind it. Loading an optimiser's state replaces that."""

    store: Any
    native: _native.Store


class Table:
    """Names one table to the writers and snapshots of its store, or of its follower."""

    def __init__(self, _table: _native.Table, _store: Any = None, _follower: Any = None) -> None:
        self._follower = _follower
        self._native = _table
        self._store = _store
        # What was behind the store when `_native` was got from it.
        self._source: _native.Store | None = None if _store is None else _store._native

    @property
    def name(self) -> str:
        """The name that it was added under."""
        return self._native.name

    @property
    def dim(self) -> int:
        """The number of weights in a row."""
        return self._native.dim

    @property
    def config(self) -> TableConfig:
        """The settings of its next step. A follower's table has those that its trainer saved."""
        source = (self._follower or self._store)._native
        return from_native(source.snapshot().config(native(self)))

    def __reduce__(self) -> Any:
        if self._store is None:
            raise TypeError("a follower's Table cannot be pickled or copied; open another follower")
        return _table_of, (self._store, self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._identity() == other._identity()

    def _identity(self) -> tuple[Any, str, int | None]:
        return self._follower or self._store, self.name, self._follower and self.dim

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, dim={self.dim})"


def _table_of(store: Any, name: str) -> Any:
    return store.table(name)


def native(table: Table, origin: Origin | None = None) -> _native.Table:
    """As the reader with that `origin` knows it, or else as its store does now."""
    if not isinstance(table, Table):
        raise TypeError(f"expected a Table, from add_table or table(name), not {table!r}")
    if table._store is None:
        return table._native
    source = origin.native if origin and table._store is origin.store else table._store._native
    if source is table._source:
        return table._native
    found: _native.Table = source.table(table.name)
    if source is table._store._native:
        table._native, table._source = found, source
    return found


def features(
    tables: Sequence[Table], origin: Origin | None, mode: str = "sum", padding: int | None = None
) -> _native.Features:
    if isinstance(tables, Table):
        raise TypeError("expected a list of tables, with one for each feature")
    return _native.Features([native(table, origin) for table in tables], is_mean(mode), padding)


@dataclass(frozen=True)
class TableStats:
    """A table's rows, its waiting ids, the old versions that it retains, and its memory."""

    rows: int
    waiting: int
    retained: int
    bytes: int


WithFound: TypeAlias = tuple[Floats, NDArray[np.bool_]]

_Method = TypeVar("_Method", bound=Callable[..., Any])


def noting_refusal(method: _Method) -> _Method:
    @wraps(method)
    def noting(self: "Reader", /, *arguments: Any, **named: Any) -> Any:
        try:
            return method(self, *arguments, **named)
        except Exception as error:
            if self._refusals is not None:
                self._refusals.append(str(error))
            raise

    return cast(_Method, noting)


class Reader(Unpicklable):
    _native: _native.Snapshot | _native.Writer
    _origin: Origin | None
    # The store's, if this is a writer and there are other ranks.
    _refusals: list[str] | None = None

    @overload
    def lookup(
        self, table: Table, ids: ArrayLike, *, return_found: Literal[False] = False
    ) -> Floats: ...
    @overload
    def lookup(self, table: Table, ids: ArrayLike, *, return_found: Literal[True]) -> WithFound: ...
    @noting_refusal
    def lookup(
        self, table: Table, ids: ArrayLike, *, return_found: bool = False
    ) -> Floats | WithFound:
        """A row for each id, in a new array of the shape ``(*ids.shape, table.dim)``.

        With ``return_found``, every read also returns whether each id has a row, in the shape of ``ids``.
        """
        words = as_ids(ids)
        rows = self._read(features([table], self._origin).of_ids(words))
        rows = rows.reshape(*words.shape, table.dim)
        return (rows, self._found(table, words)) if return_found else rows

    @overload
    def pool(
        self,
        table: Table,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
        return_found: Literal[False] = False,
    ) -> Floats: ...
    @overload
    def pool(
        self,
        table: Table,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
        return_found: Literal[True],
    ) -> WithFound: ...
    @noting_refusal
    def pool(
        self,
        table: Table,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
        return_found: bool = False,
    ) -> Floats | WithFound:
        """A row for each bag: the sum or the mean of its ids' rows, each times its weight.

        Bags are the rows of a matrix of ``ids``, or else start at ``offsets`` in a vector of them.
        An empty bag gives zeros. ``EmbeddingBag``'s default mode is PyTorch's, "mean".
        """
        bags = as_bags(ids, offsets, per_sample_weights)
        rows = self._read(features([table], self._origin, mode).of_bags(*bags, False))
        return (rows, self._found(table, bags[0])) if return_found else rows

    @overload
    def pool_many(
        self,
        tables: Sequence[Table],
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
        return_found: Literal[False] = False,
    ) -> Floats: ...
    @overload
    def pool_many(
        self,
        tables: Sequence[Table],
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
        return_found: Literal[True],
    ) -> WithFound: ...
    @noting_refusal
    def pool_many(
        self,
        tables: Sequence[Table],
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
        return_found: bool = False,
    ) -> Floats | WithFound:
        """Pools a feature for each of ``tables``, which may recur and may differ in width.

        The result has a row for each example, with the features' columns side by side. ``ids`` is a
        matrix with one id for each example and feature. Or it is a vector with all bags of one
        feature after another, and there are ``features * examples + 1`` ``offsets``.
        """
        words, starts, weights = as_bags(ids, offsets, per_sample_weights)
        rows = self._read(
            features(tables, self._origin, mode).of_many(words, starts, weights, None)
        )
        if not return_found:
            return rows
        if starts is None:
            return rows, np.stack([*map(self._found, tables, words.T)], axis=1)
        ends = starts[len(rows) * np.arange(1, len(tables))].astype(np.intp)
        return rows, np.concatenate([*map(self._found, tables, np.split(words, ends))])

    def _snapshot(self) -> _NativeSnapshot:
        raise NotImplementedError

    def _found(self, table: Table, ids: Ids) -> NDArray[np.bool_]:
        found = self._snapshot().contains(native(table, self._origin), ids.ravel())
        return found.reshape(ids.shape)

    def _read(self, batch: _NativeBatch) -> Floats:
        out = np.empty(batch.shape, np.float32)
        self._native.read(batch, out)
        return out


class Snapshot(Reader):
    """All of a store's tables at one step. It never changes, and reading it never waits.

    An id with no row reads as zeros. While it lives, the store keeps one old version of each row
    that is updated. Across ranks it counts and lists its own rank's rows, and reading another's id
    is a ``ValueError`` unless that was fetched first.
    """

    _native: _NativeSnapshot

    def __init__(
        self, _snapshot: _NativeSnapshot, _origin: Origin | None = None, _follower: Any = None
    ) -> None:
        self._source = _follower if _origin is None else _origin.store
        self._native = _snapshot
        self._origin = _origin
        self._ranks: Ranks | None = None if _origin is None else _origin.store._ranks

    def _snapshot(self) -> _NativeSnapshot:
        return self._native

    @property
    def step(self) -> int:
        """The number of steps that had been taken."""
        return self._native.step()

    @property
    def dense(self) -> dict[str, NDArray[Any]] | None:
        """Copies of the dense weights of the latest step that was given any."""
        tensors = self._native.dense()
        if tensors is None:
            return None
        return {
            name: np.frombuffer(data.data, dtype).reshape(shape)
            for name, dtype, shape, data in tensors
        }

    @property
    def metadata(self) -> dict[str, str]:
        """That of the save that a follower is serving, or that the store was restored from."""
        return self._native.metadata()

    def table_names(self) -> list[str]:
        """In the order that the tables were added."""
        return [table.name for table in self._native.tables()]

    def len(self, table: Table) -> int:
        """The number of ids that have a row."""
        return self.stats(table).rows

    def stats(self, table: Table) -> TableStats:
        """The table's counts at this step."""
        return TableStats(*self._native.stats(native(table, self._origin)))

    def contains(self, table: Table, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id has a row, in the shape of ``ids``."""
        return self._found(table, as_ids(ids))

    def rank_of(self, ids: ArrayLike) -> NDArray[np.int64]:
        """The rank that holds each id, in every table, in the shape of ``ids``."""
        words = as_ids(ids)
        return self._native.rank_of(words.ravel()).reshape(words.shape)

    def ids(self, table: Table) -> NDArray[np.int64]:
        """The ids that have rows, ascending as unsigned numbers. So negative ones come last."""
        return self._native.ids(native(table, self._origin)).view(np.int64)

    def export(self, table: Table) -> tuple[NDArray[np.int64], Floats]:
        """The ``ids`` and their rows."""
        ids = self.ids(table)
        return ids, self.lookup(table, ids)

    def export_to(
        self, table: Table, path: str | PathLike[str], *, dtype: object = "float32"
    ) -> None:
        """Writes a safetensors file with the tensors ``ids``, as uint64, and ``weights``.

        ``dtype`` may also be "float16", "bfloat16", "int8" or "int4". For the last two, ``weights`` has
        the bytes that PyTorch's ``embedding_bag_byte_prepack`` or ``embedding_bag_4bit_prepack`` gives.
        """
        self._native.export_to(native(table, self._origin), path, dtype_name(dtype))

    def top_k(
        self,
        table: Table,
        queries: ArrayLike,
        k: int,
        *,
        metric: Literal["dot", "cosine"] = "dot",
        exclude: Iterable[ArrayLike] | ArrayLike | None = None,
    ) -> tuple[NDArray[np.int64], Floats]:
        """For each query, the ids of the ``k`` rows that score highest and their scores, best first.

        ``queries`` is a matrix with a row for each, or one vector. ``exclude`` has the ids to leave out:
        a list for each row of a matrix, or one list for a vector. The result is exact. Of equal
        scores the lower id comes first, as unsigned numbers. Many queries in one call are much
        quicker than a call for each, and give the same bits.

        If a query has fewer than ``k`` candidates, ``ids`` is a masked array. Its missing places are
        masked, and have the score ``-inf``.
        """
        return top_k(self._native, native(table, self._origin), queries, k, metric, exclude)

    def changes(
        self, table: Table, *, since: "Snapshot"
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The ids whose rows are new or have other weights, and the ids that have lost their rows.

        ``since`` is any other snapshot of the same store or follower. Each list is in the order of ``ids``.
        """
        if not isinstance(since, Snapshot):
            raise TypeError(f"`since` must be a Snapshot, not {since!r}")
        changed, removed = self._native.changes(native(table, self._origin), since._native)
        return changed.view(np.int64), removed.view(np.int64)

    def __repr__(self) -> str:
        return f"Snapshot(step={self.step}, tables={self.table_names()})"
