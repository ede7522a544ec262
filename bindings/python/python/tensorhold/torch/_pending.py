"""The gradients that a parameter's tables have accumulated since they were last cleared.

Each backward pass adds one *part*: its gradients in the native form that a step takes, with the
plan of their lookup. The parts are *opened* only if something reads or changes the gradient.
Opening sums the gradients of each id into one tensor. *Closing* turns that tensor back into a part.
"""

import copy
import weakref

import torch

from tensorhold import _native
from tensorhold._store import EmbeddingStore

# Once there are more parts than this, they are summed, so that memory grows only with the number of
# distinct ids.
_MOST_PARTS = 64


class Pending:
    """The accumulated gradients of the tables in `names`. It is false while there are none."""

    # The ids and their summed gradients. While this is set, it takes the place of `parts`.
    opened: tuple[_native.Sums, torch.Tensor] | None = None
    # The store refuses a NaN or an infinity. A backward pass that produced one records the value
    # here, with the store's error message.
    fault: tuple[float, str] | None = None
    # Whether a GradScaler's scale has already been divided out.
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
        """Opens the gradient as the sums of `parts` in the tables `names`, and returns the sums."""
        sums, values = self.store._native.sum_gradients(parts, names)
        with torch.inference_mode(False):
            self.opened = sums, torch.from_numpy(values)
        return self.opened[1]

    def values(self) -> torch.Tensor:
        """Returns all tables' summed gradients, flattened. Writing to it changes the gradients."""
        return self.opened[1] if self.opened else self.open(self.parts, self.names)

    def closed(self) -> list[_native.Gradients]:
        """Returns the gradients as parts for a step, without closing this object.

        If an opened value is not finite, this sets `fault` and returns no parts.
        """
        if self.opened is None:
            return self.parts
        sums, values = self.opened
        try:
            return [sums.with_values(values.numpy())] if self.parts else []
        except ValueError as error:
            self.fault = self.fault or (float(values.abs().max()), str(error))
            return []

    def close(self) -> list[_native.Gradients]:
        """Turns any opened values back into `parts`, and returns that list."""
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
        """Raises `ValueError` if the gradient has had a NaN or an infinity."""
        if self.fault:
            raise ValueError(f"{self.fault[1]}; call `zero_grad` to go on")


def share_no_table(earlier: Pending, later: Pending) -> None:
    """Moves the gradients of any tables that both have to `earlier`, so that no row is in both."""
    if earlier.names & later.names and later.parts:
        theirs = later.close()
        earlier.parts = [*earlier.close(), *theirs]
        earlier.open(earlier.parts, earlier.names)
        later.open(theirs, later.names - earlier.names)
        earlier.close(), later.close()
