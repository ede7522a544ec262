#!/usr/bin/env python3
"""Fail a save, and kill one, at each of its system calls in turn. It needs Linux and strace.

A failure must leave the folder as it was, and a kill must leave a whole checkpoint and only
litter that the next save clears. The trace also shows that syncs and renames are in the order
that survives a power cut.

    disk-faults.py CONVERT
"""

import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

CALLS = "openat,write,lseek,fsync,fdatasync,rename,renameat,renameat2,unlink,unlinkat,flock,fchmod"
TARGETS = {
    "model.safetensors": [],
    "model.safetensors.index.json": ["--shard-bytes", "20000"],
    "model.npz": ["--compress"],
}
Files = dict[str, bytes]


def write_model(path: Path, value: int) -> Path:
    """Three tensors, each too long for a writer's buffer."""
    size = 20000
    entry = '"w{0}":{{"dtype":"U8","shape":[{3}],"data_offsets":[{1},{2}]}}'
    entries = ",".join(entry.format(n, size * n, size * (n + 1), size) for n in range(3))
    header = f"{{{entries}}}".encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes([value]) * (3 * size))
    return path


@dataclass
class Bench:
    """A folder in which one target is saved again and again."""

    convert: str
    folder: Path
    target: str

    def save(self, source: Path, *tracing: str) -> subprocess.CompletedProcess[str]:
        trace = (
            ["strace", "-y", "-o", str(self.folder.parent / "trace"), *tracing] if tracing else []
        )
        command = [self.convert, str(source), str(self.folder / self.target), *TARGETS[self.target]]
        return subprocess.run([*trace, *command], capture_output=True, text=True, check=False)

    def files(self) -> Files:
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}

    def reset(self, files: Files) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        for name, contents in files.items():
            (self.folder / name).write_bytes(contents)

    def saved(self, source: Path) -> Files:
        self.reset({})
        self.save(source).check_returncode()
        return self.files()


def without_id(files: Files) -> Files:
    """A save that cannot list the folder assumes a rival, and adds an id to its shards' names."""
    found = re.search(r"-[0-9a-f]{16}(-[0-9a-f]{16})\.safetensors", " ".join(files))
    added = found[1] if found else ""
    return {
        name.replace(added, ""): contents.replace(added.encode(), b"")
        for name, contents in files.items()
    }


def check_order(calls: list[str], target: str) -> None:
    """Spell the calls as letters: write, file sync, rename, commit, folder sync, old shard gone."""
    letters = {
        r"write\(": "w",
        r"fsync\(.*\.draft>": "f",
        rf'rename.*/{re.escape(target)}"': "C",
        r"rename": "r",
        r"fsync\(": "D",
        r'unlink.*\.safetensors"': "u",
    }
    found = ((letter for start, letter in letters.items() if re.match(start, c)) for c in calls)
    order = "".join(next(matches, "") for matches in found)
    expected = "(w+fr){3}Dw+fCDDu{3}" if target.endswith(".json") else "w+fCD"
    assert re.fullmatch(expected, order), f"{target}: the order was {order}"


def sweep(bench: Bench, old_source: Path, new_source: Path) -> int:
    new, old = bench.saved(new_source), bench.saved(old_source)
    bench.save(new_source, "-e", f"trace={CALLS}").check_returncode()
    lines = (bench.folder.parent / "trace").read_text().splitlines()
    ours = [line for line in lines if str(bench.folder) in line]
    check_order(ours, bench.target)

    seen: Counter[str] = Counter()
    for line in lines:
        call = line.partition("(")[0]
        seen[call] += 1
        for fault in ("error=ENOSPC", "signal=KILL") if line in ours else ():
            bench.reset(old)
            result = bench.save(new_source, "-e", f"inject={call}:{fault}:when={seen[call]}")
            files, case = bench.files(), f"{fault} at {line}: {result.stderr}"
            has_old = old.items() <= files.items()
            has_new = new.items() <= (without_id(files) if "O_DIRECTORY" in line else files).items()
            if fault == "signal=KILL":
                assert result.returncode != 0 and (has_old or has_new), case
            elif result.returncode == 0 or "the new checkpoint is in place" in result.stderr:
                assert has_new and not (call == "write" and result.returncode == 0), case
            else:
                assert files == old and "No space left" in result.stderr, case
                assert bench.target in result.stderr and "ZipWriter" not in result.stderr, case
            bench.save(old_source).check_returncode()
            assert bench.files() == old, f"litter stayed after {case}"
    return len(ours)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        old, new = write_model(scratch / "old", 1), write_model(scratch / "new", 2)
        for target in TARGETS:
            calls = sweep(Bench(sys.argv[1], scratch / "saves", target), old, new)
            print(f"{target}: survived a full disk and a kill at each of {calls} system calls")


if __name__ == "__main__":
    main()
