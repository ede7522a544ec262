"""Reads that autograd can go back through. Their gradients wait in the store, each in a writer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorhold._arrays import Floats, Ids, Mode
from tensorhold._reading import Reader, Table
from tensorhold._writer import Writer


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, back: Callable[[Floats], Floats | None], rows: Floats, *_: torch.Tensor | None
    ) -> torch.Tensor:
        context.back = back
        return torch.from_numpy(rows)

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled() and gradients.requires_grad:
            raise NotImplementedError("a store's table has no second derivative (`create_graph`)")
        of_weights = context.back(gradients.detach().numpy())
        return None, None, None, None if of_weights is None else torch.from_numpy(of_weights)


def _record(
    rows: Floats,
    back: Callable[[Floats], Floats | None],
    trains: bool,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    # Autograd goes back only through what has an input that needs a gradient.
    anchor = torch.empty(0, device="cpu", requires_grad=trains)
    read: Callable[..., torch.Tensor] = _Read.apply
    return read(back, rows, anchor, weights)


def _push(table: Table, gradients: Floats, push: Callable[[Writer, Floats], None]) -> None:
    store = table._store
    writer = store.writer()
    if store._ranks is None:
        push(writer, gradients)
    else:
        # The other ranks may be waiting in their backward pass, so a refusal is left to the step.
        # It divides as DistributedDataParallel does.
        with suppress(ValueError):
            push(writer, gradients / store._ranks.size)
    store._gradients.append(writer)


def lookup(
    reader: Reader, table: Table, ids: Ids, kept: NDArray[np.bool_] | None, trains: bool
) -> torch.Tensor:
    """Ids that are not ``kept`` are padding."""
    rows = reader.lookup(table, ids)
    if kept is not None:
        rows[~kept] = 0

    def back(gradients: Floats) -> None:
        pushed, of_pushed = (ids, gradients) if kept is None else (ids[kept], gradients[kept])
        _push(table, of_pushed, lambda writer, rows: writer.push(table, pushed, rows))

    return _record(rows, back, trains)


@dataclass
class Bags:
    """Without their padding, which is what is not ``kept`` of all the ids."""

    ids: Ids
    offsets: NDArray[np.uintp]
    mode: Mode
    weights: Floats | None
    kept: NDArray[np.bool_] | None


def pool(
    reader: Reader, table: Table, bags: Bags, weights: torch.Tensor | None, trains: bool
) -> torch.Tensor:
    """``weights`` is the tensor that those of ``bags`` came from."""
    ids, offsets = bags.ids, bags.offsets
    pooled = reader.pool(table, ids, offsets, mode=bags.mode, weights=bags.weights)
    learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    rows = reader.lookup(table, ids) if learns_weights else None

    def back(gradients: Floats) -> Floats | None:
        def push(writer: Writer, of_bags: Floats) -> None:
            writer.push_pooled(table, ids, offsets, of_bags, mode=bags.mode, weights=bags.weights)

        if trains:
            _push(table, gradients, push)
        if rows is None or weights is None:
            return None
        lengths: Any = np.diff(offsets.astype(np.int64), append=len(ids))
        of_all = np.zeros(weights.numel(), np.float32)
        of_kept = np.einsum("ij,ij->i", rows, np.repeat(gradients, lengths, axis=0))
        of_all[slice(None) if bags.kept is None else bags.kept] = of_kept
        return of_all.reshape(weights.shape)

    return _record(pooled, back, trains, weights)
