"""Run the MPI tests and the examples under mpirun.

Usage, through `isolated`: jobs.py (sample | tests | word2vec | recommend | measure) PROGRAM [CORPUS]
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

# A job that takes this long has hung.
PATIENCE = 300
PROGRAM = sys.argv[2]
WORD2VEC = [PROGRAM, "--workers", "8", "--threads", "1"]
CHECKPOINT = Path("run.safetensors")
FOLDER = Path("store")


def mpirun(ranks: int, transport: str = "vader") -> list[str]:
    """The launcher's command, for shared memory or for TCP, on the loopback interface alone."""
    settings = {"plm": "isolated", "pml": "ob1", "btl": f"self,{transport}"}
    settings |= {"oob_tcp_if_include": "lo", "btl_tcp_if_include": "lo", "mpi_yield_when_idle": "1"}
    settings |= {"btl_vader_single_copy_mechanism": "none"}
    command = ["mpirun", "-H", "localhost:4", "--bind-to", "none"]
    command += [word for setting in settings.items() for word in ("--mca", *setting)]
    return [*command, "-np", str(ranks)]


def require(condition: bool, problem: str) -> None:
    """Stop unless `condition` holds."""
    if not condition:
        sys.exit(f"FAILED: {problem}")


@contextmanager
def started(command: list[str]) -> Iterator["subprocess.Popen[str]"]:
    """A running job. If it is left running, it gets the signal on which mpirun ends its ranks."""
    pipe, merged = subprocess.PIPE, subprocess.STDOUT
    with subprocess.Popen(command, stdout=pipe, stderr=merged, text=True) as job:
        try:
            yield job
        finally:
            job.terminate()


def run(command: list[str], succeeds: bool = True) -> str:
    """Everything that `command` prints."""
    with started(command) as job:
        printed = job.communicate(timeout=PATIENCE)[0]
    require((job.returncode == 0) == succeeds, f"{command} gave {job.returncode}: {printed}")
    return printed


def field(report: str, name: str) -> str:
    """The first word after `name`, which only one rank may have printed."""
    found = re.findall(rf"^{name}: (\S+)", report, re.MULTILINE)
    require(len(found) == 1, f"expected one `{name}` in: {report}")
    return str(found[0])


def rounds_saved() -> int:
    """How far the checkpoint has come."""
    if not CHECKPOINT.exists():
        return 0
    with CHECKPOINT.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return int(header["__metadata__"]["rounds_done"])


def steps_saved() -> int:
    """How far the store's folder has come."""
    steps = [int(file.name.partition("-")[0]) for file in FOLDER.glob("*-tables.json")]
    # The newest list of tables may be that of an unfinished save.
    return sorted([0, 0, *steps])[-2]


def stop_a_rank(
    command: list[str], rank: int, how: signal.Signals, saved: Callable[[], int] = rounds_saved
) -> str:
    """Start a job, signal one of its ranks once it has saved more, and await its end."""
    goal, deadline = saved() + 5, time.monotonic() + PATIENCE
    with started(command) as job:
        while saved() < goal:
            require(job.poll() is None and time.monotonic() < deadline, "the job saved too little")
            time.sleep(0.01)
        lists = Path(f"/proc/{job.pid}/task").glob("*/children")
        children = [child for path in lists for child in path.read_text().split()]
        mark = f"OMPI_COMM_WORLD_RANK={rank}\0".encode()
        [victim] = [pid for pid in children if mark in Path(f"/proc/{pid}/environ").read_bytes()]
        os.kill(int(victim), how)
        printed = job.communicate(timeout=PATIENCE)[0]
    require(job.returncode != 0, f"the job went on without rank {rank}: {printed}")
    print(f"{how.name} to rank {rank} ended the job, with {saved()} saved")
    return printed


def check_digests() -> None:
    """Any number of ranks gives the digest of one process, over either transport."""
    expected = field(run(WORD2VEC), "digest")
    for ranks, transport in [(1, "vader"), (2, "vader"), (3, "vader"), (4, "vader"), (3, "tcp")]:
        report = run(mpirun(ranks, transport) + WORD2VEC)
        require(field(report, "digest") == expected, f"{ranks} ranks did not give {expected}")
        require(("bytes sent" in report) == (ranks > 1), f"the ranks trained apart: {report}")
        print(f"{ranks} ranks over {transport}: {expected}")


def check_failures() -> None:
    """A failure on any rank ends the job with its cause."""
    second = [":", "-np", "1", *WORD2VEC]
    for flags, cause in [
        (["--rule", "sum", "--lr", "1"], "training diverged"),
        ([*second, "--seed", "2"], "rank 2 has --seed 2, and rank 0 has --seed 1"),
        ([*second, "--corpus", "missing.txt"], "missing.txt"),
    ]:
        printed = run(mpirun(2) + WORD2VEC + flags, succeeds=False)
        require(cause in printed, f"expected `{cause}` in: {printed}")
        print(f"refused: {cause}")


