"""Measures followers in several processes: their memory while deltas arrive, and their start. It needs Linux."""

import argparse
import multiprocessing
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
from lifetime import megabytes

import tensorhold as th

DIM, SERVERS = 64, 4


def assign(store: th.EmbeddingStore, ids: Any, random: np.random.Generator) -> None:
    with store.writer() as writer:
        writer.assign(store.table("items"), ids, random.random((len(ids), DIM), np.float32))
    store.step()


def serve(pipe: Connection, model: Path, rows: int, options: dict[str, Any]) -> None:
    """Tells its time to a first answer. Then at each word it polls and reads every row, so all are in its memory."""
    pipe.send(None)
    pipe.recv()
    start = time.perf_counter()
    follower = th.StoreFollower(model, **options)
    follower.snapshot().lookup(follower.table("items"), np.arange(256))
    pipe.send(time.perf_counter() - start)
    while pipe.recv():
        start = time.perf_counter()
        follower.poll()
        seconds = time.perf_counter() - start
        for first in range(0, rows, 4096):
            follower.snapshot().lookup(follower.table("items"), np.arange(first, first + 4096))
        pipe.send(seconds)


def measure(scratch: Path, rows: int, deltas: int, options: dict[str, Any]) -> list[float]:
    store, random = th.EmbeddingStore.restore(scratch / "first"), np.random.default_rng(2)
    folder, context = (
        th.StoreFolder(model := Path(tempfile.mkdtemp(dir=scratch))),
        multiprocessing.get_context("spawn"),
    )
    folder.save(store.snapshot())
    pipes, servers, starts = [], [], []
    for _ in range(SERVERS):
        ours, theirs = context.Pipe()
        servers.append(
            context.Process(target=serve, args=(theirs, model, rows, options), daemon=True)
        )
        servers[-1].start()
        pipes.append(ours)
        ours.recv()

    def resident() -> float:
        return sum(megabytes("Pss", server.pid) for server in servers)

    interpreters = resident()
    for pipe in pipes:
        pipe.send(None)
        starts.append(pipe.recv())

    def total() -> float:
        return (resident() - interpreters) * 1.024e6 / (4 * DIM * rows)

    peak, settled, polls = 0.0, [], []
    for _ in range(deltas):
        assign(store, random.choice(rows, rows // 100, replace=False), random)
        folder.save(store.snapshot())
        for pipe in pipes:
            pipe.send(True)
        while len(wait(pipes, 0)) < SERVERS:
            peak = max(peak, total())
            time.sleep(0.02)
        polls.append(max(pipe.recv() for pipe in pipes))
        settled.append(total())
    for pipe, server in zip(pipes, servers, strict=True):
        pipe.send(False)
        server.join()
    return [
        float(np.median(settled)),
        max(peak, *settled),
        starts[0],
        float(np.median(starts[1:])),
        float(np.median(polls)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    rows, deltas = (50_000, 2) if parser.parse_args().quick else (5_000_000, 30)
    print(
        f"\n| {SERVERS} followers | Memory, in weights | Its peak | First start, s | Later starts, s | A delta, s |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        scratch, store, random = Path(name), th.EmbeddingStore(), np.random.default_rng(1)
        store.add_table("items", DIM)
        for first in range(0, rows, 50_000):
            assign(store, np.arange(first, first + 50_000), random)
        store.save(scratch / "first")
        del store
        for cache, dtype in [
            (None, None),
            *((scratch / "cache", dtype) for dtype in (None, "int8", "int4")),
        ]:
            figures = measure(scratch, rows, deltas, {"cache": cache, "dtype": dtype})
            cells = " | ".join(f"{each:.3g}" for each in figures)
            print(
                f"| {'one cache' if cache else 'private'}, `{dtype or 'float32'}` | {cells} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
