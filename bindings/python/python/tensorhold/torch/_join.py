"""Lets a rank that has run out of batches inside `join()` go on serving its rows.

Such a rank is said to have *joined*. PyTorch makes it repeat a fixed list of collective calls, but
a model makes any number of the store's collective calls between those. So inside a `Join`, the
active ranks announce each of our calls before they make it. A rank that has joined answers the
announced calls from a background thread, until all ranks have joined.
"""

import json
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from torch.distributed.algorithms.join import Join

from tensorhold._store import EmbeddingStore

# Every live `Ranks` that has more than one process.
_ALL: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Joining:
    """The state of one `Ranks` during a `join()` block."""

    def __init__(self, ranks: Any, divides_by_all: bool) -> None:
        self._ranks, self._divides_by_all = ranks, divides_by_all
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def _tell(self, value: Any) -> list[Any]:
        """Sends `value` to all ranks, and returns the values that the active ranks sent.

        A rank that has joined sends None.
        """
        message = np.frombuffer(json.dumps(value).encode(), np.uint8)
        said = [
            json.loads(each.tobytes())
            for each in self._ranks._all_to_all([message] * self._ranks.size)
        ]
        return [each for each in said if each is not None]

    def announce(self, call: str, store: EmbeddingStore | None, order: float) -> None:
        """Tells the ranks that have joined which collective call comes next.

        `order` is the order of a norm, or for a step its `is_load` flag. Before a step, this also
        sends the tables' settings and learning rates.
        """
        ranks = self._ranks
        if self._thread is not None:
            return self.finish()
        number = next((number for number, each in enumerate(ranks._stores) if each() is store), 0)
        active = len(self._tell([call, number, order]))
        ranks._divisor = ranks.size if self._divides_by_all else active
        if active < ranks.size and call == "save":
            raise RuntimeError(
                "a store cannot be saved or restored once a rank has joined; do that after the `join()` block"
            )
        if active < ranks.size and call == "step" and store is not None:
            tables = store.snapshot()._native.tables()
            self._tell(
                {
                    table.name: [store._native.config(table), store._native.learning_rate(table)]
                    for table in tables
                }
            )
        return None

    def leave(self) -> None:
        """Marks this rank as joined, and starts the thread that answers the other ranks."""
        self._thread = threading.Thread(target=self._serve, name="tensorhold-join", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Waits until all ranks have joined."""
        assert self._thread is not None
        self._thread.join()
        self._ranks._joining, self._ranks._divisor = None, self._ranks.size
        if self._error is not None:
            raise self._error

    def _serve(self) -> None:
        try:
            while said := self._tell(None):
                call, number, order = said[0]
                self._ranks._call = call
                # An error can be ignored here, because the ranks that made the call get it too. If
                # a rank has died, the next announcement fails.
                with suppress(RuntimeError, ValueError):
                    self._answer(call, self._ranks._stores[number](), order)
        except Exception as error:  # noqa: BLE001
            self._error = error

    def _answer(self, call: str, store: Any, order: float) -> None:
        """Takes part in one collective call, with no ids or gradients of this rank's own."""
        ranks = self._ranks
        if call == "fetch":
            store._native.fetch(ranks, [])
        elif call == "share":
            ranks._gather(0.0)
        elif call == "norm":
            ranks._gather_norms(store, [], order, 0.0)
        elif call == "step":
            # The active ranks' optimisers decide the settings and the learning rates.
            for name, (settings, rate) in self._tell(None)[0].items():
                table, betas = store._native.table(name), settings["optimizer"]["betas"]
                settings["init"], settings["optimizer"]["betas"] = (
                    tuple(settings["init"]),
                    betas and tuple(betas),
                )
                store._native.reconfigure(table, settings)
                store._native.set_learning_rate(table, rate)
            store._native.step(None, [], bool(order), False, ranks)
            store._is_resumed = True
            if store._trainer is not None:
                store._trainer.note_new_settings()


def watch(ranks: Any) -> None:
    """Makes every later `Join` include these ranks.

    `Join` has no hook for this, so the first call wraps its `__enter__` and `__exit__`.
    """
    if not hasattr(Join.__exit__, "has_tensorhold"):
        _wrap()
    if ranks.size > 1:
        _ALL.add(ranks)


def _wrap() -> None:
    enter: Any = Join.__enter__
    leave: Any = Join.__exit__

    def entering(self: Any) -> Any:
        divides_by_all = all(
            getattr(each, "_divide_by_initial_world_size", True) for each in self._joinables
        )
        for ranks in _ALL if self._enable else ():
            if ranks._group is self._process_group:
                raise RuntimeError("`join()` needs the store's Ranks to have a group of their own")
            if ranks._joining is not None:
                ranks._joining.finish()
            ranks._joining = Joining(ranks, divides_by_all)
        return enter(self)

    def leaving(self: Any, kind: Any, *rest: Any) -> Any:
        joinings = [ranks._joining for ranks in _ALL if ranks._joining and self._enable]
        for joining in joinings:
            joining.leave()
        # After an exception this process may be about to exit. So it does not wait for the other
        # ranks here, but at its next collective call.
        outcome = leave(self, kind, *rest)
        for joining in joinings if kind is None else ():
            joining.finish()
        return outcome

    vars(leaving)["has_tensorhold"] = True
    Join.__enter__, Join.__exit__ = entering, leaving  # type: ignore[method-assign]
