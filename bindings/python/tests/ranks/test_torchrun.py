"""Jobs under torchrun. `checks/python/run --ranks` gives them a network of their own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorhold as th

HUNG_AFTER = 300


def python(ranks, *arguments):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--master-addr",
        "127.0.0.1",
    ]
    command = [sys.executable, *torchrun * (ranks > 1), *arguments]
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=HUNG_AFTER, check=False
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_the_example_learns_the_rows_of_one_process(example, ratings, tmp_path, optimizer):
    exports = []
    for ranks in [1, 2]:
        flags = ["--epochs", 3, "--batch", 200, "--optimizer", optimizer]
        job = python(ranks, example, ratings, *flags, "--checkpoint", tmp_path / str(ranks))
        assert job.returncode == 0 and job.stdout.count("epoch 3") == 1, job
        store = th.StoreFollower(tmp_path / str(ranks))
        exports.append([store.snapshot().export(store.table(name)) for name in ["users", "movies"]])
    for alone, shared in zip(*exports, strict=True):
        np.testing.assert_equal(shared[0], alone[0])
        np.testing.assert_allclose(shared[1], alone[1], atol=1e-5, rtol=0)


def test_three_ranks_share_bits_and_faults_and_end_when_one_is_killed(tmp_path):
    job = python(3, Path(__file__).with_name("job.py"), tmp_path)
    assert job.stdout.count("passed") == 3 and job.returncode != 0, job.stderr
    assert "stepped without rank 1" not in job.stdout


def test_a_converted_model_trains_inside_distributed_data_parallel():
    job = python(2, Path(__file__).with_name("converted.py"))
    assert job.stdout.count("passed") == 2 and job.returncode == 0, job.stderr
