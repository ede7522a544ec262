"""Differentiable reads of tables. Their gradients go to the tables' `TableParameter`."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from tensorhold import _native
from tensorhold._arrays import Floats
from tensorhold._store import EmbeddingStore
from tensorhold.torch._gradient import wrap
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._pending import Pending
from tensorhold.torch._trainer import unsharded

# Maps a store or a follower to the snapshot that its modules read inside a `pinned` block.
PINNED: ContextVar[Mapping[Any, _native.Snapshot]] = ContextVar(
    "pinned", default=MappingProxyType({})
)

# Buffers take their dtype and device from this tensor, which is faster than passing both by name.
_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")


def _buffer(shape: tuple[int, ...], is_pinned: bool) -> torch.Tensor:
    try:
        return _FLOATS.new_empty(shape, pin_memory=is_pinned)
    except RuntimeError as error:
        raise MemoryError(f"cannot allocate rows of the shape {shape}") from error


def _as_rows(gradients: torch.Tensor, batch: _native.Batch) -> Floats:
    """Converts the gradient of a read to a float32 NumPy matrix of the batch's shape."""
    if gradients.requires_grad:
        if torch.is_grad_enabled():
            raise NotImplementedError("a store's table has no second derivative (`create_graph`)")
        gradients = gradients.detach()
    if not gradients.is_cpu or gradients.dtype != torch.float32:
        gradients = _buffer(gradients.shape, gradients.is_cuda).copy_(gradients)
    rows: Floats = gradients.numpy()
    return rows if rows.ndim == 2 else rows.reshape(batch.shape)


class _Read(torch.autograd.Function):
    """Connects rows that have already been read to the autograd graph of their parameter."""

    @staticmethod
    def forward(context: Any, parameter: TableParameter, read: list[Any]) -> torch.Tensor:
        # The rows are passed inside a list, so that autograd treats them as this function's own
        # output and not as an input.
        context.parameter = parameter
        context.store, context.batch = read[:2]
        rows: torch.Tensor = read[2]
        return rows

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        store, batch, parameter = context.store, context.batch, context.parameter
        if store._trainer.is_replicated:
            raise unsharded(parameter)
        if not store._trainer.store_optimizers:
            store._trainer.check_that_it_is_taken(parameter)
        rows, pending = _as_rows(gradients, batch), Pending(parameter.store, parameter.names, [])
        try:
            if store._ranks is not None:
                rows = rows / store._ranks._divisor
                # Check before calling the store. If it refused the gradient, it would fail the next
                # step on all ranks, even if a GradScaler skips this batch.
                if not np.isfinite(rows).all():
                    raise ValueError(f"the gradient of {sorted(parameter.names)} is not finite")
            pending.parts.append(store._native.backward(batch, rows))
        except ValueError as error:
            if np.isfinite(rows).all():
                raise
            pending.fault = float(np.abs(rows).max()), str(error)
        return wrap(pending, parameter.place), None


class _Weigh(torch.autograd.Function):
    """Passes pooled rows through unchanged, and computes the gradient of `per_sample_weights`."""

    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, weights: torch.Tensor, batch: _native.Batch
    ) -> torch.Tensor:
        context.batch, context.shape, context.device = batch, weights.shape, weights.device
        context.mark_dirty(rows)
        return rows

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        batch, shape = context.batch, context.shape
        of_weights = batch.weight_gradients(_as_rows(gradients, batch), shape.numel())
        return gradients, torch.from_numpy(of_weights).view(shape).to(context.device), None


_read: Callable[..., torch.Tensor] = _Read.apply
_weigh: Callable[..., torch.Tensor] = _Weigh.apply


def read(
    store: EmbeddingStore,
    parameter: TableParameter,
    batch: _native.Batch,
    shape: tuple[int, ...],
    training: bool,
    trains: bool,
    weights: object = None,
) -> torch.Tensor:
    """Reads the batch's pooled rows as a tensor of this `shape`, and records it for autograd.

    With `training`, an id with no row reads as its initial row instead of zeros. With `trains`, the
    tables get a gradient. `weights` is the batch's `per_sample_weights`, which may need one too.
    """
    records, is_moved = torch.is_grad_enabled(), not parameter.is_float32_on_the_cpu
    learns_weights = records and getattr(weights, "requires_grad", False)
    rows = _buffer(shape, is_moved and parameter.place[2].type == "cuda")
    out = rows.numpy() if len(shape) == 2 else rows.numpy().reshape(batch.shape)
    pinned = PINNED.get()
    if store in pinned:
        pinned[store].read(batch, out, learns_weights)
    elif parameter.is_read_only:
        parameter.check_that_its_model_has_weights()
        store._native.snapshot().read(batch, out, learns_weights)
    else:
        store._native.forward(batch, out, training, learns_weights, store._ranks)
    if is_moved:
        rows = rows.to(parameter.place[2], parameter.place[1], non_blocking=True)
    if records and trains:
        rows = _read(parameter, [store, batch, rows])
    return _weigh(rows, weights, batch) if learns_weights else rows
