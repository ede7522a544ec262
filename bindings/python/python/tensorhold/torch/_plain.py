"""Copies a model into plain PyTorch, using only operations that `torch.export` and ONNX support."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.nn import functional

from tensorhold._reading import Snapshot, Table
from tensorhold.torch import _checkpoints
from tensorhold.torch._base import TablesModule
from tensorhold.torch._collection import EmbeddingBagCollection
from tensorhold.torch._modules import Embedding
from tensorhold.torch._weight import Tie

_Model = TypeVar("_Model", bound=torch.nn.Module)


class _ById(torch.nn.Module):
    """Looks up rows by any 64-bit id, in plain tensors.

    `weight` has the rows of the ids from 0 up, as in torch.nn. `ids` lists all other ids in
    ascending order, and `others` has their rows.
    """

    weight: torch.Tensor
    ids: torch.Tensor | None
    others: torch.Tensor

    def _rows(self, wanted: torch.Tensor) -> torch.Tensor:
        wanted, count = wanted.long(), self.weight.shape[0]
        rows = self.weight.new_zeros(())
        if self.ids is not None:
            # A binary search for the last id that is not above the wanted one. ONNX has no
            # `searchsorted`.
            last, positions = int(self.ids.shape[0]) - 1, torch.zeros_like(wanted)
            for bit in reversed(range(last.bit_length())):
                further = (positions + 2**bit).clamp(max=last)
                positions = torch.where(self.ids[further] <= wanted, further, positions)
            found = (self.ids[positions] == wanted).unsqueeze(-1)
            rows = torch.where(found, functional.embedding(positions, self.others), rows)
        is_numbered = ((wanted >= 0) & (wanted < count)).unsqueeze(-1)
        return torch.where(
            is_numbered, functional.embedding(wanted.clamp(0, count - 1), self.weight), rows
        )


class PlainEmbedding(_ById, torch.nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self._rows(input)
        if self.padding_idx is None:
            return rows
        return torch.where((input == self.padding_idx).unsqueeze(-1), rows.detach(), rows)


class PlainEmbeddingBag(_ById, torch.nn.EmbeddingBag):
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        counts = torch.ones_like(input) if self.padding_idx is None else input != self.padding_idx
        counts = counts.to(self.weight.dtype)
        weights = counts if per_sample_weights is None else counts * per_sample_weights
        sums = self._add_up(self._rows(input) * weights.unsqueeze(-1), offsets)
        if self.mode == "sum":
            return sums
        return sums / self._add_up(counts.unsqueeze(-1), offsets).clamp(min=1)

    def _add_up(self, rows: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
        if offsets is None:
            return rows.sum(1)
        # Number each id's bag by counting the bags that start at or before it. Ids before the first
        # bag, or after the last offset, fall into extra bags that are then sliced off.
        offsets = offsets.long()
        starts = offsets.new_zeros(rows.shape[0] + 1).scatter_add(
            0, offsets, torch.ones_like(offsets)
        )
        bags = starts.cumsum(0)[:-1].unsqueeze(-1).expand_as(rows)
        sums = rows.new_zeros(offsets.shape[0] + 1, rows.shape[1]).scatter_add(0, bags, rows)
        return sums[1:-1] if self.include_last_offset else sums[1:]


class PlainCollection(torch.nn.Module):
    def __init__(self, features: Sequence[PlainEmbeddingBag]) -> None:
        super().__init__()
        self.features = torch.nn.ModuleList(features)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        pooled = []
        for number, feature in enumerate(self.features):
            if offsets is None:
                weights = (
                    None if per_sample_weights is None else per_sample_weights[:, number, None]
                )
                pooled.append(feature(input[:, number, None], None, weights))
            else:
                bags = (offsets.shape[0] - 1) // len(self.features)
                pooled.append(
                    feature(
                        input, offsets[number * bags : (number + 1) * bags + 1], per_sample_weights
                    )
                )
        return torch.cat(pooled, 1)


def to_torch(model: _Model) -> _Model:
    """Returns a copy of the model in plain PyTorch, for ``torch.export``, ONNX or tracing.

    The copy has the rows of each store's newest step, and an id that has no row gives zeros. It
    takes ids as ``int64`` tensors. A copied ``EmbeddingBagCollection`` takes a matrix of ids, or
    values and offsets, but no ``KeyedJaggedTensor``.

    Raises ``NotImplementedError`` for a sharded store.
    """
    # Maps the `id` of each of our objects to the replacement that `deepcopy` will use.
    memo: dict[int, Any] = {}
    snapshots: dict[int, Snapshot] = {}
    tables: dict[Table, dict[str, Any]] = {}
    ours = [module for module in model.modules() if isinstance(module, TablesModule)]
    for module in ours:
        store = module._tables.store
        _checkpoints.check_whole(store, "to_torch")
        snapshot, memo[id(store)] = snapshots.setdefault(id(store), store.snapshot()), None
        for table in module._tables.all:
            memo[id(table)] = None
            if table not in tables:
                tables[table] = _export(snapshot, table, module)
        plain = [_plain(module, tables[table]) for table in module._tables.all]
        memo[id(module)] = (
            PlainCollection(plain) if isinstance(module, EmbeddingBagCollection) else plain[0]
        )
        if (weight := vars(module).get("_weight")) is not None:
            memo[id(weight)] = plain[0].weight
        # A model may keep its optimiser, which refers to the parameter.
        memo[id(module._parameter)] = plain[0].weight
    for module in ours:
        hooks = {
            name: value
            for name, value in vars(module).items()
            if "forward" in name and "hooks" in name
        }
        vars(memo[id(module)]).update(copy.deepcopy(hooks, memo), training=module.training)
    result = copy.deepcopy(model, memo)
    # The layers that were tied to a weight get it back as a parameter.
    for layer in [*result.modules()]:
        for name, child in [*layer.named_children()]:
            if isinstance(child, Tie):
                del layer._modules[name], layer._load_state_dict_pre_hooks[child.hook]
        for name, value in [*vars(layer).items()]:
            if isinstance(value, torch.nn.Parameter):
                layer._parameters[name] = vars(layer).pop(name)
    return result


def _export(snapshot: Snapshot, table: Table, module: TablesModule) -> dict[str, Any]:
    """Copies a table into the tensors `weight`, `ids` and `others` of a `_ById`."""
    count = vars(module)["_weight"].rows if "_weight" in vars(module) else 1
    ids = torch.from_numpy(snapshot.ids(table)).sort().values
    ids, (_, dtype, device) = ids[(ids < 0) | (ids >= count)], module._parameter.place

    def rows(ids: torch.Tensor) -> torch.nn.Parameter:
        values = torch.from_numpy(snapshot.lookup(table, ids.numpy()))
        return torch.nn.Parameter(values.to(device, dtype), module._parameter.trains)

    others = (
        {"ids": ids.to(device), "others": rows(ids)}
        if len(ids) > 0
        else {"ids": None, "others": None}
    )
    return {"weight": rows(torch.arange(count, device="cpu")), **others}


def _plain(module: Any, table: dict[str, Any]) -> Any:
    """Builds the plain counterpart of `module` around the tensors that `_export` returned."""
    kind: Any = PlainEmbedding if isinstance(module, Embedding) else PlainEmbeddingBag
    plain: Any = kind(*table["weight"].shape, device="meta")
    plain.weight, padding = table["weight"], module._tables._padding
    plain.register_parameter("others", table["others"])
    plain.register_buffer("ids", table["ids"])
    plain.padding_idx = None if padding is None else (padding + 2**63) % 2**64 - 2**63
    if not isinstance(module, Embedding):
        plain.mode, plain.include_last_offset = (
            module.mode,
            getattr(module, "include_last_offset", True),
        )
    return plain
