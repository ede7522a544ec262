"""The shapes of real models, each library's side of a step on them, and timing sides in turns."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

# FBGEMM is at its best only if this imports PyTorch.
peers: Any = import_module("torch_peers")
torch: Any = peers.torch
th: Any = import_module("tensorhold")
modules: Any = import_module("tensorhold.torch")

RATE, BATCHES = 0.01, 64
# Adagrad's sums start here, so that rounding cannot decide the sign of a row's first update.
FIRST_SUM = 0.1
# The distinct values in each column of Criteo's Kaggle data, and the ids in each column's bags in
# MLPerf's DLRM-DCNv2. benches/embedding/threads.rs has the same shapes.
COLUMNS = [
    (1460, 3), (583, 2), (10_131_227, 1), (2_202_608, 2), (305, 6), (24, 1), (12_517, 1), (633, 1),
    (3, 1), (93_145, 7), (5683, 3), (8_351_593, 8), (3194, 1), (27, 6), (14_992, 9), (5_461_306, 5),
    (10, 1), (5652, 1), (2173, 1), (4, 12), (7_046_547, 100), (18, 27), (15, 10), (286_181, 3),
    (105, 1), (142_572, 1),
]  # fmt: skip


@dataclass(frozen=True)
class Shape:
    # For each table, its rows and the ids in each of its bags.
    tables: list[tuple[int, int]]
    dim: int
    examples: int

    def at_most(self, most: int) -> "Shape":
        return replace(self, tables=[(min(rows, most), bag) for rows, bag in self.tables])


ONE_HOT = Shape([(rows, 1) for rows, _ in COLUMNS], 16, 1).at_most(1_000_000)
SHAPES = {
    "online": ONE_HOT,
    "clicks-128": replace(ONE_HOT, examples=128),
    "clicks-2048": replace(ONE_HOT, examples=2048),
    "bags-64": Shape([(1_000_000, 20)], 64, 64),
    "bags-4096": Shape([(1_000_000, 20)], 64, 4096),
    "multi-hot": Shape(COLUMNS, 128, 512).at_most(100_000),
}
Times = NDArray[np.float64]
# It does its work on the batch of this number.
Side = Callable[[int], Any]


@dataclass
class Model:
    forward: Side
    step: Side
    store: Any = None


def raw_ids(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Distinct, scattered over 62 bits, and positive, as TorchRec needs."""
    return rows * np.int64(0x56E8_FEB8_6659_FD93) & np.int64(2**62 - 1)


