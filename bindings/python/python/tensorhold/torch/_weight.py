"""The ``weight`` of a converted module: a tensor that represents the module's original rows.

The tensor has no values of its own. Each operation on it reads the current rows from the table,
with gradients, and an operation that writes to it takes a step of the store. Conversion turns the
old parameter object itself into this tensor, so existing references to that object keep working.
"""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tensorhold._reading import Table
from tensorhold.torch import _checkpoints, _functions
from tensorhold.torch._inputs import Tables, eager
from tensorhold.torch._parameter import TableParameter, name_of, plainly

# These attributes and methods depend only on the shape and dtype, so they read no rows.
_OF_THE_SHAPE = {
    "shape",
    "size",
    "dim",
    "ndim",
    "ndimension",
    "numel",
    "nelement",
    "__len__",
    "element_size",
}
# These are forwarded to the table's parameter.
_OF_THE_PARAMETER = {
    *(
        "dtype",
        "device",
        "layout",
        "is_cpu",
        "is_cuda",
        "is_meta",
        "is_sparse",
        "is_floating_point",
    ),
    *("is_leaf", "grad_fn", "requires_grad", "requires_grad_", "grad"),
}
# These would need a real parameter, so they raise.
_NEEDS_A_PARAMETER = {
    "register_hook",
    "register_post_accumulate_grad_hook",
    "retain_grad",
    "share_memory_",
}

_reduce: Any = torch.Tensor.__reduce_ex__


class Weight(torch.Tensor):
    """A converted module's ``weight``, which represents the rows of the ids below ``rows``."""

    tables: Tables
    rows: int
    parameter: TableParameter
    is_detached: bool

    @classmethod
    def of(
        cls,
        table: Table,
        rows: int,
        parameter: TableParameter,
        is_detached: bool = False,
        old: Any = None,
    ) -> "Weight":
        """Creates a `Weight`, or turns the `old` parameter object into one in place."""
        with torch.inference_mode(False):
            self: Any = torch.empty(0, device="cpu") if old is None else old
            self.grad, self.data = None, self.new_empty(0)
            # Autograd then refuses a gradient that has not come through `__torch_function__`.
            self.requires_grad_(not is_detached)
        self.__class__ = cls
        self.tables, self.rows, self.parameter = Tables([table], "sum", None), rows, parameter
        self.is_detached = is_detached
        weight: Weight = self
        return weight

    def read(self) -> torch.Tensor:
        store, table = self.tables.store, self.tables.all[0]
        batch = self.tables.batch(
            lambda features: features.of_ids(np.arange(self.rows, dtype=np.uint64))
        )
        records = torch.is_grad_enabled() and not self.is_detached and self.parameter.trains
        # A tensor made in inference mode has no version counter, which we need to detect writes.
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            return _functions.read(
                store, self.parameter, batch, (self.rows, table.dim), True, records
            )

    def write(self, rows: torch.Tensor) -> None:
        self.parameter.check_that_it_can()
        store, table = self.tables.store, self.tables.all[0]
        if rows.shape != (self.rows, table.dim):
            raise ValueError(
                f"`weight` has the shape {(self.rows, table.dim)}, not {tuple(rows.shape)}"
            )
        ids, weights = (
            np.arange(self.rows, dtype=np.uint64),
            rows.detach().to("cpu", torch.float32).numpy(),
        )
        _checkpoints.assign(store, {table.name: _checkpoints.Rows(ids, weights, False)})

    @classmethod
    @eager
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        (name, access), first = name_of(function), args[0] if args else None
        if type(first) is Weight:
            table = first.tables.all[0]
            if name == "data" and access == "__set__":
                return first.write(args[1])
            if name in ("data", "detach"):
                return Weight.of(table, first.rows, first.parameter, is_detached=True)
            if name in _OF_THE_SHAPE:
                like = torch.empty(
                    first.rows, table.dim, dtype=first.parameter.place[1], device="meta"
                )
                return function(like, *args[1:], **(kwargs or {}))
            if name in _OF_THE_PARAMETER and not (first.is_detached and "grad" in name):
                return _of_the_parameter(first, name, access, args[1:], kwargs or {})
            if name in _NEEDS_A_PARAMETER or access == "__set__":
                raise NotImplementedError(
                    f"`{name}` is not supported on the `weight` of a converted module"
                )
        return _compute(function, args, kwargs or {})

    __deepcopy__ = None  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_detached:
            return _reduce(self.read(), protocol)
        return _rebuild, (self.tables.all[0], self.rows, self.parameter)


