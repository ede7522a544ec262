import io

import numpy as np
import pytest
import torch

import tensorhold as th
from tensorhold.torch import EmbeddingBagCollection, StoreOptimizer

ROWS, WIDTHS = 30, {"users": 3, "movies": 16, "tags": 5}
# Each feature's table.
FEATURES = {"user": "users", "item": "movies", "tags": "tags", "history": "movies"}
COUNT, WIDTH = len(FEATURES), sum(WIDTHS[table] for table in FEATURES.values())


class Keyed:
    """The methods of TorchRec's KeyedJaggedTensor that a collection calls."""

    def __init__(self, keys, values, offsets, weights=None, varies=False):
        self.keys, self.values, self.offsets = lambda: keys, lambda: values, lambda: offsets
        self.weights_or_none, self.variable_stride_per_key = lambda: weights, lambda: varies


class Separate(torch.nn.ModuleDict):
    """A collection made of torch.nn's modules."""

    def __init__(self, **arguments):
        super().__init__()
        for name, dim in WIDTHS.items():
            self[name] = torch.nn.EmbeddingBag(ROWS, dim, **arguments)

    def forward(self, values, offsets, weights=None):
        pooled, examples = [], len(offsets) // COUNT
        for feature, table in enumerate(FEATURES.values()):
            starts = offsets[feature * examples :][: examples + 1]
            span = slice(starts[0], starts[-1])
            scales = None if weights is None else weights[span]
            pooled.append(self[table](values[span], starts[:-1] - starts[0], scales))
        return torch.cat(pooled, 1)


def collection(optimizer=None, **arguments):
    store = th.EmbeddingStore(1)
    for name, dim in WIDTHS.items():
        store.add_table(name, dim, optimizer=optimizer or th.SGD(1))
    tables = {feature: store.table(name) for feature, name in FEATURES.items()}
    return EmbeddingBagCollection(tables, **arguments), StoreOptimizer(store)


def twins(optimizer=None, mode="sum", **arguments):
    """torch.nn's modules, and a collection with the same rows and its optimiser."""
    torch.manual_seed(1)
    theirs = Separate(mode=mode, **arguments)
    ours, optimizer = collection(optimizer, mode=mode, **arguments)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours, optimizer


def bags(examples=6, single=False):
    lengths = torch.randint(*(1, 2) if single else (0, 4), (COUNT * examples,))
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    return torch.randint(ROWS, (int(offsets[-1]),)), offsets


def as_matrix(values, offsets, weights):
    return values.view(COUNT, -1).T, None, None if weights is None else weights.view(COUNT, -1).T


def as_keyed(values, offsets, weights):
    return [Keyed([*FEATURES], values, offsets, weights)]


