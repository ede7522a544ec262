#!/usr/bin/env python3
"""Tests each component against a sample of its mutants, and fails unless 90% die in every one.

mutants.toml lists the components, their samples and tests, and the mutants that are excluded.
A mutant dies if a test fails, crashes or hangs. The score leaves out the excluded mutants and those
that do not compile. Each mutant's verdict goes to target/mutants/COMPONENT.tsv.

cargo-mutants lists the mutants, but would build the crate again for each. Here they are compiled
together, as copies of their functions' bodies, and an environment variable chooses one.
"""

import argparse
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "target" / "mutants"
COPY = OUT / "crate"
LOG = OUT / "last.log"
DATA = tomllib.loads((ROOT / "checks" / "mutants.toml").read_text())
VERDICTS = ["killed", "excluded", "survived"]
SWITCH = """
static MUTANT: std::sync::LazyLock<usize> =
    std::sync::LazyLock::new(|| std::env::var("MUTANT").unwrap().parse().unwrap());
"""
UNMUTATED = 0
EMPTIED = "unreachable!()"

# A program and its arguments.
Command = list[str]


@dataclass(frozen=True)
class Mutant:
    number: int
    name: str
    file: str
    source: str
    replaced: slice
    replacement: str
    # Its function's body, or None if it needs a build of its own. The copies of a body could not
    # return one `impl Trait`, and a constant cannot read the environment.
    body: slice | None

    @property
    def path(self) -> Path:
        """The file with its version of the body, which the compiler's errors then name."""
        return COPY / f"mutant-{self.number}.rs"

    def applied_to(self, part: slice) -> str:
        before = self.source[part.start : self.replaced.start]
        return f"{before} {self.replacement} {self.source[self.replaced.stop : part.stop]}"

    def matches(self, entry: dict[str, str]) -> bool:
        start = self.source.rfind("\n", 0, self.replaced.start) + 1
        line = self.source[start:].partition("\n")[0]
        name = re.sub(r":\d+:\d+:", ":", self.name)
        return entry["mutant"] in name and entry.get("code", "") in line


def located(source: str, span: dict[str, dict[str, int]]) -> slice:
    lines = source.splitlines(keepends=True)
    ends = span["start"], span["end"]
    return slice(*(sum(map(len, lines[: end["line"] - 1])) + end["column"] - 1 for end in ends))


def mutants_of(component: dict[str, Any]) -> list[Mutant]:
    files = [f"--file=src/{module}.rs" for module in component["modules"]]
    command = ["cargo", "mutants", "--list", "--json", "--package=tensorhold", *files]
    # cargo-mutants does not recognise `cfg(all(test, ...))` as test code.
    listed = json.loads(subprocess.check_output([*command, "--exclude-re= tests::"], cwd=ROOT))
    for module in component["modules"]:
        if not any(Path(m["file"]).match(f"src/{module}.rs") for m in listed):
            sys.exit(f"mutants.toml names a module that has no mutant: {module}")
    # A mutant that replaces a whole body says where that body is.
    bodies = {str((m["file"], m["function"])): m["span"] for m in listed if m["genre"] == "FnValue"}
    mutants = []
    for number, m in enumerate(listed, UNMUTATED + 1):
        source = (ROOT / m["file"]).read_text()
        body = None
        if span := bodies.get(str((m["file"], m["function"]))):
            body = located(source, span)
            signature = source[located(source, m["function"]["span"]).start : body.start]
            if "impl " in m["function"]["return_type"] or "const fn " in signature:
                body = None
        replaced = located(source, m["span"])
        mutants.append(
            Mutant(number, m["name"], m["file"], source, replaced, m["replacement"], body)
        )
    return mutants


def sample_of(mutants: list[Mutant], every: int, shift: int) -> Iterator[Mutant]:
    """One in `every` through each file, so that an edit moves only that file's sample."""
    for file in sorted({mutant.file for mutant in mutants}):
        first = (zlib.crc32(file.encode()) + shift) % every
        yield from [mutant for mutant in mutants if mutant.file == file][first::every]


