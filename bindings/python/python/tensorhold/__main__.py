"""Inspects, verifies or exports from a folder of saves. No command changes the folder."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensorhold import EmbeddingStore, SaveInfo, StoreFolder, StoreFollower, TableConfig, TableInfo

_DTYPES = ["float32", "float16", "bfloat16", "int8", "int4"]


def _text(value: object) -> str:
    """Escapes the characters that a terminal would act on or hide.

    The table names and metadata in a folder are untrusted input.
    """
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def _size(count: float) -> str:
    """Formats a number of bytes in decimal units, such as "1.5 MB"."""
    power = min(4, (len(f"{count:.0f}") - 1) // 3)
    return f"{count / 1000**power:.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _columns(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [heading, *([_text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _weight_bytes(table: TableInfo) -> int:
    return table.rows * table.config.dim * (4 if table.config.dtype == "float32" else 2)


def _limits(config: TableConfig) -> str:
    """Lists the settings that differ from the defaults and have no column of their own."""
    plain = EmbeddingStore().add_table("plain", 1).config
    names = [name for name in vars(config) if name not in ("dim", "dtype", "optimizer")]
    return ", ".join(
        f"{name}={vars(config)[name]!r}"
        for name in names
        if vars(config)[name] != vars(plain)[name]
    )


def _as_json(save: SaveInfo) -> dict[str, Any]:
    described = asdict(save)
    for table, info in zip(described["tables"], save.tables, strict=True):
        table["weight_bytes"] = _weight_bytes(info)
        for name in ("init", "optimizer"):
            table["config"][name]["kind"] = type(getattr(info.config, name)).__name__
    return described


def inspect(options: argparse.Namespace) -> int:
    """Shows a folder's saves, and the tables and metadata of the newest."""
    saves = StoreFolder(options.folder).saves()
    if options.json:
        print(json.dumps({"saves": [_as_json(save) for save in saves]}, indent=2))
        return 0
    if not saves:
        raise ValueError(f"`{options.folder}` has no save")
    rows = [
        (
            save.step,
            "full" if save.is_full else "delta",
            _size(save.bytes),
            "none" if save.dense_bytes is None else _size(save.dense_bytes),
            f"{sum(table.rows for table in save.tables):,}",
        )
        for save in saves
    ]
    _columns(["step", "kind", "size", "dense weights", "rows"], rows)
    print(f"\nTables at step {saves[-1].step}")
    tables = [
        (
            table.name,
            f"{table.rows:,}",
            f"{table.waiting:,}",
            table.config.dim,
            table.config.dtype,
            _size(_weight_bytes(table)),
            f"{table.learning_rate:g}",
            table.config.optimizer,
            _limits(table.config),
        )
        for table in saves[-1].tables
    ]
    _columns(
        [
            "name",
            "rows",
            "waiting",
            "width",
            "dtype",
            "weights",
            "rate",
            "optimizer",
            "other settings",
        ],
        tables,
    )
    if saves[-1].metadata:
        print("\nMetadata")
        _columns(["key", "value"], [*saves[-1].metadata.items()])
    return 0


def _draw_bar(done: int, total: int) -> None:
    bar = "#" * (30 * done // max(total, 1))
    line = f"[{bar:30}] {_size(done)} of {_size(total)}" if done < total else ""
    print(f"\r{line:60}\r", end="", file=sys.stderr, flush=True)


def verify(options: argparse.Namespace) -> int:
    """Checks every file, and names the newest step that can be restored.

    Exits with status 1 if any file is damaged or missing, or if no step can be restored.
    """
    report = StoreFolder(options.folder).verify(_draw_bar if sys.stderr.isatty() else None)
    for message in report.damaged:
        print(_text(message))
    print(
        f"{_size(report.bytes)} of files are sound. Damaged or missing files: {len(report.damaged)}."
    )
    print(
        f"The newest sound step is {report.sound_steps[-1]}."
        if report.sound_steps
        else "No step is sound."
    )
    return 1 if report.damaged or not report.sound_steps else 0


def export(options: argparse.Namespace) -> int:
    """Writes one table as a safetensors file, with the tensors `ids` and `weights`."""
    source = (
        StoreFollower(options.folder)
        if options.step is None
        else EmbeddingStore.restore(options.folder, options.step)
    )
    snapshot = source.snapshot()
    if options.table not in snapshot.table_names():
        raise ValueError(f"there is no table `{options.table}` among {snapshot.table_names()}")
    table = source.table(options.table)
    snapshot.export_to(table, options.file, dtype=options.dtype)
    print(f"Wrote {snapshot.len(table):,} rows of step {snapshot.step} to {_text(options.file)}.")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tensorhold", description=__doc__)
    commands, parsers = parser.add_subparsers(required=True, metavar="COMMAND"), {}
    for run in (inspect, verify, export):
        parsers[run] = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        parsers[run].add_argument(
            "folder", type=Path, help="a folder that a store has been saved to"
        )
        parsers[run].set_defaults(run=run)
    parsers[inspect].add_argument(
        "--json", action="store_true", help="print all saves in full, as JSON"
    )
    parsers[export].add_argument("table", help="the table's name")
    parsers[export].add_argument(
        "file", type=Path, help="the file to write, ending in .safetensors"
    )
    parsers[export].add_argument(
        "--dtype", choices=_DTYPES, default="float32", help="by default float32"
    )
    parsers[export].add_argument("--step", type=int, help="by default the newest")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if not options.folder.is_dir():
            raise ValueError(f"there is no folder `{options.folder}`")
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError, MemoryError) as error:
        print(f"error: {_text(error)}", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main())
