"""What each of three ranks runs for test_torchrun.py."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensorhold as th
from tensorhold.torch import EmbeddingBag, EmbeddingBagCollection, Ranks, StoreOptimizer


def add_table(store):
    settings = {"dtype": "bfloat16", "admit_after": 2, "max_rows": 128}
    return store.add_table("items", 8, optimizer=th.Adam(0.1), **settings)


def train(store, keys):
    table, step = store.table("items"), store.snapshot().step
    ids = [np.random.default_rng([step, key]).integers(-150, 150, 200) for key in keys]
    store.fetch({table: ids})
    for key, batch in zip(keys, ids, strict=True):
        with store.writer(key) as writer:
            writer.push(table, batch, writer.lookup(table, batch) - key)
    return store.step()


def the_bits_are_those_of_one_process(ranks):
    alone, shared = th.EmbeddingStore(1), th.EmbeddingStore(1, ranks=ranks)
    table, _ = add_table(alone), add_table(shared)
    for _ in range(4):
        assert train(shared, range(ranks.rank, 2, 3)) == train(alone, range(2))
        shared.save(sys.argv[1])
        shared = th.EmbeddingStore.restore(sys.argv[1], ranks=ranks)
    ids, rows = alone.snapshot().export(table)
    ours = shared.snapshot().rank_of(ids) == ranks.rank
    np.testing.assert_equal(
        shared.snapshot().export(shared.table("items")), (ids[ours], rows[ours])
    )
    with pytest.raises(ValueError, match="is on rank"):
        shared.snapshot().lookup(shared.table("items"), ids)


class CountingRanks(Ranks):
    exchanges = 0

    def _all_to_all(self, outgoing):
        self.exchanges += 1
        return super()._all_to_all(outgoing)


def collection(count, ranks=None):
    store = th.EmbeddingStore(1, ranks=ranks)
    tables = [store.add_table(f"t{n}", 2 + n % 3, optimizer=th.SGD(1)) for n in range(count)]
    return EmbeddingBagCollection([*tables, tables[0]]), StoreOptimizer(store)


def a_collection_makes_one_fetch(ranks):
    steps = set()
    for count in [1, 26]:
        (shared, optimizer), (alone, its_optimizer) = collection(count, ranks), collection(count)
        ids = np.random.default_rng(1).integers(-20, 20, (ranks.size, 8, count + 1))
        ranks.exchanges = 0
        optimizer.store.fetch({shared.tables[0]: ids[ranks.rank]})
        fetch, ranks.exchanges = ranks.exchanges, 0
        pooled = shared(ids[ranks.rank])
        assert ranks.exchanges == fetch
        pooled.square().sum().backward()
        optimizer.step()
        steps.add(ranks.exchanges)
        (alone(np.concatenate(ids)).square().sum() / ranks.size).backward()
        its_optimizer.step()
        torch.testing.assert_close(shared.eval()(ids[0]), alone.eval()(ids[0]))
    assert len(steps) == 1
    with pytest.raises(RuntimeError, match="rank 1 failed: bags are"):
        shared(ids[0, :, :3] if ranks.rank == 1 else ids[0])


def one_ranks_fault_is_every_ranks(ranks):
    store = th.EmbeddingStore(1, ranks=ranks)
    table = store.add_table("items", 2, init=th.Zeros(), optimizer=th.SGD(1))
    bag, optimizer, is_odd = EmbeddingBag(table, mode="sum"), StoreOptimizer(store), ranks.rank == 1

    def step(ids=((7,),), scale=1.0, weight=1.0, lr=1.0):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = lr
        (bag(torch.tensor(ids), None, torch.tensor([[weight]])) * scale).sum().backward()
        optimizer.step()

    for fault, cause in [
        ({"ids": [[0.5]]}, "ids must be integers"),
        ({"scale": np.nan}, "the gradient"),
        ({"weight": np.inf}, "invalid weights: that of id 7"),
        ({"lr": -1}, "invalid learning rate"),
    ]:
        with pytest.raises(RuntimeError, match=f"rank 1 failed: {cause}"):
            step(**fault if is_odd else {})
    with pytest.raises(RuntimeError, match="rank 1 failed: metadata"):
        store.save(sys.argv[1], {"epoch": 1 if is_odd else "1"})
    with pytest.raises(NotImplementedError, match="across ranks"):
        bag.state_dict()
    with pytest.raises(RuntimeError, match="on the thread that made"):
        ThreadPoolExecutor().submit(store.step).result()
    step(scale=ranks.rank * 3.0)
    assert (store.snapshot().step, bag.eval()([[7]]).tolist()) == (1, [[-3, -3]])
    return store


dist.init_process_group("gloo")
world = CountingRanks()
the_bits_are_those_of_one_process(world)
a_collection_makes_one_fetch(world)
last = one_ranks_fault_is_every_ranks(world)
print("passed", flush=True)
dist.barrier()
if world.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
last.step()
print("stepped without rank 1", flush=True)