def lay_out(mutants: list[Mutant]) -> None:
    """Copies src/ afresh, with a branch to each of `mutants` at the start of its function."""
    shutil.copytree(ROOT / "src", COPY / "src", copy_function=shutil.copy, dirs_exist_ok=True)
    arms: defaultdict[tuple[str, int], str] = defaultdict(str)
    for mutant in mutants:
        assert mutant.body
        mutant.path.write_text(f"{{ {mutant.applied_to(mutant.body)} }}")
        arm = f'{mutant.number} => return include!("{mutant.path}"),'
        arms[mutant.file, mutant.body.start] += arm
    for (file, start), cases in sorted(arms.items(), reverse=True):
        source = (COPY / file).read_text()
        branch = f"match *crate::MUTANT {{ {cases} _ => {{}} }} "
        (COPY / file).write_text(source[:start] + branch + source[start:])
    (COPY / "src/lib.rs").write_text((ROOT / "src/lib.rs").read_text() + SWITCH)


def build(suite: str) -> tuple[Command, list[str]]:
    """The command that runs `suite`, or else the compiler's errors."""
    target, *filters = suite.split()
    cargo = ["cargo", "test", "--locked", "--no-run", "--message-format=json", target]
    cargo += ["--package=tensorhold"] if target == "--lib" else []
    built = subprocess.run(cargo, cwd=COPY, capture_output=True, text=True, check=False)
    messages = [json.loads(line) for line in built.stdout.splitlines()]
    if built.returncode != 0:
        said = [message["message"] for message in messages if "message" in message]
        errors = [e["rendered"] for e in said if e["level"] == "error" and e["spans"]]
        return [], errors or sys.exit(built.stderr)
    program = next(message["executable"] for message in messages if message.get("executable"))
    return [program, "-Zunstable-options", "--fail-fast", "--test-threads=1", *filters], []


def build_together(suite: str) -> Command:
    """Builds `suite`, after emptying the file of each mutant that does not compile."""
    while True:
        command, errors = build(suite)
        if command:
            return command
        for error in errors:
            blamed = re.search(r"mutant-\d+\.rs", error) or sys.exit(error)
            (COPY / blamed[0]).write_text(EMPTIED)


def run(command: Command, number: int, patience: float) -> tuple[str | None, float]:
    """How `command` fails with that mutant switched on, if it does, and its longest silence."""
    # Stable Rust's test harness has --fail-fast only with RUSTC_BOOTSTRAP.
    variables = os.environ | {"MUTANT": str(number), "RUSTC_BOOTSTRAP": "1"}
    with LOG.open("w") as log:
        process = subprocess.Popen(
            command, cwd=COPY, env=variables, stdout=log, stderr=log, process_group=0
        )
    longest = 0.0
    try:
        while process.poll() is None and longest < patience:
            time.sleep(0.02)
            longest = max(longest, time.time() - LOG.stat().st_mtime)
    finally:
        if hangs := process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
    if process.wait() == 0:
        return None, longest
    tests = re.findall(r"^test (\S+) .*\.\.\. ", LOG.read_text(errors="replace"), re.MULTILINE)
    return f"{(tests or command)[-1]} {'hangs' if hangs else 'fails'}", longest


