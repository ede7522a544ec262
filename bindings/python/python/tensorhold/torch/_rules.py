"""Gives a table that has no optimiser of its own the rule, the settings and the rate of PyTorch's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import tensorhold._settings as ours
from tensorhold import _native
from tensorhold._reading import features, native
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._trainer import Trainer, describe

# The settings that change what PyTorch's optimisers compute, and the values that we can follow for those that we lack.
_LACKING = {
    "dampening": 0,
    "lr_decay": 0,
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
}
_FOLLOWED = "weight_decay", "momentum", "nesterov", "eps", "betas", "initial_accumulator_value"
SETTINGS = *_FOLLOWED, *_LACKING, "decoupled_weight_decay"

_RULES: dict[Any, type[ours.Optimizer]] = {
    torch.optim.SGD: ours.SGD,
    torch.optim.Adagrad: ours.Adagrad,
    torch.optim.AdamW: ours.AdamW,
    torch.optim.Adam: ours.Adam,
    torch.optim.SparseAdam: ours.Adam,
}


def as_number(value: Any) -> Any:
    """A group may have tensors in place of numbers."""
    if isinstance(value, tuple | list):
        return tuple(map(as_number, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def rule_of(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], what: str
) -> ours.Optimizer:
    name, advice = type(optimizer).__name__, "give it an `optimizer` of its own"
    # A subclass has its base's rule unless it has a `step` of its own, beyond the wrapper that PyTorch adds.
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
    settings: list[Any]
    rate: float
    # The tables that follow the optimiser, and how many they are.
    tables: _native.Features
    count_of_tables: int


def follow(
    trainer: Trainer,
    optimizer: torch.optim.Optimizer,
    held: list[tuple[TableParameter, dict[str, Any]]],
    begun: set[str],
) -> None:
    """Brings the tables of the `held` parameters up to date with their groups.

    `begun` has the tables whose state is this optimiser's. Any other starts afresh, as it would in PyTorch.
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