class Workload:
    """Batches whose rows are drawn from Zipf(1.05). We get raw ids, and the peers get row numbers.

    With ``shares``, it has only one share of each batch's examples.
    """

    def __init__(self, shape: Shape, quick: bool, share: int = 0, shares: int = 1) -> None:
        self.turns, self.steps = (1, 2) if quick else (11, 12)
        self.shape = shape = shape.at_most(2000) if quick else shape
        self.sizes, self.examples = [rows for rows, _ in shape.tables], shape.examples // shares
        random, features = np.random.default_rng(1), []
        for rows, bag in shape.tables:
            sums = np.cumsum(np.arange(1, rows + 1) ** -1.05)
            points = random.random((BATCHES, shares, self.examples * bag))[:, share]
            features.append(random.permutation(rows)[sums.searchsorted(points * sums[-1])])
        self.counts = [feature.shape[1] for feature in features]
        self.set_batches(np.hstack(features))
        self.lengths = torch.tensor([bag for _, bag in shape.tables]).repeat_interleave(
            self.examples
        )
        self.offsets = torch.cat([torch.tensor([0]), self.lengths.cumsum(0)])
        gradients = random.random((self.examples, shape.dim * len(features)), np.float32)
        self.gradients = torch.from_numpy(gradients - 0.5)

    def set_batches(self, rows: NDArray[np.int64]) -> None:
        self.dense, self.raw = [*torch.from_numpy(rows)], [*torch.from_numpy(raw_ids(rows))]

    def with_new_ids(self, share: float) -> None:
        """Makes each batch of a run another, in which this share of the distinct ids is new."""
        random, count = np.random.default_rng(2), (self.turns + 1) * (self.steps + 1)
        batches = np.array([self.dense[batch % BATCHES].numpy() for batch in range(count)])
        for number, batch in enumerate(batches, 1):
            for ids in np.split(batch, np.cumsum(self.counts)[:-1]):
                distinct, places = np.unique(ids, return_inverse=True)
                ids[(random.random(len(distinct)) < share)[places]] += number << 32
        self.set_batches(batches)

    def filled(
        self, optimizer: Any, ranks: Any = None, limited: bool = False, **others: Any
    ) -> Any:
        """A store that has a row of zeros for every id, and its tables."""
        store, tables, dim = th.EmbeddingStore(1, ranks=ranks), [], self.shape.dim
        for number, rows in enumerate(self.sizes):
            limits = {"admit_after": 2, "max_rows": rows} if limited else {}
            table = store.add_table(f"t{number}", dim, optimizer=optimizer, **limits, **others)
            for start in range(0, rows, 10_000):
                ids = raw_ids(np.arange(start, min(start + 10_000, rows)))
                if ranks:
                    ids = ids[store.snapshot().rank_of(ids) == ranks.rank]
                with store.writer() as writer:
                    writer.assign(table, ids, np.zeros((len(ids), dim), np.float32))
                store.step()
            tables.append(table)
        return store, tables

    def ours(self, optimizer: Any = None, **settings: Any) -> Model:
        """A collection, by default with row-wise Adagrad."""
        store, tables = self.filled(optimizer or th.RowwiseAdagrad(RATE), **settings)
        bags = modules.EmbeddingBagCollection(tables)
        return self.model(lambda batch: bags(self.raw[batch], self.offsets), store=store)

    def our_modules(self) -> Model:
        store, tables = self.filled(adagrad())
        bags = [modules.EmbeddingBag(table, mode="sum") for table in tables]
        return self.model(self.separately(bags, self.raw), store=store)

    def pytorch(self) -> Model:
        """A module for each table. PyTorch has no row-wise Adagrad, so this is its plain one."""
        torch.sparse.check_sparse_tensor_invariants.disable()
        make = torch.nn.EmbeddingBag.from_pretrained
        zeros = (torch.zeros(rows, self.shape.dim) for rows in self.sizes)
        bags = [make(rows, freeze=False, mode="sum", sparse=True) for rows in zeros]
        weights = [bag.weight for bag in bags]
        optimizer = torch.optim.Adagrad(weights, RATE, initial_accumulator_value=FIRST_SUM)
        return self.model(self.separately(bags, self.dense), optimizer)

    def fbgemm(self) -> Model:
        """Its backward pass runs the optimiser."""
        bags = peers.rowwise_adagrad_bags(self.sizes, self.shape.dim, RATE)
        bags.init_embedding_weights_uniform(0.0, 0.0)
        return self.model(lambda batch: bags(self.dense[batch], self.offsets))

    def separately(self, bags: list[Any], batches: list[Any]) -> Side:
        inputs = [
            [ids.view(self.examples, -1) for ids in each.split(self.counts)] for each in batches
        ]

        def forward(batch: int) -> Any:
            pooled = [bag(ids) for bag, ids in zip(bags, inputs[batch], strict=True)]
            return torch.cat(pooled, 1) if len(pooled) > 1 else pooled[0]

        return forward

    def model(self, forward: Side, optimizer: Any = None, store: Any = None) -> Model:
        stepper = optimizer if store is None else modules.StoreOptimizer(store)

        def step(batch: int) -> None:
            # A store's step uses up its gradients, so only PyTorch's need to be cleared.
            if optimizer is not None:
                optimizer.zero_grad()
            forward(batch).backward(self.gradients)
            if stepper is not None:
                stepper.step()

        return Model(forward, step, store)

    def in_turns(self, *sides: Side, wait: Callable[[], Any] = lambda: None) -> list[Times]:
        """Each side's milliseconds for a batch, in each turn.

        All sides get the same batches. The first turn, and a turn's first batch, only warm up.
        """
        times = np.zeros((len(sides), self.turns + 1))
        for turn in range(self.turns + 1):
            first, *rest = (
                (np.arange(self.steps + 1) + turn * (self.steps + 1)) % len(self.raw)
            ).tolist()
            for number in np.roll(range(len(sides)), turn):
                side = sides[number]
                wait()
                side(first)
                start = time.perf_counter()
                for batch in rest:
                    side(batch)
                times[number, turn] = (time.perf_counter() - start) * 1000 / self.steps
        return [*times[:, 1:]]


def adagrad() -> Any:
    return th.Adagrad(RATE, initial_accumulator_value=FIRST_SUM)


def on_threads(count: int, side: Side) -> Side:
    def run(batch: int) -> None:
        if th.get_num_threads() != count:
            th.set_num_threads(count)
        side(batch)

    return run


def check_same_rows(ours: Model, theirs: Model) -> None:
    with torch.no_grad():
        expected = theirs.forward(0)
        assert expected.abs().max() > RATE / 2, "the peer has learnt nothing"
        torch.testing.assert_close(ours.forward(0), expected, atol=1e-3, rtol=1e-3)


def heading(title: str, first: str, *others: str) -> None:
    print(f"\n{title}\n")
    row(first, *others)
    print("|---|" + "--:|" * len(others))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def compared(ours: Times, theirs: Times) -> list[str]:
    """Both medians, and then their time over ours with its quartiles."""
    ratio = "{:.2f} ({:.2f} to {:.2f})".format(*np.quantile(theirs / ours, [0.5, 0.25, 0.75]))
    return [f"{np.median(ours):.3g} ms", f"{np.median(theirs):.3g} ms", ratio]
