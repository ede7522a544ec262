"""Accelerate's loop, with clipping, accumulation and a schedule, and its `save_state` and `load_state`."""

import pytest
import torch
from accelerate import Accelerator
from comparing import Ratings, bits, check_curves, check_rows, ratings

from tensorhold.torch import convert


def fit(model, epochs, rule=torch.optim.Adagrad, load=None, save=None, **saving):
    accelerator, losses = Accelerator(cpu=True, gradient_accumulation_steps=3), []
    optimizer = rule(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    model, optimizer, schedule, batches = accelerator.prepare(model, optimizer, schedule, ratings())
    if load:
        accelerator.load_state(load)
    for _ in range(epochs):
        for batch in batches:
            with accelerator.accumulate(model):
                loss = model(*batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            losses.append(loss.item())
    if save:
        accelerator.save_state(save, **saving)
    return losses


def test_it_has_the_originals_loss_curve():
    original, model = Ratings(1), Ratings(1)
    store = convert(model)

    check_curves(fit(model, 6), fit(original, 6))
    check_rows(store, model, original, Ratings(1))


@pytest.mark.parametrize("safetensors", [True, False], ids=["safetensors", "pickle"])
@pytest.mark.parametrize("rule", [torch.optim.Adagrad, torch.optim.AdamW])
def test_it_resumes_to_the_same_bits(rule, safetensors):
    # The resumed model starts from other weights, so that all it has must come from the checkpoint.
    unbroken, stopped, resumed = Ratings(1), Ratings(1), Ratings(2)
    unbroken_store, stopped_store, resumed_store = map(convert, (unbroken, stopped, resumed))
    losses = fit(stopped, 3, rule, save="state", safe_serialization=safetensors)
    losses += fit(resumed, 3, rule, load="state")

    assert losses == fit(unbroken, 6, rule)
    halfway, end = bits(stopped_store, stopped), bits(unbroken_store, unbroken)
    assert bits(resumed_store, resumed) == end
    assert all(halfway[name] != end[name] for name in end)
