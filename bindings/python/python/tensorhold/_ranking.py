"""The arguments and the results of ``Snapshot.top_k``."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorhold import _native
from tensorhold._arrays import Floats, Ids, as_array, as_floats, as_ids, count


def top_k(
    snapshot: _native.Snapshot,
    table: _native.Table,
    queries: ArrayLike,
    k: int,
    metric: str,
    exclude: Any,
) -> tuple[NDArray[np.int64], Floats]:
    """Implements ``Snapshot.top_k``: converts its arguments, and shapes and masks its results."""
    if not isinstance(metric, str) or isinstance(k, bool):
        raise TypeError(f"`k` must be an integer and `metric` a name, not {k!r} and {metric!r}")
    # NumPy has no bfloat16.
    given = as_array("`queries`", getattr(queries, "float", lambda: queries)())
    shape = given.shape[:-1][:1]
    rows = as_floats("`queries`", given, (*shape, table.dim)).reshape(-1, table.dim)
    lists = [] if exclude is None else _lists(exclude if shape else [exclude], len(rows))
    excluded = (
        np.concatenate([*lists, np.empty(0, np.uint64)]),
        [*itertools.accumulate(map(len, lists))],
    )

    ids = np.full((len(rows), count("k", k, 32)), -1, np.int64)
    scores = np.full(ids.shape, -np.inf, np.float32)
    counts = snapshot.top_k(table, rows, metric, excluded, ids.view(np.uint64), scores)
    if min(counts, default=k) < k:
        ids = np.ma.MaskedArray(ids, np.isneginf(scores), fill_value=-1)
    return ids.reshape(*shape, k), scores.reshape(*shape, k)


def _lists(exclude: Any, queries: int) -> list[Ids]:
    """Converts `exclude` to one vector of ids for each query."""
    if isinstance(exclude, dict | set | frozenset) or not hasattr(exclude, "__iter__"):
        raise TypeError(
            f"`exclude` must have a list of ids for each query in turn, and is a {type(exclude).__name__}"
        )
    lists = [
        as_ids([*each] if isinstance(each, set | frozenset) else each, "excluded ids")
        for each in exclude
    ]
    if len(lists) != queries or any(each.ndim != 1 for each in lists):
        raise ValueError(f"`exclude` must have one list of ids for each of the {queries} queries")
    return lists
