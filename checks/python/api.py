"""Lists the installed wheel's public API, in lines that stay when a name or an option is added.

It fails on a public class, function or property that has no docstring.
"""

import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import tensorhold
import tensorhold.torch


def parameters(path: str, function: Any) -> Iterator[str]:
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name in ("self", "cls") or each.name.startswith("_"):
            continue
        is_placed = each.kind == each.POSITIONAL_OR_KEYWORD
        place = f"at {position}" if is_placed else each.kind.description
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{path}({each.name}{default}), {place}"


def lines(path: str, item: Any) -> Iterator[str]:
    yield path
    is_code = callable(item) or isinstance(item, property)
    assert not is_code or inspect.getdoc(item), f"{path} has no docstring"
    if callable(item):
        yield from parameters(path, item)
    if inspect.isclass(item):
        ours = [base for base in item.__mro__ if base.__module__.startswith("tensorhold")]
        for name in {
            name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]
        }:
            if not name.startswith("_"):
                yield from lines(f"{path}.{name}", getattr(item, name, None))


def main() -> None:
    for module in [tensorhold, tensorhold.torch]:
        for name in module.__all__:
            print(*lines(f"{module.__name__}.{name}", getattr(module, name)), sep="\n")
    example = [sys.executable, "bindings/python/examples/two_towers.py", "--help"]
    for flag in re.findall(r"\[(--[a-z-]+)", subprocess.check_output(example, text=True)):
        print("flag two_towers", flag)


if __name__ == "__main__":
    main()
