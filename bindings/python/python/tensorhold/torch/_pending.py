"""The gradients that a parameter's tables have been given since they were last cleared.

A backward pass leaves them as the store will take them, with the plan of their lookup. Only if
something reads or changes them are they *opened*: each id's are summed into one tensor of values.
"""

import copy
import weakref

import torch

from tensorhold import _native
from tensorhold._store import EmbeddingStore

# Beyond this many backward passes, they are summed, so that they take memory only for distinct ids.
_MOST_PARTS = 64


class Pending:
    # The ids and their summed gradients, which stand in for `parts` once they have been opened.
    opened: tuple[_native.Sums, torch.Tensor] | None = None
    # The store takes no NaN or infinity. A pass that had one leaves it here, with the store's error.
    fault: tuple[float, str] | None = None
    is_unscaled = False

    def __init__(
        self,
        store: "weakref.ref[EmbeddingStore]",
        names: frozenset[str],
        parts: list[_native.Gradients],
    ) -> None:
        self._store, self.names, self.parts = store, names, parts

    @property
    def store(self) -> EmbeddingStore:
        if (store := self._store()) is None:
            raise RuntimeError("this is the gradient of a table whose store has gone")
        return store

    def __bool__(self) -> bool:
        return bool(self.parts or self.opened or self.fault)

    def clear(self) -> None:
        self.parts, self.opened, self.fault, self.is_unscaled = [], None, None, False

    def copy(self) -> "Pending":
        other = copy.copy(self)
        other.parts = [*self.parts]
        other.opened = self.opened and (self.opened[0], self.opened[1].clone())
        return other

    def open(self, parts: list[_native.Gradients], names: frozenset[str]) -> torch.Tensor:
        """Makes it the sums of `parts` in the tables of these `names`."""
        sums, values = self.store._native.sum_gradients(parts, names)
        with torch.inference_mode(False):
            self.opened = sums, torch.from_numpy(values)
        return self.opened[1]

    def values(self) -> torch.Tensor:
        """The summed rows of all tables, flattened. Writing to it changes the gradients."""
        return self.opened[1] if self.opened else self.open(self.parts, self.names)

    def closed(self) -> list[_native.Gradients]:
        """The gradients as a step takes them. Any values that are not finite are left out, as a fault."""
        if self.opened is None:
            return self.parts
        sums, values = self.opened
        try:
            return [sums.with_values(values.numpy())] if self.parts else []
        except ValueError as error:
            self.fault = self.fault or (float(values.abs().max()), str(error))
            return []

    def close(self) -> list[_native.Gradients]:
        """Makes `parts` the gradients again, and returns that list."""
        if self.opened:
            self.parts = self.closed()
            self.opened = None
        return self.parts

    def add(self, other: "Pending") -> None:
        self.close().extend(other.closed())
        self.fault, self.is_unscaled = self.fault or other.fault, False
        if len(self.parts) > _MOST_PARTS:
            self.values()
            self.close()

    def check(self) -> None:
        if self.fault:
            raise ValueError(f"{self.fault[1]}; call `zero_grad` to go on")


def share_no_table(earlier: Pending, later: Pending) -> None:
    """Moves the gradients of the tables that both have to the `earlier`, so that no row is in two."""
    if earlier.names & later.names and later.parts:
        theirs = later.close()
        earlier.parts = [*earlier.close(), *theirs]
        earlier.open(earlier.parts, earlier.names)
        later.open(theirs, later.names - earlier.names)
        earlier.close(), later.close()
