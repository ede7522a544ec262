"""DeepCTR-Torch's DeepFM, trained by its own `fit`."""

import numpy as np
import pytest
import torch
from comparing import TOLERANCE, check_curves, check_rows
from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat
from deepctr_torch.models import DeepFM

from tensorhold.torch import convert

COLUMNS = [
    SparseFeat("user", 50, 8),
    SparseFeat("item", 80, 8),
    VarLenSparseFeat(SparseFeat("history", 80, 8, embedding_name="item"), maxlen=4),
    DenseFeat("price"),
]
RANDOM = np.random.default_rng(1)
FEATURES = {
    "user": RANDOM.integers(50, size=640),
    "item": RANDOM.integers(80, size=640),
    "history": RANDOM.integers(80, size=(640, 4)),
    "price": RANDOM.random(640),
}
CLICKS = (FEATURES["user"] % 3 + FEATURES["item"] % 2 > 1).astype(np.float32)


def deepfm(l2):
    return DeepFM(COLUMNS, COLUMNS, dnn_hidden_units=(16, 8), l2_reg_linear=l2, l2_reg_embedding=l2)


def fit(model):
    """Returns each step's loss for one example, and DeepCTR's history, which includes the penalties."""
    losses = []

    def recorded(predicted, clicked, reduction):
        loss = torch.nn.functional.binary_cross_entropy(predicted, clicked, reduction=reduction)
        losses.append(loss.item() / len(clicked))
        return loss

    model.compile("adagrad", recorded, metrics=["auc"])
    torch.manual_seed(1)
    history = model.fit(FEATURES, CLICKS, 32, epochs=6, verbose=0, validation_split=0.2)
    return losses, history.history


# DeepCTR computes its penalties from a list of the parameters that it made before the conversion.
@pytest.mark.parametrize("l2", [0, 1e-5, 0.1], ids=["no L2", "the default L2", "a strong L2"])
def test_deepfm_has_the_originals_loss_curve(l2):
    original, model = deepfm(l2), deepfm(l2)
    store = convert(model)
    (ours, our_history), (theirs, their_history) = fit(model), fit(original)

    check_curves(ours, theirs)
    check_rows(store, model, original, deepfm(l2))
    for name in "loss", "val_auc":
        assert our_history[name] == pytest.approx(their_history[name], abs=TOLERANCE)


def test_converting_after_compile_raises():
    """DeepCTR's `compile` makes the optimiser, which then has the parameters that were replaced."""
    model = deepfm(0)
    model.compile("adagrad", "binary_crossentropy")
    convert(model)
    with pytest.raises(RuntimeError, match="Make the optimiser after `convert`"):
        model.fit(FEATURES, CLICKS, verbose=0)
