from pathlib import Path

import numpy as np
import pytest

import tensorhold as th


@pytest.fixture
def store():
    return th.EmbeddingStore(seed=1)


@pytest.fixture
def items(store):
    return store.add_table("items", dim=4, optimizer=th.SGD(1.0))


@pytest.fixture
def example():
    return Path(__file__).parents[1] / "examples" / "two_towers.py"


@pytest.fixture
def ratings(tmp_path):
    """A file like MovieLens's u.data, in which each user and each movie has a bias."""
    random = np.random.default_rng(1)
    users, movies = random.integers(1, 60, 3000), random.integers(1, 90, 3000)
    columns = [users, movies, 1 + users % 3 + movies % 3, 881250949 + users]
    np.savetxt(tmp_path / "u.data", np.transpose(columns), "%d", "\t")
    return tmp_path / "u.data"
