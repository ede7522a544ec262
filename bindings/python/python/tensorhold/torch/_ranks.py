"""Carries a sharded store's messages over a ``torch.distributed`` process group."""

import struct
import threading
import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tensorhold._store import EmbeddingStore
from tensorhold.torch import _join

# A message of at most this many bytes is sent together with its header.
_SHORT = 1024

# How error messages describe each kind of collective call.
_CALLS = {
    "fetch": "a module's forward pass, or `fetch`",
    "step": "a store's step",
    "save": "a save or a restore",
    "norm": "`clip_grad_norm_`",
    "share": "a GradScaler's `unscale_`, or `convert`",
}


class Ranks:
    """The processes of a ``torch.distributed`` job, across which an ``EmbeddingStore`` is sharded.

    Every process creates one after ``init_process_group``. By default this makes a new gloo group
    of all processes, with the default group's timeout, whatever backend the dense layers use. If
    you pass your own ``group``, it must support CPU tensors. Raises ``ValueError`` if this process
    is not in ``group``.

    ``rank`` is this process's number in the group, and ``size`` is the number of processes.
    """

    rank: int
    size: int

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        chosen: Any = (
            dist.new_group(backend="gloo", timeout=_default_timeout()) if group is None else group
        )
        self._group = chosen
        self._thread = threading.get_ident()
        self.rank = dist.get_rank(self._group)
        self.size = dist.get_world_size(self._group)
        if self.rank < 0:
            raise ValueError("this process is not in the `group`")
        # The stores that use these ranks, in order of creation, which is the same on all ranks.
        self._stores: list[weakref.ref[EmbeddingStore]] = []
        # The current collective call, and the number that gradients are divided by to average them.
        self._call, self._divisor = "fetch", self.size
        self._joining: _join.Joining | None = None
        _join.watch(self)

    def _begin(self, call: str, store: EmbeddingStore | None = None, order: float = 0.0) -> None:
        """Records that a collective call is starting, and inside `join()` announces it."""
        self._call = call
        if self._joining is not None:
            self._joining.announce(call, store, order)

    def _share(self, number: float) -> list[float]:
        """Sends `number` to all ranks, and returns the number of each rank."""
        self._begin("share")
        return self._gather(number)

    def _gather(self, number: float) -> list[float]:
        messages = self._all_to_all([np.frombuffer(struct.pack("d", number), np.uint8)] * self.size)
        if any(len(message) != 8 for message in messages):
            raise RuntimeError(
                f"this rank is in {_CALLS[self._call]}, and another is not; each needs a gradient for the same modules"
            )
        return [struct.unpack("d", message)[0] for message in messages]

    def _norms(
        self, store: EmbeddingStore, gradients: list[Any], order: float, least: float
    ) -> list[float]:
        """Returns, for each rank, the norm of the gradients of the ids that it holds.

        The gradients are first summed over all ranks. Each rank adds its `least` to its norm, which
        is how it reports a NaN or an infinity that was kept out of its gradients.
        """
        self._begin("norm", store, order)
        return self._gather_norms(store, gradients, order, least)

    def _gather_norms(
        self, store: EmbeddingStore, gradients: list[Any], order: float, least: float
    ) -> list[float]:
        values = torch.from_numpy(store._native.sum_gradients_across(gradients, self))
        return self._gather(
            least + (float(torch.linalg.vector_norm(values, order)) if len(values) else 0.0)
        )

    def _all_to_all(self, outgoing: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
        """Sends `outgoing[i]` to rank `i`, and returns the message that each rank sent here."""
        try:
            return self._exchange(outgoing)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} lost the other ranks in {_CALLS[self._call]}. Usually one has ended, has fewer "
                "batches with no `join()`, has skipped a table's module, or is evaluating alone. Between machines, "
                f"`GLOO_SOCKET_IFNAME` may name the wrong interface. The group said: {error}"
            ) from error

    def _exchange(self, outgoing: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
        # The first round sends headers, each with the length of its message and of its sender's
        # longest message. Short messages, such as a step's vote, travel with their headers. If all
        # messages are short, no second round is needed.
        sent = [len(message) for message in outgoing]
        ours, theirs = np.zeros((2, self.size, 2 + _SHORT // 8), np.int64)
        ours[:, 0], ours[:, 1] = sent, max(sent)
        if max(sent) <= _SHORT:
            for room, message in zip(ours[:, 2:].view(np.uint8), outgoing, strict=True):
                room[: len(message)] = message
        dist.all_to_all_single(torch.from_numpy(theirs), torch.from_numpy(ours), group=self._group)
        received = theirs[:, 0]
        if theirs[:, 1].max() <= _SHORT:
            return [header[2:].view(np.uint8)[: header[0]] for header in theirs]
        incoming = np.empty(received.sum(), np.uint8)
        buffers = torch.from_numpy(incoming), torch.from_numpy(np.concatenate(outgoing))
        dist.all_to_all_single(*buffers, received.tolist(), sent, group=self._group)
        return np.split(incoming, received.cumsum()[:-1])


def _default_timeout() -> Any:
    world: Any = dist.distributed_c10d._get_default_group()
    return world._get_backend(world._device_types[0]).options._timeout
