"""Trains the same table with the store and with PyTorch or FBGEMM, and compares every output.

The loss is half the squared distance from each bag to a target, so a difference in one step's rows
feeds the next step's gradients. The store has raw ids and three writers, and the peer dense rows.
Weight decay is left out: PyTorch refuses it for sparse gradients, and FBGEMM ignores it on the CPU.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))
from torch_peers import rowwise_adagrad_bags, torch  # type: ignore[import-not-found, unused-ignore]

import numpy as np  # type: ignore[import-not-found, unused-ignore] # isort: skip

STEPS, ROWS, BAGS, TOLERANCE = 100, 300, 24, 1e-5
Arrays = dict[str, Any]

TORCH: dict[str, tuple[Any, dict[str, Any]]] = {
    "sgd": (torch.optim.SGD, {}),
    "adagrad": (torch.optim.Adagrad, {}),
    "adagrad-accumulator": (torch.optim.Adagrad, {"initial_accumulator_value": 0.1, "eps": 1e-3}),
    "adam": (torch.optim.SparseAdam, {}),
    "adam-betas": (torch.optim.SparseAdam, {"betas": (0.5, 0.9), "eps": 1e-3}),
}


def workload(dim: int, pooling: str) -> Arrays:
    """Skewed rows, so that they repeat within a bag and between writers, and some empty bags."""
    random = np.random.default_rng(dim)
    ids = BAGS if pooling == "none" else 3 * BAGS
    offsets = np.tile(np.arange(BAGS + 1), (STEPS, 1))
    if pooling != "none":
        offsets = np.sort(random.integers(0, ids + 1, (STEPS, BAGS + 1)))
        offsets[:, 0], offsets[:, -1] = 0, ids
    return {
        "names": random.integers(0, 2**64, ROWS, dtype=np.uint64),
        "initial": random.uniform(-0.5, 0.5, (ROWS, dim)).astype(np.float32),
        "rows": (ROWS * random.random((STEPS, ids)) ** 3).astype(np.uint64),
        "offsets": offsets.astype(np.uint64),
        "weights": random.uniform(-1, 1, (STEPS, ids)).astype(np.float32),
        "targets": random.normal(0, 1, (STEPS, BAGS, dim)).astype(np.float32),
        "rates": np.linspace(0.02, 0.005, STEPS, dtype=np.float32),
    }


def peer(optimizer: str, pooling: str, work: Arrays) -> Arrays:
    tensors = {name: torch.tensor(array) for name, array in work.items()}
    initial, stepper = tensors["initial"], None
    if optimizer in TORCH:
        mode = "mean" if pooling == "mean" else "sum"
        table = torch.nn.EmbeddingBag.from_pretrained(
            initial, freeze=False, mode=mode, sparse=True, include_last_offset=True
        )
        make, settings = TORCH[optimizer]
        stepper, rows = make(table.parameters(), **settings), table.weight
    else:
        table = rowwise_adagrad_bags([ROWS], initial.shape[1], 0.0, mean=pooling == "mean")
        rows = table.split_embedding_weights()[0].copy_(initial)

    outputs = []
    for step, rate in enumerate(work["rates"].tolist()):
        if stepper is None:
            table.set_learning_rate(rate)
        weights = tensors["weights"][step] if pooling == "weighted" else None
        output = table(tensors["rows"][step].long(), tensors["offsets"][step].long(), weights)
        ((output - tensors["targets"][step]) ** 2 / 2).sum().backward()
        if stepper is not None:
            stepper.param_groups[0]["lr"] = rate
            stepper.step()
            stepper.zero_grad()
        outputs.append(output.detach())
    return {"outputs": torch.stack(outputs).numpy(), "rows": rows.detach().numpy()}


def main() -> None:
    torch.sparse.check_sparse_tensor_invariants.enable()
    failed = False
    for optimizer in [*TORCH, "rowwise"]:
        differences = []
        for pooling, dim in itertools.product(["none", "sum", "mean", "weighted"], [20, 64]):
            work = workload(dim, pooling)
            with tempfile.TemporaryDirectory() as folder:
                given, results = Path(folder, "given.npz"), Path(folder, "results.npz")
                np.savez(given, **work)
                subprocess.run([sys.argv[1], optimizer, pooling, given, results], check=True)
                ours, theirs = dict(np.load(results)), peer(optimizer, pooling, work)
            assert np.abs(theirs["rows"] - work["initial"]).max() > 0.05, "the peer learnt nothing"
            differences += [np.abs(ours[name] - theirs[name]).max() for name in theirs]
        worst = np.max(differences)
        failed |= not worst <= TOLERANCE
        print(f"{optimizer} against {'PyTorch' if optimizer in TORCH else 'FBGEMM'}: {worst:.1e}")
    if failed:
        sys.exit(f"a difference is above {TOLERANCE}")


if __name__ == "__main__":
    main()
