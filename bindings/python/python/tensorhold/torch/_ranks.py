"""A process group as a store's transport."""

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

# The bytes of the longest message that travels with its header.
_SHORT = 1024

_CALLS = {
    "fetch": "a module's forward pass, or `fetch`",
    "step": "a store's step",
    "save": "a save or a restore",
    "norm": "`clip_grad_norm_`",
    "share": "a GradScaler's `unscale_`, or `convert`",
}


class Ranks:
    """The processes of a ``torch.distributed`` job, for an ``EmbeddingStore`` to span.

    All make one after ``init_process_group``. By default it makes a gloo group of them all,
    whatever backend the dense layers use, with the default group's timeout. A ``group`` of your own
    must carry tensors on the CPU.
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
        # Its stores, in the order that they were made, which is the same on all ranks.
        self._stores: list[weakref.ref[EmbeddingStore]] = []
        self._call, self._divisor = "fetch", self.size
        self._joining: _join.Joining | None = None
        _join.watch(self)

    def _begin(self, call: str, store: EmbeddingStore | None = None, order: float = 0.0) -> None:
        """Comes before each collective call."""
        self._call = call
        if self._joining is not None:
            self._joining.announce(call, store, order)

    def _share(self, number: float) -> list[float]:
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
        """For each rank, the norm of all ranks' summed gradients of its ids, plus its `least`."""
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
        try:
            return self._exchange(outgoing)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} lost the other ranks in {_CALLS[self._call]}. Usually one has ended, has fewer "
                "batches with no `join()`, has skipped a table's module, or is evaluating alone. Between machines, "
                f"`GLOO_SOCKET_IFNAME` may name the wrong interface. The group said: {error}"
            ) from error

    def _exchange(self, outgoing: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
        # A header has its message's length, and its sender's longest. Short messages, such as a
        # step's vote, travel with their headers, and if all are short that is the only round.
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
