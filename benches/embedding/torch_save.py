"""PyTorch's side of saves.rs. It prints the nanoseconds of a synced torch.save, and of torch.load.

torch_save.py ROWS DIM FOLDER
"""

import importlib
import os
import sys
import time
from pathlib import Path
from typing import Any

# It is not installed where types are checked.
torch: Any = importlib.import_module("torch")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def main() -> None:
    rows, dim, path = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]) / "table.pt"
    arrays = {
        "ids": torch.arange(rows),
        "steps": torch.arange(rows),
        "weights": torch.empty(rows, dim).copy_(torch.rand(dim)),
        "state": torch.rand(rows, 1),
    }
    start = time.perf_counter_ns()
    torch.save(arrays, path)
    sync(path)
    sync(path.parent)
    saved = time.perf_counter_ns()
    loaded = torch.load(path)
    print(saved - start, time.perf_counter_ns() - saved)
    assert loaded["weights"].shape == (rows, dim)


if __name__ == "__main__":
    main()
