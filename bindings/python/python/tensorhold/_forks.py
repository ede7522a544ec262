"""Gives tables their huge pages back, once forked processes such as a DataLoader's workers have ended."""

import os
import sys
import time

from tensorhold import _native

# How often this process has forked.
count = 0


def _note_a_fork() -> None:
    global count
    count += 1


if sys.platform == "linux":
    os.register_at_fork(after_in_parent=_note_a_fork)


class Pages:
    """Those of one store."""

    def __init__(self) -> None:
        self.forks, self._next_look = count, 0.0

    def regain(self, store: _native.Store) -> None:
        """Comes with each step while `forks` is behind `count`. While a child lives, the pages would only be lost again."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look, processes = now + 1, sys.modules.get("multiprocessing.process")
            if processes is None or not processes.active_children():
                self.forks = count
                store.regain_huge_pages()
