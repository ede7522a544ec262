"""Converts users' arguments to the contiguous, exactly typed arrays of the native module."""

import operator
import weakref
from collections.abc import Mapping
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorhold import _native

Ids: TypeAlias = NDArray[np.uint64]
Floats: TypeAlias = NDArray[np.float32]
Mode: TypeAlias = Literal["sum", "mean"]

# The tensors that modules have put in a state_dict for their tables, keyed by `id(tensor)`.
# `as_dense` skips them, so that tables are not published a second time as dense weights.
EXPORTED: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

_WORDS = np.dtype(np.int64), np.dtype(np.uint64)


def count(name: str, value: SupportsIndex, bits: int = 64) -> int:
    """Checks that the argument `name` is an unsigned integer of `bits` bits, and returns it."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an integer, not {type(value).__name__}")
    if not 0 <= operator.index(value) < 2**bits:
        raise ValueError(f"`{name}` must be from 0 to 2**{bits} - 1, not {value}")
    return operator.index(value)


def _word(name: str, value: Any) -> int:
    """Converts one signed or unsigned id to an unsigned 64-bit integer."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        hint = "; use tensorhold.hash_ids for text" if isinstance(value, str | bytes) else ""
        raise TypeError(f"{name} must be integers, and one is {value!r}{hint}")
    if not -(2**63) <= operator.index(value) < 2**64:
        raise OverflowError(f"{name} must fit in 64 bits, and one is {value}")
    return operator.index(value) % 2**64


def as_array(name: str, values: Any) -> NDArray[Any]:
    """Converts `values` to a NumPy array. A tensor is first detached from autograd."""
    try:
        return np.asarray(values.detach() if hasattr(values, "detach") else values)
    except TypeError as error:
        raise TypeError(f"NumPy cannot take {name}: {error}") from error


def as_ids(ids: ArrayLike, name: str = "ids") -> Ids:
    """Converts ids to a uint64 array of the same shape. Signed integers keep their bits."""
    if type(ids) is np.ndarray and ids.dtype in _WORDS and ids.flags.carray:
        return ids.view(np.uint64)
    if np.ma.is_masked(ids):
        raise TypeError(f"{name} must be integers, and some are masked")
    array = as_array(name, ids)
    if array.dtype.kind in "iu":
        exact = np.int64 if array.dtype.kind == "i" else np.uint64
        return np.require(array, exact, ["C", "A"]).view(np.uint64)
    if array.size > 0 and array.dtype.kind in "fcbmM" and not isinstance(ids, list | tuple):
        has_gaps = array.dtype.kind == "f" and np.isnan(array).any()
        found = "and some are missing" if has_gaps else f"not {array.dtype}"
        raise TypeError(f"{name} must be integers, {found}")
    # NumPy makes floats of a list that has both negative and very large numbers.
    objects = np.asarray(ids, dtype=object) if isinstance(ids, list | tuple) else array
    words = [_word(name, value) for value in objects.ravel().tolist()]
    return np.array(words, np.uint64).reshape(array.shape)


def as_floats(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Floats:
    array = as_array(name, values)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    return np.require(array, np.float32, ["C", "A"])


def is_mean(mode: str) -> bool:
    if mode not in ("sum", "mean"):
        raise ValueError(f"`mode` must be 'sum' or 'mean', not {mode!r}")
    return mode == "mean"


def as_bags(
    ids: ArrayLike, offsets: ArrayLike | None, weights: ArrayLike | None
) -> tuple[Ids, Ids | None, Floats | None]:
    """Converts the ids, offsets and weights of some bags to arrays.

    This checks their types and the shape of the weights. The native module checks the rest.
    """
    words = as_ids(ids)
    return (
        words,
        None if offsets is None else as_ids(offsets, "offsets"),
        None if weights is None else as_floats("`per_sample_weights`", weights, words.shape),
    )


def as_dense(weights: Mapping[str, ArrayLike]) -> _native.Dense:
    """Converts dense weights to the native form, and skips the tensors in `EXPORTED`.

    Each array is copied once, by the native module, unless it has to be rearranged first.
    """
    tensors = []
    for name, values in weights.items():
        if id(values) in EXPORTED:
            continue
        array = as_array(f"`{name}`", values)
        if array.dtype.kind not in "biuf":
            reason = "which cannot pass between NumPy and a store"
            raise TypeError(f"dense weights `{name}` are of {array.dtype.name}, {reason}")
        flat = np.require(array, array.dtype.newbyteorder("="), ["C", "A"]).reshape(-1)
        tensors.append((name, array.dtype.name, [*array.shape], flat.view(np.uint8)))
    return _native.Dense(tensors)


def hash_ids(texts: ArrayLike, *, missing: int | None = None) -> NDArray[np.int64]:
    """Hashes each ``str`` or ``bytes`` in ``texts`` to an id, and returns an array of that shape.

    The hash is XXH3-64, with seed 0, of the UTF-8 bytes, and it will never change. Text is not
    normalised. Among a billion texts, the chance that any two share an id is 3%.

    ``missing`` is the id for missing values, such as a module's ``padding_idx``. Missing values are
    ``None``, NaN, pandas's ``NA`` and ``NaT``, and masked entries. They raise ``TypeError`` if
    ``missing`` is not given. Any other value that is not text always raises ``TypeError``.
    """
    word = None if missing is None else _word("`missing` and ids", missing)

    def of_another_value(value: Any) -> int:
        is_nan = isinstance(value, float | np.floating) and np.isnan(value)
        is_missing = value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")
        if word is None or not is_missing:
            hint = "; give `missing` an id for it" if is_missing else ""
            raise TypeError(f"only str and bytes are hashed, and one value is {value!r}{hint}")
        return word

    objects = np.asarray(texts, dtype=object)
    if np.ma.is_masked(texts):
        objects = np.where(np.ma.getmaskarray(texts), np.array(None), objects)
    hashes = _native.hash_texts(objects.ravel(), of_another_value)
    return hashes.view(np.int64).reshape(objects.shape)
