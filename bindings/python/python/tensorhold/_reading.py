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
    """A base class that makes pickling and copying raise a `TypeError` with advice."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"this {type(self).__name__} cannot be pickled or copied; "
            "save the store, or copy the store itself"
        )


class Origin(NamedTuple):
    """The store that a snapshot or writer came from, and its native store at that time.

    Loading an optimiser's state replaces `store._native`, but existing readers keep the old one.
    """

    store: Any
    native: _native.Store


class Table:
    """A handle that identifies one table to the writers and snapshots of its store or follower.

    Get one from ``EmbeddingStore.add_table``, or from ``table(name)`` of a store or a follower.
    """

    def __init__(self, _table: _native.Table, _store: Any = None, _follower: Any = None) -> None:
        self._follower = _follower
        self._native = _table
        self._store = _store
        # The native store that the handle `_native` belongs to.
        self._source: _native.Store | None = None if _store is None else _store._native

    @property
    def name(self) -> str:
        """The name that the table was added under."""
        return self._native.name

    @property
    def dim(self) -> int:
        """The number of weights in a row."""
        return self._native.dim

    @property
    def config(self) -> TableConfig:
        """The settings for the table's next step, or for a follower those that were saved."""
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
    """Returns the native handle of `table`, for the reader with this `origin`.

    Without an `origin`, the handle is for the store's current native store. The two differ once
    loading an optimiser's state has replaced the native store.
    """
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
    """Describes a read or a push to the native module: each feature's table, and the pooling."""
    if isinstance(tables, Table):
        raise TypeError("expected a list of tables, with one for each feature")
    return _native.Features([native(table, origin) for table in tables], is_mean(mode), padding)


@dataclass(frozen=True)
class TableStats:
    """A table's counts at one step. In a sharded store they cover only this rank's share.

    - ``rows``: the number of ids that have a row.
    - ``waiting``: the number of ids that have been pushed but have not reached ``admit_after``.
    - ``retained``: the number of old row versions and removal marks whose memory is not yet reused.
    - ``bytes``: the memory of the rows, in use or free, and of the table's indexes.
    """

    rows: int
    waiting: int
    retained: int
    bytes: int


WithFound: TypeAlias = tuple[Floats, NDArray[np.bool_]]

_Method = TypeVar("_Method", bound=Callable[..., Any])


