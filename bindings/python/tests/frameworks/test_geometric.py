"""PyTorch Geometric's TransE, with its own loader, negative samples and evaluation."""

import pytest
import torch
from comparing import check_curves, check_rows
from torch_geometric.nn import TransE

from tensorhold.torch import convert

NODES, RELATIONS = 60, 4
HEADS, KINDS = torch.cartesian_prod(torch.arange(NODES), torch.arange(RELATIONS)).T
TRIPLES = HEADS, KINDS, HEADS % 3 * RELATIONS + KINDS


def transe(**settings):
    torch.manual_seed(1)
    return TransE(NODES, RELATIONS, hidden_channels=16, **settings)


def fit(model):
    torch.manual_seed(2)
    optimizer, losses = torch.optim.Adagrad(model.parameters(), 0.05), []
    for _ in range(12):
        for batch in model.loader(*TRIPLES, batch_size=30, shuffle=True):
            optimizer.zero_grad()
            loss = model.loss(*batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


# The L1 norm with `sparse=True` is left out, since rounding decides that curve: PyTorch's own differs
# by about 0.05 from the one that it has with `sparse=False`. A converted model has the latter.
@pytest.mark.parametrize(("p_norm", "sparse"), [(1.0, False), (2.0, False), (2.0, True)])
def test_transe_has_the_originals_loss_curve(p_norm, sparse):
    original, model, untrained = (transe(p_norm=p_norm, sparse=sparse) for _ in range(3))
    store = convert(model)

    check_curves(fit(model), fit(original))
    check_rows(store, model, original, untrained)
    ours, theirs = (each.test(*TRIPLES, batch_size=NODES, log=False) for each in (model, original))
    assert ours == pytest.approx(theirs, rel=0.01)


def test_reset_parameters_writes_the_same_rows_to_the_store():
    """It normalises the relations with `weight.data` as both the input and `out`."""
    original, model = transe(), transe()
    store = convert(model)
    for each in model, original:
        torch.manual_seed(3)
        each.reset_parameters()

    check_rows(store, model, original, transe())
