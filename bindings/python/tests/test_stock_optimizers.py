"""PyTorch's own optimisers and tools, on a model whose table is a parameter."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim
from twins import agree, batches, fit, loss_of, plain_model, weights

import tensorhold as th
from tensorhold.torch import Embedding, EmbeddingBagCollection, StoreOptimizer, convert

RULES = [
    partial(optim.SGD, lr=0.01, weight_decay=0.1),
    partial(optim.SGD, lr=0.01, momentum=0.9),
    partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.1, eps=0.01, weight_decay=0.1),
    partial(optim.Adam, lr=0.1, eps=0.1, betas=(0.8, 0.9), weight_decay=0.1),
    partial(optim.Adam, lr=torch.tensor(0.1), weight_decay=0.1, decoupled_weight_decay=True),
    partial(optim.AdamW, lr=0.1, eps=0.1, weight_decay=0.3, fused=True),
]


@pytest.mark.parametrize("rule", RULES)
def test_a_table_takes_the_rule_and_starts_afresh_with_each_new_optimiser(rule):
    def program(model):
        for seed in range(2):
            fit(model, rule(model.parameters()), 10, seed)

    assert agree(program).snapshot().step == 1 + 20


def test_sparse_adam_counts_a_batch_of_padding():
    def program(model):
        optimizer = optim.SparseAdam(model.parameters(), 0.1)
        for ids in [1], [0, 0], [1, 2]:
            optimizer.zero_grad()
            model(torch.tensor(ids)).sum().backward()
            optimizer.step()

    agree(program, nn.Embedding(3, 2, padding_idx=0, sparse=True))


@pytest.mark.parametrize("rule", [RULES[1], RULES[4]])
def test_it_follows_a_schedule_of_rate_and_momentum(rule):
    def program(model):
        optimizer = rule([{"params": layer.parameters()} for layer in model])
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.001], total_steps=12)
        for seed in range(11):
            fit(model, optimizer, 1, seed)
            schedule.step()

    agree(program)


def by_norm(order, **options):
    return lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5, order, **options)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "clip",
    [
        None,
        by_norm(2),
        by_norm(1, foreach=True),
        by_norm(torch.inf),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.5),
    ],
)
def test_scaling_accumulating_dropping_and_clipping(clip, fused):
    def program(model):
        optimizer, norms = optim.AdamW(model.parameters(), 0.1, fused=fused), []
        scaler = torch.amp.GradScaler("cpu")
        for number, ids in enumerate(batches(12)):
            scaler.scale(loss_of(model, ids) * (torch.inf if number == 5 else 1)).backward()
            if number in (2, 8):
                model.zero_grad(set_to_none=number == 2)
            if number % 2:
                if clip:
                    scaler.unscale_(optimizer)
                    norm = clip(model)
                    norms += [norm] * (number != 5 and norm is not None)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=number > 6)
        return norms, scaler.get_scale()

    assert agree(program).snapshot().step == 1 + 5


@pytest.mark.parametrize("store_first", [False, True])
def test_a_store_optimiser_alone_steps_and_a_scaler_unscales_once(store_first):
    plain, ours = plain_model(), plain_model()
    store = convert(ours, optimizer=th.SGD(0.01))
    fit(plain, optim.SGD(plain.parameters(), 0.01))
    both = [optim.SGD(ours.parameters(), 0.01), StoreOptimizer(store)]
    scaler = torch.amp.GradScaler("cpu")
    for ids in batches(4):
        scaler.scale(loss_of(ours, ids)).backward()
        for optimizer in both[:: -1 if store_first else 1]:
            scaler.step(optimizer)
            optimizer.zero_grad(set_to_none=False)
        scaler.update()
    torch.testing.assert_close(weights(ours), weights(plain))
    assert store.snapshot().step == 1 + 4


class Nested(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_closures_and_gradients_that_are_never_zeroed():
    def program(model):
        optimizer = optim.Adagrad(model.parameters(), 0.1)
        for ids in batches(4):
            optimizer.step(lambda: loss_of(model, ids).backward())  # noqa: B023
        optimizer.step()
        return [parameter.grad.norm() for parameter in model.parameters()]

    agree(program)
    store = agree(
        lambda model: fit(model, Nested(model.parameters(), 0.01)), optimizer=th.SGD(0.01)
    )
    assert store.snapshot().step == 1 + 4


def test_logging_reads_the_summed_rows():
    def program(model):
        loss_of(model, batches(1)[0]).backward()
        grad = next(model.parameters()).grad
        kept, flat = grad.clone(), torch.cat([each.grad.flatten() for each in model.parameters()])
        grad.mul_(3)
        return [
            *(
                grad.data.norm(2),
                grad.abs().max(),
                grad.detach().abs().mean(),
                grad.std(),
                kept.sum(),
            ),
            *(
                torch.isnan(grad).any(),
                grad.isfinite().all(),
                (grad * grad).sum(),
                (grad / 2).min(),
            ),
            *(flat.norm(), grad.cpu().numpy().max(), (grad == 0).sum(), grad.view(-1).pow(2).sum()),
        ]

    agree(program)


def test_a_row_that_a_collection_and_a_module_share_counts_once_in_a_norm(store):
    a, b = (store.add_table(name, 1, init=th.Zeros()) for name in "ab")
    model = nn.ModuleList([Embedding(a), EmbeddingBagCollection([a, b]), Embedding(a)])
    assert len([*model.parameters()]) == 2
    (model[0]([7]) + model[2]([7]) + model[1]([[7, 7]]) * torch.tensor([1, 4])).sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1).item() == pytest.approx(41**0.5)
    optim.SGD(model.parameters(), 41**0.5).step()
    assert [store.snapshot().lookup(table, 7)[0] for table in (a, b)] == pytest.approx([-5, -4])


def test_clipping_leaves_the_counts_for_admission(store):
    module = Embedding(table := store.add_table("items", 2, admit_after=3))
    for _ in range(70):
        module([5]).sum().backward()
    module([1, 1, 1, 2, 2]).sum().backward()
    nn.utils.clip_grad_norm_(module.parameters(), 1)
    optim.SGD(module.parameters(), 1).step()
    assert store.snapshot().ids(table).tolist() == [1, 5]


def test_a_table_with_its_own_optimiser_keeps_it_under_any_other():
    model = plain_model()
    table = convert(model, optimizer=th.Ftrl(0.5)).table("0")
    fit(model, optim.RMSprop(model.parameters(), 0.001))
    assert (table.config.optimizer, table._store.learning_rate(table)) == (th.Ftrl(0.5), 0.5)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (optim.RMSprop, "`0` cannot learn by RMSprop"),
        (Nested, "by Nested"),
        (partial(optim.Adam, amsgrad=True), "`amsgrad=True`"),
        (partial(optim.SGD, momentum=0.9, dampening=0.1), "`dampening=0.1`"),
    ],
)
def test_a_rule_that_we_lack_is_refused_before_anything_moves_unless_the_table_is_frozen(
    rule, cause
):
    model = plain_model()
    convert(model)
    before = copy.deepcopy(weights(model))
    with pytest.raises(NotImplementedError, match=cause):
        fit(model, rule(model.parameters()))
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)
    model[0].requires_grad_(False)
    fit(model, rule(model.parameters()))


def test_two_optimisers_cannot_take_turns():
    model = nn.ModuleList([nn.Embedding(2, 2), nn.Embedding(2, 2)])
    store, ids = convert(model), torch.tensor([1])
    old, new = (optim.SGD(model.parameters(), 1) for _ in range(2))
    old.step(), new.step()
    with pytest.raises(RuntimeError, match="taking turns"):
        old.step()
    halves = [optim.SGD(each.parameters(), 1) for each in model]
    (model[0](ids) * model[1](ids)).sum().backward()
    with pytest.raises(RuntimeError, match="taking turns"):
        halves[0].step()
    assert store.snapshot().step == 1 + 2


def test_gradients_that_nobody_takes_do_not_pile_up():
    model = plain_model()
    convert(model)
    with pytest.raises(RuntimeError, match="piling up for table `0`"):
        fit(model, optim.SGD(model[1].parameters(), 0.01), 2)
    model.zero_grad()
    with pytest.raises(RuntimeError, match="piling up"):
        for ids in batches(101):
            loss_of(model, ids).backward()


def test_what_would_give_a_silent_zero_raises():
    model = plain_model()
    convert(model)
    loss_of(model, batches(1)[0]).backward()
    parameter = next(model.parameters())
    for call, name in [
        (lambda: parameter.pow(2).sum(), "pow"),
        (lambda: parameter.data.norm(), "norm"),
        (lambda: nn.init.xavier_uniform_(parameter), "uniform_"),
        (lambda: nn.utils.parameters_to_vector(model.parameters()), "view"),
        (lambda: optim.swa_utils.AveragedModel(model).update_parameters(model), "empty"),
        (lambda: parameter.grad.add_(1), "add_"),
        (lambda: parameter.grad.cumsum(0), "cumsum"),
        (lambda: parameter.grad.sum(1), "along an axis"),
        (lambda: parameter.grad.clamp_(min=1), "change a zero"),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            call()


def test_a_table_is_frozen_while_all_of_its_modules_are(store):
    table = store.add_table("items", 2, evict_idle=3)
    model = nn.ModuleList([Embedding(table), Embedding(table, freeze=True)])
    optimizer = optim.SGD(model.parameters(), 1)
    model[0]([1]).sum().backward()
    model.requires_grad_(False)
    for _ in range(9):
        optimizer.step()
        optimizer.zero_grad()
    assert table.config.frozen and store.snapshot().len(table) == 1
    model.requires_grad_(True)
    optimizer.step()
    assert not (table.config.frozen or model[1].freeze) and store.snapshot().len(table) == 1


def test_a_writer_still_trains_a_table_whose_modules_are_frozen(store, items):
    module = Embedding.from_pretrained(items, [1], torch.ones(1, 4))
    with store.writer() as writer:
        writer.push(items, [1], torch.ones(1, 4))
    store.step()
    assert not module([1]).any()


def test_rates_restart_with_a_new_optimiser_and_go_on_after_a_restore(store, items, tmp_path):
    first = StoreOptimizer(store)
    schedule = optim.lr_scheduler.ExponentialLR(first, 0.5)
    first.step(), schedule.step()
    store.save(tmp_path)
    assert StoreOptimizer(th.EmbeddingStore.restore(tmp_path)).param_groups[0]["lr"] == 0.5
    second = StoreOptimizer(store)
    second.step()
    assert (second.param_groups[0]["lr"], store.learning_rate(items)) == (1, 1)
    store.set_learning_rate(items, 0.25)
    second.step()
    assert (second.param_groups[0]["lr"], store.learning_rate(items)) == (0.25, 0.25)


def test_the_output_follows_the_models_type():
    def program(model):
        fit(model.double(), optim.Adagrad(model.parameters(), 0.1))
        output = model[0](torch.tensor([1]))
        model.float()
        return output

    agree(program)


def test_a_store_goes_with_its_model_with_no_collection_of_cycles():
    model = plain_model()
    store, optimizer = weakref.ref(convert(model)), optim.Adam(model.parameters())
    gc.disable()
    try:
        fit(model, optimizer)
        del model
        assert store() is None
    finally:
        gc.enable()
