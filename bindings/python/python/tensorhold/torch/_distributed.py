"""Keeps tables' parameters out of the gradient buckets of `DistributedDataParallel`.

A sharded store averages its own gradients across ranks.
"""

from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from tensorhold.torch._base import TablesModule
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._trainer import unsharded


def _on_wrapping(wrapper: Any, name: str, model: Any) -> None:
    """Makes a `DistributedDataParallel` ignore the tables of the model that it is wrapping.

    PyTorch calls this hook whenever any module is given a child. At that point the wrapper has
    listed its parameters, but has not yet used the list.
    """
    if name != "module" or not isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
        return
    ours = {
        path: each
        for path, each in model.named_modules(remove_duplicate=False)
        if isinstance(each, TablesModule) and not each._tables.is_read_only
    }
    if not ours:
        return
    for path, module in ours.items():
        wrapper.parameters_to_ignore.update([f"{path}.weight", f"{path}.weight".removeprefix(".")])
        if module._tables.store._ranks is None and wrapper.process_group.size() > 1:
            module._tables.store._trainer.is_replicated = True
            if not module.freeze:
                raise unsharded(module._parameter)
    wrapper._module_parameters = [
        each for each in wrapper._module_parameters if not isinstance(each, TableParameter)
    ]
    if not any(each.requires_grad for each in wrapper._module_parameters):
        raise RuntimeError(
            "the model trains only tables, which need no DistributedDataParallel; their store's `ranks` averages them"
        )


def install() -> None:
    register_module_module_registration_hook(_on_wrapping)
