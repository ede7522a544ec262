"""The ``grad`` of a table's parameter: an empty tensor that represents the pending row gradients.

PyTorch's operations on it arrive in ``__torch_dispatch__``. An operation that does not depend on
the position of each row, such as scaling or a norm, runs on the summed gradients. Any other raises
an error that names the operation.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorhold.torch import _callers
from tensorhold.torch._pending import Pending

# These operations map zero to zero, for the arguments that we allow. So rows with no gradient still
# have none, and the result is a sparse gradient too.
_SCALINGS = {"mul", "div", "neg", "clamp", "clamp_min", "clamp_max", "nan_to_num"}
_REDUCTIONS = {
    *("sum", "nansum", "mean", "std", "var", "max", "min", "amax", "amin", "aminmax", "median"),
    *("any", "all", "count_nonzero", "norm", "linalg_vector_norm", "histc"),
}


class TableGradient(torch.Tensor):
    """The ``grad`` of a table's parameter. It has no elements, and ``pending`` holds its data."""

    pending: Pending
    place: "Place"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd detaches each gradient that it stores.
        if operator is _DETACH:
            return wrap(args[0].pending, args[0].place)
        with torch.no_grad():
            return _run(operator, args, kwargs or {})

    def numpy(self, *, force: bool = False) -> Any:
        return _read(self).cpu().numpy()

    def tolist(self) -> Any:
        return _read(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableGradient({sorted(self.pending.names)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _unsupported("pickling")


# The shape, dtype and device of a parameter.
Place = tuple[tuple[int, int], torch.dtype, torch.device]

_DETACH = torch.ops.aten.detach.default
_make: Callable[..., TableGradient] = torch.Tensor._make_wrapper_subclass


def wrap(pending: Pending, place: Place) -> TableGradient:
    """Wraps `pending` in a tensor with the shape, dtype and device of its parameter."""
    gradient = _make(TableGradient, place[0], dtype=place[1], device=place[2])
    gradient.pending, gradient.place = pending, place
    return gradient


def _unsupported(name: object, detail: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"`{name}`{detail} is not supported on the gradient of a store's table, which has only the "
        "rows that were read; it can be scaled, clipped, zeroed and reduced"
    )


def _values(gradient: TableGradient) -> torch.Tensor:
    """Returns the summed gradients as one flat tensor. Writing to it changes the gradient."""
    pending = gradient.pending
    pending.store._trainer.separate(pending)
    return pending.values()


def _read(gradient: TableGradient) -> torch.Tensor:
    """Returns the summed gradients for reading only. The result may or may not be a copy.

    If a backward pass had a NaN or an infinity, that value is appended, so that reductions show it.
    An empty gradient reads as a single zero.
    """
    values, fault = _values(gradient), gradient.pending.fault
    if fault or len(values) == 0:
        return torch.cat([values, values.new_tensor([fault[0] if fault else 0.0])])
    return values


def _on_the_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _run(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs an ATen operator that has a `TableGradient` among its arguments."""
    name, (first, *rest) = operator.overloadpacket.__name__, args
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(operator, *args)
    if name.startswith("_foreach_"):
        each = getattr(torch.Tensor, name.removeprefix("_foreach_"))
        if name == "_foreach_norm":
            each = torch.linalg.vector_norm
        results = [
            each(
                tensor, *(arg[position] if isinstance(arg, list) else arg for arg in rest), **kwargs
            )
            for position, tensor in enumerate(first)
        ]
        return None if name.endswith("_") else results
    if not isinstance(first, TableGradient):
        raise _unsupported(name)
    pending, place = first.pending, first.place
    others = [
        arg for arg in [*rest, *kwargs.values()] if isinstance(arg, torch.Tensor) and arg.dim() > 0
    ]
    if others:
        return _combine(operator, first, others, rest, kwargs)
    rest = [*map(_on_the_cpu, rest)]

    if name == "zero_":
        pending.clear()
        return first
    if name in ("clone", "_to_copy"):
        return wrap(
            pending.copy(),
            (place[0], kwargs.get("dtype", place[1]), kwargs.get("device", place[2])),
        )
    if name in ("new_empty_strided", "zeros_like"):
        return wrap(Pending(pending._store, pending.names, []), place)
    if name.removesuffix("_") in _SCALINGS:
        result = first if name.endswith("_") else first.clone()
        if name.endswith("_") or not operator(torch.zeros(()), *rest, **kwargs).nan_to_num().any():
            _scale(getattr(torch.Tensor, name.removesuffix("_") + "_"), result, rest, kwargs)
            return result
    if name == "linalg_vector_norm" and pending.store._ranks and _is_clipping():
        return _norm_over_ranks(pending, rest[0] if rest else 2).to(place[2])
    if name in ("view", "_unsafe_view") and len(rest[0]) == 1:
        return _read(first).to(place[2]).detach()
    has_axes = name in _REDUCTIONS and any(isinstance(arg, list) and arg for arg in rest)
    if (
        not name.endswith("_")
        and not has_axes
        and (name in _REDUCTIONS or torch.Tag.pointwise in operator.tags)
    ):
        result = operator(_read(first), *rest, **kwargs)
        return result.to(place[2]) if isinstance(result, torch.Tensor) else result
    raise _unsupported(name, " along an axis" * has_axes)


def _combine(
    operator: Any, first: TableGradient, others: list[torch.Tensor], rest: Any, kwargs: Any
) -> Any:
    """Runs an operation between two gradients of the same parameter."""
    name, second = operator.overloadpacket.__name__, others[0]
    if (
        len(others) > 1
        or not isinstance(second, TableGradient)
        or second.pending.names != first.pending.names
    ):
        raise _unsupported(name, " with another tensor")
    if name == "copy_":
        first.pending.clear()
        first.pending.add(second.pending)
        return first
    if name in ("add", "add_") and kwargs.get("alpha", 1) == 1:
        result: Any = first if name == "add_" else first.clone()
        result.pending.add(second.pending)
        return result
    if (
        second.pending is first.pending
        and torch.Tag.pointwise in operator.tags
        and not name.endswith("_")
    ):
        return operator(_read(first), _read(first), *rest[1:], **kwargs).to(first.device)
    raise _unsupported(name, " with another gradient")


def _scale(change: Any, gradient: Any, rest: Any, kwargs: Any) -> None:
    """Applies the in-place operation `change` to a gradient, provided that it maps zero to zero."""
    name = change.__name__
    if change(torch.zeros(()), *rest, **kwargs).nan_to_num().any():
        raise _unsupported(name, ", with arguments that would change a zero,")
    if gradient.pending.store._ranks:
        is_by_norm = _callers.calls("torch.nn.utils.clip_grad", "_clip_grads_with_norm_")
        if name.startswith("clamp") or (is_by_norm and not _is_clipping()):
            raise NotImplementedError(
                "across ranks, each has only its share of a table's gradient, so "
                "`clip_grad_norm_` is the only way to clip it"
            )
    change(_values(gradient), *rest, **kwargs)


def _is_clipping() -> bool:
    """Returns whether `clip_grad_norm_` is the caller.

    All ranks clip, but a single rank may compute a norm just to log it. So a norm may be collective
    only during clipping.
    """
    return bool(_callers.calls("torch.nn.utils.clip_grad", "clip_grad_norm_"))


def _norm_over_ranks(pending: Pending, order: float) -> torch.Tensor:
    """Returns the norm of the gradient summed over all ranks. This call is collective."""
    store: Any = pending.store
    store._trainer.separate(pending)
    parts = pending.closed()
    norms = store._ranks._norms(store, parts, order, pending.fault[0] if pending.fault else 0.0)
    norm: torch.Tensor = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float32), order)
    return norm


def _unscale(
    operator: Any, gradients: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor
) -> None:
    """Implements a `GradScaler`'s unscaling, and its check for values that are not finite.

    The scaler calls this once for each optimiser that holds the parameter, so `is_unscaled` keeps a
    gradient from being unscaled twice.
    """
    if dense := [gradient for gradient in gradients if not isinstance(gradient, TableGradient)]:
        operator(dense, found, factor)
    for gradient in gradients:
        if isinstance(gradient, TableGradient):
            pending, values = gradient.pending, _values(gradient)
            if not pending.is_unscaled and float(factor) != 1:
                values.mul_(float(factor))
                pending.is_unscaled = True
            is_bad = bool(pending.fault) or not math.isfinite(
                values.abs().max() if len(values) else 0
            )
            if ranks := pending.store._ranks:
                is_bad = any(ranks._share(float(is_bad)))
            if is_bad:
                found.fill_(1)