def check_resuming() -> None:
    """A job that loses a rank resumes on another number of ranks, and ends as if unbroken."""
    long = [*WORD2VEC, "--epochs", "40"]
    saving = [*long, "--checkpoint", str(CHECKPOINT), "--checkpoint-every", "0"]
    stop_a_rank(mpirun(3) + saving, 1, signal.SIGKILL)
    stop_a_rank(mpirun(4) + saving, 0, signal.SIGKILL)
    printed = stop_a_rank(mpirun(3) + saving, 2, signal.SIGTERM)
    require(f"saved after round {rounds_saved()} of" in printed, f"no last save: {printed}")
    saved, report = rounds_saved(), run(mpirun(2) + saving)
    require(field(report, "resumed after round") == str(saved), f"it did not resume: {report}")
    require(field(report, "digest") == field(run(long), "digest"), "the resumed digest differs")
    print("resumed on 2 ranks to the digest of an unbroken process")


def check_recommend() -> None:
    """A sharded store gives the digest of one process, also after losing ranks."""
    command = [PROGRAM, "--threads", "1", "--epochs", "100"]
    expected = field(run(command), "digest")
    for ranks, transport in [(1, "vader"), (2, "vader"), (3, "tcp"), (4, "vader")]:
        report = run(mpirun(ranks, transport) + command)
        require(field(report, "digest") == expected, f"{ranks} ranks did not give {expected}")
        require((f"ranks: {ranks}" in report) == (ranks > 1), f"the ranks trained apart: {report}")
        print(f"recommend on {ranks} ranks over {transport}: {expected}")
    printed = run([*mpirun(2), *command, ":", "-np", "1", *command, "--seed", "2"], succeeds=False)
    require("rank 2 has --seed 2" in printed, f"no cause in: {printed}")

    saving = [*command, "--checkpoint", str(FOLDER), "--checkpoint-every", "0"]
    stop_a_rank(mpirun(2) + saving, 1, signal.SIGKILL, steps_saved)
    stop_a_rank(mpirun(4) + saving, 0, signal.SIGKILL, steps_saved)
    printed = stop_a_rank(mpirun(3) + saving, 2, signal.SIGTERM, steps_saved)
    saved, report = steps_saved(), run(mpirun(2) + saving[:-2])
    require(f"stopped and saved at step {saved}\n" in printed, f"no last save: {printed}")
    require(f"resuming at step {saved}\n" in report, f"it did not resume: {report}")
    for printed in [report, run([*command, "--follow", str(FOLDER)])]:
        require(field(printed, "digest") == expected, f"another digest in: {printed}")
    print("stopped on 3 ranks and resumed on 2 to that digest, which a follower also has")


def measure() -> None:
    """Print medians of three turns."""
    command = [*WORD2VEC, "--corpus", sys.argv[3], "--epochs", "1", "--round-words", "36000"]
    jobs = [(1, "vader"), (2, "vader"), (2, "tcp"), (3, "tcp"), (4, "tcp")]
    turns = [{job: run(mpirun(*job) + command) for job in jobs} for _ in range(3)]
    print("| Ranks | Transport | Sent by rank 0 | A round | Range |\n|--:|---|--:|--:|--:|")
    for ranks, transport in jobs:
        reports = [turn[ranks, transport] for turn in turns]
        times = [
            1000 * float(field(r, "training seconds")) / int(field(r, "rounds")) for r in reports
        ]
        sent = int(field(reports[0], "bytes sent by rank 0 in a round")) if ranks > 1 else 0
        spread = f"{median(times):.0f} ms | {min(times):.0f} to {max(times):.0f}"
        print(f"| {ranks} | {transport} | {sent / 1e6:.1f} MB | {spread} |")


def check_tests() -> None:
    """Every rank comes to the end of tests/mpi.rs."""
    for ranks, transport in [(2, "vader"), (3, "tcp"), (4, "vader")]:
        passed = run([*mpirun(ranks, transport), PROGRAM]).count("passed")
        require(passed == ranks, f"{passed} of {ranks} ranks passed")
        print(f"the tests passed on {ranks} ranks over {transport}")


def main() -> None:
    """Run the job that the first argument names."""
    match sys.argv[1]:
        case "sample":
            run([*mpirun(3), PROGRAM])
        case "tests":
            check_tests()
        case "word2vec":
            check_digests()
            check_failures()
            check_resuming()
        case "recommend":
            check_recommend()
        case "measure":
            measure()
        case other:
            sys.exit(f"there is no job `{other}`")


if __name__ == "__main__":
    main()
