"""Makes any of PyTorch's optimisers step the stores whose parameters it holds.

A hook before the step hides the tables' gradients from the optimiser's own code. A hook after the
step puts them back and steps each store. The stores go last so that the dense weights which they
publish include this step's update.
"""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tensorhold._ranks import before_a_collective_call
from tensorhold._store import EmbeddingStore
from tensorhold.torch import _callers, _checkpoints, _rules
from tensorhold.torch._gradient import TableGradient
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._trainer import Trainer, count_a_step, holds, taking_turns
from tensorhold.torch._weight import Weight

# The parameters of one store that an optimiser holds, each with its parameter group.
Held = list[tuple[TableParameter, dict[str, Any]]]

# The key under which a state_dict's parameter group holds the saved stores. They go in a group
# because PyTorch does not cast the tensors there when it loads them.
KEY = "tensorhold"


class Record:
    """The extra state that we attach to an optimiser which holds a table's parameter."""

    def __init__(self, is_new: bool) -> None:
        # For each store, keyed by `id(trainer)`, the tables whose optimiser state belongs to this
        # optimiser. An optimiser that was unpickled is not `is_new`, and owns the state of all
        # tables.
        self.begun: dict[int, set[str]] = {}
        self.is_new = is_new
        # While the optimiser's `step` runs: the stack frame of that call, and the hidden gradients.
        self.call: FrameType | None = None
        self.hidden: dict[TableParameter, TableGradient] = {}
        # While `load_state_dict` runs: each store with the save that it is about to load.
        self.loading: list[tuple[EmbeddingStore, Any]] = []

    def begun_in(self, store: EmbeddingStore) -> set[str]:
        """Returns the names of the store's tables whose state belongs to this optimiser."""
        trainer = store._trainer
        if id(trainer) not in self.begun:
            goes_on = not self.is_new or (store._is_resumed and not trainer.has_had_a_stepper)
            self.begun[id(trainer)] = {*store.snapshot().table_names()} if goes_on else set()
        return self.begun[id(trainer)]


def held_by(optimizer: torch.optim.Optimizer) -> dict[EmbeddingStore, Held]:
    """Returns the table parameters that `optimizer` holds, with their groups, by store.

    The result is empty for a `StoreOptimizer`, which steps its store without these hooks.
    """
    stores: dict[EmbeddingStore, Held] = {}
    for group in () if getattr(optimizer, "_steps_one_store", False) else optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) is TableParameter:
                if store := parameter.store():
                    stores.setdefault(store, []).append((parameter, group))
            elif type(parameter) is Weight:
                raise RuntimeError(
                    "this optimiser has the `weight` of a converted module, which is no longer a parameter. "
                    "Make the optimiser after `convert`, from `model.parameters()`"
                )
    return stores


def _record(optimizer: Any, stores: dict[EmbeddingStore, Held], is_new: bool = False) -> Record:
    """Returns the optimiser's `Record`. The first call creates it and adds the state_dict hooks."""
    if "_tensorhold" not in vars(optimizer):
        optimizer._tensorhold = Record(is_new)
        optimizer.register_state_dict_post_hook(_save, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_before_a_load)
        optimizer.register_load_state_dict_post_hook(_after_a_load, prepend=True)
    for store in stores:
        store._trainer.holders.add(optimizer)
    record: Record = optimizer._tensorhold
    return record


def _before_a_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    count_a_step()
    if not (stores := held_by(optimizer)):
        return None
    record = _record(optimizer, stores)
    # A subclass's `step` may call that of its base class, which runs the hooks a second time.
    if record.call is not None and record.call in _callers.frames():
        return None
    record.call, record.hidden = sys._getframe(1), {}
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _hide(optimizer, record, stores)

    def hiding() -> Any:
        _show(record)
        loss = closure()
        _hide(optimizer, record, stores)
        return loss

    if len(args) > 1:
        return (args[0], hiding, *args[2:]), kwargs
    return args, {**kwargs, "closure": hiding}


def _hide(optimizer: Any, record: Record, stores: dict[EmbeddingStore, Held]) -> None:
    """Takes the tables' gradients off their parameters, so that the optimiser skips them.

    This also checks the gradients and the settings, so that such an error is raised before the
    dense layers have been updated without the tables.
    """
    # A GradScaler does not unscale or skip a fused optimiser. It sets these two attributes instead.
    scale, is_skipped = (
        getattr(optimizer, "grad_scale", None),
        getattr(optimizer, "found_inf", False),
    )
    hidden = {}
    for store, held in stores.items():
        trainer: Trainer = store._trainer
        gradients = {
            parameter: gradient for parameter, _ in held if (gradient := parameter.grad) is not None
        }
        hidden.update(gradients)
        if is_skipped:
            continue
        for gradient in gradients.values():
            if scale is not None and not gradient.pending.is_unscaled:
                gradient.div_(scale)
                gradient.pending.is_unscaled = True
        if trainer.store_optimizers:
            for parameter in gradients:
                trainer.hand_over(parameter)
                del hidden[parameter]
            continue
        with before_a_collective_call(store._ranks):
            begun = record.begun_in(store)
            if trainer.stepper is not optimizer:
                _check_alone(trainer, optimizer)
                trainer.claim(optimizer)
            for gradient in gradients.values():
                gradient.pending.check()
            _rules.follow(
                trainer, optimizer, [pair for pair in held if pair[0] in gradients], begun
            )
    record.hidden = hidden
    for parameter in hidden:
        parameter.grad = None


