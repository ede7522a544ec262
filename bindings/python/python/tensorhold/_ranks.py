"""The interface through which a sharded store talks to the other ranks."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorhold import _native


class Ranks(Protocol):
    """The interface of ``tensorhold.torch.Ranks``, declared here to avoid importing PyTorch."""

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
    """Checks the type of `ranks`, and returns it, or None if there is only one rank."""
    if ranks is not None and not hasattr(ranks, "_all_to_all"):
        raise TypeError(f"`ranks` must be a tensorhold.torch.Ranks, not {ranks!r}")
    return ranks if ranks is not None and ranks.size > 1 else None


_ALONE = nullcontext()


def before_a_collective_call(
    ranks: Ranks | None, call: str | None = None, store: Any = None, is_load: bool = False
) -> AbstractContextManager[None]:
    """Guards the code that prepares a collective call, so that all ranks fail together.

    If the block raises, this rank sends the error to the others in place of making the call, so
    they raise too and do not wait for it.

    Pass the name of the `call` if it comes straight after the block. It is then announced with its
    `store` and `is_load`, for any ranks that are waiting inside `join()`.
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
