"""The base class of all table modules, which handles their parameter, settings and state_dict."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from tensorhold import _native
from tensorhold._arrays import EXPORTED, as_floats, as_ids
from tensorhold._reading import Table
from tensorhold._store import EmbeddingStore
from tensorhold.torch import _callers, _checkpoints, _functions
from tensorhold.torch._checkpoints import Rows
from tensorhold.torch._inputs import Tables, as_array, cannot_trace, check_mode
from tensorhold.torch._parameter import TableParameter
from tensorhold.torch._trainer import trainer_of

_Self = TypeVar("_Self", bound="TablesModule")

# The arguments of torch.nn's embeddings that we do not implement, each with the values that we can
# accept because they do not affect the result.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "max_norm": (None,),
    "norm_type": (2.0,),
    "scale_grad_by_freq": (False,),
    "sparse": (False, True),
}


class TablesModule(torch.nn.Module):
    """The base class of the modules that read a store's or a follower's tables.

    A module has one `TableParameter`, registered as `weight` so that its name matches that in
    torch.nn. A module over a follower's tables is read-only, and registers no parameter.
    """

    _tables: Tables
    _is_frozen: bool
    # The unregistered parameter of a read-only module, which records its dtype and device.
    _read_only: TableParameter

    def _by_prefix(self) -> dict[str, Table]:
        """Returns each table, keyed by the prefix of its `ids` and `weight` in a state_dict."""
        raise NotImplementedError

    def _attach(
        self, tables: Sequence[Table], mode: str, padding_idx: int | None, freeze: bool
    ) -> None:
        """Points the module at these tables and settings, and gives it their parameter.

        If an argument is invalid, the module is left unchanged.
        """
        check_mode(mode)
        checked = Tables(tables, mode, padding_idx)
        old = vars(self).pop("_read_only", self._parameters.get("weight"))
        if isinstance(old, TableParameter):
            old.modules.discard(self)
        if checked.is_read_only:
            self._parameters.pop("weight", None)
            vars(self)["_read_only"] = parameter = TableParameter.of(tables)
        else:
            self._parameters["weight"] = parameter = trainer_of(checked.store).parameter(tables)
        parameter.modules.add(self)
        vars(self).update(_tables=checked, padding_idx=padding_idx)
        self.freeze = freeze or checked.is_read_only

    @property
    def _parameter(self) -> TableParameter:
        parameter = self._parameters.get("weight")
        if type(parameter) is not TableParameter:
            if self._tables.is_read_only:
                return self._read_only
            raise NotImplementedError(
                "something has replaced the parameter of a store's table, as `functional_call`, `DataParallel`, "
                "a parametrization or an export does; use the copy that `tensorhold.torch.to_torch(model)` makes"
            )
        return parameter

    @property
    def freeze(self) -> bool:
        """Whether this module sends no gradient to its tables. It can be set.

        A table itself is frozen once all of the modules that use it are.
        """
        return self._is_frozen

    @freeze.setter
    def freeze(self, freeze: bool) -> None:
        (parameter := self._parameter).check_that_it_can(not freeze)
        self._is_frozen = bool(freeze)
        parameter.note_freezing(not all(module._is_frozen for module in parameter.modules))

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:  # noqa: PYI019
        """Sets ``freeze`` to ``not requires_grad`` for this module alone, and returns the module.

        Calling ``requires_grad_`` on a parent module affects every module that shares the
        parameter.
        """
        self.freeze = not requires_grad
        return self

    def _read(
        self, batch: _native.Batch, shape: tuple[int, ...], weights: object = None
    ) -> torch.Tensor:
        store, trains = self._tables.store, not self._is_frozen
        return _functions.read(store, self._parameter, batch, shape, self.training, trains, weights)

    def _batch(self, make: Callable[[_native.Features], _native.Batch]) -> _native.Batch:
        if torch._C._get_tracing_state() or torch.compiler.is_exporting():
            raise cannot_trace()
        return self._tables.batch(make)

    def __prepare_scriptable__(self) -> None:
        raise cannot_trace()

    def __setattr__(self, name: str, value: Any) -> None:
        if "_tables" in vars(self):
            if name in ("mode", "padding_idx", "table"):
                settings = {"mode": "sum", **vars(self), name: value}
                if name == "table" and "_weight" in vars(self):
                    raise AttributeError("the `table` of a converted module cannot be replaced")
                if (
                    name == "padding_idx"
                    and "_weight" in vars(self)
                    and value is not None
                    and value < 0
                ):
                    value = settings[name] = value + vars(self)["num_embeddings"]
                tables = [value] if name == "table" else self._tables.all
                self._attach(tables, settings["mode"], settings["padding_idx"], self._is_frozen)
            elif name in NEUTRAL and value not in NEUTRAL[name]:
                raise NotImplementedError(f"`{name}={value!r}` is not supported")
            elif name in ("weight", "embedding_dim", "num_embeddings") and value is not getattr(
                self, name, None
            ):
                raise AttributeError(
                    f"the `{name}` of a store's table cannot be replaced; to set its rows, use `load_state_dict` or a writer's `assign`"
                )
            if name == "weight":
                return
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name != "weight":
            return super().__getattr__(name)
        if "_weight" not in vars(self):
            raise AttributeError(
                "only a converted module has a `weight`; see add_table's `init`, from_pretrained and state_dict"
            )
        return vars(self)["_weight"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._parameter.modules.add(self)

    def _without_the_parameter(self) -> torch.nn.Module:
        """Returns a shallow copy of the module that lacks the table's parameter.

        We run torch.nn's own methods on the copy, so that they handle hooks and any parameters or
        buffers that the user has added, without touching the table's parameter.
        """
        rest = object.__new__(type(self))
        others = {name: each for name, each in self._parameters.items() if name != "weight"}
        vars(rest).update(vars(self), _parameters=others)
        return rest

    def _apply(self: _Self, fn: Any, recurse: bool = True) -> _Self:  # noqa: PYI019
        self._parameter.move(fn)
        torch.nn.Module._apply(self._without_the_parameter(), fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        torch.nn.Module._save_to_state_dict(
            self._without_the_parameter(), destination, prefix, keep_vars
        )
        if _checkpoints.leaves_tables_out() or self._tables.is_read_only:
            return
        if (
            _callers.calls("torch.jit")
            or _callers.calls("torch.export")
            or _callers.calls("torch.onnx")
        ):
            raise cannot_trace()
        _checkpoints.check_whole(self._tables.store, "state_dict")
        snapshot = self._tables.store.snapshot()
        for name, table in self._by_prefix().items():
            for end, array in zip(("ids", "weight"), snapshot.export(table), strict=True):
                destination[prefix + name + end] = tensor = torch.from_numpy(array)
                EXPORTED[id(tensor)] = tensor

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
        tables = {prefix + name: table for name, table in self._by_prefix().items()}
        if self._tables.is_read_only:
            tables.clear()
        ours = {start + end for start in tables for end in ("ids", "weight")}
        torch.nn.Module._load_from_state_dict(
            self._without_the_parameter(),
            state_dict,
            prefix,
            local_metadata,
            strict,
            missing_keys,
            unexpected_keys,
            error_msgs,
        )
        unexpected_keys[:] = [key for key in unexpected_keys if key not in ours]
        loaded = {}
        for start, table in tables.items():
            if start + "weight" not in state_dict:
                missing_keys.append(start + "weight")
                continue
            _checkpoints.check_whole(self._tables.store, "load_state_dict")
            try:
                rows = as_array("weight", state_dict[start + "weight"])
                # A torch.nn module's rows are numbered from 0.
                ids = as_ids(
                    as_array("ids", state_dict.get(start + "ids", np.arange(len(rows))))
                ).ravel()
                loaded[table.name] = Rows(
                    ids, as_floats("weight", rows, (len(ids), table.dim)), True
                )
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load `{start}weight`: {error}")
                return
        if loaded:
            _Load.that_has(error_msgs).add(self._tables.store, loaded)


class _Load:
    """Collects the rows that one call of a model's `load_state_dict` gives to its tables.

    It installs itself as a post-hook of the model, and there loads each store's rows in one step.
    """

    def __init__(self, errors: list[str], hooks: Any) -> None:
        # `hooks` has the model's own post-hooks, to put back when the load ends. It is None if the
        # load did not come through `load_state_dict`, in which case no post-hook will run.
        self._errors, self._hooks = errors, hooks
        self._stores: dict[EmbeddingStore, dict[str, Rows]] = {}

    @classmethod
    def that_has(cls, errors: list[str]) -> "_Load":
        """Finds or starts the load in progress, which is identified by its list of `errors`.

        A load that does not come through `load_state_dict` is applied module by module.
        """
        calls = _callers.calls("torch.nn.modules.module", "load_state_dict")
        model = next(
            (call.f_locals["self"] for call in calls if call.f_locals.get("error_msgs") is errors),
            None,
        )
        if model is None:
            return cls(errors, None)
        # We replace the model's post-hooks until the load ends. An earlier load that raised may
        # have left its replacement behind.
        last: _Load | None = model._load_state_dict_post_hooks.get(cls)
        if last is not None and last._errors is errors:
            return last
        load = cls(errors, last._hooks if last else model._load_state_dict_post_hooks)
        model._load_state_dict_post_hooks = {cls: load, **load._hooks}
        return load

    def add(self, store: EmbeddingStore, tables: dict[str, Rows]) -> None:
        self._stores.setdefault(store, {}).update(tables)
        if self._hooks is None:
            self._finish()

    def __call__(self, model: torch.nn.Module, _: object) -> None:
        """Runs as the model's post-hook: restores its own hooks, and applies the rows.

        The rows are dropped if this hook was left behind by an earlier load that raised.
        """
        model._load_state_dict_post_hooks = self._hooks
        calls = _callers.calls("torch.nn.modules.module", "load_state_dict")
        if any(call.f_locals.get("error_msgs") is self._errors for call in calls):
            self._finish()

    def _finish(self) -> None:
        for store, tables in self._stores.items():
            try:
                _checkpoints.load_weights(store, tables)
            except ValueError as error:
                self._errors.append(f"cannot load the tables' weights: {error}")
