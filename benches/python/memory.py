"""Measures the resident bytes for a row. It needs only NumPy, and runs on any release of the wheel."""

import argparse
import ctypes
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

th: Any = import_module("tensorhold")


def resident() -> int:
    """Without the free memory that the allocator keeps."""
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def bytes_for_a_row(rows: int, dim: int) -> float:
    """Of a table with row-wise Adagrad, after each of its rows has been trained twice."""
    th.set_num_threads(1)
    ids = np.random.default_rng(1).integers(2**63, size=rows).reshape(-1, 5000)
    gradients = np.ones((5000, dim), np.float32)
    before, store = resident(), th.EmbeddingStore(1)
    table = store.add_table("items", dim, optimizer=th.RowwiseAdagrad(0.01))
    for batch in [*ids, *ids]:
        with store.writer(0) as writer:
            writer.push(table, batch, gradients)
        store.step()
    assert store.snapshot().len(table) == rows
    return (resident() - before) / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    # An index is fuller at some sizes than at others.
    sizes = [20_000] if parser.parse_args().quick else [1_000_000, 1_500_000, 3_000_000]
    print("\nResident bytes for a row. FBGEMM keeps only its weights and one sum.\n")
    print("| Width | Rows | Ours | Weights and sum | Times as many |\n|--:|--:|--:|--:|--:|")
    # Each table has a new process, so that none reuses another's memory.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        for dim in [16, 64]:
            for rows in sizes:
                ours, least = processes.submit(bytes_for_a_row, rows, dim).result(), 4 * dim + 4
                print(
                    f"| {dim} | {rows:,} | {ours:.1f} | {least} | {ours / least:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
