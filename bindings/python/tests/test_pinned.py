import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensorhold as th
from tensorhold.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    convert,
    pinned,
    publish_dense,
    to_torch,
)

IDS = torch.tensor([[1, 2, 3], [4, 0, 2]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = nn.Embedding(9, 4, padding_idx=0), nn.EmbeddingBag(9, 4)
        self.recurrent, self.norm = nn.GRU(4, 4, batch_first=True), nn.BatchNorm1d(4)
        self.scale, self.out = nn.Parameter(torch.ones(4)), nn.Linear(4, 9)
        self.out.weight = self.words.weight

    def forward(self, ids):
        return self.out(
            self.norm(self.recurrent(self.words(ids))[0][:, -1] + self.bags(ids)) * self.scale
        )


@pytest.fixture
def trained(tmp_path):
    """A follower, and the snapshots and the outputs of three steps."""
    torch.manual_seed(1)
    store, follower = (
        convert(model := Model()),
        th.StoreFollower(tmp_path, cache=tmp_path / "cache"),
    )
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.3), []
    publish_dense(model)
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(IDS).square().mean().backward()
        optimizer.step()
        store.save(tmp_path)
        follower.poll()
        with torch.no_grad():
            steps.append((store.snapshot(), follower.snapshot(), model.eval()(IDS)))
    return model, follower, steps


def served(follower, device="cpu"):
    with torch.device(device):
        model = Model().eval()
    assert convert(model, store=follower) is follower
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_pinned_model_gives_what_the_trainers_did_at_that_step(trained, device):
    trainer, follower, steps = trained
    model = served(follower, device)
    for ours, theirs, expected in steps:
        with pinned(model, theirs), pinned(trainer, ours):
            assert torch.equal(model(IDS), expected) and torch.equal(trainer(IDS), expected)
            with pinned(model, steps[0][1]):
                assert torch.equal(model(IDS), steps[0][2])
            assert torch.equal(model(IDS), expected)
    assert torch.equal(trainer(IDS), steps[-1][2]) and torch.is_grad_enabled()


def test_threads_pin_one_model_to_different_steps(trained):
    _, follower, steps = trained
    model, inside = served(follower), threading.Barrier(3)

    def answer(step):
        with pinned(model, step[1]):
            inside.wait()
            return torch.equal(model(IDS), step[2]), inside.wait()

    with ThreadPoolExecutor(3) as threads:
        assert all(is_right for is_right, _ in threads.map(answer, steps))


def test_a_compiled_model_can_be_pinned(trained):
    _, follower, steps = trained
    model = torch.compile(served(follower), backend="eager")
    model(IDS)
    for _, snapshot, expected in steps:
        with pinned(model, snapshot):
            assert torch.equal(model(IDS), expected)


def test_what_could_mix_two_steps_is_refused(trained):
    _, follower, steps = trained
    model, snapshot = served(follower), follower.snapshot()
    model.extra = nn.Linear(1, 1)
    for given, cause in [
        (steps[0][0], "not of the store or the follower"),
        (snapshot, "`extra.weight`.*publish_dense"),
    ]:
        with pytest.raises(ValueError, match=cause), pinned(model, given):
            pass
    with pytest.raises(ValueError, match="model.eval"), pinned(model.train(), snapshot):
        pass
    with pinned(model, steps[0][1], dense=False):
        assert (
            model.words(IDS).tolist() == steps[0][1].lookup(follower.table("words"), IDS).tolist()
        )
        assert model.scale.tolist() == [1] * 4


def test_a_followers_modules_are_read_only_and_let_other_layers_train(trained):
    _, follower, _ = trained
    words, bags, snapshot = follower.table("words"), follower.table("bags"), follower.snapshot()
    collection = EmbeddingBagCollection([words, follower.table("bags"), bags])
    assert collection(IDS).tolist() == snapshot.pool_many([words, bags, bags], IDS).tolist()
    assert Embedding(words).half()(IDS).dtype == torch.float16

    model = nn.Sequential(EmbeddingBag(bags, mode="sum"), nn.Linear(4, 1)).requires_grad_(True)
    assert (
        [*model.state_dict()]
        == [name for name, _ in model.named_parameters()]
        == ["1.weight", "1.bias"]
    )
    model.load_state_dict(model.state_dict())
    weights = torch.ones(IDS.shape, requires_grad=True)
    model[1](model[0](IDS, per_sample_weights=weights)).sum().backward()
    torch.optim.RMSprop(model.parameters()).step()
    assert weights.grad.all() and torch.allclose(to_torch(model)(IDS), model(IDS))

    converted = served(follower)
    for change in [
        lambda: model[0].requires_grad_(True),
        lambda: converted.words.weight.requires_grad_(True),
        lambda: nn.init.zeros_(converted.words.weight),
        lambda: Embedding.from_pretrained(words, [1], [[0] * 4]),
    ]:
        with pytest.raises(NotImplementedError, match="read-only"):
            change()
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict({**model.state_dict(), "0.weight": torch.ones(1, 4)})
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(model)


class Mixing(nn.Module):
    def __init__(self, is_buffer):
        super().__init__()
        self.words, self.out = nn.Embedding(9, 4), nn.Linear(4, 2, bias=False)
        self.register_buffer("unused", torch.ones(1), persistent=False)
        if is_buffer:
            self.register_buffer("mix", torch.eye(4), persistent=False)
        else:
            self.mix = torch.eye(4)

    def forward(self, ids):
        return self.out(nn.functional.linear(self.words(ids), self.mix))


def train(model, *optimizers):
    model.zero_grad()
    model(IDS).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("is_buffer", [True, False])
def test_a_tensor_with_no_values_is_refused_by_name(tmp_path, is_buffer):
    store = convert(trainer := Mixing(is_buffer))
    publish_dense(trainer)
    train(trainer, torch.optim.SGD(trainer.parameters(), 0.1))
    store.save(tmp_path)
    with torch.device("meta"):
        model = Mixing(is_buffer)
    snapshot = convert(model, store=th.StoreFollower(tmp_path)).snapshot()
    with pytest.raises(ValueError, match="`mix` is on the meta"), pinned(model, snapshot):
        model(IDS)
    model.mix = torch.eye(4)
    with pytest.raises(ValueError, match="`out.weight` is"), pinned(model, snapshot, dense=False):
        model(IDS)
    with pinned(model, snapshot):
        assert torch.equal(model(IDS), trainer(IDS))


@pytest.mark.parametrize(
    ("is_frozen", "loads_the_optimizer"), [(False, False), (False, True), (True, False)]
)
def test_a_load_publishes_its_dense_weights_with_its_rows(is_frozen, loads_the_optimizer):
    store = convert(model := Mixing(True))
    model.words.requires_grad_(not is_frozen)
    publish_dense(model)
    train(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    best, expected = copy.deepcopy(model.state_dict()), model(IDS)
    train(model, optimizer)
    if loads_the_optimizer:
        optimizer.load_state_dict(optimizer.state_dict())
    step = store.snapshot().step
    model.load_state_dict(best)
    assert store.snapshot().step == step + 1
    with pinned(model, store.snapshot()):
        assert torch.equal(model(IDS), expected)


def test_a_save_has_the_dense_weights_that_no_step_has_published(tmp_path):
    store, follower = convert(model := Mixing(True)), th.StoreFollower(tmp_path)
    publish_dense(model)
    sparse = torch.optim.SparseAdam([*model.words.parameters()])
    dense = torch.optim.Adam(model.out.parameters())
    for optimizers, more in [((dense, sparse), 0), ((sparse, dense), 1), ((dense,), 1)]:
        train(model, *optimizers)
        step = store.snapshot().step
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(store.save, tmp_path).result().step == step
        assert store.save(tmp_path).step == step + more and follower.poll()
        assert follower.snapshot().dense["out.weight"].tolist() == model.out.weight.tolist()


def test_a_model_with_no_weights_of_its_own_runs_only_while_it_is_pinned(trained):
    model = served(trained[1], "meta")
    with pytest.raises(ValueError, match="meta device.*`pinned`"):
        model(IDS)
    assert model.to_empty(device="cpu")(IDS).shape == (2, 9)


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(TypeError, match="`store` must be"):
        convert(Model(), store="folder")
    with pytest.raises(TypeError, match="expected a torch.nn.Module"):
        publish_dense(th.EmbeddingStore())
