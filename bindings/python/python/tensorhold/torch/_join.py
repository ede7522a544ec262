"""Lets a rank that has run out of batches inside `join()` go on serving its rows.

PyTorch has such a rank repeat a fixed list of collective calls, but a model makes any number of ours,
between those. So inside a `Join` each of our calls is first announced to all ranks, and a rank that has
joined answers them from a thread of its own, until all have joined.
"""

import json
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from torch.distributed.algorithms.join import Join

from tensorhold._store import EmbeddingStore

_ALL: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Joining:
    def __init__(self, ranks: Any, divides_by_all: bool) -> None:
        self._ranks, self._divides_by_all = ranks, divides_by_all
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def _tell(self, value: Any) -> list[Any]:
        """What the ranks that have not joined have said."""
        message = np.frombuffer(json.dumps(value).encode(), np.uint8)
        said = [
            json.loads(each.tobytes())
            for each in self._ranks._all_to_all([message] * self._ranks.size)
        ]
        return [each for each in said if each is not None]

    def announce(self, call: str, store: EmbeddingStore | None, order: float) -> None:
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
                # The ranks that made the call get its error too. If a rank has gone, the next announcement fails.
                with suppress(RuntimeError, ValueError):
                    self._answer(call, self._ranks._stores[number](), order)
        except Exception as error:  # noqa: BLE001
            self._error = error

    def _answer(self, call: str, store: Any, order: float) -> None:
        ranks = self._ranks
        if call == "fetch":
            store._native.fetch(ranks, [])
        elif call == "share":
            ranks._gather(0.0)
        elif call == "norm":
            ranks._gather_norms(store, [], order, 0.0)
        elif call == "step":
            # The others' optimisers decide the settings and the rates.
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
    """Has every later `Join` include these ranks. It offers no hook for that, so the first call wraps its methods."""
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
        # After an exception this rank may be about to end, so it waits only at its next collective call.
        outcome = leave(self, kind, *rest)
        for joining in joinings if kind is None else ():
            joining.finish()
        return outcome

    vars(leaving)["has_tensorhold"] = True
    Join.__enter__, Join.__exit__ = entering, leaving  # type: ignore[method-assign]
