"""Puts a store into a ``state_dict``, and loads weights and whole stores from one.

A model's ``state_dict`` has its tables' weights, and its optimiser's has a full save of the store.
Loading both, in either order, reproduces that save exactly, because weights that a table already
has are not written again.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from tensorhold._arrays import Floats, Ids, as_array
from tensorhold._ranks import before_a_collective_call
from tensorhold._reading import native
from tensorhold._saves import as_files, as_folder
from tensorhold._store import EmbeddingStore
from tensorhold.torch import _callers
from tensorhold.torch._trainer import trainer_of

# When a checkpoint is loaded, these settings keep the values that the running program gave them.
_LIMITS = "admit_after", "evict_idle", "max_rows", "evict_by", "max_waiting", "frozen"

_is_dense_only = ContextVar("is_dense_only", default=False)


@contextmanager
def leaving_tables_out() -> Iterator[None]:
    """Makes `state_dict` calls inside the block leave out tables and stores."""
    token = _is_dense_only.set(True)
    try:
        yield
    finally:
        _is_dense_only.reset(token)


def leaves_tables_out() -> bool:
    return _is_dense_only.get()


def check_whole(store: EmbeddingStore, method: str) -> None:
    """Raises if the result of `method` would silently lack rows.

    That is so for a sharded store, and when `torch.distributed.checkpoint` is the caller.
    """
    advice = (
        "use the store's `save` and `restore`, and `tensorhold.torch.dense_state_dict` for the rest"
    )
    if store._ranks is not None:
        raise NotImplementedError(f"`{method}` is not supported across ranks; {advice}")
    if _callers.calls("torch.distributed.checkpoint"):
        raise NotImplementedError(
            f"`torch.distributed.checkpoint` needs fixed shapes, which a table lacks; {advice}"
        )


class Rows(NamedTuple):
    """The ids and weights to assign to one table."""

    ids: Ids
    weights: Floats
    # Whether these are all of the table's rows, so that any others must be removed.
    are_all: bool


def _rows_of(store: EmbeddingStore, name: str, are_all: bool) -> Rows:
    ids, weights = store.snapshot().export(store.table(name))
    return Rows(ids.view(np.uint64), weights, are_all)


def _dense_of(store: EmbeddingStore) -> Mapping[str, ArrayLike] | None:
    """Returns the model's current dense weights, or None unless `publish_dense` is in effect."""
    weights = trainer_of(store).dense
    return weights() if weights else None


def outdated(
    store: EmbeddingStore, dense: Mapping[str, ArrayLike], names: Iterable[str]
) -> str | None:
    """Returns the first of `names` whose published weights differ from `dense`, or None."""
    published = store.snapshot().dense or {}
    for name in sorted({*names} & {*published} & {*dense}):
        if published[name].tobytes() != as_array(name, dense[name]).tobytes():
            return name
    return None


def assign(
    store: EmbeddingStore,
    tables: Mapping[str, Rows],
    keep_state: bool = True,
    dense: Mapping[str, ArrayLike] | None = None,
    always_steps: bool = False,
) -> None:
    """Assigns rows to tables, and publishes `dense`, in one step that `evict_idle` does not count.

    With `keep_state`, an unsharded table that already has these weights is skipped. If all tables
    are skipped, no step is taken unless `always_steps` is set.
    """
    has_changes = always_steps or store._ranks is not None
    with before_a_collective_call(store._ranks), store.writer() as writer:
        for name, (ids, weights, are_all) in tables.items():
            table = store.table(name)
            most = table.config.max_rows
            if most is not None and len(np.unique(ids)) > most:
                raise ValueError(
                    f"table `{name}` has a `max_rows` of {most}, and is given {len(ids)} rows; raise "
                    "the limit, and `reconfigure` it afterwards if you mean to evict"
                )
            if keep_state and store._ranks is None:
                old, found = store.snapshot().lookup(table, ids, return_found=True)
                is_same = found.all() and np.array_equal(old, weights)
                if is_same and not (are_all and store.snapshot().len(table) > len(ids)):
                    continue
            if are_all:
                writer.remove(table, np.setdiff1d(store.snapshot().ids(table).view(np.uint64), ids))
            writer.assign(table, ids, weights, keep_state=keep_state)
            has_changes = True
    if has_changes:
        store.step(dense, is_load=True)


def load_weights(store: EmbeddingStore, tables: Mapping[str, Rows]) -> None:
    """Loads the tables' weights from a model's state_dict.

    If an optimiser's state_dict was loaded first, its save is restored again with these weights on
    top, so that the order of the two loads does not matter.
    """
    trainer = trainer_of(store)
    trainer.loaded.update(tables)
    if trainer.checkpoint is None:
        dense = _dense_of(store)
        is_new = dense is not None and outdated(store, dense, dense) is not None
        return assign(store, tables, dense=dense, always_steps=is_new)
    return load_store(store, trainer.checkpoint, True, tables)


def save_store(store: EmbeddingStore) -> dict[str, torch.Tensor]:
    """Returns the files of a full save as byte tensors, for an optimiser's state_dict."""
    check_whole(store, "state_dict")
    return {name: torch.from_numpy(data) for name, data in as_files(store.snapshot()).items()}


def load_store(
    store: EmbeddingStore,
    files: Mapping[str, Any],
    keeps_weights: bool,
    weights: Mapping[str, Rows] | None = None,
) -> None:
    """Replaces the native store by one that is restored from the `files` of a save.

    With `keeps_weights`, the store's current weights are then assigned on top of the save. For the
    tables that are in `weights`, those new weights are assigned instead.
    """
    check_whole(store, "load_state_dict")
    trainer, names = trainer_of(store), store.snapshot().table_names()
    loaded = EmbeddingStore()
    with as_folder({name: data.cpu().numpy() for name, data in files.items()}) as folder:
        loaded._native = store._native.restore_over(folder)
    ours, theirs = (
        {name: each.table(name).dim for name in each.snapshot().table_names()}
        for each in (store, loaded)
    )
    if ours != theirs:
        raise ValueError(f"the state_dict has the tables {theirs}, and the store {ours}")
    for name in names:
        settings = store._native.config(native(store.table(name)))
        loaded._reconfigure(loaded.table(name), {key: settings[key] for key in _LIMITS})
    if keeps_weights:
        kept = {
            name: _rows_of(store, name, name in trainer.loaded)
            for name in names
            if name not in (weights or {})
        }
        # A change in only the dense weights must not cause a step here, because a resumed run has
        # to number its steps as the original run did.
        assign(loaded, {**kept, **(weights or {})}, dense=_dense_of(store))

    trainer.clear_gradients()
    store.discard_pending()
    store._native = loaded._native
    trainer.note_new_settings()
    trainer.checkpoint = files if keeps_weights and not trainer.loaded.issuperset(names) else None
