"""What a store needs from the ranks that share it."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorhold import _native


class Ranks(Protocol):
    """A ``tensorhold.torch.Ranks``, which this package must not import."""

    rank: int
    size: int
    _thread: int
    _stores: list[Any]

    def _begin(self, call: str, store: Any = None, order: float = 0.0) -> None: ...

    def _share(self, number: float) -> list[float]: ...

    def _norms(
        self, store: Any, gradients: list[Any], order: float, least: float
    ) -> list[float]: ...

    def _all_to_all(self, outgoing: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]: ...


def check_ranks(ranks: Ranks | None) -> Ranks | None:
    """One rank alone needs no transport."""
    if ranks is not None and not hasattr(ranks, "_all_to_all"):
        raise TypeError(f"`ranks` must be a tensorhold.torch.Ranks, not {ranks!r}")
    return ranks if ranks is not None and ranks.size > 1 else None


_ALONE = nullcontext()


def before_a_collective_call(
    ranks: Ranks | None, call: str | None = None, store: Any = None, is_load: bool = False
) -> AbstractContextManager[None]:
    """An exception in the block takes the place of that call, which so fails on all ranks.

    Name the `call` if it comes straight after the block.
    """
    return _ALONE if ranks is None else _failing_together(ranks, call, store, is_load)


@contextmanager
def _failing_together(ranks: Ranks, call: str | None, store: Any, is_load: bool) -> Iterator[None]:
    if ranks._thread != threading.get_ident():
        raise RuntimeError("a collective call must be on the thread that made the store's Ranks")
    try:
        yield
    except Exception as error:
        ranks._begin("fetch", store)
        _native.fail(ranks, str(error).encode(errors="replace").decode())
        raise
    if call is not None:
        ranks._begin(call, store, is_load)
