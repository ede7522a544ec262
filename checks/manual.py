#!/usr/bin/env python3
"""Checks the manual's links, and runs its shell blocks. Its Rust blocks are doctests.

With no argument it takes every page but those whose feature has a script of its own, which names
its page. A command that is also a step of .ci/run is not run again. --links runs no block.
--python PYTHON runs the Python blocks instead, each page's as one program, in an empty folder.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OF_FEATURES = {"docs/serve/candle.md", "docs/serve/cuda.md"}
KINDS = {"rust", "compile_fail", "python", "sh", "text"}
# The files that make pages into doctests.
INCLUDERS = ("src/lib.rs", "examples/hot_swap/src/lib.rs", "checks/user_loom/src/lib.rs")


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def problems(name: str) -> list[str]:
    """A page's broken links, and its blocks that nothing would run."""
    page, found = ROOT / name, []
    text = page.read_text()
    prose = re.sub(r"(?ms)^```.*?^```", "", text)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            found.append(f"{name}: nothing is at {path}#{anchor}")
    kinds = {fence.split(",")[0] for fence in re.findall(r"^```(.*)", text, re.MULTILINE)[::2]}
    if "rust" in kinds and not any(name in (ROOT / file).read_text() for file in INCLUDERS):
        found.append(f"{name}: it is not a doctest")
    found += [f"{name}: nothing runs a `{kind}` block" for kind in kinds - KINDS]
    return found


def run_python(python: str, pages: list[str]) -> None:
    """A page's later blocks may use the names of its earlier ones."""
    for name in pages:
        if blocks := re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / name).read_text()):
            print(f"-- {name}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run([python, "-c", "".join(blocks)], cwd=folder, check=True)


def main() -> None:
    """Check all pages, and run the blocks of those asked for."""
    listed = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True).split()
    if found := [problem for name in listed for problem in problems(name)]:
        sys.exit("\n".join(found))
    if sys.argv[1:] == ["--links"]:
        return print(f"{len(listed)} pages, and no broken link")
    if sys.argv[1:2] == ["--python"]:
        return run_python(sys.argv[2], listed)
    steps = re.findall(r"^step (.*)", (ROOT / ".ci/run").read_text(), re.MULTILINE)
    for name in sys.argv[1:] or sorted(set(listed) - OF_FEATURES):
        for block in re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / name).read_text()):
            lines = [line for line in block.splitlines() if line.split("#")[0].strip() not in steps]
            print(f"-- {name}", flush=True)
            subprocess.run(["bash", "-exc", "\n".join(lines)], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
