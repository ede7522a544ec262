"""Time an upload of 1 GB, and a refresh of 1% of its rows, in turns with PyTorch.

Usage: beside_pytorch.py OUR_PROGRAM
"""

import importlib
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any

# Imported by name, so that checking types needs no PyTorch.
torch: Any = importlib.import_module("torch")

ROWS, WIDTH, TURNS = 2_000_000, 128, 21
CHANGED = ROWS // 100


def timed(work: Callable[[], object]) -> float:
    """The seconds until the GPU has finished `work`."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def peers() -> list[tuple[str, str, Callable[[], float]]]:
    """For each row of the report: our work, PyTorch's way, and one timing of that."""
    table = torch.rand(ROWS, WIDTH)
    replica, pinned = table.to("cuda"), table.pin_memory()
    staging = torch.empty(CHANGED, WIDTH, pin_memory=True)

    def plain(rows: Any) -> None:
        replica.index_copy_(0, rows.to("cuda"), table.index_select(0, rows).to("cuda"))

    def staged(rows: Any) -> None:
        numbers = rows.to("cuda", non_blocking=True)
        torch.index_select(table, 0, rows, out=staging)
        replica.index_copy_(0, numbers, staging.to("cuda", non_blocking=True))

    def refresh(send: Callable[[Any], None]) -> float:
        rows = torch.randperm(ROWS)[:CHANGED].sort().values
        table[rows] += 1
        return timed(lambda: send(rows))

    return [
        ("upload", '`.to("cuda")`', lambda: timed(lambda: table.to("cuda"))),
        ("upload", "the same, of a table kept pinned", lambda: timed(lambda: pinned.to("cuda"))),
        ("refresh", "gather and `index_copy_`", lambda: refresh(plain)),
        ("refresh", "the same, through a pinned buffer", lambda: refresh(staged)),
    ]


def main() -> None:
    """Print both medians, and the quartiles of the ratios within a turn."""
    threads = torch.get_num_threads()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__} on {threads} threads\n")
    print("| Work | PyTorch's way | Ours | PyTorch | Times as fast | Quartiles |")
    print("|---|---|--:|--:|--:|--:|")
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.argv[1], str(ROWS)], stdin=pipe, stdout=pipe, text=True) as ours:
        assert ours.stdin and ours.stdout
        for work, way, peer in peers():
            turns = []
            for _ in range(2 + TURNS):
                print(work, file=ours.stdin, flush=True)
                turns.append((float(ours.stdout.readline()), peer()))
            del turns[:2]  # They fill both sides' pools.
            low, ratio, high = quantiles(their / our for our, their in turns)
            times = " | ".join(f"{1000 * median(side):.2f} ms" for side in zip(*turns))
            print(f"| {work} | {way} | {times} | {ratio:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
