"""``Embedding`` and ``EmbeddingBag``, the modules that read one table."""

from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from tensorhold import _native
from tensorhold._arrays import Mode, as_floats, as_ids
from tensorhold._ranks import before_a_collective_call
from tensorhold._reading import Table
from tensorhold.torch import _checkpoints
from tensorhold.torch._base import NEUTRAL, TablesModule
from tensorhold.torch._inputs import as_array, as_bags, eager

_Self = TypeVar("_Self", bound="_TableModule")


class _TableModule(TablesModule):
    """The base class of ``Embedding`` and ``EmbeddingBag``."""

    table: Table
    embedding_dim: int
    padding_idx: int | None
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self,
        table: Table,
        mode: str,
        padding_idx: int | None,
        freeze: bool,
        others: dict[str, object],
    ) -> None:
        super().__init__()
        place: Any = {name: others.pop(name) for name in ("device", "dtype") if name in others}
        for name, value in others.items():
            if name not in NEUTRAL:
                raise TypeError(f"{type(self).__name__} has no argument `{name}`")
            if value not in NEUTRAL[name]:
                raise NotImplementedError(f"`{name}={value!r}` is not supported")
        self._attach([table], mode, padding_idx, freeze)
        vars(self).update(table=table, embedding_dim=table.dim)
        self.to(**place)

    @classmethod
    def from_pretrained(  # noqa: PYI019
        cls: type[_Self],
        table: Table,
        ids: ArrayLike,
        embeddings: ArrayLike,
        freeze: bool = True,
        **arguments: Any,
    ) -> _Self:
        """Assigns ``embeddings`` to ``ids`` in ``table``, and returns a module over the table.

        ``embeddings`` has the shape ``(*ids.shape, table.dim)``. The assignment is one step of the
        store, with ``is_load=True``. As in PyTorch, the module is frozen unless ``freeze`` is
        false. Other ``arguments`` go to the constructor.

        Raises ``ValueError`` if the rows do not fit within the table's ``max_rows``, and
        ``NotImplementedError`` for a follower's table.
        """
        module: _Self = cast(Any, cls)(table, freeze=freeze, **arguments)
        module._parameter.check_that_it_can()
        store = table._store
        with before_a_collective_call(store._ranks):
            words = as_ids(as_array("ids", ids))
            rows = as_floats("rows", as_array("embeddings", embeddings), (*words.shape, table.dim))
        loaded = _checkpoints.Rows(words.ravel(), rows.reshape(-1, table.dim), False)
        _checkpoints.assign(store, {table.name: loaded}, keep_state=False)
        if lost := np.count_nonzero(~store.fetch({table: words}).contains(table, words)):
            raise ValueError(
                f"table `{table.name}` took the rows and evicted {lost} of them; raise its `max_rows`"
            )
        return module

    def _by_prefix(self) -> dict[str, Table]:
        return {"": self.table}

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"


class Embedding(_TableModule):
    """Like ``torch.nn.Embedding``, with a store's ``table`` in place of the two sizes.

    The module's one parameter has no elements. It carries the table's gradient to whichever
    optimiser holds it. An id with no row reads as its initial row in training, and as zeros after
    ``eval()``. In a sharded store, ``forward`` is collective.

    ``padding_idx`` is an id, so a negative value does not count from the end. That id gets no
    gradient, and reads as zeros unless it has been given a row. With ``freeze``, the module sends
    no gradient to the table. ``device`` and ``dtype`` apply to the output. ``sparse`` has no
    effect, and ``max_norm`` and ``scale_grad_by_freq`` raise ``NotImplementedError``.

    A module over a follower's table is read-only. It has no parameter and an empty ``state_dict``.
    Each call reads the save that the follower is serving, except inside a ``pinned`` block.
    """

    def __init__(
        self, table: Table, *, padding_idx: int | None = None, freeze: bool = False, **others: Any
    ) -> None:
        super().__init__(table, "sum", padding_idx, freeze, others)

    @eager
    def forward(self, input: ArrayLike) -> torch.Tensor:
        """Returns the row of each id, in the shape ``(*input.shape, embedding_dim)``."""
        shapes = []

        def make(features: _native.Features) -> _native.Batch:
            ids = as_ids(as_array("input", input))
            shapes.append((*ids.shape, self.embedding_dim))
            return features.of_ids(ids)

        batch = self._batch(make)
        return self._read(batch, shapes[0])


class EmbeddingBag(_TableModule):
    """Like ``torch.nn.EmbeddingBag``, with a store's ``table`` in place of the two sizes.

    ``mode`` is "sum" or "mean", and "max" raises ``NotImplementedError``. With
    ``include_last_offset``, ``offsets`` ends with the number of ids. ``padding_idx`` is left out of
    any bag that has it. Everything else is as for ``Embedding``.
    """

    mode: Mode

    def __init__(
        self,
        table: Table,
        *,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(table, mode, padding_idx, freeze, others)
        vars(self)["mode"] = mode
        self.include_last_offset = include_last_offset

    @eager
    def forward(
        self,
        input: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the pooled row of each bag, in the shape ``(bags, embedding_dim)``.

        If ``input`` is a matrix of ids, each of its rows is a bag. If it is a vector, ``offsets``
        gives the position where each bag starts. ``per_sample_weights`` has a weight for each id,
        and raises ``NotImplementedError`` unless ``mode`` is "sum".
        """
        batch = self._batch(
            lambda features: features.of_bags(
                *as_bags(self.mode, input, offsets, per_sample_weights), self.include_last_offset
            )
        )
        return self._read(batch, batch.shape, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
