"""Turns a model's embeddings into modules over a store's tables."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
import torch

from tensorhold._arrays import as_floats
from tensorhold._follower import StoreFollower
from tensorhold._reading import Table
from tensorhold._settings import Normal
from tensorhold._store import EmbeddingStore
from tensorhold.torch import _checkpoints
from tensorhold.torch._base import NEUTRAL
from tensorhold.torch._inputs import as_array
from tensorhold.torch._modules import Embedding, EmbeddingBag
from tensorhold.torch._ranks import Ranks
from tensorhold.torch._weight import Tie, Weight


class _Converted:
    """A mixin for converted modules.

    They remain instances of their torch.nn classes, because code that initialises a model often
    checks `isinstance(module, nn.Embedding)`.
    """

    def _fill_padding_idx_with_zero(self: Any) -> None:
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0


class ConvertedEmbedding(_Converted, Embedding, torch.nn.Embedding):  # type: ignore[misc]
    pass


class ConvertedEmbeddingBag(_Converted, EmbeddingBag, torch.nn.EmbeddingBag):  # type: ignore[misc]
    pass


_OURS: dict[type, type[Embedding | EmbeddingBag]] = {
    torch.nn.Embedding: ConvertedEmbedding,
    torch.nn.EmbeddingBag: ConvertedEmbeddingBag,
}


@overload
def convert(
    model: torch.nn.Module, names: Iterable[str] | None = None, *, store: StoreFollower
) -> StoreFollower: ...
@overload
def convert(
    model: torch.nn.Module,
    names: Iterable[str] | Mapping[str, Mapping[str, Any]] | None = None,
    *,
    store: EmbeddingStore | None = None,
    ranks: Ranks | None = None,
    seed: int = 0,
    **settings: Any,
) -> EmbeddingStore: ...
def convert(
    model: torch.nn.Module,
    names: Iterable[str] | Mapping[str, Mapping[str, Any]] | None = None,
    *,
    store: EmbeddingStore | StoreFollower | None = None,
    ranks: Ranks | None = None,
    seed: int = 0,
    **settings: Any,
) -> Any:
    """Moves each ``nn.Embedding`` and ``nn.EmbeddingBag`` into a store, and returns the store.

    The modules change in place, and keep their weights, padding, freezing, hooks and tied weights.
    Each table is named after its module. Row ``i`` gets the id ``i``, and any other 64-bit id gets
    a row when it is first trained. Create the optimiser after this call.

    - ``names``: the modules to convert, as ``named_modules`` names them. The default is all. A
      mapping from name to settings also gives each table its own ``add_table`` settings.
    - ``store``: an existing store, such as a restored one. A table that it already has keeps its
      rows. It may also be a follower that has every table. The modules are then read-only, and
      their old weights may be on the meta device.
    - ``ranks``: shards the new store. All ranks make this call, and rank 0's weights are used.
    - ``seed``: the seed of the new store.
    - ``settings``: ``add_table`` settings for all tables.

    Raises ``NotImplementedError``, and leaves the model unchanged, if an embedding cannot be
    converted. Raises ``TypeError`` if a name is not that of an embedding, ``ValueError`` if there
    is nothing to convert, and ``KeyError`` if a follower lacks a table.
    """
    if not isinstance(store, EmbeddingStore | StoreFollower | None):
        raise TypeError(f"`store` must be an EmbeddingStore or a StoreFollower, not {store!r}")
    if store is not None and (ranks is not None or seed != 0):
        raise ValueError("a `store` already has its `seed` and its `ranks`")
    if isinstance(store, StoreFollower):
        if settings or (isinstance(names, Mapping) and any(names.values())):
            raise ValueError("a follower's tables have their trainer's settings")
        chosen = _choose(model, names, needs_values=False)
        tables = _find_tables(store, chosen)
    else:
        chosen = _choose(model, names, needs_values=True)
        store = EmbeddingStore(seed, ranks=ranks) if store is None else store
        tables = _add_tables(store, chosen, names if isinstance(names, Mapping) else {}, settings)

    weights = {id(module.weight): (module.weight, len(module.weight)) for module in chosen.values()}
    parameters = {
        id(module.weight): _swap(module, tables[id(module.weight)]) for module in chosen.values()
    }
    for key, (weight, count) in weights.items():
        Weight.of(tables[key], count, parameters[key], old=weight)
    if isinstance(store, StoreFollower):
        for module in chosen.values():
            module._parameter.hollow = weakref.ref(model)
    # In a layer that was tied to a converted weight, that weight becomes a plain attribute.
    for module in [*model.modules()]:
        for name, weight in [*module._parameters.items()]:
            if id(weight) in weights:
                vars(module)[name] = module._parameters.pop(name)
                if not isinstance(store, StoreFollower):
                    module.add_module(f"_tied_{name}", Tie(module, name, parameters[id(weight)]))
    return store


def _add_tables(
    store: EmbeddingStore, chosen: dict[str, Any], each: Mapping[str, Any], settings: dict[str, Any]
) -> dict[int, Table]:
    """Adds a table for each distinct weight, and copies the weight's rows into it if it is new.

    The result is keyed by `id(weight)`, because several modules may share one weight.
    """
    known, is_first = store.snapshot().table_names(), store._ranks is None or store._ranks.rank == 0

    tables, rows = {}, {}
    for name, module in chosen.items():
        if id(weight := module.weight) not in tables:
            own = each.get(name, {})
            defaults = {"init": _like(weight, store, name or "weight", known), "exist_ok": True}
            table = store.add_table(
                name or "weight", weight.shape[1], **{**defaults, **settings, **own}
            )
            tables[id(weight)] = table
            if table.name not in known and is_first:
                values = as_floats(
                    f"`{name}.weight`", as_array("weight", weight), tuple(weight.shape)
                )
                rows[table.name] = _checkpoints.Rows(
                    np.arange(len(weight), dtype=np.uint64), values, False
                )
    if any(table.name not in known for table in tables.values()):
        _checkpoints.assign(store, rows, keep_state=False)
    return tables


def _find_tables(follower: StoreFollower, chosen: dict[str, Any]) -> dict[int, Table]:
    """Returns the follower's table for each distinct weight, keyed by `id(weight)`."""
    tables = {}
    for name, module in chosen.items():
        if id(weight := module.weight) not in tables:
            tables[id(weight)] = table = follower.table(name or "weight")
            if table.dim != weight.shape[1]:
                raise ValueError(
                    f"`{name}` has rows of {weight.shape[1]}, and the follower's table has rows of {table.dim}"
                )
    return tables


