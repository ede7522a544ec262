"""The optimiser that steps a store."""

import tempfile
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tensorhold import _native
from tensorhold._reading import Unpicklable
from tensorhold._saves import StoreFolder
from tensorhold._store import EmbeddingStore
from tensorhold.torch._base import Tables
from tensorhold.torch._ranks import check_whole

_Step = TypeVar("_Step", bound=Callable[..., Any])


def _with_hooks(step: _Step) -> _Step:
    """PyTorch's wrapper takes a tenth of a small step, so this runs it only when it has work to do."""
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_work = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        # PyTorch has wrapped any subclass's own `step` already.
        return (watched if has_work and type(self).step is call else step)(self, *args, **kwargs)

    vars(call)["hooked"] = True
    return cast(_Step, call)


class StoreOptimizer(Unpicklable, torch.optim.Optimizer):
    """Steps a store with the gradients of its modules. Dense layers keep their own optimiser.

    Each table that the store has now is a parameter group, with a ``name`` and an ``lr``, so
    schedulers work. The rule is each table's own. A step uses up its gradients. Across ranks they
    are averaged, as ``DistributedDataParallel`` averages the dense ones.
    """

    # So that a GradScaler tells `step` of itself, which then refuses it.
    _step_supports_amp_scaling = True

    def __init__(self, store: EmbeddingStore) -> None:
        if not isinstance(store, EmbeddingStore):
            raise TypeError(f"expected an EmbeddingStore, not {store!r}")
        names = store.snapshot().table_names()
        if not names:
            raise ValueError("the store has no table yet")
        tables = [store.table(name) for name in names]
        rates = [store.learning_rate(table) for table in tables]
        groups = [
            {"params": [torch.empty(0)], "name": name, "lr": rate}
            for name, rate in zip(names, rates, strict=True)
        ]
        super().__init__(groups, {})
        self.store = store
        self._tables = Tables(tables, "sum", None)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients since the last step, both the modules' and those that writers pushed.

        Rows that writers have assigned or removed still take effect in the next step.
        """
        self.store._gradients.clear()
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
        if "grad_scale" in vars(self):
            for name in ["grad_scale", "found_inf"]:
                vars(self).pop(name, None)
            self.zero_grad()
            raise NotImplementedError("GradScaler is not supported; use autocast with bfloat16")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.store._step(dense, self._commit)
        return loss

    def _commit(self) -> None:
        rates = [group["lr"] for group in self.param_groups]
        self.store._native.set_learning_rates(self._tables.features(), rates)
        _native.commit_all(self.store._gradients)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused: the groups are the store's tables."""
        if hasattr(self, "store"):
            raise NotImplementedError("`add_param_group` is not supported; make a new optimiser")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The groups, and a full save of the store as tensors of bytes, weights included.

        It passes through a temporary folder. For a large store, use ``store.save`` instead.
        """
        check_whole(self.store, "state_dict")
        with tempfile.TemporaryDirectory() as folder:
            StoreFolder(folder).save(self.store.snapshot())
            files = {file.name: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}
        saved = {name: torch.from_numpy(data) for name, data in files.items()}
        return {**super().state_dict(), "store": saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces all of the store, with weights and settings. Its tables must have the same shapes.

        Its modules, tables and snapshots stay valid. Pending commits are replaced with the rest,
        and a writer that was opened earlier raises a ``RuntimeError`` if it commits afterwards.
        """
        check_whole(self.store, "load_state_dict")
        if "store" not in state_dict:
            raise ValueError("this is not the state_dict of a StoreOptimizer")
        with tempfile.TemporaryDirectory() as folder:
            for name, data in state_dict["store"].items():
                if Path(name).name != name:
                    raise ValueError(f"the state_dict names a file outside its folder: {name!r}")
                data.cpu().numpy().tofile(Path(folder, name))
            loaded = EmbeddingStore.restore(folder)
        ours, theirs = (
            [(name, store.table(name).dim) for name in store.snapshot().table_names()]
            for store in (self.store, loaded)
        )
        if ours != theirs:
            raise ValueError(f"the state_dict has the tables {theirs}, and the store {ours}")
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self.zero_grad()
        self.store._native = loaded._native
