"""``StoreOptimizer``, which steps a store with each table's own optimiser settings."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from numpy.typing import ArrayLike
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tensorhold._reading import Table, Unpicklable, native
from tensorhold._settings import to_native
from tensorhold._store import EmbeddingStore
from tensorhold.torch import _checkpoints, _rules, _stock
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._trainer import count_a_step, trainer_of

_Step = TypeVar("_Step", bound=Callable[..., Any])


def _with_hooks(step: _Step) -> _Step:
    """Wraps `step` so that PyTorch's hook and profiler wrapper runs only when it is needed.

    That wrapper takes a tenth of the time of a small step.
    """
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_work = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)
            > len(_stock.HOOKS)
            or torch._C._autograd._profiler_enabled()
        )
        # PyTorch has wrapped any subclass's own `step` already.
        return (watched if has_work and type(self).step is call else step)(self, *args, **kwargs)

    vars(call)["hooked"] = True
    return cast(_Step, call)


class _Group(dict[str, Any]):
    """The parameter group of one table.

    Writing a setting passes it to the store at once, so a save includes a scheduler's last change.
    """

    optimizer: "weakref.ref[StoreOptimizer]"

    def __setitem__(self, key: str, value: Any) -> None:
        if optimizer := self.optimizer():
            optimizer._set(self["name"], key, value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: str, value: Any = None) -> Any:
        if key not in self:
            self[key] = value
        return self[key]

    def __ior__(self, other: Any) -> "_Group":  # type: ignore[override, misc]  # noqa: PYI034
        self.update(other)
        return self

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class StoreOptimizer(Unpicklable, torch.optim.Optimizer):
    """A PyTorch optimiser that steps ``store``, updating each table with its own ``optimizer``.

    While a ``StoreOptimizer`` exists, no other optimiser steps its store. Each table that the store
    has at construction is a parameter group with a ``name`` and an ``lr``, so schedulers work. The
    rates start as the tables were configured, or in a restored store as the saved run left them.

    A step clears the gradients that it applies. In a sharded store, gradients are averaged across
    ranks, as ``DistributedDataParallel`` averages the dense ones.

    Raises ``ValueError`` if the store has no tables.
    """

    _steps_one_store = True

    def __init__(self, store: EmbeddingStore) -> None:
        if not isinstance(store, EmbeddingStore):
            raise TypeError(f"expected an EmbeddingStore, not {store!r}")
        tables = [store.table(name) for name in store.snapshot().table_names()]
        if not tables:
            raise ValueError("the store has no table yet")
        super().__init__([_first_group(store, table) for table in tables], {})
        self.store, self._trainer = store, trainer_of(store)
        # The rates that the store has not been given yet, by the table's name.
        self._rates: dict[str, float] = {}
        self.param_groups = [*map(self._watch, self.param_groups)]
        self._trainer.store_optimizers.add(self)
        for parameter in self._trainer.parameters.values():
            self._hold(parameter)

    def _watch(self, members: Mapping[str, Any]) -> dict[str, Any]:
        group = _Group(members)
        group.optimizer = weakref.ref(self)
        return group

    def _hold(self, parameter: TableParameter) -> None:
        """Adds `parameter` to a group, so that a `GradScaler` or gradient clipping finds it."""
        group = next(
            (group for group in self.param_groups if group["name"] in parameter.names),
            self.param_groups[0],
        )
        group["params"].append(parameter)

    def _set(self, name: str, key: str, value: Any) -> None:
        """Passes a change of one setting in a parameter group on to the table `name`."""
        if key == "lr":
            self._rates[name] = float(value)
            if self._trainer.stepper in (self, None):
                # An invalid rate stays in `_rates`. The next step raises the error, and passes it
                # on to any other ranks.
                with suppress(ValueError):
                    self._apply_rates()
        elif key in ("name", "params"):
            raise NotImplementedError(f"a group's `{key}` cannot be changed; make a new optimiser")
        elif key in (*_rules.SETTINGS, "max_grad_norm", "beta", "l1", "l2", "dense_eps", "alpha"):
            table = self.store.table(name)
            if not hasattr(rule := table.config.optimizer, key):
                raise NotImplementedError(
                    f"table `{name}` learns by {type(rule).__name__}, which has no `{key}`"
                )
            changed = to_native({"optimizer": replace(rule, **{key: _rules.as_number(value)})})
            self.store._reconfigure(table, {"optimizer": changed["optimizer"]})

    def _apply_rates(self) -> None:
        store = self.store
        for name, rate in [*self._rates.items()]:
            with suppress(KeyError):
                store._native.set_learning_rate(store._native.table(name), rate)
                store._scheduled.add(name)
            del self._rates[name]

    def _note_rate(self, name: str, rate: float) -> None:
        """Shows a rate from `store.set_learning_rate` in the table's parameter group."""
        self._rates.pop(name, None)
        for group in self.param_groups:
            if group["name"] == name:
                dict.__setitem__(group, "lr", rate)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the pending gradients, both from modules and from writers' commits.

        Rows that writers have assigned or removed still take effect in the next step.
        ``set_to_none`` is ignored.
        """
        self._trainer.clear_gradients()
        self.store.discard_gradients()

    @_with_hooks
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        dense: Mapping[str, ArrayLike] | None = None,
    ) -> Any:
        """Takes one step of the store, and returns the result of ``closure`` if one is given.

        ``dense`` has dense weights to publish with the rows. Step the dense layers' optimiser
        first, so that the weights and the rows come from the same training step.

        Raises the errors of ``EmbeddingStore.step``, and ``ValueError`` if a gradient has a NaN or
        an infinity. After an error no row has changed, and the gradients stay until ``zero_grad``.
        After Ctrl-C the gradients have either all been applied or all been kept, so calling
        ``step`` again applies each of them exactly once.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        count_a_step()
        self._trainer.step(self._prepare, dense)
        self._trainer.clear_gradients()
        return loss

    def _prepare(self) -> list[list[Any]]:
        """Gives the store any new learning rates, and returns the gradients for the step."""
        trainer = self._trainer
        if trainer.claim(self):
            # `claim` has reset the rates that optimisers had set. Queue each group's rate that now
            # differs from its table's.
            self._rates = {
                group["name"]: float(group["lr"])
                for group in self.param_groups
                if group["lr"] != _rate(self.store, group["name"])
            }
        if self._rates:
            self._apply_rates()
        gradients = trainer.gradients()
        if trainer.handed_over:
            gradients = [*dict.fromkeys(trainer.handed_over + gradients)]
        lists = [pending.close() for pending in gradients]
        for pending in gradients:
            pending.check()
        return lists

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raises ``NotImplementedError``, because the groups are the store's tables."""
        if hasattr(self, "store"):
            raise NotImplementedError("`add_param_group` is not supported; make a new optimiser")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Returns the parameter groups and a full save of the store, including its weights.

        The save's files pass through a temporary folder, and are returned as byte tensors. For a
        large store, use ``store.save`` instead. Raises ``NotImplementedError`` for a sharded store.
        """
        state = super().state_dict()
        for number, group in enumerate(state["param_groups"]):
            group["params"] = [number]
        if not _checkpoints.leaves_tables_out():
            state["store"] = _checkpoints.save_store(self.store)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the store's rows and optimiser state, and the groups, with the saved ones.

        Each table keeps its current admission, eviction and ``frozen`` settings. A table that is
        not in ``state_dict`` is kept. Existing modules, tables and snapshots stay valid. Pending
        commits are discarded, and a writer that was opened before the load raises ``RuntimeError``
        if it commits afterwards.

        Raises ``ValueError`` if the state is not from a ``StoreOptimizer``, or has a table that the
        store lacks or has with another width. Raises ``NotImplementedError`` for a sharded store.
        """
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, {**state_dict}) or state_dict
        saved = {group.get("name"): group for group in state_dict.get("param_groups", [{}])}
        if None in saved:
            raise ValueError("this is not the state_dict of a StoreOptimizer")
        if "store" in state_dict:
            _checkpoints.load_store(self.store, state_dict["store"], keeps_weights=False)
        for group in self.param_groups:
            members = {**saved.get(group["name"], group), "params": group["params"]}
            group.clear()
            dict.update(group, members)
            group["lr"] = members["lr"]
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)


def _rate(store: EmbeddingStore, name: str) -> float | None:
    with suppress(KeyError):
        return store._native.learning_rate(native(store.table(name)))
    return None


def _first_group(store: EmbeddingStore, table: Table) -> dict[str, Any]:
    """Returns the initial parameter group of `table`."""
    rate = (
        table.config.optimizer.lr if table.name in store._scheduled else store.learning_rate(table)
    )
    # A GradScaler fails on an optimiser that has no gradient. The tables' parameters have none once
    # a dense optimiser has handed their gradients over, so each group gets a dummy tensor that has
    # one.
    stand_in = torch.zeros(1, dtype=torch.float32, device="cpu")
    stand_in.grad = torch.zeros_like(stand_in)
    return {"params": [stand_in], "name": table.name, "lr": rate}
