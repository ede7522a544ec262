"""Measures forward, backward and step from Python in one process, and prints Markdown tables."""

import argparse
import threading
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
from workload import (
    RATE,
    SHAPES,
    Workload,
    adagrad,
    check_same_rows,
    compared,
    heading,
    on_threads,
    peers,
    raw_ids,
    row,
    th,
    torch,
)

FASTER = "Times as fast"


def shapes(quick: bool) -> None:
    title = "A step on one thread: row-wise Adagrad against FBGEMM, and Adagrad against PyTorch."
    heading(title, "Shape", "Ours", "FBGEMM", FASTER, "Ours, Adagrad", "PyTorch", FASTER)
    for name, shape in SHAPES.items():
        work, cells = Workload(shape, quick), []
        for optimizer, peer in [(None, work.fbgemm), (adagrad(), work.pytorch)]:
            ours, theirs = work.ours(optimizer), peer()
            cells += compared(*work.in_turns(ours.step, theirs.step))
            check_same_rows(ours, theirs)
            del ours, theirs
        row(f"`{name}`", *cells)


def threads(quick: bool) -> None:
    heading("Our step on two threads against one.", "Shape", "Two threads", "One thread", FASTER)
    for name in ["clicks-2048", "bags-4096", "multi-hot"]:
        work = Workload(SHAPES[name], quick)
        step = work.ours().step
        row(f"`{name}`", *compared(*work.in_turns(on_threads(2, step), on_threads(1, step))))


def serving(quick: bool) -> None:
    def measure(work: Workload) -> list[str]:
        ours, theirs = work.ours(), work.fbgemm()
        work.in_turns(ours.step, theirs.step)  # Training moves our rows, as it would have in use.
        tables = [ours.store.table(f"t{number}") for number in range(len(work.sizes))]
        batches, offsets = [ids.numpy() for ids in work.raw], work.offsets.numpy()

        def pool(batch: int) -> Any:
            return ours.store.snapshot().pool_many(tables, batches[batch], offsets)

        check_same_rows(replace(ours, forward=lambda batch: torch.from_numpy(pool(batch))), theirs)
        with torch.no_grad():
            return compared(*work.in_turns(pool, theirs.forward))

    title = "A new snapshot's `pool_many` against FBGEMM's forward pass, on one thread."
    heading(title, "Shape", "Ours", "FBGEMM", FASTER)
    for name, shape in SHAPES.items():
        row(f"`{name}`", *measure(Workload(shape, quick)))


def modules(quick: bool) -> None:
    work = Workload(replace(SHAPES["online"], examples=512), quick)
    ours, theirs = work.our_modules(), work.pytorch()
    times = work.in_turns(ours.step, theirs.step)
    check_same_rows(ours, theirs)
    heading(
        "A module for each table, with Adagrad on one thread.", "Shape", "Ours", "PyTorch", FASTER
    )
    row("26 modules, 512 examples", *compared(*times))


def converted(quick: bool) -> None:
    """A model with a module for each of 26 tables, and one of PyTorch's optimisers."""
    work = Workload(replace(SHAPES["online"].at_most(100_000), examples=512), quick)
    batches, nn = [ids.view(len(work.sizes), -1) for ids in work.dense], torch.nn

    class Clicks(nn.Module):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(rows, 16, sparse=True) for rows in work.sizes)
            self.top = nn.Sequential(
                nn.Linear(16 * len(work.sizes), 64), nn.ReLU(), nn.Linear(64, 1)
            )

        def forward(self, ids: Any) -> Any:
            return self.top(torch.cat([table(each) for table, each in zip(self.tables, ids)], 1))

    def side(is_converted: bool, is_compiled: bool = False) -> Any:
        model = Clicks()
        if is_converted:
            import_module("tensorhold.torch").convert(model)
        optimizer = torch.optim.Adagrad(model.parameters(), RATE)
        forward = torch.compile(model) if is_compiled else model

        def step(batch: int) -> None:
            optimizer.zero_grad()
            forward(batches[batch]).square().mean().backward()
            optimizer.step()

        return step

    heading(
        "A converted model of 26 tables, under `torch.optim.Adagrad`.",
        "Sides",
        "First",
        "Second",
        FASTER,
    )
    row("converted, and the original", *compared(*work.in_turns(side(True), side(False))))
    row(
        "converted and compiled, and converted",
        *compared(*work.in_turns(side(True, True), side(True))),
    )


