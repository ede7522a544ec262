"""Trains two towers on MovieLens, recommends while it trains, and resumes from its folder.

python two_towers.py ml-100k/u.data --checkpoint model
torchrun --nproc-per-node 2 two_towers.py ml-100k/u.data --checkpoint model

It needs PyTorch, pandas and tqdm. Each tower is an embedding under a small dense network.
"""

import argparse
import json
import math
import os
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from tqdm import tqdm

import tensorhold as th
from tensorhold.torch import Embedding, Ranks, StoreOptimizer

DIM = 32
OPTIMIZERS = {"adagrad": th.Adagrad(0.1, initial_accumulator_value=1), "sgd": th.SGD(0.01)}
DENSE_RATE = 0.05
REGULARISATION = 0.1
# So many movies are found by their rows, and the whole model then ranks those.
CANDIDATES = 100
# What a header may call the user, the movie and the rating, in lower case and with only its letters.
NAMES = [["userid", "user"], ["movieid", "movie", "itemid", "item"], ["rating"]]


class Ratings(NamedTuple):
    users: torch.Tensor
    movies: torch.Tensor
    stars: torch.Tensor

    def at(self, positions: torch.Tensor) -> "Ratings":
        return Ratings(*(column[positions] for column in self))


def columns_of(first: "pd.Series[Any]") -> list[int]:
    """The positions of the user, the movie and the rating in a header."""
    names = first.astype(str).str.lower().str.replace("[^a-z]", "", regex=True)
    found = [names.index[names.isin(known)] for known in NAMES]
    if any(len(positions) != 1 for positions in found):
        raise ValueError(f"it needs a header with userId, movieId and rating, not {first.tolist()}")
    return [positions[0] for positions in found]


def read(path: Path) -> Ratings:
    """Reads MovieLens's ratings.csv, ratings.dat or u.data, by its columns' names if it has any."""
    separator = {".csv": ",", ".dat": "::"}.get(path.suffix.lower(), "\t")
    layout: dict[str, Any] = {"sep": separator, "engine": "python" if separator == "::" else "c"}
    first = pd.read_csv(path, header=None, nrows=1, **layout).iloc[0]
    # MovieLens's files with no header have four numbers on a line, and the last is a time.
    is_bare = len(first) == 4 and pd.api.types.is_numeric_dtype(first) and first[3] >= 1e6
    columns = [0, 1, 2] if is_bare else columns_of(first)
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # It would cut long rows short.
        frame = pd.read_csv(path, header=None if is_bare else 0, index_col=False, **layout)
    text = frame.select_dtypes(exclude="number").astype(str)
    if any(text[name].str.contains("[\r\n]").any() for name in text):
        raise ValueError("a quote runs past its line and may hide ratings; remove its column")
    frame = frame.dropna(how="all").iloc[:, columns].apply(pd.to_numeric)
    if len(frame) < 5 or not np.isfinite(frame).all(axis=None):
        raise ValueError("it needs five ratings or more, and no line without one")
    users, movies, stars = (frame[name].to_numpy() for name in frame)
    if (users % 1).any() or (movies % 1).any():
        raise ValueError("its users and movies must be whole numbers")
    arrays = users.astype(np.int64), movies.astype(np.int64), stars.astype(np.float32)
    return Ratings(*map(torch.from_numpy, arrays))


class Towers(torch.nn.Module):
    """The dense layers. The first number of a tower's output is a bias, and the rest are factors."""

    def __init__(self, mean: float) -> None:
        super().__init__()
        self.mean = mean
        self.user, self.movie = (
            torch.nn.Sequential(
                torch.nn.Linear(DIM, DIM), torch.nn.Tanh(), torch.nn.Linear(DIM, DIM, bias=False)
            )
            for _ in range(2)
        )

    def forward(self, users: torch.Tensor, movies: torch.Tensor) -> torch.Tensor:
        users, movies = users.add(self.user(users)), movies.add(self.movie(movies))
        return users[:, 0] + movies[:, 0] + (users[:, 1:] * movies[:, 1:]).sum(1) + self.mean

    def query(self, user: torch.Tensor) -> torch.Tensor:
        """Its product with a movie's row is that movie's score, up to what the movie's tower adds."""
        return torch.cat([torch.ones(1), user.add(self.user(user))[1:]])

    def load(self, snapshot: th.Snapshot) -> "Towers":
        """Takes the weights that were published with a snapshot's rows."""
        dense = snapshot.dense or {}
        self.load_state_dict({name: torch.from_numpy(array) for name, array in dense.items()})
        return self


class Model(torch.nn.Module):
    def __init__(self, store: th.EmbeddingStore, towers: Towers) -> None:
        super().__init__()
        self.users = Embedding(store.table("users"))
        self.movies = Embedding(store.table("movies"))
        self.towers = towers

    def forward(self, batch: Ratings) -> torch.Tensor:
        """The sum of the ratings' losses."""
        users, movies = self.users(batch.users), self.movies(batch.movies)
        errors: torch.Tensor = self.towers(users, movies) - batch.stars
        norms: torch.Tensor = users.square().sum() + movies.square().sum()
        return (errors.square().sum() + REGULARISATION * norms) / 2


