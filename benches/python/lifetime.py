"""Measures what a table that trains for months depends on. It needs NumPy, pandas and Linux."""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import tensorhold as th

Ids = NDArray[np.int64]


def megabytes(field: str = "VmRSS", process: object = None) -> float:
    """One of this process's sizes, or one from a `process`'s summary of its mappings."""
    text = Path(f"/proc/{process}/smaps_rollup" if process else "/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", text)[0]) / 1e3


def alone(work: Callable[..., object], *arguments: object) -> object:
    """Runs it in a new process, so that it reuses nobody's memory."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
        return process.submit(work, *arguments).result()


def train(store: th.EmbeddingStore, table: th.Table, ids: Ids) -> None:
    with store.writer() as writer:
        writer.push(table, ids, np.full((len(ids), table.dim), 0.01, np.float32))
    store.step()


def drifting_zipf(batch: int, lookups: int, drift: float, ids: int = 1_000_000) -> Iterator[Ids]:
    """With each million lookups, this share of the ranks passes to ids that nobody has seen."""
    random, sums = np.random.default_rng(1), np.cumsum(np.arange(1, ids + 1) ** -1.05)
    phases = random.random(ids)
    for first in range(0, lookups, batch):
        ranks = np.searchsorted(sums, random.random(batch) * sums[-1])
        yield ranks + ids * (phases[ranks] + drift * first / 1e6).astype(np.int64)


def eviction(scale: int) -> None:
    print("| Rows | Batch | Drift | Recency | Frequency |\n|--:|--:|--:|--:|--:|")
    for rows, batch in [(10_000, 256), (10_000, 4096), (100_000, 4096)]:
        for drift in [0.01, 0.1, 1.0]:
            shares = []
            for policy in ("recency", "frequency"):
                store, found = th.EmbeddingStore(), []
                table = store.add_table("items", 1, max_rows=rows, evict_by=policy)
                for ids in drifting_zipf(batch, 10_000_000 // scale, drift):
                    found.append(store.snapshot().contains(table, ids).mean())
                    train(store, table, ids)
                shares.append(f"{np.mean(found[len(found) // 2 :]):.1%}")
            print(f"| {rows:,} | {batch:,} | {drift:.0%} | {' | '.join(shares)} |", flush=True)


def resident_after(change: str, rows: int, dim: int) -> float:
    """The megabytes of a table of so many rows, which is fresh or has been cut to that from ten times as many."""
    before, store = megabytes(), th.EmbeddingStore()
    table = store.add_table("items", dim, optimizer=th.RowwiseAdagrad(0.1), max_rows=10 * rows)
    for first in range(0, rows if change == "fresh" else 10 * rows, 2000):
        train(store, table, np.arange(first, first + 2000))
    if change == "drop":
        store.drop_table(table)
    else:
        store.reconfigure(table, max_rows=rows)
    store.step()
    return megabytes() - before


def memory(scale: int) -> None:
    print("| Width | Rows left | Fresh, MB | Cut to a tenth | Dropped |\n|--:|--:|--:|--:|--:|")
    for dim, rows in [(16, 100_000), (64, 100_000), (16, 1_000_000), (64, 1_000_000)]:
        sizes = [
            alone(resident_after, each, rows // scale, dim) for each in ("fresh", "cut", "drop")
        ]
        print(
            f"| {dim} | {rows // scale:,} | {' | '.join(f'{size:.1f}' for size in sizes)} |",
            flush=True,
        )


def forked(rows: int) -> str:
    """A table's huge pages, its memory and its step, around a forked process that does nothing."""
    store, random = th.EmbeddingStore(), np.random.default_rng(1)
    table, lines = store.add_table("items", 64), []
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[3600])

    def measure(when: str) -> None:
        for first in range(0, rows, 20_000):
            train(store, table, np.arange(first, first + 20_000))
        step = seconds(lambda: train(store, table, random.integers(rows, size=20_000)))
        both = sum(megabytes("Pss", pid) for pid in ["self", *[worker.pid] * worker.is_alive()])
        huge = megabytes("AnonHugePages", "self")
        lines.append(f"| {when} | {both:.0f} | {huge:.0f} | {1e3 * step:.1f} |")

    measure("before the fork")
    worker.start()
    measure("while it lives")
    worker.kill()
    worker.join()
    time.sleep(1)
    measure("afterwards")
    return "\n".join(lines)