def noting_refusal(method: _Method) -> _Method:
    """Makes a method record its errors in `_refusals`, so that the next step fails on all ranks."""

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
    """The read methods that ``Snapshot`` and ``Writer`` share."""

    _native: _native.Snapshot | _native.Writer
    _origin: Origin | None
    # For a writer of a sharded store, the store's list of errors from writers. Otherwise None.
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
        """Returns the row of each id, as a new float32 array of shape ``(*ids.shape, table.dim)``.

        An id with no row reads as zeros from a snapshot, and as its initial row from a writer. With
        ``return_found``, the result is ``(rows, found)``, where ``found`` has the shape of ``ids``
        and says whether each id has a row.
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
        """Returns the sum or the mean of the rows in each bag, in the shape ``(bags, table.dim)``.

        A bag is a group of ids. If ``ids`` is a matrix, each of its rows is a bag. If it is a
        vector, ``offsets`` gives the position where each bag starts. An empty bag gives zeros.

        ``mode`` is "sum" or "mean". The default differs from that of ``EmbeddingBag``, which
        follows PyTorch in using "mean". ``per_sample_weights`` has the shape of ``ids``, and
        multiplies each id's row. ``return_found`` is as for ``lookup``.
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
        """Pools several features in one call, and returns them side by side, one row per example.

        ``tables`` has the table of each feature. A table may recur, and widths may differ. ``ids``
        has one of two layouts:

        - A matrix with a row for each example and a column for each feature, without ``offsets``.
        - A vector with all bags of the first feature, then all bags of the second, and so on. The
          ``features * examples + 1`` ``offsets`` give the start of each bag, and then ``len(ids)``.

        The other arguments are as for ``pool``.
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
    """A view of all of a store's tables at one step. It never changes, and reading it never waits.

    Get one from ``snapshot()`` of a store or a follower. An id with no row reads as zeros. While a
    snapshot is alive, the store keeps one old version of each row that is updated.

    In a sharded store, a snapshot counts and lists only its own rank's rows. Reading an id that
    another rank holds raises ``ValueError``, unless ``EmbeddingStore.fetch`` fetched it first.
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
        """The number of steps that the store had taken when this snapshot was made."""
        return self._native.step()

    @property
    def dense(self) -> dict[str, NDArray[Any]] | None:
        """Copies of the dense weights most recently published up to this step, or ``None``."""
        tensors = self._native.dense()
        if tensors is None:
            return None
        return {
            name: np.frombuffer(data.data, dtype).reshape(shape)
            for name, dtype, shape, data in tensors
        }

    @property
    def metadata(self) -> dict[str, str]:
        """The metadata of the save that a follower is serving or a store was restored from."""
        return self._native.metadata()

    def table_names(self) -> list[str]:
        """Returns the names of the tables, in the order that they were added."""
        return [table.name for table in self._native.tables()]

    def len(self, table: Table) -> int:
        """Returns the number of ids that have a row in ``table``."""
        return self.stats(table).rows

    def stats(self, table: Table) -> TableStats:
        """Returns the table's counts and memory use at this step."""
        return TableStats(*self._native.stats(native(table, self._origin)))

    def contains(self, table: Table, ids: ArrayLike) -> NDArray[np.bool_]:
        """Returns a boolean array, in the shape of ``ids``, that says which ids have a row."""
        return self._found(table, as_ids(ids))

    def rank_of(self, ids: ArrayLike) -> NDArray[np.int64]:
        """Returns the rank that holds each id, in the shape of ``ids``.

        An id has the same rank in every table. The rank is 0 unless the store is sharded.
        """
        words = as_ids(ids)
        return self._native.rank_of(words.ravel()).reshape(words.shape)

    def ids(self, table: Table) -> NDArray[np.int64]:
        """Returns the ids that have rows, sorted as unsigned numbers, so negative ids come last."""
        return self._native.ids(native(table, self._origin)).view(np.int64)

    def export(self, table: Table) -> tuple[NDArray[np.int64], Floats]:
        """Returns ``(ids, rows)`` for the whole table, in the order that ``ids`` gives."""
        ids = self.ids(table)
        return ids, self.lookup(table, ids)

    def export_to(
        self, table: Table, path: str | PathLike[str], *, dtype: object = "float32"
    ) -> None:
        """Writes the table to ``path`` as safetensors, with tensors ``ids`` and ``weights``.

        ``ids`` is uint64. ``dtype`` is the type of ``weights``: "float32", "float16", "bfloat16",
        "int8" or "int4". For the last two, ``weights`` has the bytes that PyTorch's
        ``embedding_bag_byte_prepack`` or ``embedding_bag_4bit_prepack`` gives.

        Raises ``OSError`` if the file cannot be written, and ``ValueError`` if the store is
        sharded.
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
        """Returns ``(ids, scores)`` of the ``k`` highest-scoring rows for each query, best first.

        ``queries`` is a matrix with one query in each row, which gives results of the shape
        ``(queries, k)``, or a single vector, which gives ``(k,)``. ``metric`` scores a row by its
        dot product or its cosine similarity with the query. ``exclude`` has the ids to leave out:
        one list for each row of a matrix, or a single list for a vector.

        The search is exact. Among equal scores the lower id comes first, compared as unsigned
        numbers. Many queries in one call are much quicker than a call for each, and give
        bit-identical results.

        If a query has fewer than ``k`` candidates, ``ids`` is a masked array. The unfilled places
        are masked, and have the score ``-inf``.

        Raises ``ValueError`` if ``k`` is 0, a query has a NaN or an infinity, a score overflows, or
        the store is sharded.
        """
        return top_k(self._native, native(table, self._origin), queries, k, metric, exclude)

    def changes(
        self, table: Table, *, since: "Snapshot"
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the ids whose rows differ from the snapshot ``since``, as ``(changed, removed)``.

        ``changed`` has the ids whose rows are new or have different weights, and ``removed`` has
        the ids that no longer have a row. Both are sorted as unsigned numbers. ``since`` may be any
        snapshot of the same store or follower, even a later one.
        """
        if not isinstance(since, Snapshot):
            raise TypeError(f"`since` must be a Snapshot, not {since!r}")
        changed, removed = self._native.changes(native(table, self._origin), since._native)
        return changed.view(np.int64), removed.view(np.int64)

    def __repr__(self) -> str:
        return f"Snapshot(step={self.step}, tables={self.table_names()})"