def as_other_keys(values, offsets, weights):
    """The features backwards, and then a key that is no feature."""
    order, ends = [3, 2, 1, 0, 1], offsets[:: len(offsets) // COUNT]
    positions = torch.cat([torch.arange(ends[each], ends[each + 1]) for each in order])
    lengths = offsets.diff().view(COUNT, -1)[order]
    offsets = torch.cat([offsets[:1], lengths.flatten().cumsum(0)]).int()
    weights = None if weights is None else weights[positions]
    return [Keyed([*reversed(FEATURES), "other"], values[positions], offsets, weights)]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("mode, weighted", [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("layout", [as_matrix, lambda *given: given, as_keyed, as_other_keys])
def test_each_input_has_pytorchs_rows_and_gradients(layout, mode, weighted, padding_idx):
    theirs, ours, optimizer = twins(mode=mode, padding_idx=padding_idx)
    dense = torch.optim.SGD(theirs.parameters(), 1)
    for _ in range(4):
        values, offsets = bags(20, single=layout is as_matrix)
        weights, results = torch.rand(len(values)), []
        gradients = torch.randn(20, WIDTH)
        for forward in [lambda *given: ours(*layout(*given)), theirs]:
            scales = weights.clone().requires_grad_() if weighted else None
            pooled = forward(values, offsets, scales)
            pooled.backward(gradients)
            results.append([pooled, scales.grad if weighted else None])
        close(*results)
        for each in [optimizer, dense]:
            each.step()
            each.zero_grad()
    for name in WIDTHS:
        close(ours.state_dict()[f"{name}.weight"], theirs[name].weight)


def test_a_recurring_table_takes_one_update_from_all_features_and_forwards():
    theirs, ours, optimizer = twins(th.Adagrad(0.1))
    dense = torch.optim.Adagrad(theirs.parameters(), 0.1)
    for _ in range(10):
        batches = bags(), bags(3)
        for module, each in [(ours, optimizer), (theirs, dense)]:
            each.zero_grad()
            sum((module(*batch) - 3).square().sum() for batch in batches).backward()
            each.step()
    close(ours(*batches[0]), theirs(*batches[0]))


def test_a_step_between_a_forward_and_its_backward_loses_no_update():
    theirs, ours, optimizer = twins()
    batch = bags()
    for module, each in [(ours, optimizer), (theirs, torch.optim.SGD(theirs.parameters(), 1))]:
        early = module(*batch).sum()
        for loss in [module(*batch).sum(), early, early]:
            each.zero_grad()
            loss.backward(retain_graph=True)
            each.step()
    close(ours(*batch), theirs(*batch))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_output_and_the_ids_may_be_changed_in_place(weighted):
    theirs, ours, optimizer = twins()
    values, offsets = bags()
    weights = torch.rand(len(values), requires_grad=True) if weighted else None
    refilled = values.clone()
    outputs = ours(refilled, offsets, weights), theirs(values, offsets, weights)
    refilled.zero_()
    for pooled in outputs:
        pooled[:, :2] = 0
        pooled.mul_(2).relu_().sum().backward()
    optimizer.step()
    torch.optim.SGD(theirs.parameters(), 1).step()
    close(ours(values, offsets), theirs(values, offsets))


@pytest.mark.parametrize("freeze", [False, True])
def test_gradients_for_other_inputs_leave_the_tables_alone(freeze):
    theirs, ours, optimizer = twins()
    ours.freeze, (values, offsets) = freeze, bags()
    inputs = torch.rand(len(values), requires_grad=True), torch.rand(WIDTH, requires_grad=True)
    losses = [(module(values, offsets, inputs[0]) @ inputs[1]).sum() for module in (ours, theirs)]
    close(*(torch.autograd.grad(loss, inputs) for loss in losses))
    optimizer.step()
    close(ours(values, offsets), theirs(values, offsets))


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize(
    "ids, offsets, examples", [((0, COUNT), None, 0), ((0,), [0], 0), ((0,), [0] * 9, 2)]
)
def test_an_empty_batch_trains_nothing(ids, offsets, examples, padding_idx):
    ours, optimizer = collection(padding_idx=padding_idx)
    weights = torch.ones(ids, requires_grad=True)
    pooled = ours(torch.zeros(ids, dtype=torch.int64), offsets, weights)
    close(pooled, torch.zeros(examples, WIDTH))
    pooled.sum().backward()
    optimizer.step()
    assert weights.grad.shape == ids
    assert all(len(tensor) == 0 for tensor in ours.state_dict().values())


def test_a_state_dict_has_each_table_once_and_resumes():
    (first, optimizer), (second, its_optimizer) = (collection(th.Adam(0.1)) for _ in range(2))
    batch, file = bags(), io.BytesIO()
    first(*batch).sum().backward()
    optimizer.step()
    torch.save([first.state_dict(), optimizer.state_dict()], file)
    rows, state = torch.load(io.BytesIO(file.getvalue()))
    assert [*rows] == [f"{name}.{part}" for name in WIDTHS for part in ["ids", "weight"]]
    its_optimizer.load_state_dict(state)
    second.load_state_dict(rows)
    for module, each in [(first, optimizer), (second, its_optimizer)]:
        module(*batch).square().sum().backward()
        each.step()
    assert torch.equal(first(*batch), second(*batch))


def test_a_state_dict_with_one_bad_table_loads_none():
    theirs, (ours, optimizer) = Separate(), collection()
    with pytest.raises(RuntimeError, match=r"cannot load `tags.weight`.*\(30, 5\)"):
        ours.load_state_dict({**theirs.state_dict(), "tags.weight": torch.zeros(ROWS, 4)})
    assert optimizer.store.snapshot().step == 0


def test_a_table_that_cannot_take_its_rows_is_the_one_that_is_named():
    ours, _ = collection()
    state = {**Separate().state_dict(), "users.weight": torch.full((ROWS, 3), torch.nan)}
    with pytest.raises(RuntimeError, match="`users`") as raised:
        ours.load_state_dict(state)
    assert "tags" not in str(raised.value)


@pytest.mark.parametrize(
    "given, error, cause",
    [
        ([[[1, 2, 3]]], ValueError, r"4 columns.*\(1, 3\)"),
        ([[1, 2, 3, 4]], ValueError, "no offsets"),
        ([[[1.5] * 4]], TypeError, "ids must be integers"),
        ([[1, 2, 3, 4], [0, 1, 2, 3]], ValueError, "one for the end, but there are 4"),
        ([[1, 2, 3, 4], []], ValueError, "one for the end, but there are 0"),
        ([[1, 2, 3, 4], [4]], ValueError, "offsets"),
        ([[1, 2, 3, 4], [0, 1, 2, 3, 5]], ValueError, "must end with 4"),
        ([[1, 2, 3, 4], [0, 3, 2, 3, 4]], ValueError, "offsets"),
        ([[1, 2, 3, 4], [1, 1, 2, 3, 4]], ValueError, "offsets"),
        ([[1, 2, 3, 4], [0, -1, 2, 3, 4]], ValueError, "negative"),
        ([[[1, 2, 3, 4]], None, torch.ones(4)], ValueError, r"shape \(1, 4\)"),
        ([[[1, 2, 3, 4]], None, torch.full((1, 4), torch.inf)], ValueError, "weights"),
        ([Keyed(["user"], [1], [0, 1])], KeyError, "no key for the feature `item`"),
        ([Keyed([*FEATURES], [], [0]), [0]], TypeError, "its own offsets"),
        ([Keyed([*FEATURES], [], [0], varies=True)], NotImplementedError, "same number"),
    ],
)
def test_bad_input_is_refused_with_its_cause(given, error, cause):
    with pytest.raises(error, match=cause):
        collection()[0](*given)


def test_bad_tables_and_settings_are_refused(items):
    foreign = collection()[0].tables[0]
    for tables, error, cause in [
        ([], TypeError, "a table for each feature"),
        (items, TypeError, "a table for each feature"),
        ([items, 100], TypeError, "not 100"),
        ([items, foreign], ValueError, "different stores"),
    ]:
        with pytest.raises(error, match=cause):
            EmbeddingBagCollection(tables)
    twice = EmbeddingBagCollection([items, items])
    with pytest.raises(KeyError, match="dict of tables"):
        twice(Keyed(["items", "history"], [1, 2], [0, 1, 2]))
    with pytest.raises(NotImplementedError, match="max"):
        twice.mode = "max"
    assert twice.mode == "sum"


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_numpys_calls_agree_with_the_collection(mode):
    (_, module, optimizer), (_, twin, its_optimizer) = twins(mode=mode), twins(mode=mode)
    (values, offsets), gradients, store = bags(), torch.randn(6, WIDTH), its_optimizer.store
    pooled = module(values, offsets)
    pooled.backward(gradients)
    optimizer.step()
    with store.writer() as writer:
        rows = writer.pool_many(twin.tables, values, offsets, mode=mode)
        with pytest.raises(ValueError, match=r"shape \(6, 40\)"):
            writer.push_many(twin.tables, values, offsets, gradients[1:])
        writer.push_many(twin.tables, values, offsets, gradients, mode=mode)
    store.step()
    np.testing.assert_equal(rows, pooled.detach().numpy())
    after = store.snapshot().pool_many(twin.tables, values, offsets, mode=mode)
    np.testing.assert_equal(after, module(values, offsets).detach().numpy())
    with pytest.raises(ValueError, match="there are none"):
        store.snapshot().pool_many([], [], [0])
