#!/usr/bin/env python3
"""Fail a store's save, and kill one, at each of its system calls in turn. It needs Linux and strace.

Either must leave the earlier save or the new one, and only litter that the next save clears. The
trace also shows that syncs are in the order that survives a power cut. It runs on the plain disk,
and under the rules of a mounted bucket.

    store-disk-faults.py STORE_CRASHES
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

CALLS = "openat,write,fsync,close,linkat,rename,renameat,unlink,unlinkat,getdents64"
FIXTURE = Path(__file__).resolve().parents[1] / "tests/store_folder/fixtures/1"


def run(mode: str, folder: Path, *tracing: str) -> subprocess.CompletedProcess[str]:
    trace = ["strace", "-y", "-o", str(folder.parent / "trace"), *tracing] if tracing else []
    command = [*trace, sys.argv[1], mode, str(folder)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def state(folder: Path) -> str:
    """The step and the digest that the folder restores to, once all its files are verified."""
    done = run("inspect", folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def litter(folder: Path) -> list[str]:
    """The files of saves that the newest manifest does not list."""
    listed = json.dumps(json.loads(max(folder.glob("manifest-*")).read_text()))
    return [file.name for file in folder.glob("0*") if file.name not in listed]


def check_order(calls: list[str], old_files: int) -> None:
    """Spell the calls as letters: a manifest's write, sync and removal, a file's, folder sync."""
    letters = {
        r"write\(.*/manifest-": "M",
        r"fsync\(.*/manifest-": "S",
        r"unlink.*/manifest-": "U",
        r"write\(": "w",
        r"fsync\(.*\.(json|safetensors)>": "f",
        r"fsync\(": "D",
        r"unlink": "u",
    }
    found = ((letter for start, letter in letters.items() if re.match(start, c)) for c in calls)
    order = "".join(next(matches, "") for matches in found)
    claim, rows, dense_and_tables, manifest = "DMSDU", "wfD", "wwffD", "MSD"
    expected = claim + rows + dense_and_tables + manifest + "u" * old_files + "U"
    assert order == expected, f"the order was {order}, and should be {expected}"


def sweep(folder: Path, start: Path, is_ordinary: bool) -> int:
    def reset() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(start, folder)

    reset()
    old = state(folder)
    run("save", folder, "-e", f"trace={CALLS}").check_returncode()
    new, lines = state(folder), (folder.parent / "trace").read_text().splitlines()
    ours = [line for line in lines if str(folder) in line]
    if is_ordinary:
        check_order(ours, len(list(start.glob("0*"))))

    seen: Counter[str] = Counter()
    for line in lines:
        call = line.partition("(")[0]
        seen[call] += 1
        # The standard library takes a failure to close a folder for a bug of its own.
        faults = ["signal=KILL"] + ["error=ENOSPC"] * (f"{folder}>" not in line or call != "close")
        for fault in faults if line in ours else ():
            reset()
            result = run("save", folder, "-e", f"inject={call}:{fault}:when={seen[call]}")
            case = f"{fault} at {line}: {result.stderr}"
            assert state(folder) in ([new] if result.returncode == 0 else [old, new]), case
            assert result.returncode == 0 or "KILL" in fault or "No space" in result.stderr, case
            run("save", folder).check_returncode()
            assert not litter(folder), f"litter stayed after {case}"
    return len(ours)


def main() -> None:
    with tempfile.TemporaryDirectory(dir="target") as name:
        scratch = Path(name).resolve()
        saved = shutil.copytree(FIXTURE, scratch / "saved")
        run("save", saved).check_returncode()
        for disk in "disk", "bucket":
            for what, start in [("a save", saved), ("the first save after version 1", FIXTURE)]:
                calls = sweep(scratch / disk, start, disk == "disk" and start == saved)
                print(f"{what} on a {disk} survived a failure and a kill at each of {calls} calls")


if __name__ == "__main__":
    main()
