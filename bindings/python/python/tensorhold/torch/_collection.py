"""``EmbeddingBagCollection``, the module that reads many tables in one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike

from tensorhold import _native
from tensorhold._arrays import Mode
from tensorhold._reading import Table
from tensorhold.torch._base import TablesModule
from tensorhold.torch._inputs import as_bags, eager


class EmbeddingBagCollection(TablesModule):
    """Pools many features in one call, which is several times as quick as a module for each.

    ``tables`` has the table of each feature, and all must belong to one store. A table may recur,
    and widths may differ. A feature is named after its table, or by its key if ``tables`` is a
    mapping. The module has one parameter for all of its tables.

    The other arguments are as for ``EmbeddingBag``, except that the default ``mode`` is "sum", as
    in FBGEMM and TorchRec.
    """

    mode: Mode
    padding_idx: int | None

    def __init__(
        self,
        tables: Sequence[Table] | Mapping[str, Table],
        *,
        mode: Mode = "sum",
        padding_idx: int | None = None,
        freeze: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(tables, Table) or len(tables) == 0:
            raise TypeError(f"expected a table for each feature, in a list or a dict: {tables!r}")
        listed = [*(tables.values() if isinstance(tables, Mapping) else tables)]
        self._attach(listed, mode, padding_idx, freeze)
        vars(self)["mode"] = mode
        self._names = [*tables] if isinstance(tables, Mapping) else [each.name for each in listed]

    @property
    def tables(self) -> tuple[Table, ...]:
        """The table of each feature."""
        return tuple(self._tables.all)

    @eager
    def forward(
        self,
        input: Any,
        offsets: ArrayLike | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns a row for each example, with the features' pooled rows side by side.

        ``input`` is one of these:

        - A matrix of ids, with a row for each example and a column for each feature.
        - A vector with all bags of the first feature, then all bags of the second, and so on, as
          FBGEMM takes them. The ``features * examples + 1`` ``offsets`` give the start of each bag,
          and then ``len(input)``.
        - TorchRec's ``KeyedJaggedTensor``, with its weights if it has any. Each feature is found by
          name among its keys, and other keys are ignored. A missing feature raises ``KeyError``.

        With the first two, ``per_sample_weights`` may give a weight for each id, if ``mode`` is
        "sum".
        """
        is_keyed = hasattr(input, "weights_or_none")
        weights = input.weights_or_none() if is_keyed else per_sample_weights

        def make(features: _native.Features) -> _native.Batch:
            if not is_keyed:
                return features.of_many(*as_bags(self.mode, input, offsets, weights), None)
            if offsets is not None or per_sample_weights is not None:
                raise TypeError("a KeyedJaggedTensor has its own offsets and weights")
            bags = as_bags(self.mode, input.values(), input.offsets(), weights)
            return features.of_many(*bags, self._picks(input))

        batch = self._batch(make)
        return self._read(batch, batch.shape, weights)

    def _picks(self, keyed: Any) -> tuple[int, list[int]] | None:
        """Returns the number of the input's keys, and the position of each feature among them.

        Returns None if the keys are exactly our features, in order.
        """
        if keyed.variable_stride_per_key():
            raise NotImplementedError("all keys must have the same number of examples")
        keys = [*keyed.keys()]
        if keys == self._names:
            return None
        positions = {key: position for position, key in enumerate(keys)}
        hint = "to name the features, give the collection a dict of tables"
        if len(set(self._names)) < len(self._names):
            raise KeyError(f"a table recurs, so its name cannot pick among the keys {keys}; {hint}")
        for name in self._names:
            if name not in positions:
                raise KeyError(f"there is no key for the feature `{name}` among {keys}; {hint}")
        return len(keys), [positions[name] for name in self._names]

    def _by_prefix(self) -> dict[str, Table]:
        return {f"{table.name}.": table for table in self._tables.all}

    def extra_repr(self) -> str:
        return f"{self._names}, mode={self.mode!r}"
