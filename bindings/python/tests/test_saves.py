import numpy as np
import pytest
import torch

import tensorhold as th
from tensorhold.torch import StoreOptimizer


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
