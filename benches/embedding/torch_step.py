"""PyTorch's or FBGEMM's side of the standard workload, driven by peer.rs.

It reads all batches' rows, and then answers each line "FIRST END" with the nanoseconds for each of
those batches.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "checks" / "lib"))
from torch_peers import rowwise_adagrad_bags, torch  # type: ignore[import-not-found, unused-ignore]

NAME, RATE = sys.argv[1], float(sys.argv[2])
THREADS, ROWS, DIM, BAGS, BAG, IDS = map(int, sys.argv[3:])
GRADIENTS = torch.rand(BAGS, DIM) - 0.5
OFFSETS = torch.arange(BAGS + 1) * BAG


def pytorch() -> Callable[[Any], None]:
    """PyTorch has no row-wise Adagrad, so this is its plain one."""
    bags = torch.nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=True, include_last_offset=True)
    optimizer = torch.optim.Adagrad(bags.parameters(), lr=RATE)
    torch.sparse.check_sparse_tensor_invariants.disable()

    def step(rows: Any) -> None:
        optimizer.zero_grad()
        bags(rows, OFFSETS).backward(GRADIENTS)
        optimizer.step()

    return step


def fbgemm() -> Callable[[Any], None]:
    """Its backward pass runs the optimiser."""
    bags = rowwise_adagrad_bags(ROWS, DIM, RATE)
    return lambda rows: bags(rows, OFFSETS).backward(GRADIENTS)


def main() -> None:
    torch.set_num_threads(THREADS)
    rows = torch.frombuffer(bytearray(sys.stdin.buffer.read(8 * IDS)), dtype=torch.int64)
    batches = rows.view(-1, BAGS * BAG)
    step = {"PyTorch": pytorch, "FBGEMM": fbgemm}[NAME]()
    for line in sys.stdin.buffer:
        first, end = map(int, line.split())
        start = time.perf_counter_ns()
        for batch in range(first, end):
            step(batches[batch % len(batches)])
        print((time.perf_counter_ns() - start) / (end - first), flush=True)


if __name__ == "__main__":
    main()
