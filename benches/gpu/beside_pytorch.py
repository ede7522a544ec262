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


def timed(work: Callable[[], object]) -> float:
    """The seconds until the GPU has finished `work`."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    """Print both medians, and the quartiles of the ratios within a turn."""
    table = torch.ones(ROWS, WIDTH)
    replica = table.to("cuda")

    def refresh() -> float:
        rows = torch.randperm(ROWS)[: ROWS // 100].sort().values
        table[rows] += 1
        return timed(
            lambda: replica.index_copy_(0, rows.to("cuda"), table.index_select(0, rows).to("cuda"))
        )

    theirs = {"upload": lambda: timed(lambda: table.to("cuda")), "refresh": refresh}
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Work | Ours | PyTorch | Times as fast | Quartiles |\n|---|--:|--:|--:|--:|")
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.argv[1], str(ROWS)], stdin=pipe, stdout=pipe, text=True) as ours:
        assert ours.stdin and ours.stdout
        for work, peer in theirs.items():
            turns = []
            for _ in range(2 + TURNS):
                print(work, file=ours.stdin, flush=True)
                turns.append((float(ours.stdout.readline()), peer()))
            del turns[:2]  # They fill both sides' pools.
            low, ratio, high = quantiles(their / our for our, their in turns)
            times = " | ".join(f"{1000 * median(side):.2f} ms" for side in zip(*turns))
            print(f"| {work} | {times} | {ratio:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
