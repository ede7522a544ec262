"""Converting a model, the `weight` of a converted module, and going back to plain PyTorch."""

import copy

import pytest
import torch
from torch import nn, optim
from twins import DIM, ROWS, agree, batches, fit, plain_model, weights

import tensorhold as th
from tensorhold.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, convert, to_torch


class Tied(nn.Module):
    """It uses its rows in every way that needs `weight`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.items = nn.Embedding.from_pretrained(torch.randn(ROWS, DIM), False, padding_idx=-1)
        self.again, self.bag = self.items, nn.EmbeddingBag(ROWS, DIM, padding_idx=2)
        self.head, self.frozen = nn.Linear(DIM, ROWS), nn.Embedding(ROWS, DIM).requires_grad_(False)
        self.head.weight = self.bag.weight = self.items.weight
        self.penalised = [*self.items.parameters()]

    def forward(self, ids):
        hidden = self.again(ids) + self.frozen(ids) + self.bag(ids[None])
        scores = self.head(hidden) + hidden @ self.items.weight.transpose(0, 1)
        return scores.logsumexp(1) + self.penalised[0][2:].square().mean() * len(self.items.weight)


def test_ties_padding_freezing_and_references_to_the_old_parameter_all_work():
    def program(model):
        fit(model, optim.Adagrad(model.parameters(), 0.1))
        with torch.inference_mode():
            return model(batches(1)[0]), model.head.weight.detach().clone()

    assert agree(program, Tied()).snapshot().table_names() == ["items", "frozen"]


def test_writing_to_the_weight_works_and_keeps_the_optimisers_state():
    def program(model):
        optimizer, live = optim.Adagrad(model.parameters(), 0.1), model[0].weight.data
        fit(model, optimizer)
        seen = live.clone()
        torch.manual_seed(2)
        nn.init.xavier_normal_(model[0].weight)
        model[0].weight.data = nn.functional.normalize(model[0].weight.data)
        model[0].weight.data[3] = 0
        with torch.no_grad():
            model[0].weight *= 2
        fit(model, optimizer)
        model[0].weight.requires_grad = False
        fit(model, optimizer)
        return seen

    agree(program)


def test_what_cannot_reach_the_table_raises():
    model = plain_model()
    earlier, weight = optim.SGD(model.parameters(), 0.1), model[0].weight
    convert(model)
    before = copy.deepcopy(weights(model))
    for call, kind, cause in [
        (lambda: weight.data[3].zero_(), NotImplementedError, "through a view"),
        (lambda: weight.mul_(2), NotImplementedError, "gradients on"),
        (lambda: weight.detach().numpy().fill(0), ValueError, "read-only"),
        (lambda: weight.register_hook(print), NotImplementedError, "register_hook"),
        (lambda: setattr(model[0], "weight", nn.Parameter(weight + 1)), AttributeError, "`weight`"),
        (lambda: fit(model, earlier), RuntimeError, "after `convert`"),
        (lambda: optim.SGD([weight]), RuntimeError, "after `convert`"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


class Scaled(nn.Embedding):
    pass


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Scaled(2, 2), "it is a Scaled"),
        (nn.Embedding(2, 2, max_norm=1), "it has `max_norm`"),
        (nn.EmbeddingBag(2, 2, mode="max"), "it has `mode='max'`"),
        (nn.Embedding(2, 2, dtype=torch.float64), "its weights are of torch.float64"),
    ],
)
def test_an_embedding_that_cannot_be_converted_is_named(module, cause):
    model = nn.ModuleDict({"fine": nn.Embedding(2, 2), "odd": module})
    with pytest.raises(NotImplementedError, match=f"`odd`, since {cause}"):
        convert(model)
    assert type(model["fine"]) is nn.Embedding
    store = convert(model, {"fine": {"max_rows": 7}}, max_rows=3, evict_idle=5)
    config = store.table("fine").config
    assert isinstance(model["fine"], Embedding) and (config.max_rows, config.evict_idle) == (7, 5)


def test_compiling_gives_eagers_results():
    def program(model):
        fit(torch.compile(model, backend="aot_eager"), optim.Adagrad(model.parameters(), 0.1))

    agree(program, Tied())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_live_module_is_not_traced_or_exported():
    model, ids = plain_model(), torch.tensor([1])
    convert(model)
    for call in [
        lambda: torch.jit.trace(model, ids),
        lambda: torch.jit.trace(lambda ids: model[0](ids), ids),
        lambda: torch.jit.script(model),
        lambda: torch.fx.symbolic_trace(model),
        lambda: torch.export.export(model, (ids,)),
    ]:
        with pytest.raises(NotImplementedError, match="to_torch"):
            call()


class Everything(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.store = store
        a, b, empty = (store.add_table(name, 2 + len(name)) for name in ("a", "bb", "empty"))
        self.rows, self.bag = Embedding(a, padding_idx=-7), EmbeddingBag(b, padding_idx=0)
        self.many = EmbeddingBagCollection([a, b, empty])
        self.rows.register_forward_hook(lambda module, inputs, output: 2 * output)

    def forward(self, ids, offsets):
        weights = torch.linspace(0, 1, ids.shape[0])
        outputs = self.rows(ids), self.bag(ids, offsets[:-1]), self.bag(ids.view(3, -1))
        outputs += self.many(ids.view(-1, 3)), self.many(ids, offsets, weights)
        return torch.cat([output.flatten() for output in outputs])


def test_a_plain_copy_gives_the_same_outputs_and_exports():
    model, offsets = Everything(th.EmbeddingStore()), torch.tensor([0, 2, 2, 3, 5, 8, 9])
    model.many.tables[2]._store.reconfigure(model.many.tables[2], frozen=True)
    model(torch.tensor([0, 5, -7, 2**62, -3, 1, 5, 9, 11]), offsets).sum().backward()
    optim.SGD(model.parameters(), 1).step()
    plain, ids = (
        to_torch(model.eval()),
        torch.tensor([-7, 2**62, 0, 6, 5, -3, 2**63 - 1, -(2**63), 11]),
    )
    exported = torch.export.export(plain, (torch.arange(9), torch.arange(7))).module()
    for each in (plain, exported):
        torch.testing.assert_close(each(ids, offsets), model(ids, offsets))


def test_a_plain_copy_has_the_ties_and_the_state_of_the_original():
    model, original, ids = Tied(), Tied(), batches(1)[0]
    convert(model)
    fit(model, optim.Adagrad(model.parameters(), 0.1))
    plain = to_torch(copy.deepcopy(model))
    assert plain.head.weight is plain.items.weight is plain.penalised[0]
    original.load_state_dict(plain.state_dict())
    torch.testing.assert_close([plain(ids), original(ids)], [model(ids)] * 2)
