"""The empty parameter that represents a module's tables to PyTorch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorhold._reading import Table
from tensorhold._store import EmbeddingStore
from tensorhold.torch._gradient import Place, TableGradient, wrap

# The operations that are allowed on the empty parameter, because they read no values. Optimisers
# create their state with those on the last line.
_HARMLESS = {
    *(
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "stride",
        "element_size",
        "__len__",
        "type",
    ),
    *("is_floating_point", "is_complex", "is_contiguous", "is_shared", "is_pinned", "is_inference"),
    *("get_device", "data_ptr", "untyped_storage", "storage_offset", "__hash__", "__dir__"),
    *("register_hook", "register_post_accumulate_grad_hook", "grad", "backward", "retain_grad"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros"),
}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}

_grad: Any = torch._C.TensorBase.grad
_requires_grad: Any = torch._C.TensorBase.requires_grad
# A context manager inside which our tensor subclasses behave as plain tensors.
plainly: Any = torch._C.DisableTorchFunctionSubclass


def name_of(function: Any) -> tuple[str, str]:
    """Returns the name of a function or an attribute, and the kind of access.

    The kind is `__get__`, `__set__` or `__delete__` for an attribute, and empty for a function.
    """
    name = getattr(function, "__name__", str(function))
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(function.__self__, "__name__", ""), name
    return name, ""


class Empty(torch.Tensor):
    """An empty tensor that raises when it is used in a computation.

    An ordinary empty tensor would silently give zero, for example as a term of an L2 penalty.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, access = name_of(function)
        with plainly():
            if name in ("data", "detach") and access != "__set__":
                return args[0].detach().as_subclass(Empty)
            if name in _HARMLESS or (access and name not in _VIEWS and name != "data"):
                return function(*args, **(kwargs or {}))
        raise NotImplementedError(
            f"`{name}` is not supported on the parameter of a store's table, which is empty: it only "
            "carries the table's gradient. For a penalty, use `weight_decay`. For the rows, use a "
            "converted module's `weight`, a `state_dict`, or `tensorhold.torch.to_torch`"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "the empty parameter of a store's table"


class TableParameter(Empty, torch.nn.Parameter):
    """The parameter of the modules over some tables. It is empty, and only carries their gradient.

    It refers to its store weakly, because the store owns it.

    For a follower's tables it has no store, and is not among the model's parameters. It then only
    records its module's dtype and device.
    """

    store: Callable[[], EmbeddingStore | None]
    is_read_only: bool
    # A weak reference to the model that was converted for a follower. It is kept for as long as
    # that model may have dense weights on the meta device.
    hollow: Callable[[], torch.nn.Module | None] | None = None
    names: frozenset[str]
    # The modules that share this parameter. `trains` is true unless all of them are frozen.
    modules: "weakref.WeakSet[Any]"
    trains: bool
    place: Place
    is_float32_on_the_cpu: bool

    @classmethod
    def of(cls, tables: Sequence[Table]) -> "TableParameter":
        place = (0, sum(table.dim for table in set(tables))), torch.float32, torch.device("cpu")
        with torch.inference_mode(False):
            self = torch.Tensor._make_subclass(
                cls, torch.empty(place[0], dtype=place[1], device="cpu"), True
            )
        self.is_read_only = tables[0]._store is None
        self.store = (lambda: None) if self.is_read_only else weakref.ref(tables[0]._store)
        self.names = frozenset(table.name for table in tables)
        self.modules, self.trains = weakref.WeakSet(), not self.is_read_only
        self.place, self.is_float32_on_the_cpu = place, True
        return self

    # Every step reads these properties, so they bypass the slow `__torch_function__`.
    @property
    def grad(self) -> TableGradient | None:
        with plainly():
            gradient: TableGradient | None = _grad.__get__(self)
        return gradient

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not (
            isinstance(gradient, TableGradient) and gradient.pending.names == self.names
        ):
            raise NotImplementedError(
                "the `grad` of a table's parameter can be set only to None, or to a gradient of its own"
            )
        with plainly():
            _grad.__set__(self, gradient)

    @property
    def requires_grad(self) -> bool:
        return self.trains

    @requires_grad.setter
    def requires_grad(self, trains: bool) -> None:
        self.check_that_it_can(trains)
        for module in self.modules:
            vars(module)["_is_frozen"] = not trains
        self.note_freezing(trains)

    def requires_grad_(
        self, mode: bool = True, *, requires_grad: bool | None = None
    ) -> "TableParameter":
        self.requires_grad = mode if requires_grad is None else requires_grad
        return self

    def check_that_it_can(self, change: bool = True) -> None:
        """Raises if the caller wants to `change` the tables and they are a follower's."""
        if change and self.is_read_only:
            raise NotImplementedError(
                f"a follower's tables are read-only, so {sorted(self.names)} cannot be trained or written"
            )

    def check_that_its_model_has_weights(self) -> None:
        """Raises if the model still has dense weights on the meta device.

        Some of PyTorch's operations accept such weights, and return uninitialised memory.
        """
        model = self.hollow() if self.hollow else None
        if model is not None and any(each.is_meta for each in model.parameters()):
            raise ValueError(
                "the model has weights on the meta device, so it runs only inside `pinned`"
            )
        self.hollow = None

    def note_freezing(self, trains: bool) -> None:
        """Sets `requires_grad`, and makes the next step recompute which tables are frozen."""
        with plainly():
            _requires_grad.__set__(self, trains)
        self.trains = trains
        if store := self.store():
            store._trainer.is_freezing_settled = False

    def move(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Applies the conversion that `Module.to` or a similar method is making.

        The stored rows do not change. Only the modules' outputs take the new dtype and device.
        """
        shape, dtype, device = self.place
        moved: Any = change(torch.zeros(1, dtype=dtype, device=device))
        if moved.is_meta or (moved.is_cpu and moved.is_shared()):
            raise NotImplementedError(
                "a store's table cannot be on the meta device or in shared memory (`share_memory`); "
                "processes share a table through `ranks`, or through a follower"
            )
        if (moved.dtype, moved.device) != (dtype, device):
            gradient, self.grad = self.grad, None
            with plainly():
                self.data = moved.new_empty(shape)
            self.place = shape, moved.dtype, moved.device
            self.is_float32_on_the_cpu = moved.is_cpu and moved.dtype == torch.float32
            self.grad = None if gradient is None else wrap(gradient.pending, self.place)

    # Without this, `deepcopy` would not use `__reduce_ex__`.
    __deepcopy__ = None  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        store = self.store()
        if store is None:
            raise TypeError(
                "a module over a follower's table cannot be pickled or copied; see `to_torch`"
            )
        return store._trainer.recipe(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableParameter({sorted(self.names)}, requires_grad={self.trains})"
