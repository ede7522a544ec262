"""Initial rows and optimisers. ``add_table`` checks their values."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeAlias


@dataclass(frozen=True)
class Zeros:
    """Rows start as zeros."""


@dataclass(frozen=True)
class Uniform:
    """Rows start uniform between two bounds, as a function of the seed, the table and the id."""

    low: float
    high: float


@dataclass(frozen=True)
class Normal:
    """Rows start normal, as a function of the seed, the table and the id."""

    mean: float
    std: float


Init: TypeAlias = Zeros | Uniform | Normal


@dataclass(frozen=True)
class Optimizer:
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
    """As ``torch.optim.SGD``, with no momentum.

    In every optimiser, ``max_grad_norm`` limits each row's summed gradient, and ``weight_decay``
    then applies to the rows of that step only.
    """

    _method = "sgd"


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """As ``torch.optim.Adagrad``. It keeps a float for each weight."""

    _method = "adagrad"
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(Optimizer):
    """As FBGEMM's exact row-wise Adagrad. It keeps one float for each row."""

    _method = "rowwise_adagrad"
    eps: float = 1e-8
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """As ``torch.optim.SparseAdam``. It keeps two floats for each weight."""

    _method = "adam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


def native_init(init: Init) -> tuple[str, float, float]:
    match init:
        case Zeros():
            return "zeros", 0.0, 0.0
        case Uniform(low, high):
            return "uniform", low, high
        case Normal(mean, std):
            return "normal", mean, std
    raise TypeError(f"`init` must be tensorhold's Zeros(), Uniform or Normal, not {init!r}")


def native_optimizer(optimizer: Optimizer) -> dict[str, object]:
    if not isinstance(optimizer, Optimizer):
        names = "SGD, Adagrad, RowwiseAdagrad or Adam"
        raise TypeError(f"`optimizer` must be tensorhold's {names}, not {optimizer!r}")
    unset = dict.fromkeys(["eps", "betas", "initial_accumulator_value"])
    return {"method": optimizer._method, **unset, **vars(optimizer)}
