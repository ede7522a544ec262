import copy
import io
import itertools
import sys

import numpy as np
import pytest
import torch

import tensorhold as th
from tensorhold.torch import Embedding, EmbeddingBag, StoreOptimizer

ROWS, DIM = 50, 6
OPTIMIZERS = {
    "SGD": (th.SGD(1), lambda weights: torch.optim.SGD(weights, 1)),
    "Adagrad": (th.Adagrad(0.1), lambda weights: torch.optim.Adagrad(weights, 0.1)),
    "SparseAdam": (th.Adam(0.01), lambda weights: torch.optim.SparseAdam(weights, 0.01)),
}


def twins(kind, optimizer="SGD", **arguments):
    """torch.nn's module and ours with the same rows, each with its optimiser."""
    torch.manual_seed(1)
    ours, theirs = OPTIMIZERS[optimizer]
    module = getattr(torch.nn, kind.__name__)(ROWS, DIM, sparse=optimizer != "SGD", **arguments)
    store = th.EmbeddingStore(1)
    table = store.add_table("items", DIM, optimizer=ours)
    twin = kind.from_pretrained(table, range(ROWS), module.weight, freeze=False, **arguments)
    return (module, theirs(list(module.parameters()))), (twin, StoreOptimizer(store))


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_model_has_pytorchs_loss_curve(optimizer):
    curves = []
    for bag, sparse in twins(EmbeddingBag, optimizer, mode="sum"):
        torch.manual_seed(2)
        head = torch.nn.Sequential(torch.nn.Linear(DIM, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        dense, truth = torch.optim.SGD(head.parameters(), 0.05), torch.randn(ROWS)
        schedule = torch.optim.lr_scheduler.StepLR(sparse, 80, 0.5)
        curves.append([])
        for _ in range(200):
            ids = torch.randint(ROWS, (32, 3))
            loss = torch.nn.functional.mse_loss(head(bag(ids))[:, 0], truth[ids].mean(1))
            for each in (sparse, dense):
                each.zero_grad()
            loss.backward()
            for each in (sparse, dense, schedule):
                each.step()
            curves[-1].append(loss.item())
    np.testing.assert_allclose(*curves, atol=1e-4, rtol=0)
    assert np.mean(curves[0][-20:]) < 0.8 * np.mean(curves[0][:20])


IDS = torch.tensor([3, 0, 3, 7, 0, 0, 9])
OFFSETS = torch.tensor([0, 3, 3, 4, 6])


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize(
    ("kind", "arguments", "inputs", "weighted"),
    [
        (Embedding, {}, [IDS[:6].view(1, 2, 3)], False),
        (Embedding, {}, [IDS.int()[::2]], False),
        (Embedding, {}, [IDS[1]], False),
        (EmbeddingBag, {}, [IDS, OFFSETS], False),
        (EmbeddingBag, {}, [IDS[:6].view(2, 3).T], False),
        (EmbeddingBag, {"mode": "sum"}, [IDS, OFFSETS], True),
        (EmbeddingBag, {"mode": "sum"}, [IDS[:6].view(3, 2), None], True),
        (EmbeddingBag, {"include_last_offset": True}, [IDS[:6], OFFSETS], False),
    ],
)
def test_outputs_and_gradients_are_pytorchs(kind, arguments, inputs, weighted, padding_idx):
    results = []
    for module, optimizer in twins(kind, padding_idx=padding_idx, **arguments):
        weights = torch.linspace(-1, 2, inputs[0].numel()).view(inputs[0].shape).requires_grad_()
        out = module(*inputs, *[weights] * weighted)
        (out * torch.linspace(0, 1, out.numel()).view(out.shape)).sum().backward()
        optimizer.step()
        results.append((out, weights.grad, module.state_dict()["weight"]))
    close(*results)


def test_several_forwards_and_accumulation_add_up_and_zero_grad_discards():
    results = []
    for module, optimizer in twins(Embedding, "Adagrad"):
        module(IDS).sum().backward()
        optimizer.zero_grad()
        (module(IDS) * module(IDS.flip(0))).sum().backward()
        module(IDS[:2]).square().sum().backward()
        with torch.no_grad():
            assert not module(IDS).requires_grad
        optimizer.step()
        results.append(module.state_dict()["weight"])
    close(*results)


def test_zero_grad_drops_every_gradient_and_keeps_assignments_and_removals(store, items):
    module = Embedding.from_pretrained(items, [1], np.ones((1, 4)), freeze=False)
    optimizer = StoreOptimizer(store)
    with store.writer() as writer:
        writer.assign(items, [2], np.full((1, 4), 2))
        writer.remove(items, [1])
        writer.push(items, [2, 3], np.ones((2, 4)))
    (module([4, 4]) * 3e38).sum().backward()
    with pytest.raises(ValueError, match="updated row of id 4"):
        optimizer.step()
    module([5]).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    np.testing.assert_equal(store.snapshot().export(items), ([2], [[2] * 4]))


def test_a_writer_from_before_the_load_of_an_optimiser_cannot_commit(store, items):
    optimizer = StoreOptimizer(store)
    with pytest.raises(RuntimeError, match="load_state_dict"), store.writer() as writer:
        optimizer.load_state_dict(optimizer.state_dict())
        writer.assign(items, [1], np.ones((1, 4)))
    assert store.step().commits == 0


def is_interrupted(call, instruction):
    """Runs `call` with a Ctrl-C before that instruction of this package, if it has so many."""
    counter, usual = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("tensorhold"):
            return None
        frame.f_trace, frame.f_trace_opcodes = trace, True
        if event == "opcode" and next(counter) == instruction:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
    return False


@pytest.fixture
def restoring_torch_function():
    """An interrupt between a `with` block and its `__exit__` would leave `__torch_function__` off."""
    with torch._C._EnableTorchFunction():
        yield


@pytest.mark.usefixtures("restoring_torch_function")
def test_ctrl_c_at_any_instruction_of_a_step_leaves_each_gradient_to_count_once(store):
    table = store.add_table("counters", 1, init=th.Zeros(), optimizer=th.SGD(1))
    module, optimizer = Embedding(table), StoreOptimizer(store)
    for instruction in itertools.count():
        (-module([1]) - module([2])).sum().backward()
        was_interrupted = is_interrupted(optimizer.step, instruction)
        store.step()
        first, second = store.snapshot().lookup(table, [1, 2])
        assert first == second, "a step saw only some of the gradients"
        optimizer.step()
        assert (store.snapshot().lookup(table, [1, 2]) == instruction + 1).all()
        if not was_interrupted:
            break
    assert instruction > 50


def test_a_batch_that_is_overwritten_before_the_backward_pass_keeps_its_ids(store, items):
    ids, offsets, bag = torch.tensor([1, 2]), torch.tensor([0]), EmbeddingBag(items)
    out = bag(ids, offsets)
    ids += 10
    offsets += 1
    out.sum().backward()
    StoreOptimizer(store).step()
    assert store.snapshot().ids(items).tolist() == [1, 2]


def test_unknown_ids_are_zeros_only_after_eval_and_frozen_rows_stay(store, items):
    module = Embedding(items)
    assert module(IDS).any() and not module.eval()(IDS).any()
    assert not Embedding.from_pretrained(items, [-5], torch.ones(1, 4))([-5]).requires_grad
    assert module([-5]).requires_grad and not module.requires_grad_(False)([-5]).requires_grad
    assert [each.numel() for each in module.parameters()] == [0]


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_state_dicts_resume_to_the_same_bits(optimizer_first):
    def build():
        store = th.EmbeddingStore(1)
        table = store.add_table("items", 4, optimizer=th.Adam(0.1), dtype=torch.bfloat16)
        return torch.nn.Sequential(Embedding(table)), StoreOptimizer(store)

    def train(model, optimizer):
        for _ in range(3):
            (model(-IDS) - 1).square().sum().backward()
            optimizer.step()
        return model.state_dict()

    first, second, file = build(), build(), io.BytesIO()
    train(*first)
    first[1].param_groups[0]["lr"] = 0.3
    torch.save([part.state_dict() for part in first], file)
    loads = list(zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True))
    for part, state in reversed(loads) if optimizer_first else loads:
        part.load_state_dict(state)
    torch.testing.assert_close(train(*second), train(*first), atol=0, rtol=0)


def test_loading_replaces_the_rows_and_takes_pytorchs_own_state(store, items):
    module, theirs = (
        Embedding.from_pretrained(items, [99], np.ones((1, 4))),
        torch.nn.Embedding(3, 4),
    )
    module.load_state_dict(theirs.state_dict())
    for state, cause in [
        ({}, "Missing.*weight"),
        ({"weight": torch.ones(3, 5)}, r"shape \(3, 4\)"),
        ({"weight": torch.full((3, 4), torch.nan)}, "assigned row"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            module.load_state_dict(state)
    close(module.state_dict(), {"ids": torch.arange(3), "weight": theirs.weight})


def test_what_is_unsupported_or_wrong_is_refused_and_changes_nothing(store, items):
    bag, optimizer = EmbeddingBag(items), StoreOptimizer(store)

    def poisoned():
        (bag(IDS, OFFSETS) * torch.nan).sum().backward()
        optimizer.step()

    for call, kind, cause in [
        (lambda: EmbeddingBag(items, mode="max"), NotImplementedError, "mode='max'"),
        (lambda: Embedding(items, max_norm=1.0), NotImplementedError, "max_norm"),
        (lambda: Embedding(items, device="meta"), NotImplementedError, "meta device"),
        (lambda: Embedding(10), TypeError, "num_embeddings"),
        (lambda: Embedding(items, 4), TypeError, "positional"),
        (lambda: bag.weight, AttributeError, "from_pretrained"),
        (lambda: bag(IDS, OFFSETS + 1), ValueError, "the first is 1, not 0"),
        (lambda: optimizer.add_param_group({"params": []}), NotImplementedError, "add_param_group"),
        (lambda: copy.deepcopy(optimizer), TypeError, "cannot be pickled"),
        (lambda: optimizer.step(dense={"w": IDS.bfloat16()}), TypeError, "`w`"),
        (lambda: optimizer.step(dense={"__metadata__": 1}), ValueError, "reserve"),
        (lambda: bag(IDS.float(), OFFSETS), TypeError, "must be integers"),
        (lambda: bag(IDS), ValueError, "no offsets"),
        (lambda: bag(IDS, OFFSETS, IDS.float()), NotImplementedError, "mode='sum'"),
        (lambda: bag(IDS.to("meta"), OFFSETS), NotImplementedError, "on the CPU"),
        (lambda: setattr(bag, "max_norm", 1.0), NotImplementedError, "max_norm"),
        (lambda: setattr(bag, "embedding_dim", 9), AttributeError, "embedding_dim"),
        (lambda: optimizer.param_groups[0].update(eps=1), NotImplementedError, "no `eps`"),
        (bag.share_memory, NotImplementedError, "share_memory"),
        (poisoned, ValueError, "gradient.*`items`.*zero_grad"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    bag.zero_grad()
    optimizer.step()
    assert store.snapshot().len(items) == 0


def test_a_load_that_does_not_fit_says_so(store):
    table, theirs = store.add_table("small", 2, max_rows=49), torch.nn.Embedding(100, 2)
    with pytest.raises(RuntimeError, match="of 49, and is given 100"):
        Embedding(table).load_state_dict(theirs.state_dict())
    with pytest.raises(ValueError, match="max_rows"):
        Embedding.from_pretrained(table, range(100), theirs.weight)
    assert store.snapshot().step == 0


def test_a_pass_for_other_gradients_leaves_the_table_alone(store, items):
    bag, weights = EmbeddingBag(items, mode="sum"), torch.ones(1, 1, requires_grad=True)
    assert torch.autograd.grad(bag([[1]], None, weights).sum(), weights)[0] != 0
    bag([[2]], None, weights).sum().backward(inputs=[weights])
    bag([[3]], None, weights).sum().backward()
    StoreOptimizer(store).step(dense={"weights": weights})
    assert store.snapshot().ids(items).tolist() == [3]


def test_a_snapshot_is_served_across_the_load_of_an_optimiser(store, items):
    optimizer = StoreOptimizer(store)
    empty = optimizer.state_dict()
    Embedding.from_pretrained(items, [1], np.ones((1, 4)))
    snapshot = store.snapshot()
    optimizer.load_state_dict(empty)
    assert snapshot.lookup(items, 1).all() and not store.snapshot().lookup(items, 1).any()


class Trains(torch.utils.data.Dataset):
    """Each item takes a step that is large enough for the pool of threads."""

    def __init__(self, store, table):
        self.store, self.table = store, table

    def __len__(self):
        return 4

    def __getitem__(self, _):
        ids = np.arange(10_000)
        with self.store.writer() as writer:
            writer.push(self.table, ids, writer.lookup(self.table, ids) + 1)
        return self.store.step().updated


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_neither_hangs_nor_changes_its_parent(store, items):
    data = Trains(store, items)
    assert data[0] == 10_000
    before = store.snapshot().export(items)
    loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context="fork")
    assert [int(updated) for updated in loader] == [10_000] * 4
    np.testing.assert_equal(store.snapshot().export(items), before)
    assert data[0] == 10_000


class OwnStep(StoreOptimizer):
    def step(self, *args, **kwargs):
        return super().step(*args, **kwargs)


@pytest.mark.parametrize("kind", [StoreOptimizer, OwnStep])
def test_step_hooks_run_once_with_the_callers_arguments(kind):
    store, seen = th.EmbeddingStore(1), []
    store.add_table("items", 2)
    optimizer = kind(store)
    optimizer.register_step_pre_hook(lambda _, args, named: (args, {**named, "closure": lambda: 7}))
    optimizer.register_step_post_hook(lambda _, args, named: seen.append((len(args), [*named])))
    assert optimizer.step() == 7
    assert seen == [(1, ["closure"])]


def test_a_step_shows_in_the_profiler():
    store = th.EmbeddingStore(1)
    store.add_table("items", 2)
    optimizer = StoreOptimizer(store)
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#StoreOptimizer.step" in [each.name for each in profile.function_events]
