"""Runs a model on the rows and dense weights of one snapshot.

The model itself is not modified, so several threads may share it.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorhold import _native
from tensorhold._reading import Snapshot
from tensorhold.torch._base import TablesModule
from tensorhold.torch._checkpoints import leaving_tables_out
from tensorhold.torch._functions import PINNED
from tensorhold.torch._inputs import eager

# Caches, for each model, the dense weights that it was last pinned to: their identity, and the
# tensors by name.
_LAST: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[_native.DenseId, dict[str, torch.Tensor]]]" = weakref.WeakKeyDictionary()


class _Substituting(TorchFunctionMode):
    """Gives each operation on this thread the pinned weights in place of the model's own."""

    def __init__(
        self, by_id: dict[int, torch.Tensor], empty: dict[int, tuple[str, torch.Tensor]]
    ) -> None:
        super().__init__()
        self._by_id, self._empty = by_id, empty

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        # Some of PyTorch's operations accept a meta tensor, and return uninitialised memory.
        if id(value) in self._empty:
            raise ValueError(
                f"`{self._empty[id(value)][0]}` is on the meta device, so it has no values. A snapshot "
                "gives only what is in the model's `state_dict`, and nothing with `dense=False`; build "
                "the model on the CPU, or give that tensor its values"
            )
        return self._by_id.get(id(value), value)

    @eager
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = {name: self._swapped(value) for name, value in (kwargs or {}).items()}
        return function(*self._swapped(args), **named)


@contextmanager
def pinned(model: torch.nn.Module, snapshot: Snapshot, *, dense: bool = True) -> Iterator[None]:
    """Makes ``model`` read all of its tables and dense weights from ``snapshot`` inside the block.

    This affects only the current thread, and turns gradients off. ``snapshot`` must come from the
    follower or store that has the model's tables, and the trainer must have called
    ``publish_dense``. With ``dense=False``, the model uses its own dense weights instead.

    Tensors that are not in the model's ``state_dict``, such as non-persistent buffers, keep their
    own values. Using one that is on the meta device raises ``ValueError``. A ``torch.jit.script``
    function or a C++ extension receives the model's own weights, so pass it ``weight.detach()`` to
    give it the snapshot's.

    Raises ``ValueError`` if the snapshot is from elsewhere, if it lacks a dense weight or has it in
    another shape, or if a layer that tracks running statistics is in training mode. Raises
    ``NotImplementedError`` for a sharded store's snapshot, or for a scripted module.
    """
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"expected a Snapshot, not {snapshot!r}")
    if snapshot._ranks is not None:
        raise NotImplementedError("one rank's snapshot lacks the others' rows; pin a follower's")
    modules = dict(model.named_modules())
    ours = {name: each for name, each in modules.items() if isinstance(each, TablesModule)}
    if not any(module._tables.store is snapshot._source for module in ours.values()):
        raise ValueError(
            "the snapshot is not of the store or the follower that has the model's tables"
        )
    weights = _dense_weights(model, modules, snapshot) if dense else {}
    empty = _without_values(modules, weights)
    with ExitStack() as stack:
        stack.callback(
            PINNED.reset, PINNED.set({**PINNED.get(), snapshot._source: snapshot._native})
        )
        stack.enter_context(torch.no_grad())
        if weights or empty:
            stack.enter_context(_Substituting(weights, empty))
        yield


def _without_values(
    modules: dict[str, torch.nn.Module], weights: dict[int, torch.Tensor]
) -> dict[int, tuple[str, torch.Tensor]]:
    """Returns the model's meta tensors that `weights` does not replace, with names, by `id`."""
    with torch._C.DisableTorchFunction():
        return {
            id(value): (f"{prefix}.{name}".lstrip("."), value)
            for prefix, module in modules.items()
            for members in (module._parameters, module._buffers, vars(module))
            for name, value in [*members.items()]
            if type(value) in (torch.Tensor, torch.nn.Parameter)
            and id(value) not in weights
            and value.is_meta
        }


def _dense_weights(
    model: torch.nn.Module, modules: dict[str, torch.nn.Module], snapshot: Snapshot
) -> dict[int, torch.Tensor]:
    """Returns the snapshot's dense weights, keyed by the `id` of the tensor that each replaces."""
    for name, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise NotImplementedError(f"`{name}` is scripted, so its weights cannot be pinned")
        if module.training and getattr(module, "track_running_stats", False):
            raise ValueError(
                f"`{name}` would change its pinned statistics; call `model.eval()` first"
            )
    key, (last_key, tensors) = snapshot._native.dense_id(), _LAST.get(model, (None, {}))
    # Disable torch functions, or an enclosing `pinned` block would swap the model's own tensors.
    with leaving_tables_out(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        if key != last_key:
            tensors = {
                _plain(name): torch.from_numpy(array)
                for name, array in (snapshot.dense or {}).items()
            }
            _LAST[model] = key, tensors
        weights = {}
        for name, own in model.state_dict(keep_vars=True).items():
            if isinstance(own, torch.Tensor):
                weights[id(own)] = tensors[_plain(name)] = _like(
                    own, tensors.get(_plain(name)), name, snapshot.step
                )
    return weights


def _plain(name: str) -> str:
    """Removes the prefixes that `torch.compile` adds to a parameter's name."""
    return name.replace("_orig_mod.", "")


def _like(own: torch.Tensor, saved: torch.Tensor | None, name: str, step: int) -> torch.Tensor:
    """Checks the `saved` weight, and gives it the device, dtype and `requires_grad` of `own`."""
    if saved is None:
        raise ValueError(
            f"step {step} has no dense weights `{name}`; call `publish_dense(model)` in the trainer "
            "before a step of the optimiser that holds the tables, or keep the model's own with `dense=False`"
        )
    if saved.shape != own.shape:
        raise ValueError(
            f"`{name}` has the shape {tuple(own.shape)}, and {tuple(saved.shape)} in step {step}"
        )
    device = torch.device("cpu") if own.is_meta else own.device
    if (saved.device, saved.dtype, saved.requires_grad) == (device, own.dtype, own.requires_grad):
        return saved
    # Some of PyTorch's operations sum in a different order depending on `requires_grad`.
    return saved.detach().to(device, own.dtype).requires_grad_(own.requires_grad)
