"""Reads that autograd can go back through. Their gradients wait in the store, each in a writer."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from tensorhold import _native
from tensorhold._arrays import Floats
from tensorhold._store import EmbeddingStore

# It stands for the tables in the graph, so a pass that asks only for other gradients skips them.
_ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


def _as_rows(gradients: torch.Tensor, batch: _native.Batch) -> Floats:
    if gradients.requires_grad:
        if torch.is_grad_enabled():
            raise NotImplementedError("a store's table has no second derivative (`create_graph`)")
        gradients = gradients.detach()
    rows: Floats = gradients.numpy()
    return rows if rows.ndim == 2 else rows.reshape(batch.shape)


class _Read(torch.autograd.Function):
    """Gives a store the gradients of the rows that were read from it."""

    @staticmethod
    def forward(context: Any, _: torch.Tensor, read: list[Any]) -> torch.Tensor:
        # The rows come in a list, so that autograd takes them for this function's own result.
        context.store, context.batch, rows = read
        return torch.as_tensor(rows)

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[None, None]:
        store, batch = context.store, context.batch
        rows = _as_rows(gradients, batch)
        if store._ranks is None:
            store._gradients.append(store._native.backward(batch, rows))
        else:
            # The other ranks may be waiting in their backward pass, so a refusal is left to the
            # step. It divides as DistributedDataParallel does.
            with suppress(ValueError):
                store._gradients.append(store._native.backward(batch, rows / store._ranks.size))
        return None, None


class _Weigh(torch.autograd.Function):
    """Passes pooled rows through, and gives the ids' weights their gradients."""

    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, weights: torch.Tensor, batch: _native.Batch
    ) -> torch.Tensor:
        context.batch, context.shape = batch, weights.shape
        context.mark_dirty(rows)
        return rows

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        batch, shape = context.batch, context.shape
        of_weights = batch.weight_gradients(_as_rows(gradients, batch), shape.numel())
        return gradients, torch.from_numpy(of_weights).view(shape), None


_read: Callable[..., torch.Tensor] = _Read.apply
_weigh: Callable[..., torch.Tensor] = _Weigh.apply


def read(
    store: EmbeddingStore,
    batch: _native.Batch,
    shape: tuple[int, ...],
    training: bool,
    trains: bool,
    weights: object = None,
) -> torch.Tensor:
    """The batch's pooled rows in this ``shape``. The batch's weights came from ``weights``."""
    records = torch.is_grad_enabled()
    learns_weights = records and getattr(weights, "requires_grad", False)
    try:
        rows = torch.empty(shape, dtype=torch.float32, device="cpu")
    except RuntimeError as error:
        raise MemoryError(f"cannot allocate rows of the shape {shape}") from error
    out = rows.numpy() if len(shape) == 2 else rows.numpy().reshape(batch.shape)
    store._native.forward(batch, out, training, learns_weights, store._ranks)
    if records and trains:
        rows = _read(_ANCHOR, [store, batch, rows])
    return _weigh(rows, weights, batch) if learns_weights else rows
