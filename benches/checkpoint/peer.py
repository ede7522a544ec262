"""Python's side of `measure.py`. It does and prints what `ours.rs` does.

peer.py BACKEND FROM TO
"""

import importlib
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# It is not installed where types are checked.
safetensors: Any = importlib.import_module("safetensors.numpy")


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


@contextmanager
def measure() -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = peak_bytes(), time.perf_counter()
    yield
    print(time.perf_counter() - start, max(0, peak_bytes() - before))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def main() -> None:
    backend, source, target = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    with measure():
        arrays = safetensors.load_file(source, backend=backend)
    with measure():
        draft = target.with_suffix(".draft")
        safetensors.save_file(arrays, draft)
        sync(draft)
        draft.replace(target)
        sync(target.parent)


if __name__ == "__main__":
    main()
