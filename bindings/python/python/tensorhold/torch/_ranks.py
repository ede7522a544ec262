"""A process group as a store's transport."""

import threading
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tensorhold._store import EmbeddingStore

# The bytes of the longest message that travels with its header.
_SHORT = 1024


class Ranks:
    """The processes of a ``torch.distributed`` job, for an ``EmbeddingStore`` to span.

    All make one after ``init_process_group``. By default it makes a gloo group of them all,
    whatever backend the dense layers use, with gloo's default timeout of 30 minutes. A ``group`` of
    your own must carry tensors on the CPU.
    """

    rank: int
    size: int

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        chosen: Any = dist.new_group(backend="gloo") if group is None else group
        self._group = chosen
        self._thread = threading.get_ident()
        self.rank = dist.get_rank(self._group)
        self.size = dist.get_world_size(self._group)
        if self.rank < 0:
            raise ValueError("this process is not in the `group`")

    def _all_to_all(self, outgoing: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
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


def check_whole(store: EmbeddingStore, method: str) -> None:
    """The usual state_dict of rank 0 would silently lack the other ranks' rows."""
    if store._ranks is not None:
        raise NotImplementedError(
            f"`{method}` is not supported across ranks; use the store's `save` and `restore`, "
            "with the dense layers' weights given to `step`"
        )
