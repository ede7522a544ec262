"""Converts a module's tables and inputs to the forms that the native module takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike

from tensorhold import _native
from tensorhold._arrays import Floats, Ids, as_floats, as_ids
from tensorhold._ranks import before_a_collective_call
from tensorhold._reading import Table, features
from tensorhold._store import EmbeddingStore

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Makes `torch.compile` run a function, and all that it calls, without compiling them."""
    disabled: _Function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return disabled


def cannot_trace() -> NotImplementedError:
    return NotImplementedError(
        "a module over a store's table cannot be traced, scripted or exported, since its rows change; "
        "use the copy that `tensorhold.torch.to_torch(model)` makes"
    )


def as_array(name: str, values: Any) -> Any:
    """Converts a tensor to a NumPy array on the CPU, and returns any other value unchanged."""
    if (
        type(values) is torch.Tensor
        and values.is_cpu
        and values.dtype == torch.int64
        and not values.is_nested
    ):
        return values.numpy()
    if isinstance(values, torch.fx.Proxy):
        raise cannot_trace()
    if not isinstance(values, torch.Tensor):
        return values
    if values.is_meta or values.is_nested or values.layout != torch.strided:
        raise NotImplementedError(f"`{name}` must be a plain tensor, on the CPU or a GPU")
    return (
        values.detach()
        .to("cpu", torch.float32 if values.dtype == torch.bfloat16 else values.dtype)
        .numpy()
    )


def as_bags(
    mode: str, input: ArrayLike, offsets: ArrayLike | None, per_sample_weights: ArrayLike | None
) -> tuple[Ids, Ids | None, Floats | None]:
    ids = as_ids(as_array("input", input))
    starts = None if offsets is None else as_ids(as_array("offsets", offsets), "offsets")
    if per_sample_weights is None:
        return ids, starts, None
    if mode != "sum":
        raise NotImplementedError("`per_sample_weights` needs mode='sum', as in PyTorch")
    weights = as_array("per_sample_weights", per_sample_weights)
    return ids, starts, as_floats("`per_sample_weights`", weights, ids.shape)


def check_mode(mode: str) -> None:
    if mode not in ("sum", "mean"):
        raise NotImplementedError(f"`mode={mode!r}` is not supported; use 'sum' or 'mean'")


class Tables:
    """A module's tables, all of one store or follower, with its pooling mode and padding id."""

    def __init__(self, tables: Sequence[Table], mode: str, padding_idx: int | None) -> None:
        for table in tables:
            if not isinstance(table, Table):
                raise TypeError(
                    f"expected a store's table in place of `num_embeddings`, not {table!r}"
                )
            if table._identity()[0] is not tables[0]._identity()[0]:
                raise ValueError(f"`{table.name}` and `{tables[0].name}` are of different stores")
        padding = None if padding_idx is None else as_ids(padding_idx, "`padding_idx` and ids")
        if padding is not None and padding.ndim > 0:
            raise TypeError(f"`padding_idx` must be one id, not {padding_idx!r}")
        self.is_read_only = tables[0]._store is None
        # This may be a follower, which has all the attributes of a store that a read uses.
        self.store: EmbeddingStore = tables[0]._identity()[0]
        self.all, self._mode = list(tables), mode
        self._padding = None if padding is None else int(padding)
        self._source: _native.Store | None = None

    def __reduce__(self) -> Any:
        return Tables, (self.all, self._mode, self._padding)

    def features(self) -> _native.Features:
        # Loading an optimiser's state replaces the native store, which makes the cached handles
        # stale.
        if self._source is not self.store._native:
            self._features = features(self.all, None, self._mode, self._padding)
            self._source = self.store._native
        return self._features

    def batch(self, make: Callable[[_native.Features], _native.Batch]) -> _native.Batch:
        """Builds a batch with `make`. In a sharded store, an error makes all ranks raise."""
        if self.store._ranks is None:
            return make(self.features())
        with before_a_collective_call(self.store._ranks, "fetch", self.store):
            batch = make(self.features())
            batch.check()
        return batch
