from pathlib import Path

import numpy as np
import pytest
import torch

import tensorhold as th
from tensorhold.torch import Embedding, EmbeddingBag, StoreOptimizer


def train(store, ids):
    with store.writer() as writer:
        writer.push(store.table("t"), ids, np.ones((len(ids), 4)))
    return store.step()


def run_of(steps, folder=None):
    store = th.EmbeddingStore(1)
    store.add_table("t", 4)
    for _ in range(steps):
        train(store, np.arange(100))
        if folder:
            store.save(folder)
    return store


def test_another_run_is_refused_unless_one_save_overwrites(tmp_path):
    old, new = run_of(3, tmp_path), run_of(1)
    with pytest.raises(ValueError, match="another run, up to step 3.*`restore`.*`overwrite`"):
        new.save(tmp_path)
    with pytest.raises(ValueError, match="bytes of metadata"):
        new.save(tmp_path, {"k": "v" * 2**20}, overwrite=True)
    with pytest.raises(ValueError, match="another run"):
        new.save(tmp_path)
    assert new.save(tmp_path, overwrite=True).is_full
    assert th.StoreFolder(tmp_path).steps() == [1]
    with pytest.raises(ValueError, match="another run"):
        old.save(tmp_path)


def test_an_optimizers_state_dict_carries_the_run(tmp_path):
    old, new = run_of(2, tmp_path / "model"), run_of(0)
    torch.save(StoreOptimizer(old).state_dict(), tmp_path / "state.pt")
    StoreOptimizer(new).load_state_dict(torch.load(tmp_path / "state.pt"))
    assert new.save(tmp_path / "model").step == 2
    with pytest.raises(ValueError, match="taken it over"):
        old.save(tmp_path / "model")


def model_and_optimizer():
    store = th.EmbeddingStore(1)
    users = store.add_table("users", 2, optimizer=th.Adam(lr=0.1))
    tags = store.add_table("tags", 2, optimizer=th.Adagrad(lr=0.1), admit_after=4)
    return torch.nn.ModuleList([Embedding(users), EmbeddingBag(tags)]), StoreOptimizer(store)


def fit(model, optimizer, steps):
    for _ in range(steps):
        rows = model[0](torch.tensor([1, 2])) + model[1](torch.tensor([[5, 5], [5, 6]]))
        (rows - 1).square().sum().backward()
        optimizer.step()


def test_the_state_dicts_of_release_0_2_load_and_train_on():
    # With that release, `fit` took 3 steps, both state_dicts were taken, and it took 2 more.
    saved = torch.load(Path(__file__).parent / "fixtures/state-dicts-0.2.pt")
    model, optimizer = model_and_optimizer()
    model.load_state_dict(saved["model"])
    torch.testing.assert_close(model.state_dict(), saved["model"], rtol=0, atol=0)
    optimizer.load_state_dict(saved["optimizer"])
    fit(model, optimizer, 2)
    torch.testing.assert_close(model.state_dict(), saved["model after 2 more steps"])


def test_damage_is_reported_by_verify_and_by_a_later_save(tmp_path):
    store = run_of(2, tmp_path)
    (file,) = tmp_path.glob("000000000002-*-rows-*")
    file.write_bytes(file.read_bytes()[::-1])
    report = th.StoreFolder(tmp_path).verify()
    assert report.sound_steps == [1] and file.name in report.damaged[0]
    with pytest.warns(RuntimeWarning, match="step 2 is damaged"):
        reports = [store.save(tmp_path) for _ in range(20)]
    assert [each.damaged_step for each in reports if each.is_full] == [2]
    assert th.EmbeddingStore.restore(tmp_path).snapshot().step == 2


def test_a_step_counts_the_waiting_ids_that_it_drops():
    store = th.EmbeddingStore(1)
    table = store.add_table("t", 4, admit_after=2, max_waiting=640)
    assert train(store, np.arange(5000)).dropped == 5000 - 640
    assert store.snapshot().stats(table).waiting == 640
