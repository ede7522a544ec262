"""The two modules over one table."""

from typing import Any, TypeVar, cast

import torch
from numpy.typing import ArrayLike

from tensorhold import _native
from tensorhold._arrays import Mode, as_ids
from tensorhold._ranks import before_a_collective_call
from tensorhold._reading import Table
from tensorhold.torch import _functions
from tensorhold.torch._base import Tables, TablesModule, as_array, as_bags, check_kept, check_mode

_Self = TypeVar("_Self", bound="_TableModule")

# torch.nn's other arguments, and the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "max_norm": (None,),
    "norm_type": (2.0,),
    "scale_grad_by_freq": (False,),
    "sparse": (False, True),
    "device": (None, "cpu", torch.device("cpu")),
    "dtype": (None, torch.float32),
}


class _TableModule(TablesModule):
    def __init__(
        self,
        table: Table,
        mode: str,
        padding_idx: int | None,
        freeze: bool,
        others: dict[str, object],
    ) -> None:
        super().__init__()
        tables = Tables([table], mode, padding_idx)
        for name, value in others.items():
            if name not in _NEUTRAL:
                raise TypeError(f"{type(self).__name__} has no argument `{name}`")
            if value not in _NEUTRAL[name]:
                raise NotImplementedError(f"`{name}={value!r}` is not supported")
        self.table = table
        self.embedding_dim = table.dim
        self.padding_idx = padding_idx
        self.freeze = freeze
        self._tables = tables

    @classmethod
    def from_pretrained(  # noqa: PYI019
        cls: type[_Self],
        table: Table,
        ids: ArrayLike,
        embeddings: ArrayLike,
        freeze: bool = True,
        **arguments: Any,
    ) -> _Self:
        """Assigns ``embeddings`` to ``ids``, in a step of the store, and makes a module.

        As in PyTorch, it is frozen unless you say otherwise.
        """
        module: _Self = cast(Any, cls)(table, freeze=freeze, **arguments)
        with before_a_collective_call(table._store._ranks), table._store.writer() as writer:
            writer.assign(table, as_array("ids", ids), as_array("embeddings", embeddings))
        table._store.step()
        check_kept(table, as_ids(as_array("ids", ids)))
        return module

    def _by_prefix(self) -> dict[str, Table]:
        return {"": self.table}

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"


class Embedding(_TableModule):
    """As ``torch.nn.Embedding``, with a store's ``table`` in place of its two sizes.

    The table is no parameter: a ``StoreOptimizer`` trains it, unless it has ``freeze``. An id
    with no row reads as its initial row in training, and as zeros after ``eval()``. ``padding_idx``
    is an id like any other, even if negative, and reads as zeros. ``sparse`` changes nothing, and
    PyTorch's other arguments must have their defaults. Across ranks, ``forward`` is collective.
    """

    def __init__(
        self, table: Table, *, padding_idx: int | None = None, freeze: bool = False, **others: Any
    ) -> None:
        super().__init__(table, "sum", padding_idx, freeze, others)

    def forward(self, input: ArrayLike) -> torch.Tensor:
        """A row for each id, in the shape ``(*input.shape, embedding_dim)``."""
        shapes = []

        def make(features: _native.Features) -> _native.Batch:
            ids = as_ids(as_array("input", input))
            shapes.append((*ids.shape, self.embedding_dim))
            return features.of_ids(ids)

        batch = self._tables.batch(make)
        return _functions.read(self._tables.store, batch, shapes[0], self.training, not self.freeze)


class EmbeddingBag(_TableModule):
    """As ``torch.nn.EmbeddingBag``, with a store's ``table`` in place of its two sizes.

    ``mode`` is "sum" or "mean". Padding is left out of its bag. The rest is as for ``Embedding``.
    """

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
        check_mode(mode)
        super().__init__(table, mode, padding_idx, freeze, others)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A row for each bag: each row of a matrix of ids, or each span of a vector of them."""
        batch = self._tables.batch(
            lambda features: features.of_bags(
                *as_bags(self.mode, input, offsets, per_sample_weights), self.include_last_offset
            )
        )
        store, trains = self._tables.store, not self.freeze
        return _functions.read(store, batch, batch.shape, self.training, trains, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
