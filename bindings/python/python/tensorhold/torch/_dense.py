"""Helpers for the dense part of a model or an optimiser, which is all but the store's tables."""

import itertools
import threading
import weakref
from typing import Any

import torch

from tensorhold._store import EmbeddingStore
from tensorhold.torch._base import TablesModule
from tensorhold.torch._checkpoints import leaving_tables_out, outdated
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._trainer import trainer_of


def dense_state_dict(owner: torch.nn.Module | torch.optim.Optimizer) -> dict[str, Any]:
    """Returns the ``state_dict`` of a model or an optimiser without its tables.

    Keep the result beside the folder that ``store.save`` writes. Unlike ``state_dict``, this also
    works for a sharded store. Load it into a model with ``strict=False``.
    """
    with leaving_tables_out():
        return owner.state_dict()


def publish_dense(model: torch.nn.Module) -> None:
    """Makes each optimiser step publish the model's dense weights together with the rows.

    Snapshots, saves and followers then have the weights as ``Snapshot.dense``, with bfloat16
    converted to float32. Loading the model's whole ``state_dict`` publishes them too.

    With two optimisers, step the one that holds the tables, or the ``StoreOptimizer``, last. If the
    model's parameters have changed since the store's last step, ``store.save`` on the training
    thread first publishes them, in an extra step with ``is_load=True``.

    Raises ``ValueError`` if the model has no module over a store's table. A follower's do not
    count.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {model!r}")
    stores = {
        module._tables.store
        for module in model.modules()
        if isinstance(module, TablesModule) and not module._tables.is_read_only
    }
    if not stores:
        raise ValueError("the model has no module over a store's table that it could train")
    reference, thread = weakref.ref(model), threading.get_ident()

    def weights() -> dict[str, Any] | None:
        nonlocal thread
        thread = threading.get_ident()
        if (model := reference()) is None:
            return None
        return {name: _for_numpy(value) for name, value in dense_state_dict(model).items()}

    def publish_if_outdated(store: EmbeddingStore) -> None:
        # Only the training thread publishes here. Another thread may be saving in the middle of an
        # optimiser's step, when the dense weights are half updated, and should save the last step.
        if thread != threading.get_ident() or (model := reference()) is None:
            return
        if outdated(store, dense := weights() or {}, dict(model.named_parameters())):
            store.step(dense, is_load=True)

    for store in stores:
        trainer_of(store).dense = weights
        store._before_a_save = publish_if_outdated


def _for_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.to("cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype)


def migrate_optimizer_state(
    optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> dict[str, Any]:
    """Converts a dense optimiser's ``state_dict`` from release 0.2, for ``optimizer`` to load.

    Such a state has no entries for the tables' parameters, which ``optimizer`` now holds. The
    result is a copy with those entries added. Groups that already have them are unchanged. Raises
    ``ValueError`` if the state and the optimiser have different numbers of parameter groups.
    """
    saved_groups = state_dict["param_groups"]
    if len(saved_groups) != len(optimizer.param_groups):
        raise ValueError(
            f"the state has {len(saved_groups)} groups, and the optimiser {len(optimizer.param_groups)}"
        )
    unused = itertools.count(
        1 + max((key for group in saved_groups for key in group["params"]), default=0)
    )
    groups = []
    for saved, group in zip(saved_groups, optimizer.param_groups, strict=True):
        is_table = [isinstance(parameter, TableParameter) for parameter in group["params"]]
        if len(saved["params"]) == is_table.count(False) < len(is_table):
            keys = iter(saved["params"])
            saved = {**saved, "params": [next(unused if each else keys) for each in is_table]}
            saved.pop("param_names", None)
        groups.append(saved)
    return {**state_dict, "param_groups": groups}
