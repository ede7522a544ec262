"""Imports PyTorch so that FBGEMM runs at its best. Import this before torch."""

import ctypes
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# Huge pages for its tables, as ours have.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
# Unless PyTorch's own copy of cpuinfo is set up first, FBGEMM falls back to scalar code.
ctypes.CDLL(str(Path(sys.prefix) / "lib" / "libc10.so")).cpuinfo_initialize()

torch: Any = import_module("torch")


def rowwise_adagrad_bags(sizes: list[int], dim: int, rate: float, mean: bool = False) -> Any:
    """FBGEMM's tables of f32 rows on the CPU, one for each size, with exact row-wise Adagrad."""
    training = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    return training.SplitTableBatchedEmbeddingBagsCodegen(
        [
            (rows, dim, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
            for rows in sizes
        ],
        optimizer=training.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=rate,
        pooling_mode=training.PoolingMode.MEAN if mean else training.PoolingMode.SUM,
        bounds_check_mode=training.BoundsCheckMode.NONE,
    )
