"""A table's settings. This module checks their types, and the native store checks their values."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from tensorhold._arrays import count


@dataclass(frozen=True)
class Zeros:
    """An initialiser that starts each row as zeros."""


@dataclass(frozen=True)
class Uniform:
    """An initialiser that draws each weight uniformly between ``low`` and ``high``.

    A row's initial values depend only on the store's seed, the table and the id.
    """

    low: float
    high: float


@dataclass(frozen=True)
class Normal:
    """An initialiser that draws each weight from a normal distribution.

    A row's initial values depend only on the store's seed, the table and the id.
    """

    mean: float
    std: float


Init: TypeAlias = Zeros | Uniform | Normal


@dataclass(frozen=True)
class Optimizer:
    """The settings that all of a table's optimisers share. ``SGD`` describes them."""

    _method: ClassVar[str]
    lr: float
    _: KW_ONLY
    weight_decay: float = 0.0
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, str | bytes):
                raise TypeError(f"`{name}` must be a number, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as in ``torch.optim.SGD``.

    With ``momentum``, it keeps one float of state for each weight.

    Every optimiser takes ``lr``, ``max_grad_norm`` and ``weight_decay``. ``max_grad_norm`` clips
    the norm of each row's summed gradient, and ``weight_decay`` applies after the clipping. Weight
    decay and momentum affect only the rows that have a gradient in that step.
    """

    _method = "sgd"
    momentum: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """Adagrad, as in ``torch.optim.Adagrad``. It keeps one float of state for each weight."""

    _method = "adagrad"
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(Optimizer):
    """FBGEMM's exact row-wise Adagrad. It keeps one float of state for each row."""

    _method = "rowwise_adagrad"
    eps: float = 1e-8
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam, as in ``torch.optim.SparseAdam``. It keeps two floats of state for each weight.

    With ``dense_eps``, it adds ``eps`` after the bias correction, as ``torch.optim.Adam`` does.
    """

    _method = "adam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    dense_eps: bool = False


@dataclass(frozen=True, kw_only=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, as in ``torch.optim.AdamW``.

    It keeps two floats of state for each weight.
    """

    _method = "adamw"
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan and others, 2013). It keeps two floats of state for each weight.

    ``lr`` is the paper's alpha, and ``beta`` its beta. ``l1`` and ``l2`` are the strengths of the
    regularisers, and ``l1`` drives weights to exactly zero. The paper's weights start at zero. Here
    a row that is initialised or assigned to other values goes on training from those values.
    """

    _method = "ftrl"
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0


_OPTIMIZERS = {kind._method: kind for kind in (SGD, Adagrad, RowwiseAdagrad, Adam, AdamW, Ftrl)}

EvictBy: TypeAlias = Literal["recency", "frequency"]


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """A table's settings, which ``EmbeddingStore.add_table`` describes.

    ``borrows_optimizer`` is true if the table was given no ``optimizer``. It then follows the
    PyTorch optimiser that holds its module's parameter, if there is one.
    """

    dim: int
    init: Init
    optimizer: Optimizer
    borrows_optimizer: bool
    dtype: str
    admit_after: int
    evict_idle: int | None
    max_rows: int | None
    evict_by: EvictBy
    max_waiting: int | None
    frozen: bool


def flag(name: str, value: object) -> bool:
    """Checks that the argument `name` is a Python or NumPy boolean, and returns it."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, not {value!r}")
    return bool(value)


def _native_init(init: Init) -> tuple[str, float, float]:
    match init:
        case Zeros():
            return "zeros", 0.0, 0.0
        case Uniform(low, high):
            return "uniform", low, high
        case Normal(mean, std):
            return "normal", mean, std
    raise TypeError(f"`init` must be tensorhold's Zeros(), Uniform or Normal, not {init!r}")


def _native_optimizer(optimizer: Optimizer) -> dict[str, object]:
    if not isinstance(optimizer, Optimizer):
        names = ", ".join(kind.__name__ for kind in _OPTIMIZERS.values())
        raise TypeError(f"`optimizer` must be one of tensorhold's {names}, not {optimizer!r}")
    betas = getattr(optimizer, "betas", None)
    return {
        "method": optimizer._method,
        **vars(optimizer),
        "betas": betas if betas is None else (*betas,),
    }


def to_native(settings: Mapping[str, Any]) -> dict[str, object]:
    """Checks the types of some of a table's settings, and converts them for the native module."""
    converted: dict[str, object] = {}
    for name, value in settings.items():
        match name:
            case "dim":
                converted[name] = count(name, value)
            case "admit_after":
                converted[name] = count(name, value, 32)
            case "evict_idle" | "max_rows" | "max_waiting":
                converted[name] = None if value is None else count(name, value)
            case "dtype":
                converted[name] = dtype_name(value)
            case "evict_by":
                converted[name] = str(value)
            case "frozen":
                converted[name] = flag(name, value)
            case "init":
                converted[name] = _native_init(value)
            case "optimizer":
                converted["borrows_optimizer"] = value is None
                if value is not None:
                    converted[name] = _native_optimizer(value)
            case _:
                raise TypeError(f"a table has no setting `{name}`")
    return converted


def dtype_name(dtype: object) -> str:
    """Returns the name of a dtype that is given as a string, or as a NumPy or PyTorch type."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def from_native(settings: Mapping[str, Any]) -> TableConfig:
    """Converts the native module's dictionary of settings to a `TableConfig`."""
    kind, *numbers = settings["init"]
    # The store keeps these numbers as float32. Going through the shortest decimal form gives back
    # what the user wrote, such as 0.05 in place of 0.05000000074505806.
    numbers = [float(str(np.float32(number))) for number in numbers]
    init = Zeros() if kind == "zeros" else (Uniform if kind == "uniform" else Normal)(*numbers)
    rule = settings["optimizer"]
    method = _OPTIMIZERS[rule["method"]]
    given = {
        field.name: rule[field.name] for field in fields(method) if rule[field.name] is not None
    }
    return TableConfig(**{**settings, "init": init, "optimizer": method(**given)})