def _rebuild(table: Table, rows: int, parameter: TableParameter) -> Weight:
    return Weight.of(table, rows, parameter)


def _of_the_parameter(weight: Weight, name: str, access: str, args: Any, kwargs: Any) -> Any:
    if access == "__set__":
        return setattr(weight.parameter, name, *args)
    if access:
        return getattr(weight.parameter, name)
    result = getattr(weight.parameter, name)(*args, **kwargs)
    return weight if result is weight.parameter else result


class Tie(torch.nn.Module):
    """Gives the table's parameter to a layer that was tied to a converted weight.

    It is added to the layer as a child module, so that `layer.parameters()` includes the table.
    """

    def __init__(self, layer: torch.nn.Module, name: str, parameter: TableParameter) -> None:
        super().__init__()
        self.name, self._parameters["weight"] = name, parameter
        self.hook = layer._register_load_state_dict_pre_hook(self._skip_the_copy).id  # type: ignore[no-untyped-call]

    def _skip_the_copy(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Drops the second copy of the rows that a plain model saves under the tied layer."""
        state.pop(prefix + self.name, None)

    # These do nothing, because the table's own module moves, saves and loads the parameter.
    def _apply(self, fn: Any, recurse: bool = True) -> "Tie":
        return self

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


class View(torch.Tensor):
    """A view of the rows that one operation read.

    Writing to the view would not reach the table, so it raises.
    """

    @classmethod
    @eager
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _compute(function, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _reduce(self.detach().clone(), protocol)


def _compute(function: Any, args: Any, kwargs: Any) -> Any:
    """Runs `function` with each `Weight` argument replaced by its rows.

    If the function modifies the rows in place, they are written back to the table. A result that
    shares their memory is returned as a `View`.
    """
    # Maps the `id` of each weight or view to the object, its values, and their version counter and
    # `grad_fn` before the call.
    used: dict[int, tuple[Any, torch.Tensor, Any]] = {}

    def values(tensor: Weight | View) -> torch.Tensor:
        if id(tensor) not in used:
            rows = tensor.read() if isinstance(tensor, Weight) else tensor
            with plainly():
                used[id(tensor)] = tensor, rows, (_version(rows), rows.grad_fn)
        return used[id(tensor)][1]

    def guarded(result: torch.Tensor) -> torch.Tensor:
        for tensor, rows, (version, _) in used.values():
            if result is rows and (tensor is rows or _version(rows) != version):
                return tensor  # type: ignore[no-any-return]
            if (
                result.layout == torch.strided
                and result.untyped_storage() is rows.untyped_storage()
            ):
                return result.as_subclass(View)
        return result

    args, kwargs = tree_map_only((Weight, View), values, (args, kwargs))
    with plainly():
        result = function(*args, **kwargs)
        for tensor, rows, (version, history) in used.values():
            if _version(rows) != version:
                if isinstance(tensor, View) or rows.grad_fn is not history:
                    raise NotImplementedError(
                        f"`{name_of(function)[0]}` cannot write to the `weight` of a converted module through a "
                        "view, or with gradients on; under `no_grad`, assign to `weight[...]` itself"
                    )
                tensor.write(rows)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        is_shape = isinstance(result, torch.Size)
        return result if is_shape else tree_map_only(torch.Tensor, guarded, result)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


# `torch.compile` would treat these classes as ordinary tensors. This makes it run each operation on
# them eagerly.
torch._dynamo.config.nontraceable_tensor_subclasses.update([Weight, View])
