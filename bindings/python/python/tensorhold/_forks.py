"""Puts tables back on huge pages after forked children, such as DataLoader workers, have ended.

A table loses the huge pages that a step writes to while a forked child is alive.
"""

import os
import sys
import time

from tensorhold import _native

# The number of times that this process has forked.
count = 0


def _note_a_fork() -> None:
    global count
    count += 1


if sys.platform == "linux":
    os.register_at_fork(after_in_parent=_note_a_fork)


class Pages:
    """Tracks whether one store may have lost huge pages to a fork.

    `forks` is the value that `count` had when the store was made or last regained its huge pages.
    """

    def __init__(self) -> None:
        self.forks, self._next_look = count, 0.0

    def regain(self, store: _native.Store) -> None:
        """Asks Linux for the huge pages again, unless a `multiprocessing` child is still alive.

        Each step calls this while `forks` is behind `count`, and it checks at most once a second.
        While a child is alive, the pages would only be lost again.
        """
        if (now := time.monotonic()) >= self._next_look:
            self._next_look, processes = now + 1, sys.modules.get("multiprocessing.process")
            if processes is None or not processes.active_children():
                self.forks = count
                store.regain_huge_pages()
