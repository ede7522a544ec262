"""``Writer``, through which one logical worker reads rows and submits changes."""

from collections.abc import Sequence
from types import TracebackType

from numpy.typing import ArrayLike

from tensorhold._arrays import Floats, Mode, as_bags, as_floats, as_ids
from tensorhold._native import Batch as _NativeBatch
from tensorhold._native import Snapshot as _NativeSnapshot
from tensorhold._native import Writer as _NativeWriter
from tensorhold._reading import Origin, Reader, Table, features, native, noting_refusal


class Writer(Reader):
    """Reads the step that it was opened on, and collects changes for ``commit`` to submit.

    Get one from ``EmbeddingStore.writer``. Reads do not see the writer's own changes, and an id
    with no row reads as its initial row. As a context manager, a writer commits at the end of the
    block, or discards its changes after an exception.

    A call that raises adds no change. In a sharded store it also makes the next step fail on all
    ranks. Using a writer after ``commit`` or ``discard`` raises ``RuntimeError``.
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
        """Adds a gradient for each id. The gradients of a repeated id are summed.

        ``gradients`` has the shape ``(*ids.shape, table.dim)``. Raises ``ValueError`` if it has a
        NaN or an infinity.
        """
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
        """Adds gradients for the ids in some bags, as the backward pass of ``pool``.

        ``gradients`` is the gradient of the result of ``pool``, with one row for each bag. The
        other arguments are as for ``pool``, and the errors as for ``push``.
        """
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
        """Adds gradients for the ids of several features, as the backward pass of ``pool_many``.

        ``gradients`` is the gradient of the result of ``pool_many``, with one row for each example.
        The other arguments are as for ``pool_many``, and the errors as for ``push``.
        """
        bags = as_bags(ids, offsets, per_sample_weights)
        batch = features(tables, self._origin, mode).of_many(*bags, None)
        self._push(tables, batch, as_floats("gradients", gradients, batch.shape))

    @noting_refusal
    def assign(
        self, table: Table, ids: ArrayLike, rows: ArrayLike, *, keep_state: bool = False
    ) -> None:
        """Sets the row of each id, bypassing ``admit_after``, and resets its optimiser state.

        ``rows`` has the shape ``(*ids.shape, table.dim)``. A step applies assignments before
        gradients. With ``keep_state``, an id that already has a row keeps its optimiser state,
        which is useful for going back to earlier weights.

        Raises ``ValueError`` for a NaN, an infinity, or a number too large for the table's
        ``dtype``.
        """
        words, dim = as_ids(ids), native(table).dim
        values = as_floats("rows", rows, (*words.shape, dim))
        handle = native(table, self._origin)
        self._native.assign(handle, words.ravel(), values.reshape(-1, dim), keep_state)

    @noting_refusal
    def remove(self, table: Table, ids: ArrayLike) -> None:
        """Removes the row of each id, or its count if it is waiting. Unknown ids are ignored.

        A step applies removals before gradients.
        """
        self._native.remove(native(table, self._origin), as_ids(ids).ravel())

    def commit(self) -> None:
        """Submits the changes to the store's next step, and closes the writer.

        Raises ``RuntimeError`` if the writer is closed, or if ``load_state_dict`` has replaced the
        store's contents since the writer was opened.
        """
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
