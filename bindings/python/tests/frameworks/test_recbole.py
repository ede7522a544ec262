"""RecBole's SASRec with a full softmax over the items' `weight`, trained by RecBole's own trainer."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from comparing import TOLERANCE, check_curves, check_rows
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.sequential_recommender import SASRec
from recbole.trainer import Trainer
from recbole.utils import init_seed

from tensorhold.torch import convert

SETTINGS = {
    "data_path": ".",
    "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
    "MAX_ITEM_LIST_LENGTH": 8,
    "hidden_size": 16,
    "inner_size": 32,
    "n_layers": 1,
    "loss_type": "CE",
    "train_neg_sample_args": None,
    "learner": "adagrad",
    "learning_rate": 0.05,
    "train_batch_size": 32,
    "epochs": 4,
    "use_gpu": False,
    "log_wandb": False,
}


@pytest.fixture(autouse=True)
def what_recbole_needs(tmp_path, monkeypatch):
    # RecBole reads settings from the command line, and uses names that NumPy 2 has dropped.
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    for old, new in {"float_": np.float64, "complex_": np.complex128, "unicode_": np.str_}.items():
        monkeypatch.setattr(np, old, new, raising=False)
    # Its checkpoints have its own classes, which it does not tell `torch.load` to accept.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")

    lines = ["user_id:token\titem_id:token\ttimestamp:float"]
    for user in range(50):
        lines += [f"{user}\t{(7 * user + time) % 40}\t{time}" for time in range(8 + user % 7)]
    (tmp_path / "walks").mkdir()
    (tmp_path / "walks" / "walks.inter").write_text("\n".join(lines))


def sasrec():
    config = Config(SASRec, "walks", config_dict=SETTINGS)
    init_seed(1, reproducibility=False)
    train, valid, test = data_preparation(config, create_dataset(config))
    model = SASRec(config, train.dataset)
    return SimpleNamespace(config=config, model=model, train=train, valid=valid, test=test)


def fit(run):
    """Returns each step's loss, and the test metrics of the best checkpoint, which RecBole reloads."""
    losses, calculate = [], run.model.calculate_loss

    def recorded(interaction):
        loss = calculate(interaction)
        losses.append(loss.item())
        return loss

    run.model.calculate_loss = recorded
    init_seed(2, reproducibility=False)
    trainer = Trainer(run.config, run.model)
    trainer.fit(run.train, run.valid, verbose=False)
    return losses, trainer.evaluate(run.test)


def test_sasrec_has_the_originals_loss_curve():
    original, converted = sasrec(), sasrec()
    store = convert(converted.model)
    (ours, our_metrics), (theirs, their_metrics) = fit(converted), fit(original)

    check_curves(ours, theirs)
    check_rows(store, converted.model, original.model, sasrec().model)
    assert our_metrics == pytest.approx(their_metrics, abs=TOLERANCE)
