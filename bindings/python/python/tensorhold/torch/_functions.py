"""Reads that autograd can go back through. Their gradients wait in the store, each in a writer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorhold._arrays import Floats, Ids, Mode
from tensorhold._reading import Reader, Table
from tensorhold._writer import Writer


@dataclass
class _Backward:
    """What to do with the gradients of a read's result."""

    push: Callable[[Floats], None]
    of_weights: Callable[[Floats], Floats] | None = None
    # From the read's own backward pass until its anchor's.
    waiting: Floats | None = None

    def on_reaching_the_anchor(self, _: torch.Tensor) -> None:
        gradients, self.waiting = self.waiting, None
        if gradients is not None:
            self.push(gradients)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, back: _Backward, rows: Floats, *_: torch.Tensor | None
    ) -> torch.Tensor:
        context.back = back
        return torch.from_numpy(rows)

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled() and gradients.requires_grad:
            raise NotImplementedError("a store's table has no second derivative (`create_graph`)")
        back = context.back
        back.waiting = gradients.detach().numpy()
        of_weights = back.of_weights and torch.from_numpy(back.of_weights(back.waiting))
        return None, None, gradients.new_empty(0), of_weights


def _record(
    rows: Floats, back: _Backward, trains: bool, weights: torch.Tensor | None = None
) -> torch.Tensor:
    # It stands for the table in the graph, so a pass that asks only for other gradients skips it.
    anchor: Any = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=trains)
    if trains and torch.is_grad_enabled():
        anchor.register_hook(back.on_reaching_the_anchor)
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
    store._gradients.append(writer._native)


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

    return _record(rows, _Backward(back), trains)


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
    pooled = reader.pool(table, ids, offsets, mode=bags.mode, per_sample_weights=bags.weights)

    def push(writer: Writer, of_bags: Floats) -> None:
        writer.push_pooled(
            table, ids, offsets, of_bags, mode=bags.mode, per_sample_weights=bags.weights
        )

    back = _Backward(lambda gradients: _push(table, gradients, push))
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        back.of_weights = partial(_of_weights, bags, reader.lookup(table, ids), weights.shape)
    return _record(pooled, back, trains, weights)


def _of_weights(bags: Bags, rows: Floats, shape: tuple[int, ...], gradients: Floats) -> Floats:
    lengths: Any = np.diff(bags.offsets.astype(np.int64), append=len(bags.ids))
    of_all = np.zeros(shape, np.float32)
    of_kept = np.einsum("ij,ij->i", rows, np.repeat(gradients, lengths, axis=0))
    of_all.ravel()[slice(None) if bags.kept is None else bags.kept] = of_kept
    return of_all