def trials(suite: str, mutants: list[Mutant]) -> Iterator[tuple[Mutant, str | None]]:
    """Each mutant, with how `suite` fails for it, None if it passes, or "unviable"."""
    command = build_together(suite)
    how, slowest = run(command, UNMUTATED, 600)
    if how:
        sys.exit(f"{how} even without a mutant; see {LOG}")
    patience = 3 + 5 * slowest
    print(f"{suite}: {len(mutants)} mutants; a test hangs after {patience:.0f} s", flush=True)
    for mutant in (mutant for mutant in mutants if mutant.body):
        emptied = mutant.path.read_text() == EMPTIED
        yield mutant, "unviable" if emptied else run(command, mutant.number, patience)[0]
    for mutant in (mutant for mutant in mutants if not mutant.body):
        together = (COPY / mutant.file).read_text()
        (COPY / mutant.file).write_text(mutant.applied_to(slice(0, None)))
        command, errors = build(suite)
        yield mutant, "unviable" if errors else run(command, UNMUTATED, patience)[0]
        (COPY / mutant.file).write_text(together)


def judge(sample: list[Mutant], suites: list[str], known: dict[str, list[str]]) -> None:
    """Adds to `known` a verdict and its grounds for each mutant that has none."""
    lay_out([mutant for mutant in sample if mutant.body and mutant.name not in known])
    for suite in suites:
        alive = [mutant for mutant in sample if mutant.name not in known]
        for mutant, how in trials(suite, alive) if alive else []:
            print(f"    {mutant.name}: {how or 'passes'}", flush=True)
            if how == "unviable":
                known[mutant.name] = [how, ""]
            elif how:
                known[mutant.name] = ["killed", how]
            elif reasons := [e["reason"] for e in DATA["excluded"] if mutant.matches(e)]:
                known[mutant.name] = ["excluded", reasons[0]]
    for mutant in sample:
        known.setdefault(mutant.name, ["survived", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("components", nargs="*", default=list(DATA["component"]))
    parser.add_argument("--shift", type=int, default=0, help="move the samples by so many mutants")
    parser.add_argument("--every", type=int, help="try one mutant in so many, in every component")
    parser.add_argument("--again", action="store_true", help="retry only the last run's survivors")
    arguments = parser.parse_args()

    os.environ.update(CARGO_TARGET_DIR=str(OUT / "build"), CARGO_PROFILE_DEV_DEBUG="0")
    os.environ.update(CARGO_INCREMENTAL="1", PROPTEST_MAX_SHRINK_ITERS="0", RUST_BACKTRACE="0")
    resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))  # Some allocate without end.
    if not shutil.which("cargo-mutants"):
        subprocess.run(["cargo", "install", "cargo-mutants", "--locked", "--debug"], check=True)
    mutants = {name: mutants_of(component) for name, component in DATA["component"].items()}
    for entry in DATA["excluded"]:
        if not any(mutant.matches(entry) for listed in mutants.values() for mutant in listed):
            sys.exit(f"mutants.toml has an exclusion that matches no mutant: {entry}")
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns("target", ".git", "corpus"))

    table, below = [["component", "sample", "viable", *VERDICTS, "score"]], []
    for name in arguments.components:
        component, record = DATA["component"][name], OUT / f"{name}.tsv"
        every = arguments.every or component["every"]
        sample = list(sample_of(mutants[name], every, arguments.shift))
        rows = (
            [row.split("\t") for row in record.read_text().splitlines()] if arguments.again else []
        )
        known = {row[0]: row[1:] for row in rows if row[1] not in ("survived", "excluded")}
        judge(sample, component["suites"], known)
        record.write_text("".join("\t".join([m.name, *known[m.name]]) + "\n" for m in sample))
        counted = Counter(known[mutant.name][0] for mutant in sample)
        counts = killed, _, survived = [counted[verdict] for verdict in VERDICTS]
        score = 100 * killed // max(killed + survived, 1)
        size = f"{len(sample)} of {len(mutants[name])}"
        table.append([name, size, *map(str, [sum(counts), *counts]), f"{score}%"])
        below += [name] * (score < 90)
    for row in table:
        print(*(cell.rjust(max(len(head), 10)) for cell, head in zip(row, table[0])), sep="  ")
    sys.exit(f"below 90%: {', '.join(below)}" if below else None)


if __name__ == "__main__":
    main()
