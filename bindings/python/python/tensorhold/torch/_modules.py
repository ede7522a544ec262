"""The two modules."""

from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from tensorhold._arrays import Ids, Mode, as_floats, as_ids, as_pooling
from tensorhold._ranks import before_a_collective_call
from tensorhold._reading import Reader, Table, native
from tensorhold.torch import _functions
from tensorhold.torch._ranks import check_whole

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


def _array(name: str, values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    if values.device.type != "cpu" or values.is_nested or values.layout != torch.strided:
        raise NotImplementedError(f"`{name}` must be a plain tensor on the CPU")
    return (values.float() if values.dtype == torch.bfloat16 else values).detach().numpy()


class _TableModule(torch.nn.Module):
    def __init__(
        self, table: Table, padding_idx: int | None, freeze: bool, others: dict[str, object]
    ) -> None:
        super().__init__()
        if isinstance(table, Table) and table._store is None:
            raise TypeError("a follower's table has no module; use its snapshot's lookup or pool")
        if not isinstance(table, Table):
            raise TypeError(f"expected a store's table in place of `num_embeddings`, not {table!r}")
        for name, value in others.items():
            if name not in _NEUTRAL:
                raise TypeError(f"{type(self).__name__} has no argument `{name}`")
            if value not in _NEUTRAL[name]:
                raise NotImplementedError(f"`{name}={value!r}` is not supported")
        if padding_idx is not None and as_ids(padding_idx, "`padding_idx` and ids").ndim > 0:
            raise TypeError(f"`padding_idx` must be one id, not {padding_idx!r}")
        self.table = table
        self.embedding_dim = table.dim
        self.padding_idx = padding_idx
        self.freeze = freeze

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
            writer.assign(table, _array("ids", ids), _array("embeddings", embeddings))
        table._store.step()
        module._check_kept(as_ids(_array("ids", ids)))
        return module

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:  # noqa: PYI019
        """Sets ``freeze``. A parent module's own ``requires_grad_`` does not reach this."""
        self.freeze = not requires_grad
        return self

    def _reader(self, ids: Ids) -> Reader:
        store = self.table._store
        if store._ranks is not None:
            store.fetch({self.table: ids})
        return cast(Reader, store.writer() if self.training else store.snapshot())

    def _ids(self, values: ArrayLike) -> Ids:
        # The caller may fill the same tensor again, during this call or before the backward pass.
        return as_ids(_array("input", values)).copy()

    def _kept(self, ids: Ids) -> NDArray[np.bool_] | None:
        return None if self.padding_idx is None else np.asarray(ids != as_ids(self.padding_idx))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        check_whole(self.table._store, "state_dict")
        ids, rows = self.table._store.snapshot().export(self.table)
        destination[prefix + "ids"] = torch.from_numpy(ids)
        destination[prefix + "weight"] = torch.from_numpy(rows)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        check_whole(self.table._store, "load_state_dict")
        ours = [prefix + "ids", prefix + "weight"]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in ours]
        if ours[1] not in state_dict:
            missing_keys.append(ours[1])
            return
        try:
            rows = _array("weight", state_dict[ours[1]])
            # A torch.nn module's rows are numbered from 0.
            ids = as_ids(_array("ids", state_dict.get(ours[0], np.arange(len(rows))))).ravel()
            self._replace_rows(ids, as_floats("weight", rows, (len(ids), self.table.dim)))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load `{ours[1]}`: {error}")

    def _replace_rows(self, ids: Ids, rows: NDArray[np.float32]) -> None:
        store = self.table._store
        old_ids, old_rows = store.snapshot().export(self.table)
        # So the optimiser's state, which assigning would reset, may be loaded first.
        if np.array_equal(old_ids.view(np.uint64), ids) and np.array_equal(old_rows, rows):
            return
        with store.writer() as writer:
            writer.remove(self.table, old_ids)
            writer.assign(self.table, ids, rows)
        store.step()
        self._check_kept(ids)

    def _check_kept(self, ids: Ids) -> None:
        lost = np.count_nonzero(
            ~self.table._store.fetch({self.table: ids}).contains(self.table, ids)
        )
        if lost > 0:
            raise ValueError(
                f"the table took the rows and evicted {lost} of them, since each of its 64 shards "
                "has an equal share of `max_rows`; raise that"
            )

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "a table has no `weight`; see add_table's `init`, from_pretrained and state_dict"
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{native(self.table).name!r}, {self.embedding_dim}{padding}"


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
        super().__init__(table, padding_idx, freeze, others)

    def forward(self, input: ArrayLike) -> torch.Tensor:
        """A row for each id, in the shape ``(*input.shape, embedding_dim)``."""
        with before_a_collective_call(self.table._store._ranks):
            ids = self._ids(input)
        reader = self._reader(ids)
        return _functions.lookup(reader, self.table, ids, self._kept(ids), not self.freeze)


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
        super().__init__(table, padding_idx, freeze, others)
        if mode not in ("sum", "mean"):
            raise NotImplementedError(f"`mode={mode!r}` is not supported; use 'sum' or 'mean'")
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A row for each bag: each row of a matrix of ids, or each span of a vector of them."""
        with before_a_collective_call(self.table._store._ranks):
            bags = self._bags(input, offsets, per_sample_weights)
        learnt = per_sample_weights if isinstance(per_sample_weights, torch.Tensor) else None
        return _functions.pool(self._reader(bags.ids), self.table, bags, learnt, not self.freeze)

    def _bags(
        self, input: ArrayLike, offsets: ArrayLike | None, per_sample_weights: torch.Tensor | None
    ) -> _functions.Bags:
        if per_sample_weights is not None and self.mode != "sum":
            raise NotImplementedError("`per_sample_weights` needs mode='sum', as in PyTorch")
        ids, given = self._ids(input), _array("per_sample_weights", per_sample_weights)
        starts, _, weights = as_pooling(ids, _array("offsets", offsets), self.mode, given)
        starts, weights = starts.copy(), None if weights is None else weights.copy()
        ids, kept = ids.ravel(), self._kept(ids.ravel())
        if self.include_last_offset and offsets is not None:
            if starts[-1:].tolist() != [len(ids)]:
                raise ValueError(f"with `include_last_offset`, offsets must end with {len(ids)}")
            starts = starts[:-1]
        bounds = np.append(starts, np.uintp(len(ids)))
        if bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"offsets must start at 0, never fall, and not pass {len(ids)}")
        if kept is not None:
            starts = np.concatenate([[0], np.cumsum(kept)])[starts].astype(np.uintp)
            ids, weights = ids[kept], None if weights is None else weights[kept]
        if weights is not None and not np.isfinite(weights).all():
            raise ValueError("`per_sample_weights` has a NaN or an infinity")
        return _functions.Bags(ids, starts, self.mode, weights, kept)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
