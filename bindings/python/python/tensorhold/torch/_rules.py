"""Makes a table that has no optimiser of its own follow a PyTorch optimiser.

The table takes that optimiser's update *rule*, such as Adam, with its settings and learning rate.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import tensorhold._settings as ours
from tensorhold import _native
from tensorhold._reading import features, native
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._trainer import Trainer, describe

# The settings of PyTorch's optimisers that the store does not implement, each with the one value
# that it can accept.
_LACKING = {
    "dampening": 0,
    "lr_decay": 0,
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
}
_FOLLOWED = "weight_decay", "momentum", "nesterov", "eps", "betas", "initial_accumulator_value"
# All the settings of a parameter group that affect the update, apart from the learning rate.
SETTINGS = *_FOLLOWED, *_LACKING, "decoupled_weight_decay"

_RULES: dict[Any, type[ours.Optimizer]] = {
    torch.optim.SGD: ours.SGD,
    torch.optim.Adagrad: ours.Adagrad,
    torch.optim.AdamW: ours.AdamW,
    torch.optim.Adam: ours.Adam,
    torch.optim.SparseAdam: ours.Adam,
}


def as_number(value: Any) -> Any:
    """Converts a group's setting to plain numbers, since PyTorch also allows tensors there."""
    if isinstance(value, tuple | list):
        return tuple(map(as_number, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def rule_of(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], what: str
) -> ours.Optimizer:
    """Returns the store's equivalent of `optimizer` with the settings of `group`.

    Raises `NotImplementedError` if there is none. `what` names the table in that error.
    """
    name, advice = type(optimizer).__name__, "give it an `optimizer` of its own"
    # A subclass uses the rule of its base class unless it overrides `step`. The wrapper that
    # PyTorch adds to every `step` does not count as an override.
    step = _unwrapped(type(optimizer).step)
    kind = next(
        (kind for kind in _RULES if isinstance(optimizer, kind) and step is _unwrapped(kind.step)),
        None,
    )
    if kind is None:
        known = ", ".join(kind.__name__ for kind in _RULES)
        raise NotImplementedError(f"{what} cannot learn by {name}; use one of {known}, or {advice}")
    for setting, neutral in _LACKING.items():
        if group.get(setting, neutral) != neutral:
            raise NotImplementedError(
                f"{what} cannot learn by {name} with `{setting}={group[setting]}`; {advice}"
            )
    rule = ours.AdamW if group.get("decoupled_weight_decay") else _RULES[kind]
    settings = {
        key: as_number(group[key]) for key in _FOLLOWED if key in group and hasattr(rule, key)
    }
    if rule is ours.Adam:
        settings["dense_eps"] = kind is torch.optim.Adam
    return rule(float(group["lr"]), **settings)


def _unwrapped(function: Any) -> Any:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


class Followed(NamedTuple):
    """The settings and the rate that a parameter's tables last took from a parameter group."""

    settings: list[Any]
    rate: float
    # The tables that follow the optimiser, and their number.
    tables: _native.Features
    count_of_tables: int


def follow(
    trainer: Trainer,
    optimizer: torch.optim.Optimizer,
    held: list[tuple[TableParameter, dict[str, Any]]],
    begun: set[str],
) -> None:
    """Copies each group's settings and rate to the tables of its `held` parameters.

    `begun` names the tables whose optimiser state belongs to this optimiser. Any other table has
    its state reset, as a new optimiser would in PyTorch, and is added to `begun`.
    """
    store = trainer.store
    for parameter, group in held:
        settings, rate = [group.get(key) for key in SETTINGS], float(group["lr"])
        last: Followed | None = trainer.followed.get(id(parameter))
        if last is None or last.settings != settings:
            _check_agreement(parameter, group, held)
            last = _take_rule(trainer, optimizer, parameter, group, begun)._replace(
                settings=settings
            )
        elif last.rate == rate:
            continue
        store._native.set_learning_rates(last.tables, [rate] * last.count_of_tables)
        trainer.followed[id(parameter)] = last._replace(rate=rate)


def _check_agreement(
    parameter: TableParameter,
    group: dict[str, Any],
    held: list[tuple[TableParameter, dict[str, Any]]],
) -> None:
    """Raises if one of the parameter's tables is also in another parameter group."""
    for other, its_group in held:
        if (shared := parameter.names & other.names) and its_group is not group:
            raise ValueError(
                f"{describe(shared)} is in two parameter groups, through two modules; put both in one"
            )


def _take_rule(
    trainer: Trainer,
    optimizer: torch.optim.Optimizer,
    parameter: TableParameter,
    group: dict[str, Any],
    begun: set[str],
) -> Followed:
    """Gives the group's rule to each of the parameter's tables that has no optimiser of its own."""
    store = trainer.store
    tables = [
        store.table(name) for name in sorted(parameter.names & {*store.snapshot().table_names()})
    ]
    configs = {table: config for table in tables if (config := table.config).borrows_optimizer}
    for table, config in configs.items():
        rule = rule_of(optimizer, group, f"table `{table.name}`")
        if table.name in begun:
            rule = replace(rule, lr=config.optimizer.lr)
        store._reconfigure(
            table, {**ours.to_native({"optimizer": rule}), "borrows_optimizer": True}
        )
        if table.name not in begun and type(rule) is type(config.optimizer):
            store._native.restart_optimizer(native(table))
        begun.add(table.name)
        store._scheduled.add(table.name)
    return Followed([], 0.0, features([*configs], None), len(configs))
