"""A model in plain PyTorch and its converted twin, which the same program must train alike."""

import copy

import torch
from torch import nn

from tensorhold.torch import convert

ROWS, DIM = 12, 4


def plain_model(sparse=False):
    torch.manual_seed(1)
    return nn.Sequential(nn.Embedding(ROWS, DIM, sparse=sparse), nn.Linear(DIM, 1))


def batches(count, seed=1):
    """Each has every row, so that a dense optimiser does what a sparse one does."""
    random = torch.Generator().manual_seed(seed)
    extra = torch.randint(ROWS, (count, 5), generator=random)
    return torch.cat([torch.arange(ROWS).expand(count, -1), extra], 1)


def loss_of(model, ids):
    return (model(ids).squeeze(-1) - ids % 3).square().sum()


def fit(model, optimizer, count=4, seed=1):
    for ids in batches(count, seed):
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()


def weights(model):
    return {key: value for key, value in model.state_dict().items() if not key.endswith("ids")}


def agree(program, plain=None, **settings):
    """Runs `program` on both, and compares what it returns and the weights that it leaves."""
    plain = plain_model() if plain is None else plain
    ours = copy.deepcopy(plain)
    store = convert(ours, **settings)
    results = [(program(model), weights(model)) for model in (ours, plain)]
    results[1] = results[1][0], {key: results[1][1][key] for key in results[0][1]}
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)
    return store
