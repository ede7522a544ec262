"""What all modules share: their tables, their inputs, and their state."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from tensorhold import _native
from tensorhold._arrays import Floats, Ids, as_floats, as_ids
from tensorhold._ranks import before_a_collective_call
from tensorhold._reading import Table, Unpicklable, features
from tensorhold._store import EmbeddingStore
from tensorhold.torch._ranks import check_whole

_Self = TypeVar("_Self", bound="TablesModule")


def as_array(name: str, values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    if not values.is_cpu or values.is_nested or values.layout != torch.strided:
        raise NotImplementedError(f"`{name}` must be a plain tensor on the CPU")
    if values.requires_grad:
        values = values.detach()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def as_bags(
    mode: str, input: ArrayLike, offsets: ArrayLike | None, per_sample_weights: ArrayLike | None
) -> tuple[Ids, Ids | None, Floats | None]:
    ids = as_ids(as_array("input", input))
    starts = None if offsets is None else as_ids(as_array("offsets", offsets), "offsets")
    if per_sample_weights is None:
        return ids, starts, None
    if mode != "sum":
        raise NotImplementedError("`per_sample_weights` needs mode='sum', as in PyTorch")
    weights = as_array("per_sample_weights", per_sample_weights)
    return ids, starts, as_floats("`per_sample_weights`", weights, ids.shape)


def check_mode(mode: str) -> None:
    if mode not in ("sum", "mean"):
        raise NotImplementedError(f"`mode={mode!r}` is not supported; use 'sum' or 'mean'")


class Tables(Unpicklable):
    """Some tables of one store, as the native module takes them."""

    def __init__(self, tables: Sequence[Table], mode: str, padding_idx: int | None) -> None:
        for table in tables:
            if not isinstance(table, Table):
                raise TypeError(
                    f"expected a store's table in place of `num_embeddings`, not {table!r}"
                )
            if table._store is None:
                raise TypeError(
                    "a follower's table has no module; use its snapshot's lookup or pool"
                )
            if table._store is not tables[0]._store:
                raise ValueError(f"`{table.name}` and `{tables[0].name}` are of different stores")
        padding = None if padding_idx is None else as_ids(padding_idx, "`padding_idx` and ids")
        if padding is not None and padding.ndim > 0:
            raise TypeError(f"`padding_idx` must be one id, not {padding_idx!r}")
        self.store: EmbeddingStore = tables[0]._store
        self.all, self._mode = list(tables), mode
        self._padding = None if padding is None else int(padding)
        self._source: _native.Store | None = None

    def features(self) -> _native.Features:
        # Loading an optimiser's state replaces what is behind the store.
        if self._source is not self.store._native:
            self._features = features(self.all, None, self._mode, self._padding)
            self._source = self.store._native
        return self._features

    def batch(self, make: Callable[[_native.Features], _native.Batch]) -> _native.Batch:
        """Across ranks, an error from ``make`` is an error on all."""
        if self.store._ranks is None:
            return make(self.features())
        with before_a_collective_call(self.store._ranks):
            batch = make(self.features())
            batch.check()
        return batch


class TablesModule(torch.nn.Module):
    _tables: Tables
    freeze: bool

    def _by_prefix(self) -> dict[str, Table]:
        """Each table, by what its keys in a state_dict start with."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("mode", "padding_idx", "table") and "_tables" in vars(self):
            # A value that is refused leaves the module as it was.
            settings = {"mode": "sum", **vars(self), name: value}
            check_mode(settings["mode"])
            tables = [value] if name == "table" else self._tables.all
            self._tables = Tables(tables, settings["mode"], settings["padding_idx"])
        super().__setattr__(name, value)

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:  # noqa: PYI019
        """Sets ``freeze``. A parent module's own ``requires_grad_`` does not reach this."""
        self.freeze = not requires_grad
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        check_whole(self._tables.store, "state_dict")
        snapshot = self._tables.store.snapshot()
        for name, table in self._by_prefix().items():
            ids, rows = snapshot.export(table)
            destination[prefix + name + "ids"] = torch.from_numpy(ids)
            destination[prefix + name + "weight"] = torch.from_numpy(rows)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        check_whole(self._tables.store, "load_state_dict")
        tables = {prefix + name: table for name, table in self._by_prefix().items()}
        ours = {start + end for start in tables for end in ("ids", "weight")}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in ours]
        missing_keys += [start + "weight" for start in tables if start + "weight" not in state_dict]
        loaded, what = {}, ""
        try:
            for start, table in tables.items():
                if start + "weight" in state_dict:
                    what = f"`{start}weight`"
                    rows = as_array("weight", state_dict[start + "weight"])
                    # A torch.nn module's rows are numbered from 0.
                    given = state_dict.get(start + "ids", np.arange(len(rows)))
                    ids = as_ids(as_array("ids", given)).ravel()
                    loaded[table] = ids, as_floats("weight", rows, (len(ids), table.dim))
            if len(loaded) > 1:
                what = "the tables"  # An error from the store names its table.
            _replace_rows(self._tables.store, loaded)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {what}: {error}")

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "a table has no `weight`; see add_table's `init`, from_pretrained and state_dict"
            )
        return super().__getattr__(name)


def _replace_rows(
    store: EmbeddingStore, loaded: dict[Table, tuple[Ids, NDArray[np.float32]]]
) -> None:
    """Gives the tables these rows and no others, in one step."""
    changed = {}
    with store.writer() as writer:
        for table, (ids, rows) in loaded.items():
            old_ids, old_rows = store.snapshot().export(table)
            # So the optimiser's state, which assigning would reset, may be loaded first.
            if not (
                np.array_equal(old_ids.view(np.uint64), ids) and np.array_equal(old_rows, rows)
            ):
                writer.remove(table, old_ids)
                writer.assign(table, ids, rows)
                changed[table] = ids
    if changed:
        store.step()
    for table, ids in changed.items():
        check_kept(table, ids)


def check_kept(table: Table, ids: Ids) -> None:
    lost = np.count_nonzero(~table._store.fetch({table: ids}).contains(table, ids))
    if lost > 0:
        raise ValueError(
            f"table `{table.name}` took the rows and evicted {lost} of them; raise its `max_rows`"
        )
