"""Compares a converted model with the original, and a resumed run with an unbroken one."""

import numpy as np
import torch
from torch import nn

TOLERANCE = 1e-4


def embeddings(model):
    """A copy of the rows of each of PyTorch's own embeddings, by the module's name."""
    return {
        name: module.weight.detach().numpy().copy()
        for name, module in model.named_modules()
        if type(module) in (nn.Embedding, nn.EmbeddingBag)
    }


def tables(store):
    """Each table's rows in the order of their ids, read from the store and not through the model."""
    snapshot, rows = store.snapshot(), {}
    for name in snapshot.table_names():
        ids, weights = snapshot.export(store.table(name))
        assert sorted(ids) == [*range(len(ids))]
        rows[name] = weights[np.argsort(ids)]
    return rows


def check_curves(ours, theirs):
    """The losses agree at each step, and they fall. Pytest's `-rP` shows the difference."""
    assert len(ours) == len(theirs) >= 20
    gap = np.abs(np.subtract(ours, theirs)).max()
    first, last = np.mean(theirs[:5]), np.mean(theirs[-5:])
    print(f"The loss goes from {first:.3f} to {last:.3f} in {len(ours)} steps.")
    print(f"The curves differ by at most {gap:.1e}.")
    assert gap <= TOLERANCE
    assert last < 0.9 * first


def check_rows(store, converted, original, untrained):
    """All rows are in the store alone, and they have moved as the trained original's have."""
    ours, theirs, start = tables(store), embeddings(original), embeddings(untrained)
    assert ours.keys() == theirs.keys()
    assert not embeddings(converted)
    assert size(converted) == size(original) - sum(rows.size for rows in theirs.values())
    for name, rows in ours.items():
        np.testing.assert_allclose(rows, theirs[name], rtol=0, atol=TOLERANCE, err_msg=name)
        assert np.median(np.abs(rows - start[name])) > 10 * TOLERANCE, name
    gap = max(np.abs(ours[name] - theirs[name]).max() for name in ours)
    print(f"The rows differ by at most {gap:.1e}.")


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def bits(store, model):
    """The bytes of each table and of each dense parameter."""
    dense = {name: each.detach().numpy() for name, each in model.named_parameters() if each.numel()}
    return {name: values.tobytes() for name, values in {**tables(store), **dense}.items()}


class Ratings(nn.Module):
    """A small model for the frameworks that bring a training loop and no model."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.users = nn.Embedding(40, 8)
        self.items = nn.EmbeddingBag(60, 8, padding_idx=0)
        self.head = nn.Linear(16, 1)

    def forward(self, users, items, ratings):
        predicted = self.head(torch.cat([self.users(users), self.items(items)], 1))
        return nn.functional.mse_loss(predicted[:, 0], ratings)


def ratings():
    """Ten batches, so that accumulating three at a time leaves one over in each epoch."""
    random = torch.Generator().manual_seed(1)
    users = torch.randint(40, (320,), generator=random)
    items = torch.randint(60, (320, 3), generator=random)
    data = torch.utils.data.TensorDataset(users, items, users % 3 + (items % 2).float().mean(1))
    return torch.utils.data.DataLoader(data, batch_size=32)
