"""Runs the Python example on the given MovieLens file: its error, and its rows on 1 and 2 ranks."""

import re
import subprocess
import sys
import tempfile

import numpy as np

import tensorhold as th

EXAMPLE = ["bindings/python/examples/two_towers.py", sys.argv[1]]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
# Surprise's SVD, over five folds.
BASELINE = 0.934


def run(*arguments: str) -> tuple[float, np.typing.NDArray[np.float32]]:
    """The last held-out error, and all rows."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *arguments, "--checkpoint", folder]
        errors = re.findall(r"error (\S+)", subprocess.check_output(command, text=True))
        saved = th.StoreFollower(folder)
    rows = [saved.snapshot().export(saved.table(name))[1] for name in ["users", "movies"]]
    return float(errors[-1]), np.concatenate(rows)


def main() -> None:
    for optimizer in ["adagrad", "sgd"]:
        command = [*EXAMPLE, "--optimizer", optimizer]
        (error, alone), (_, shared) = run(*command), run(*TORCHRUN, *command)
        gap = np.abs(alone - shared).max()
        print(f"{optimizer}: error {error}; the rows on 2 ranks differ by at most {gap:.1e}")
        assert gap <= 1e-5 and (error <= BASELINE or optimizer == "sgd")


if __name__ == "__main__":
    main()
