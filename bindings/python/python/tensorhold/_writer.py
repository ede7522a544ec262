"""One logical worker's reads and gradients."""

from collections.abc import Sequence
from types import TracebackType

from numpy.typing import ArrayLike

from tensorhold._arrays import Floats, Mode, as_bags, as_floats, as_ids
from tensorhold._native import Batch as _NativeBatch
from tensorhold._native import Snapshot as _NativeSnapshot
from tensorhold._native import Writer as _NativeWriter
from tensorhold._reading import Origin, Reader, Table, features, native, noting_refusal


class Writer(Reader):
    """Reads the step that it was opened on, and gathers changes that ``commit`` hands to the store.

    An id with no row reads as its initial row. In a ``with`` block it commits at the end, or
    discards its changes after an exception. A call that raises adds nothing, and across ranks it
    fails the next step on all.
    """

    _native: _NativeWriter
    _origin: Origin

    def __init__(self, _writer: _NativeWriter, _origin: Origin) -> None:
        self._native = _writer
        self._origin = _origin
        self._refusals = None if _origin.store._ranks is None else _origin.store._refusals
        self._is_open = True

    def _snapshot(self) -> _NativeSnapshot:
        return self._native.snapshot()

    def _push(self, tables: Sequence[Table], batch: _NativeBatch, gradients: Floats) -> None:
        self._native.push(batch, gradients)
        if (trainer := self._origin.store._trainer) is not None:
            trainer.note_a_push(tables)

    @noting_refusal
    def push(self, table: Table, ids: ArrayLike, gradients: ArrayLike) -> None:
        """Adds a gradient for each id. A NaN or an infinity is a ``ValueError``."""
        words, dim = as_ids(ids), native(table).dim
        rows = as_floats("gradients", gradients, (*words.shape, dim))
        self._push([table], features([table], self._origin).of_ids(words), rows.reshape(-1, dim))

    @noting_refusal
    def push_pooled(
        self,
        table: Table,
        ids: ArrayLike,
        offsets: ArrayLike | None,
        gradients: ArrayLike,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
    ) -> None:
        """Adds a gradient for each row that ``pool`` gives for these bags."""
        bags = as_bags(ids, offsets, per_sample_weights)
        batch = features([table], self._origin, mode).of_bags(*bags, False)
        self._push([table], batch, as_floats("gradients", gradients, batch.shape))

    @noting_refusal
    def push_many(
        self,
        tables: Sequence[Table],
        ids: ArrayLike,
        offsets: ArrayLike | None,
        gradients: ArrayLike,
        *,
        mode: Mode = "sum",
        per_sample_weights: ArrayLike | None = None,
    ) -> None:
        """Adds a gradient for each row that ``pool_many`` gives for these features."""
        bags = as_bags(ids, offsets, per_sample_weights)
        batch = features(tables, self._origin, mode).of_many(*bags, None)
        self._push(tables, batch, as_floats("gradients", gradients, batch.shape))

    @noting_refusal
    def assign(
        self, table: Table, ids: ArrayLike, rows: ArrayLike, *, keep_state: bool = False
    ) -> None:
        """Sets rows before the step's gradients, with no admission and a fresh optimiser state.

        With ``keep_state``, an id that has a row keeps its state, for going back to earlier weights.
        """
        words, dim = as_ids(ids), native(table).dim
        values = as_floats("rows", rows, (*words.shape, dim))
        handle = native(table, self._origin)
        self._native.assign(handle, words.ravel(), values.reshape(-1, dim), keep_state)

    @noting_refusal
    def remove(self, table: Table, ids: ArrayLike) -> None:
        """Removes rows before the step's gradients. An id with no row is no error."""
        self._native.remove(native(table, self._origin), as_ids(ids).ravel())

    def commit(self) -> None:
        """Hands the changes to the next step, and closes the writer."""
        if self._origin.native is not self._origin.store._native:
            self.discard()
            raise RuntimeError(
                "`load_state_dict` has replaced the store since this writer was opened, so "
                "nothing was committed; open another"
            )
        self._is_open = False
        self._native.commit()

    def discard(self) -> None:
        """Drops the changes, and closes the writer."""
        self._is_open = False
        self._native.discard()

    def __enter__(self) -> "Writer":  # noqa: PYI034
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None and self._is_open:
            self.commit()
        self.discard()
