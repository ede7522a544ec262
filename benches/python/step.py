"""Forward, backward and step from Python on 2 threads, beside the peers'."""

import threading
from importlib import import_module
from typing import Any

import numpy as np
from workload import (
    BAG,
    DIM,
    RATE,
    Side,
    Workload,
    in_turns,
    peers,
    ratio,
    raw_ids,
    rows_asked_for,
    th,
    torch,
)

THREADS = 2


def pytorch(work: Workload) -> Side:
    bags = torch.nn.EmbeddingBag(work.rows, DIM, mode="sum", sparse=True, include_last_offset=True)
    torch.sparse.check_sparse_tensor_invariants.disable()
    return work.side(bags, torch.optim.Adagrad(bags.parameters(), RATE), work.dense)


def fbgemm(work: Workload) -> Side:
    """Its backward pass runs the optimiser."""
    bags = peers.rowwise_adagrad_bags(work.rows, DIM, RATE)
    return lambda batch: bags(work.dense[batch], work.offsets).backward(work.gradients)


def torchrec(work: Workload) -> Side:
    """Managed collision, which has every id already, in front of FBGEMM's table."""
    managed: Any = import_module("torchrec.modules.mc_modules")
    jagged: Any = import_module("torchrec").JaggedTensor
    slots, policy = work.rows + 1, managed.LFU_EvictionPolicy()
    # Evicting so seldom leaves those passes out of the median turn.
    collision = managed.MCHManagedCollisionModule(
        slots, torch.device("cpu"), policy, eviction_interval=64
    )
    collision._mch_sorted_raw_ids[:-1] = torch.from_numpy(np.sort(raw_ids(np.arange(work.rows))))
    bags, lengths = peers.rowwise_adagrad_bags(slots, DIM, RATE), torch.full([work.bags], BAG)

    def rows_of(batch: int) -> Any:
        return collision({"ids": jagged(work.raw[batch], lengths=lengths)})["ids"].values()

    assert len(rows_of(0).unique()) == len(work.raw[0].unique())
    return lambda batch: bags(rows_of(batch), work.offsets).backward(work.gradients)


def beside_a_reader(work: Workload, store: Any) -> Side:
    """Another Python thread looks up 256 ids in a new snapshot, once for each step."""
    step, table, requests = work.ours(store), store.table("items"), threading.Semaphore(0)

    def serve() -> None:
        while requests.acquire():
            store.snapshot().lookup(table, work.raw[0, :256])

    def serve_and_step(batch: int) -> None:
        requests.release()
        step(batch)

    threading.Thread(target=serve, daemon=True).start()
    return serve_and_step


def main() -> None:
    torch.set_num_threads(THREADS)
    th.set_num_threads(THREADS)
    work = Workload(rows_asked_for())
    rowwise = work.store(th.RowwiseAdagrad(RATE))
    sides = {
        "Adagrad": work.ours(work.store(th.Adagrad(RATE))),
        "PyTorch": pytorch(work),
        "row-wise Adagrad": work.ours(rowwise),
        "FBGEMM": fbgemm(work),
        "TorchRec": torchrec(work),
        "ours beside a reader": beside_a_reader(work, rowwise),
    }
    times = in_turns(sides, lambda: None)
    print(
        f"| {work.rows} rows | Optimiser | Our step | Theirs | Their time over ours |\n|---|---|--:|--:|--:|"
    )
    for peer in ["PyTorch", "FBGEMM", "TorchRec", "ours beside a reader"]:
        optimizer = "Adagrad" if peer == "PyTorch" else "row-wise Adagrad"
        ours, theirs = times[optimizer], times[peer]
        medians = f"{np.median(ours):.1f} ms | {np.median(theirs):.1f} ms"
        print(f"| {peer} | {optimizer} | {medians} | {ratio(theirs, ours)} |")


if __name__ == "__main__":
    main()
