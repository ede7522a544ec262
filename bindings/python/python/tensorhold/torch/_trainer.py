"""The PyTorch state of one store: its parameters, and the optimiser that steps it."""

import gc
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import ArrayLike

from tensorhold._reading import Table, native
from tensorhold._store import EmbeddingStore
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._pending import Pending, share_no_table

# Limits beyond which accumulating gradients are reported as a mistake: the backward passes for a
# parameter that no optimiser holds, and the steps of a dense optimiser without a step of the
# `StoreOptimizer`.
_MOST_UNCLAIMED = 100
_MOST_HANDED_OVER = 1000

# The number of steps that all optimisers in this process have taken. It is not an attribute of
# `Trainer`, because writing to a class makes Python discard its cached lookups of that class.
_all_steps = 0


def count_a_step() -> None:
    global _all_steps
    _all_steps += 1


class Trainer:
    """Connects one store to the PyTorch modules and optimisers that use it."""

    def __init__(self, store: EmbeddingStore) -> None:
        self._store = weakref.ref(store)
        self.parameters: dict[frozenset[tuple[str, int]], TableParameter] = {}
        # Whether two parameters have a table in common, as a collection and a module may.
        self._has_overlap = False
        # Whether the store is unsharded but inside a DistributedDataParallel of several ranks.
        self.is_replicated = False
        # Whether the tables' `frozen` settings are up to date with their modules.
        self.is_freezing_settled = False
        # The tables that the user's own writers push to. Freezing their modules does not freeze
        # them.
        self._written: set[str] = set()
        self.store_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # The other optimisers that hold any of the parameters.
        self.holders: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # A weak reference to the optimiser that steps the store, and the ones that it has replaced.
        self._stepper: Callable[[], Any] | None = None
        self._replaced: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # For each `id(parameter)`, the `Followed` settings that its tables last took from a group.
        self.followed: dict[int, Any] = {}
        # The gradients that dense optimisers have set aside for the `StoreOptimizer`.
        self.handed_over: list[Pending] = []
        # Whether the last optimiser step raised, and left its gradients behind.
        self._has_failed = False
        # For each `id(parameter)`: the value of `_all_steps` at its first backward pass since its
        # gradient was cleared, and the number of passes since then.
        self._unclaimed: dict[int, tuple[int, int]] = {}
        # Returns the dense weights to publish with each step. `publish_dense` sets it.
        self.dense: Callable[[], Mapping[str, ArrayLike] | None] | None = None
        # What has been loaded since the last optimiser step: the saved store from an optimiser's
        # state_dict, and the names of the tables whose weights came from a model's state_dict.
        self.checkpoint: Mapping[str, Any] | None = None
        self.loaded: set[str] = set()

    @property
    def store(self) -> EmbeddingStore:
        store = self._store()
        assert store is not None, "a store is the way to its trainer"
        return store

    @property
    def stepper(self) -> Any:
        """The optimiser that steps the store, or None if there is none or it has been deleted."""
        return self._stepper and self._stepper()

    @property
    def has_had_a_stepper(self) -> bool:
        return self._stepper is not None

    def parameter(self, tables: Sequence[Table]) -> TableParameter:
        """Returns the parameter that all modules over exactly these tables share."""
        key = frozenset((table.name, table.dim) for table in tables)
        if key not in self.parameters:
            self._has_overlap |= any(key & other for other in self.parameters)
            self.parameters[key] = TableParameter.of(tables)
            for optimizer in self.store_optimizers:
                optimizer._hold(self.parameters[key])
        return self.parameters[key]

    def recipe(self, parameter: TableParameter) -> Any:
        """Returns the `__reduce__` value of a parameter. Copying a parameter copies its store."""
        tables = [self.store.table(name) for name in sorted(parameter.names)]
        return _rebuild_parameter, (tables, parameter.trains, *parameter.place[1:])

    def gradients(self) -> list[Pending]:
        each = [parameter.grad for parameter in self.parameters.values()]
        return [gradient.pending for gradient in each if gradient is not None]

    def separate(self, pending: Pending) -> None:
        """Leaves each table's gradients in only one parameter, so that a norm counts a row once.

        Call this before `pending` is opened.
        """
        if self._has_overlap and pending.opened is None:
            gradients = self.gradients()
            for position, earlier in enumerate(gradients):
                for later in gradients[position + 1 :]:
                    share_no_table(earlier, later)

    def clear_gradients(self) -> None:
        self.handed_over.clear()
        self._has_failed = False
        for parameter in self.parameters.values():
            parameter.grad = None

    def check_that_it_is_taken(self, parameter: TableParameter) -> None:
        """Raises if gradients are accumulating in a parameter that no optimiser holds.

        Each backward pass calls this while the store has no `StoreOptimizer`.
        """
        gradient, key = parameter.grad, id(parameter)
        if gradient is None or not gradient.pending:
            self._unclaimed[key] = _all_steps, 1
            return
        steps, passes = self._unclaimed.get(key, (_all_steps, 1))
        self._unclaimed[key] = steps, passes + 1
        is_suspect = steps < _all_steps or passes >= _MOST_UNCLAIMED
        if is_suspect and not any(holds(optimizer, parameter) for optimizer in self.holders):
            raise RuntimeError(
                f"gradients are piling up for {describe(parameter.names)}, and no optimiser has that "
                "parameter. Make the optimiser from `model.parameters()` once the model is complete, "
                "or freeze the table with `requires_grad_(False)`"
            )

    def hand_over(self, parameter: TableParameter) -> None:
        """Sets a gradient aside for the `StoreOptimizer`, safe from another's `zero_grad`."""
        if (gradient := parameter.grad) is None:
            return
        if len(self.handed_over) >= _MOST_HANDED_OVER * len(self.parameters):
            gc.collect()
            raise RuntimeError(
                f"gradients are piling up for {describe(parameter.names)}: a StoreOptimizer exists, so "
                f"it alone steps the store, and it has not in {_MOST_HANDED_OVER} steps of another "
                "optimiser. Call its `step`, or delete it"
            )
        self.handed_over.append(gradient.pending)
        parameter.grad = None

    def claim(self, optimizer: torch.optim.Optimizer) -> bool:
        """Makes `optimizer` the one that steps the store, and returns whether that is a change.

        A change resets the learning rates that earlier optimisers had set. Raises if `optimizer`
        has been replaced before, since two optimisers must not take turns.
        """
        if (current := self.stepper) is optimizer:
            return False
        if optimizer in self._replaced:
            raise taking_turns()
        if current is not None:
            self._replaced.add(current)
        store = self.store
        for name in store._scheduled & {*store.snapshot().table_names()}:
            table = store.table(name)
            store._native.set_learning_rate(native(table), table.config.optimizer.lr)
        store._scheduled.clear()
        self.followed.clear()
        self._stepper = weakref.ref(optimizer)
        return True

    def step(
        self, prepare: Callable[[], list[list[Any]]], dense: Mapping[str, ArrayLike] | None = None
    ) -> None:
        """Steps the store for an optimiser.

        `prepare` returns the lists of gradients, which the step empties if it succeeds.
        """
        self._has_failed = True
        self.store._step(self.dense if dense is None else lambda: dense, prepare)
        self._has_failed = False
        if self.loaded or self.checkpoint:
            self.checkpoint, self.loaded = None, set()

    # `EmbeddingStore` and `Writer` call the following methods.

    def before_a_step(self) -> None:
        """Freezes each table whose modules are all frozen, and thaws the others."""
        if self.is_freezing_settled:
            return
        store, frozen, thawed = self.store, set[str](), {*self._written}
        for parameter in self.parameters.values():
            if parameter.modules:
                (thawed if parameter.trains else frozen).update(parameter.names)
        # A gradient that was computed before a table was frozen is still applied, as in PyTorch.
        unfinished = {
            name
            for pending in self.gradients() + self.handed_over
            if pending
            for name in pending.names
        }
        for name in frozen | thawed:
            is_frozen = name in store._frozen or name not in thawed | unfinished
            with suppress(KeyError):
                store._reconfigure(store.table(name), {"frozen": is_frozen})
        self.is_freezing_settled = not (frozen - thawed) & unfinished

    def note_a_push(self, tables: Iterable[Table]) -> None:
        if not self._written.issuperset(names := [table.name for table in tables]):
            self._written.update(names)
            self.is_freezing_settled = False

    def note_new_settings(self) -> None:
        self.followed.clear()
        self.is_freezing_settled = False

    def check_that_it_has_its_own_rate(self, table: Table) -> None:
        stepper = self.stepper
        if (
            stepper is not None
            and stepper in self.holders
            and not self.store_optimizers
            and table.config.borrows_optimizer
        ):
            raise ValueError(
                f"table `{table.name}` follows the rate of {type(stepper).__name__}; set that, or "
                "give the table an optimiser of its own"
            )

    def note_a_rate(self, table: Table, rate: float) -> None:
        for optimizer in self.store_optimizers:
            optimizer._note_rate(table.name, rate)

    def note_a_discard(self) -> None:
        """Also drops the modules' gradients when the user discards after a failed step."""
        if self._has_failed:
            self.clear_gradients()


def trainer_of(store: EmbeddingStore) -> Trainer:
    if store._trainer is None:
        store._trainer = Trainer(store)
    trainer: Trainer = store._trainer
    return trainer


def _rebuild_parameter(
    tables: list[Table], trains: bool, dtype: torch.dtype, device: torch.device
) -> TableParameter:
    parameter = trainer_of(tables[0]._store).parameter(tables)
    parameter.move(lambda tensor: tensor.to(device, dtype))
    parameter.note_freezing(trains)
    return parameter


def holds(optimizer: torch.optim.Optimizer, parameter: TableParameter) -> bool:
    return any(each is parameter for group in optimizer.param_groups for each in group["params"])


def describe(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"table `{first}`" + f" and {len(others)} others" * bool(others)


def taking_turns() -> RuntimeError:
    return RuntimeError(
        "two optimisers are taking turns on one store, so its readers would see half an update. Give "
        "all of its tables' parameters to one optimiser, or make a StoreOptimizer"
    )


def unsharded(parameter: TableParameter) -> RuntimeError:
    return RuntimeError(
        f"each rank has its own copy of {describe(parameter.names)}, and would train other rows in it. "
        "Give `convert`, or the store, `ranks=tensorhold.torch.Ranks()`"
    )
