"""The standard workload, our side of it, and timing sides in turns."""

import argparse
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

# FBGEMM is at its best only if this imports PyTorch.
peers: Any = import_module("torch_peers")
torch: Any = peers.torch
th: Any = import_module("tensorhold")
modules: Any = import_module("tensorhold.torch")

DIM, BAGS, BAG, BATCHES, RATE = 64, 4096, 20, 64, 0.01
TURNS, STEPS = 15, 8
# Takes a step on the batch of this number.
Side = Callable[[int], None]


def rows_asked_for() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, default=1_000_000)
    return int(parser.parse_args().rows)


def raw_ids(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Distinct, scattered over 62 bits, and positive, as TorchRec needs."""
    return rows * np.int64(0x56E8_FEB8_6659_FD93) & np.int64(2**62 - 1)


class Workload:
    """One of so many `shares` of batches whose rows are drawn from Zipf(1.05)."""

    def __init__(self, rows: int, share: int = 0, shares: int = 1) -> None:
        random, self.rows, self.bags = np.random.default_rng(1), rows, BAGS // shares
        sums = np.cumsum(np.arange(1, rows + 1) ** -1.05)
        ranks = sums.searchsorted(random.random((BATCHES, shares, self.bags * BAG)) * sums[-1])
        dense = random.permutation(rows)[ranks[:, share]]
        self.dense, self.raw = torch.from_numpy(dense), torch.from_numpy(raw_ids(dense))
        self.offsets = torch.arange(self.bags + 1) * BAG
        self.gradients = torch.rand(self.bags, DIM) - 0.5

    def store(self, optimizer: Any, ranks: Any = None) -> Any:
        """It has a row for every id."""
        store = th.EmbeddingStore(1, ranks=ranks)
        table = store.add_table("items", DIM, optimizer=optimizer)
        for start in range(0, self.rows, 10_000):
            ids = raw_ids(np.arange(start, min(start + 10_000, self.rows)))
            ids = ids[store.snapshot().rank_of(ids) == (ranks.rank if ranks else 0)]
            with store.writer() as writer:
                writer.assign(table, ids, writer.lookup(table, ids))
            store.step()
        return store

    def ours(self, store: Any) -> Side:
        bags = modules.EmbeddingBag(store.table("items"), mode="sum", include_last_offset=True)
        return self.side(bags, modules.StoreOptimizer(store), self.raw)

    def side(self, bags: Any, optimizer: Any, ids: Any) -> Side:
        def step(batch: int) -> None:
            optimizer.zero_grad()
            bags(ids[batch], self.offsets).backward(self.gradients)
            optimizer.step()

        return step


def in_turns(sides: dict[str, Side], wait: Callable[[], Any]) -> dict[str, NDArray[np.float64]]:
    """Each turn's milliseconds for a step. The first turn, and a turn's first step, only warm up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(TURNS + 1):
        for name, step in sides.items():
            time.sleep(0.25)  # OpenMP's threads spin for 0.2 s after a peer's turn.
            wait()
            first, *rest = ((turn * (STEPS + 1) + offset) % BATCHES for offset in range(STEPS + 1))
            step(first)
            start = time.perf_counter()
            for batch in rest:
                step(batch)
            times[name].append((time.perf_counter() - start) * 1000 / STEPS)
    return {name: np.array(turns[1:]) for name, turns in times.items()}


def ratio(theirs: NDArray[np.float64], ours: NDArray[np.float64]) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*np.quantile(theirs / ours, [0.5, 0.25, 0.75]))