def _choose(
    model: torch.nn.Module, names: Iterable[str] | None, needs_values: bool
) -> dict[str, Any]:
    """Returns the modules to convert, by name, after checking that each can be converted."""

    def is_plain(module: object) -> bool:
        return isinstance(module, tuple(_OURS)) and not isinstance(module, _Converted)

    if names is None:
        chosen = {name: module for name, module in model.named_modules() if is_plain(module)}
    else:
        everything = dict(model.named_modules(remove_duplicate=False))
        chosen = {}
        for name in [names] if isinstance(names, str) else names:
            if not is_plain(everything.get(name)):
                raise TypeError(f"the model has no nn.Embedding or nn.EmbeddingBag named `{name}`")
            if everything[name] not in chosen.values():
                chosen[name] = everything[name]
    if not chosen:
        raise ValueError("the model has no nn.Embedding or nn.EmbeddingBag to convert")
    for name, module in chosen.items():
        if reason := _obstacle(module, needs_values):
            raise NotImplementedError(
                f"cannot convert `{name}`, since {reason}; leave it out with `names`"
            )
    return chosen


def _obstacle(module: Any, needs_values: bool) -> str | None:
    """Returns the reason why `module` cannot be converted, or None if it can."""
    weight = module._parameters.get("weight")
    if type(module) not in _OURS:
        return f"it is a {type(module).__name__}, whose own code would be lost"
    if type(weight) is not torch.nn.Parameter or (weight.is_meta and needs_values):
        return "its weight is not a plain parameter with values"
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"its weights are of {weight.dtype}, and a table's are at most float32"
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return "its weight has hooks"
    if getattr(module, "mode", "sum") == "max":
        return "it has `mode='max'`"
    lacking = [
        name
        for name in ("max_norm", "scale_grad_by_freq")
        if getattr(module, name) not in NEUTRAL[name]
    ]
    return f"it has `{lacking[0]}`" if lacking else None


def _like(weight: torch.Tensor, store: EmbeddingStore, name: str, known: list[str]) -> Any:
    """Chooses a table's default initialiser, so that new rows have the scale of `weight`'s rows.

    An existing table keeps its initialiser. In a sharded store, all ranks use rank 0's scale.
    """
    if name in known:
        return store.table(name).config.init
    sample = weight.detach()[:: 1 + len(weight) // 4096].double()
    spread = float(f"{sample.square().mean().sqrt().nan_to_num(0, 0, 0):.2g}")
    return Normal(0.0, spread if store._ranks is None else store._ranks._share(spread)[0])


def _swap(module: Any, table: Any) -> Any:
    """Converts a module by changing its class, and returns its new parameter.

    The object stays the same, so everything that refers to the module now uses the table.
    """
    weight = module._parameters.pop("weight")
    module.__class__ = _OURS[type(module)]
    vars(module).update(table=table, _weight=weight)
    module._attach(
        [table], getattr(module, "mode", "sum"), module.padding_idx, not weight.requires_grad
    )
    module._parameter.move(
        lambda tensor: tensor.to("cpu" if weight.is_meta else weight.device, weight.dtype)
    )
    return module._parameter