def forks(scale: int) -> None:
    print("| When | MB of both processes | MB on huge pages | A step, ms |\n|---|--:|--:|--:|")
    print(forked(2_000_000 // scale))


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def dense_peak(floats: int) -> float:
    weights, store = np.ones(floats, np.float32), th.EmbeddingStore()
    before = megabytes()
    store.step({"weights": weights})
    return (megabytes("VmHWM") - before) / (weights.nbytes / 1.024e6)


def copies(scale: int) -> None:
    print("| Work | Times the peer |\n|---|--:|")
    weights, store = np.ones(25_000_000 // scale, np.float32), th.EmbeddingStore()
    ratio = seconds(lambda: store.step({"weights": weights})) / seconds(weights.copy)
    print(f"| time of `step(dense=...)`, against NumPy's copy | {ratio:.2f} |")
    print(f"| its peak of added memory | {alone(dense_peak, weights.size):.2f} |")
    random = np.random.default_rng(1)
    for distinct in [1000, 10**9]:
        numbers = random.integers(distinct, size=1_000_000 // scale)
        texts = np.array([f"item-{number}" for number in numbers], object)
        theirs = min(
            seconds(lambda: pd.util.hash_array(texts, categorize=categorize))  # noqa: B023
            for categorize in (False, True)
        )
        ratio = seconds(lambda: th.hash_ids(texts)) / theirs  # noqa: B023
        print(f"| time of `hash_ids` on texts from {distinct:,}, against pandas | {ratio:.2f} |")


def soak(scale: int) -> None:
    """Fails if memory grows after the second fifth of the run, or if the follower is ever wrong."""
    store, steps, random = th.EmbeddingStore(), 1_000_000 // scale, np.random.default_rng(1)
    items = store.add_table("items", 16, max_rows=50_000, admit_after=2)
    users, daily = store.add_table("users", 8, evict_idle=5000), store.add_table("0", 4)
    rules = [
        th.RowwiseAdagrad(0.1),
        th.Ftrl(0.1, l1=0.01),
        th.AdamW(0.01),
        th.SGD(0.1, momentum=0.5),
    ]
    print(
        "| Steps | Resident MB | Median step, µs | Mean, with saves and changes |\n|--:|--:|--:|--:|"
    )
    fifths, times, gradients = [], np.zeros(steps // 5), np.full((16, 28), 0.01, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        follower = th.StoreFollower(folder)
        for step in range(steps):
            start, period = time.perf_counter(), step // (steps // 100)
            ids = (random.zipf(1.2, (16, 3)) + step).astype(np.int64)
            with store.writer() as writer:
                writer.pool_many([items, users, daily], ids)
                writer.push_many([items, users, daily], ids, None, gradients)
            store.step()
            if step % (steps // 100) == 0:
                store.drop_table(daily)
                daily = store.add_table(str(period + 1), 4)
                store.reconfigure(
                    users, frozen=period % 4 == 1, dtype=["float32", "bfloat16"][period % 2]
                )
                store.reconfigure(
                    items,
                    optimizer=rules[period % 4],
                    max_rows=[5000, 50_000][period % 5 > 0],
                    evict_by=["recency", "frequency"][period // 2 % 2],
                )
            if step % (steps // 500) == 0:
                store.save(folder)
                follower.poll()
                served = follower.snapshot().export(follower.table("items"))
                np.testing.assert_equal(served, store.snapshot().export(items))
            times[step % len(times)] = 1e6 * (time.perf_counter() - start)
            if (step + 1) % len(times) == 0:
                fifths.append([megabytes(), float(np.median(times)), times.mean()])
                print(
                    f"| {step + 1:,} | {' | '.join(f'{each:.1f}' for each in fifths[-1])} |",
                    flush=True,
                )
    assert scale > 1 or fifths[-1][0] < 1.1 * fifths[1][0], "memory has grown"


def main() -> None:
    parts = {part.__name__: part for part in (eviction, memory, forks, copies, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="by default all run")
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    options = parser.parse_args()
    for name in options.parts or parts:
        print()
        parts[name](50 if options.quick else 1)


th.set_num_threads(1)
if __name__ == "__main__":
    main()
