"""Lightning's automatic mode, with clipping, accumulation and a schedule."""

import lightning
import pytest
import torch
from comparing import Ratings, bits, check_curves, check_rows, ratings

from tensorhold.torch import convert

EPOCHS = 6


class Module(lightning.LightningModule):
    def __init__(self, seed, rule=torch.optim.Adagrad):
        super().__init__()
        self.model, self.rule, self.losses = Ratings(seed), rule, []

    def training_step(self, batch):
        loss = self.model(*batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = self.rule(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit(module, epochs=EPOCHS, clipping="norm", checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=3,
        gradient_clip_val={"norm": 0.5, "value": 0.01, None: None}[clipping],
        gradient_clip_algorithm=clipping,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, ratings(), ckpt_path=checkpoint, weights_only=True)
    return trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_it_has_the_originals_loss_curve(clipping):
    original, unclipped, module = Module(1), Module(1), Module(1)
    store = convert(module)
    fit(module, clipping=clipping)
    fit(original, clipping=clipping)
    fit(unclipped, clipping=None)

    check_curves(module.losses, original.losses)
    check_rows(store, module, original, Module(1))
    assert module.losses != pytest.approx(unclipped.losses, abs=0.01)


@pytest.mark.parametrize("rule", [torch.optim.Adagrad, torch.optim.AdamW])
def test_it_resumes_to_the_same_bits(rule):
    # The resumed module starts from other weights, so that all it has must come from the checkpoint.
    unbroken, stopped, resumed = Module(1, rule), Module(1, rule), Module(2, rule)
    unbroken_store, stopped_store, resumed_store = map(convert, (unbroken, stopped, resumed))
    fit(unbroken)
    fit(resumed, checkpoint=fit(stopped, epochs=EPOCHS // 2))

    assert stopped.losses + resumed.losses == unbroken.losses
    halfway, end = bits(stopped_store, stopped), bits(unbroken_store, unbroken)
    assert bits(resumed_store, resumed) == end
    assert all(halfway[name] != end[name] for name in end)