def _check_alone(trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
    """Raises if a different optimiser holds another of the store's parameters with a gradient."""
    for parameter in trainer.parameters.values():
        is_anothers = not holds(optimizer, parameter) and any(
            holds(other, parameter) for other in trainer.holders if other is not trainer.stepper
        )
        if is_anothers and parameter.grad is not None:
            raise taking_turns()


def _show(record: Record) -> None:
    """Puts the hidden gradients back on their parameters."""
    for parameter, gradient in record.hidden.items():
        parameter.grad = gradient
    record.hidden = {}


def _after_a_step(optimizer: Any, *_: Any) -> None:
    record: Record | None = vars(optimizer).get("_tensorhold")
    if record is None or record.call is not sys._getframe(1):
        return
    record.call = None
    _show(record)
    for store, held in held_by(optimizer).items():
        if not store._trainer.store_optimizers and not getattr(optimizer, "found_inf", False):
            store._trainer.step(lambda: [_lend(parameter) for parameter, _ in held])  # noqa: B023


def _lend(parameter: TableParameter) -> list[Any]:
    """Returns a copy of the list of a parameter's gradients, for a step to consume.

    The parameter keeps its gradient until `zero_grad`, as any parameter does in PyTorch.
    """
    if (gradient := parameter.grad) is None:
        return []
    parts = [*gradient.pending.closed()]
    gradient.pending.check()
    return parts


def _place(optimizer: torch.optim.Optimizer, held: Held) -> tuple[int, int]:
    """Returns the index of the group with a store's first parameter, and its index in the group."""
    parameter, group = held[0]
    return [id(each) for each in optimizer.param_groups].index(id(group)), [
        *map(id, group["params"])
    ].index(id(parameter))


def _save(optimizer: Any, state: dict[str, Any]) -> None:
    """Adds a full save of each store to the optimiser's state_dict."""
    for store, held in held_by(optimizer).items():
        if not store._trainer.store_optimizers and not _checkpoints.leaves_tables_out():
            group, position = _place(optimizer, held)
            saved = {
                "files": _checkpoints.save_store(store),
                "begun": sorted(optimizer._tensorhold.begun_in(store)),
            }
            state["param_groups"][group].setdefault(KEY, {})[position] = saved


def _before_a_load(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Takes the saved stores out of a state_dict, and keeps them for `_after_a_load`."""
    groups, loading = state["param_groups"], []
    for store, held in held_by(optimizer).items():
        number, position = _place(optimizer, held)
        saved = groups[number] if number < len(groups) else {"params": []}
        if len(saved["params"]) < len(held[0][1]["params"]):
            raise ValueError(
                "this state has fewer parameters than the optimiser. If it is from before tables were "
                "parameters, pass it through `tensorhold.torch.migrate_optimizer_state`"
            )
        if position in saved.get(KEY, {}):
            loading.append((store, saved[KEY][position]))
        elif any(
            torch.is_tensor(value) and value.dim() > 0 and value.numel() > 0
            for value in state["state"].get(saved["params"][position], {}).values()
        ):
            raise NotImplementedError(
                "a table cannot take the optimiser's state of a torch.nn.Embedding"
            )
    optimizer._tensorhold.loading = loading
    return {
        **state,
        "param_groups": [
            {key: value for key, value in group.items() if key != KEY} for group in groups
        ],
    }


def _after_a_load(optimizer: Any) -> None:
    record: Record = optimizer._tensorhold
    loading, record.loading = record.loading, []
    for store, saved in loading:
        _checkpoints.load_store(store, saved["files"], keeps_weights=True)
        record.begun[id(store._trainer)] = {*saved["begun"]}


HOOKS = {_before_a_step, _after_a_step}


def install() -> None:
    register_optimizer_step_pre_hook(_before_a_step)
    register_optimizer_step_post_hook(_after_a_step)
    # PyTorch has no hook for the creation of an optimiser, but our state_dict hooks must be in
    # place before its first `load_state_dict`. So we wrap a method that every constructor calls.
    add: Callable[..., None] = torch.optim.Optimizer.add_param_group

    @wraps(add)
    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        if any(
            isinstance(each, TableParameter | Weight) for each in self.param_groups[-1]["params"]
        ) and (stores := held_by(self)):
            _record(self, stores, is_new=True)

    torch.optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
