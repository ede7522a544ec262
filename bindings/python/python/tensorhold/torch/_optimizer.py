"""The optimiser that steps a store by its tables' own rules."""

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
from tensorhold.torch._trainer import Trainer, trainer_of

_Step = TypeVar("_Step", bound=Callable[..., Any])


def _with_hooks(step: _Step) -> _Step:
    """PyTorch's wrapper takes a tenth of a small step, so this runs it only when it has work to do."""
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
    """One table's parameter group. A setting takes effect as it is written, so a save has a scheduler's last change."""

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
    """Steps a store by each table's own rule. While one exists, no other optimiser steps that store.

    Each table that the store has now is a parameter group, with a ``name`` and an ``lr``, so
    schedulers work. The rates start as the tables were configured, or on a restored store where the
    saved run had left them. A step uses up its gradients. Across ranks they are averaged, as
    ``DistributedDataParallel`` averages the dense ones.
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
        """Lets a `GradScaler`, and any clipping of this optimiser's parameters, reach it."""
        group = next(
            (group for group in self.param_groups if group["name"] in parameter.names),
            self.param_groups[0],
        )
        group["params"].append(parameter)

    def _set(self, name: str, key: str, value: Any) -> None:
        if key == "lr":
            self._rates[name] = float(value)
            if self._trainer.stepper in (self, None):
                # The step raises for a bad rate, and across ranks tells the others.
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
        self._rates.pop(name, None)
        for group in self.param_groups:
            if group["name"] == name:
                dict.__setitem__(group, "lr", rate)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients since the last step, both the modules' and those that writers pushed.

        Rows that writers have assigned or removed still take effect in the next step.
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
        """Takes one step of the store, and publishes the ``dense`` weights with it.

        Give it ``dense`` after the dense layers' own step, so that both are of one step. After an
        error no row has changed, and the gradients stay until ``zero_grad``. After Ctrl-C they
        have all been applied or all stay, so calling it again applies each of them once.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        Trainer.all_steps += 1
        self._trainer.step(self._prepare, dense)
        self._trainer.clear_gradients()
        return loss

    def _prepare(self) -> list[list[Any]]:
        trainer = self._trainer
        if trainer.claim(self):
            # An unscheduled table already has its group's rate.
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
        """Refused: the groups are the store's tables."""
        if hasattr(self, "store"):
            raise NotImplementedError("`add_param_group` is not supported; make a new optimiser")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The groups, and a full save of the store as tensors of bytes, weights included.

        It passes through a temporary folder. For a large store, use ``store.save`` instead.
        """
        state = super().state_dict()
        for number, group in enumerate(state["param_groups"]):
            group["params"] = [number]
        if not _checkpoints.leaves_tables_out():
            state["store"] = _checkpoints.save_store(self.store)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the store's rows and their optimisers. The limits stay, and so does a table that it lacks.

        Its modules, tables and snapshots stay valid. Pending commits are replaced with the rest,
        and a writer that was opened earlier raises a ``RuntimeError`` if it commits afterwards.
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
    rate = (
        table.config.optimizer.lr if table.name in store._scheduled else store.learning_rate(table)
    )
    # A GradScaler needs a gradient in each optimiser, even once a dense one has handed the tables' over.
    stand_in = torch.zeros(1, dtype=torch.float32, device="cpu")
    stand_in.grad = torch.zeros_like(stand_in)
    return {"params": [stand_in], "name": table.name, "lr": rate}
