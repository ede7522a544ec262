#!/usr/bin/env python3
"""Plants faults in a copy of the crate, one at a time, and requires a loom model to fail for each.

There are two kinds: each ordering stronger than Relaxed, weakened in turn, and the protocol faults
in faults.toml. An ordering may escape only if a comment `// UNMODELLED: reason` stands in the
comment above it, or `// UNMODELLED as Acquire: reason` for that weakening alone.
The models with no bound are tried first. Only a fault whose entry says why, under `bounded`, may
need one that has a bound.
Arguments keep only the faults whose names contain one of them. --list plants nothing: it names the
faults, and fails if one no longer fits the source.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
COPY = ROOT / "target" / "planted"
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text() for path in sorted(ROOT.glob("src/**/*.rs"))
}

WEAKER = {
    "Acquire": ["Relaxed"],
    "Release": ["Relaxed"],
    "AcqRel": ["Acquire", "Release"],
    "SeqCst": ["Relaxed"],
}


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    faulty_source: str
    # Filters on the models' names, tried in order.
    models: list[str]
    excuse: str | None = None
    # Why no model without a bound catches it.
    bounded: str | None = None


def excuse_above(source: str, position: int, weaker: str) -> str | None:
    """The reason in the comment directly above the line at `position`, if it gives one."""
    comment: list[str] = []
    for line in reversed(source[:position].splitlines()[:-1]):
        if not line.strip().startswith("//"):
            break
        comment.insert(0, line.strip().removeprefix("//").strip())
    excuse = re.search(rf"UNMODELLED(?: as {weaker})?: (.*)", " ".join(comment))
    return excuse[1] if excuse else None


def file_with(text: str) -> str:
    """The one file that has `text`. Faults name no file, so that they survive a move."""
    files = [file for file, source in SOURCES.items() for _ in range(source.count(text))]
    if len(files) != 1:
        sys.exit(f"src/ must have this exactly once, and has it {len(files)} times: {text}")
    return files[0]


def weakened_orderings(by_struct: dict[str, list[str]]) -> Iterator[Fault]:
    models = {file_with(f"struct {struct}"): filters for struct, filters in by_struct.items()}
    for file, source in SOURCES.items():
        if file.startswith(("src/sync/model/", "src/sync/user_model.rs")):
            continue
        for found in re.finditer(rf"(?<=Ordering::)({'|'.join(WEAKER)})\b", source):
            before, after = source[: found.start()], source[found.end() :]
            line = before.count("\n") + 1
            for weaker in WEAKER[found[0]]:
                yield Fault(
                    f"{file}:{line} {found[0]} to {weaker}",
                    file,
                    before + weaker + after,
                    models.get(file, []),
                    excuse_above(source, found.start(), weaker),
                )


def all_faults() -> list[Fault]:
    listed = tomllib.loads((HERE / "faults.toml").read_text())
    faults = list(weakened_orderings(listed["orderings"]))
    for fault in listed["fault"]:
        file = file_with(fault["right"])
        faulty = SOURCES[file].replace(fault["right"], fault["wrong"])
        faults.append(
            Fault(fault["name"], file, faulty, fault["models"], None, fault.get("bounded"))
        )
    return faults


def copy_crate() -> None:
    """Lays the sources afresh, and keeps what was built from the dependencies."""
    shutil.rmtree(COPY / "crate", ignore_errors=True)
    ignored = shutil.ignore_patterns("target", ".git", "corpus")
    shutil.copytree(ROOT, COPY / "crate", ignore=ignored, copy_function=shutil.copy)


def build() -> Path:
    """Builds the models. A fault that does not compile proves nothing, so that ends the run."""
    settings = {
        "RUSTFLAGS": "--cfg tensorhold_model --cfg crossbeam_loom",
        # With these, a fault compiles again only the modules that it changes.
        "CARGO_INCREMENTAL": "1",
        "CARGO_PROFILE_DEV_LTO": "off",
        "CARGO_PROFILE_DEV_CODEGEN_UNITS": "4096",
    }
    built = subprocess.run(
        ["cargo", "test", "-q", "--locked", "--no-run", "--test=models", "--message-format=json"],
        cwd=COPY / "crate" / "loom_tests",
        env=os.environ | settings | {"CARGO_TARGET_DIR": str(COPY / "build")},
        capture_output=True,
        text=True,
        check=False,
    )
    messages = [json.loads(line) for line in built.stdout.splitlines()]
    if built.returncode != 0:
        rendered = [message["message"]["rendered"] for message in messages if "message" in message]
        sys.exit("".join(rendered) + built.stderr)
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def first_failure(binary: Path, arguments: list[str]) -> str | None:
    """The name of the first model that fails, by its own checks or by crashing."""
    command = [str(binary), "--fail-fast", "--jobs", "1", *arguments]
    models = subprocess.check_output([*command, "--list"], text=True).split()
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    passed = re.findall(r"^ok (\S+):", ran.stdout, re.MULTILINE)
    return next((model for model in models if model not in passed), None)


def judge(fault: Fault, faulty: Path, sound: Path) -> tuple[str, str]:
    """A verdict, in capitals if it fails the check, and the model or the excuse behind it."""
    tiers = [
        ("unbounded", ["--full", "--unbounded"]),
        ("bounded" if fault.bounded else "BOUNDED", []),
    ]
    for verdict, options in tiers:
        if catcher := first_failure(faulty, options + fault.models):
            if first_failure(sound, [*options, catcher]):
                sys.exit(f"{catcher} fails even without a fault")
            return verdict, catcher
    return ("excused", fault.excuse) if fault.excuse else ("ESCAPED", "no model fails")


def main() -> None:
    if sys.argv[1:] == ["--list"]:
        return print(*(f"{fault.name} ({fault.file})" for fault in all_faults()), sep="\n")
    wanted = sys.argv[1:] or [""]
    faults = [fault for fault in all_faults() if any(word in fault.name for word in wanted)]
    if not faults:
        sys.exit(f"no fault's name contains any of {wanted}")
    copy_crate()
    sound = shutil.copy(build(), COPY / "sound")

    verdicts: Counter[str] = Counter()
    for fault in faults:
        path = COPY / "crate" / fault.file
        source = path.read_text()
        path.write_text(fault.faulty_source)
        faulty = build()
        path.write_text(source)
        verdict, reason = judge(fault, faulty, Path(sound))
        verdicts[verdict] += 1
        print(f"{verdict:9} {fault.name}: {reason}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    sys.exit(any(verdict.isupper() for verdict in verdicts))


if __name__ == "__main__":
    main()