def limits(quick: bool) -> None:
    title = "Full tables with `admit_after=2` and `max_rows`, when 5% of the distinct ids are new."
    heading(title, "Shape", "With limits", "Plain", FASTER)
    for name in ["clicks-128", "clicks-2048", "bags-4096"]:
        work = Workload(SHAPES[name], quick)
        work.with_new_ids(0.05)
        row(f"`{name}`", *compared(*work.in_turns(work.ours(limited=True).step, work.ours().step)))


def settings(quick: bool) -> None:
    title = "`clicks-2048` on one thread, against FBGEMM with f32 rows and row-wise Adagrad."
    heading(title, "Our tables", "Ours", "FBGEMM", FASTER)
    others: dict[str, dict[str, Any]] = {
        "SGD": {"optimizer": th.SGD(1e-4)},
        "Adagrad": {"optimizer": adagrad()},
        "Adam": {"optimizer": th.Adam(RATE)},
        "bf16": {"dtype": "bfloat16"},
        "f16": {"dtype": "float16"},
    }
    for dim in [16, 8, 24, 100]:
        work = Workload(replace(SHAPES["clicks-2048"], dim=dim), quick)
        for name, changes in {f"width {dim}": {}, **(others if dim == 16 else {})}.items():
            row(name, *compared(*work.in_turns(work.ours(**changes).step, work.fbgemm().step)))


def collision(quick: bool) -> None:
    """TorchRec's way to take raw ids. Its module has every id already."""
    work = Workload(SHAPES["bags-4096"], quick)
    managed: Any = import_module("torchrec.modules.mc_modules")
    jagged: Any = import_module("torchrec").JaggedTensor
    slots, policy = work.sizes[0] + 1, managed.LFU_EvictionPolicy()
    # Evicting so seldom leaves those passes out of the median turn.
    module = managed.MCHManagedCollisionModule(
        slots, torch.device("cpu"), policy, eviction_interval=64
    )
    module._mch_sorted_raw_ids[:-1] = torch.from_numpy(np.sort(raw_ids(np.arange(slots - 1))))
    bags = peers.rowwise_adagrad_bags([slots], work.shape.dim, RATE)

    def rows_of(batch: int) -> Any:
        return module({"ids": jagged(work.raw[batch], lengths=work.lengths)})["ids"].values()

    assert len(rows_of(0).unique()) == len(work.raw[0].unique())
    theirs = work.model(lambda batch: bags(rows_of(batch), work.offsets))
    title = "A step on one thread, against TorchRec's managed collision in front of FBGEMM."
    heading(title, "Shape", "Ours", "TorchRec", FASTER)
    row("`bags-4096`", *compared(*work.in_turns(work.ours().step, theirs.step)))


def reader(quick: bool) -> None:
    work = Workload(SHAPES["bags-4096"], quick)
    ours, requests = work.ours(), threading.Semaphore(0)

    def serve() -> None:
        while requests.acquire():
            ours.store.snapshot().lookup(ours.store.table("t0"), work.raw[0][:256])

    def serve_and_step(batch: int) -> None:
        requests.release()
        ours.step(batch)

    threading.Thread(target=serve, daemon=True).start()
    title = "Our step while another Python thread looks up 256 ids, once for each step."
    heading(title, "Shape", "Beside the reader", "Alone", FASTER)
    row("`bags-4096`", *compared(*work.in_turns(serve_and_step, ours.step)))


def main() -> None:
    every = [shapes, threads, serving, modules, converted, limits, settings, collision, reader]
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="by default all run")
    parser.add_argument("--quick", action="store_true", help="only show that they work")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.parts or parts:
        th.set_num_threads(1)
        parts[name](arguments.quick)


if __name__ == "__main__":
    main()
