"""Kills a cache's builder 100 times, beside two followers whose every snapshot must be one saved step."""

import hashlib
import multiprocessing
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorhold as th

KILLS, ROWS, DIM = 100, 60_000, 128


def digest(source: th.EmbeddingStore | th.StoreFollower) -> tuple[int, str]:
    snapshot = source.snapshot()
    ids, rows = snapshot.export(source.table("items"))
    return snapshot.step, hashlib.sha1(ids.tobytes() + rows.tobytes()).hexdigest()


def layers(cache: Path) -> set[Path]:
    return set(cache.glob("*/*.rows"))


def kill_a_builder(model: Path, cache: Path, files: int) -> bool:
    """Kills it once it has begun so many files, and says whether it was still running then."""
    before = layers(cache)
    builder = multiprocessing.get_context("fork").Process(
        target=lambda: th.StoreFollower(model, cache=cache)
    )
    builder.start()
    while builder.is_alive() and len(layers(cache) - before) < files:
        time.sleep(0.0002)
    builder.kill()
    builder.join()
    assert builder.exitcode in (0, -signal.SIGKILL), builder.exitcode
    return builder.exitcode != 0


def main(model: Path, cache: Path) -> None:
    random, store, folder = (
        np.random.default_rng(1),
        th.EmbeddingStore(),
        th.StoreFolder(model, max_deltas=9),
    )
    store.add_table("items", DIM)
    followers, kills, turn = [th.StoreFollower(model, cache=cache) for _ in range(2)], 0, 0
    while kills < KILLS:
        assert turn < 10 * KILLS, "the builders end before they can be killed"
        if turn % 17 == 16:
            store = th.EmbeddingStore.restore(model, folder.steps()[-2])
        table, count = (
            store.table("items"),
            ROWS if turn == 0 else random.choice([500, 3000, 20_000]),
        )
        with store.writer() as writer:
            writer.assign(
                table, random.integers(ROWS, size=count), random.random((count, DIM), np.float32)
            )
            writer.remove(table, random.integers(ROWS, size=200))
        store.step()
        folder.save(store.snapshot())
        served = [digest(follower) for follower in followers if turn > 1]
        for _ in range(random.integers(1, 3)):
            kills += kill_a_builder(model, cache, int(random.integers(1, 9)))
        assert served == [digest(follower) for follower in followers if turn > 1]

        follower = followers[turn % 2]
        assert follower.poll() and digest(follower) == digest(store)
        assert len(layers(cache)) <= 16, "a builder's files are still there"
        turn += 1
    assert digest(th.StoreFollower(model, cache=cache)) == digest(store)
    print(f"{kills} builders were killed in {turn} saves, and each save was served whole")


if __name__ == "__main__":
    th.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "model"), Path(scratch, "cache"))
