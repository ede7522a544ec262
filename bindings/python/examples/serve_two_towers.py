"""Serves the two-tower model from two processes, which share one copy of its rows, while a third trains it.

python serve_two_towers.py ml-100k/u.data --checkpoint model --cache /tmp/model-cache --dtype int8

Other options, such as --epochs, go to two_towers.py.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
import torch
import two_towers

import tensorhold as th
from tensorhold.torch import Embedding, pinned


class Recommender(two_towers.Towers):
    """The trainer's dense layers, and read-only modules over the follower's tables."""

    def __init__(self, follower: th.StoreFollower) -> None:
        super().__init__(mean=0.0)
        self.users = Embedding(follower.table("users"))
        self.movies = Embedding(follower.table("movies"))

    def recommend(
        self, snapshot: th.Snapshot, user: torch.Tensor, rated: torch.Tensor
    ) -> list[int]:
        with pinned(self, snapshot):
            row = self.users(user)
            found, _ = snapshot.top_k(
                self.movies.table, self.query(row), two_towers.CANDIDATES, exclude=rated
            )
            movies = torch.from_numpy(np.ma.compressed(found))
            scores = self(row[None], self.movies(movies))
            return movies[scores.argsort(descending=True, stable=True)[:5]].tolist()


def serve(number: int, flags: argparse.Namespace, trained: Event) -> None:
    """Answers for one user at each step that it moves on to, until it has the trainer's last."""
    torch.set_num_threads(1)
    ratings = two_towers.read(flags.ratings)
    user = ratings.users[number]
    follower = th.StoreFollower(flags.checkpoint, cache=flags.cache, dtype=flags.dtype)
    model, is_new, is_last = None, follower.step is not None, False
    while is_new or not is_last:
        if is_new:
            model, snapshot = model or Recommender(follower), follower.snapshot()
            best = model.recommend(snapshot, user, ratings.movies[ratings.users == user])
            print(
                f"server {number}, step {snapshot.step}, for user {user}: {best}\n",
                end="",
                flush=True,
            )
        time.sleep(0.05)
        is_last = trained.is_set()
        is_new = follower.poll()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path, help="MovieLens's ratings.csv, ratings.dat or u.data")
    parser.add_argument("--checkpoint", type=Path, required=True, help="the trainer's folder")
    parser.add_argument("--cache", type=Path, required=True, help="a folder on a local disk")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16", "int8", "int4"])
    flags, others = parser.parse_known_args(arguments)

    flags.checkpoint.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    trained = context.Event()
    servers = [
        context.Process(target=serve, args=(number, flags, trained), daemon=True)
        for number in range(2)
    ]
    for server in servers:
        server.start()
    training = [
        sys.executable,
        two_towers.__file__,
        flags.ratings,
        "--checkpoint",
        flags.checkpoint,
        *others,
    ]
    if status := subprocess.call(training):
        sys.exit(status)
    trained.set()
    for server in servers:
        server.join()
    sys.exit(any(server.exitcode for server in servers))


if __name__ == "__main__":
    main(sys.argv[1:])