class Server:
    """Answers from a snapshot, whose rows and dense weights are of one step."""

    def __init__(self, store: th.EmbeddingStore, ratings: Ratings, mean: float) -> None:
        self.store, self.mean, self.user = store, mean, ratings.users[:1]
        self.rated = ratings.movies[ratings.users == self.user]
        self.unrated = torch.from_numpy(np.setdiff1d(ratings.movies, self.rated))

    @torch.no_grad()
    def predict(
        self, users: torch.Tensor, movies: torch.Tensor, snapshot: th.Snapshot | None = None
    ) -> torch.Tensor:
        ids = {self.store.table("users"): users, self.store.table("movies"): movies}
        snapshot = snapshot or self.store.fetch(ids)
        rows = [torch.from_numpy(snapshot.lookup(table, of)) for table, of in ids.items()]
        return Towers(self.mean).load(snapshot).forward(*rows)

    @torch.no_grad()
    def recommend(self) -> str:
        if dist.is_initialized():
            # No rank has the whole table, so all fetch every unrated movie.
            movies, snapshot = self.unrated, None
        else:
            snapshot = self.store.snapshot()
            row = torch.from_numpy(snapshot.lookup(self.store.table("users"), self.user[0]))
            query = Towers(self.mean).load(snapshot).query(row)
            found, _ = snapshot.top_k(
                self.store.table("movies"), query, CANDIDATES, exclude=self.rated
            )
            movies = torch.from_numpy(np.ma.compressed(found))
        best = self.predict(self.user, movies, snapshot).argsort(descending=True, stable=True)[:5]
        return f"for user {self.user.item()}: {movies[best].tolist()}"

    @contextmanager
    def serving(self, show: Callable[[str], None]) -> Iterator[None]:
        """Recommends on another thread until the block ends."""
        ended = threading.Event()

        def serve() -> None:
            show(self.recommend())
            while not ended.wait(0.1):
                show(self.recommend())

        with ThreadPoolExecutor(1) as thread:
            served = thread.submit(serve)
            try:
                yield
            finally:
                ended.set()
            served.result()


def open_store(
    flags: argparse.Namespace, run: dict[str, str], towers: Towers, ranks: Ranks | None
) -> th.EmbeddingStore:
    """Its first step publishes the initial dense weights, and each later one trains on a batch."""
    if flags.checkpoint and th.StoreFolder(flags.checkpoint).steps():
        store = th.EmbeddingStore.restore(flags.checkpoint, ranks=ranks)
        if (saved := store.snapshot().metadata) != run:
            sys.exit(f"{flags.checkpoint} has the run {json.dumps(saved)}, not {json.dumps(run)}")
        towers.load(store.snapshot())
        return store
    store = th.EmbeddingStore(flags.seed, ranks=ranks)
    for name in ["users", "movies"]:
        store.add_table(name, DIM, init=th.Normal(0, 0.03), optimizer=OPTIMIZERS[flags.optimizer])
    store.step(towers.state_dict())
    return store


def train(flags: argparse.Namespace, ratings: Ratings, ranks: Ranks | None) -> None:
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    order = torch.randperm(len(ratings.stars), generator=torch.manual_seed(flags.seed))
    held_out, training = map(ratings.at, order.tensor_split([len(order) // 5]))
    run = {name: str(getattr(flags, name)) for name in ["batch", "optimizer", "seed"]}
    run["ratings"] = f"{zlib.crc32(b''.join(column.numpy() for column in ratings)):08x}"

    towers = Towers(training.stars.double().mean().item())
    store = open_store(flags, run, towers, ranks)
    model, server = Model(store, towers), Server(store, ratings, towers.mean)
    loss = torch.nn.parallel.DistributedDataParallel(model) if ranks else model
    sparse, dense = (
        StoreOptimizer(store),
        torch.optim.SGD(towers.parameters(), DENSE_RATE / flags.batch),
    )

    batches = math.ceil(len(training.stars) / flags.batch)
    done = (store.snapshot().step - 1) // batches
    say = tqdm.write if rank == 0 else lambda _: None
    if done > 0:
        say(f"resuming after epoch {done}")
    bar = tqdm(total=flags.epochs * batches, initial=done * batches, disable=rank > 0 or None)
    # Across ranks a read is collective, so it cannot run beside training. A StoreFollower can.
    with bar, nullcontext() if ranks else server.serving(bar.set_postfix_str):
        for epoch in range(done, flags.epochs):
            shuffled = np.random.default_rng([flags.seed, epoch]).permutation(len(training.stars))
            for batch in torch.split(torch.from_numpy(shuffled), flags.batch):
                dense.zero_grad()
                # Both kinds of gradient are averaged over the ranks.
                (loss(training.at(batch[rank::size])) * size).backward()
                dense.step()
                sparse.step(dense=towers.state_dict())
                bar.update()
            if flags.checkpoint:
                store.save(flags.checkpoint, run)
            errors = server.predict(held_out.users, held_out.movies) - held_out.stars
            say(f"epoch {epoch + 1}: held-out error {errors.square().mean().sqrt():.4f}")
    say(server.recommend())


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path, help="MovieLens's ratings.csv, ratings.dat or u.data")
    parser.add_argument(
        "--checkpoint", type=Path, help="a folder to save each epoch to, and to resume from"
    )
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch", type=int, default=1024, help="ratings in a step, on all ranks")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad", help="the tables'")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args(arguments)
    if flags.epochs < 1 or flags.batch < 1 or not 0 <= flags.seed < 2**63:
        parser.error("--epochs and --batch start from 1, and --seed is from 0 to 2**63 - 1")
    try:
        ratings = read(flags.ratings)
    except (OSError, ValueError, OverflowError, pd.errors.ParserWarning) as error:
        sys.exit(f"cannot read {flags.ratings}: {error}")

    torch.set_num_threads(1)  # The dense layers are too small to share.
    if "RANK" not in os.environ:
        return train(flags, ratings, None)
    dist.init_process_group("gloo")
    train(flags, ratings, Ranks())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
