"""Draw the charts of docs/reference/performance.md from what `benches/run` measured."""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

# Imported by name, so that checking types needs no matplotlib.
pyplot: Any = importlib.import_module("matplotlib.pyplot")

COLOURS = ("#0072b2", "#e69f00", "#555555")
MARKERS = ("o", "s", "^")


def draw_shapes(tables: str) -> Any:
    """A bar for each shape and peer. It starts at equal speed, so a loss points to the left."""
    table = next(
        part for part in tables.split("\n\n") if "| FBGEMM |" in part and "PyTorch" in part
    )
    rows = [line.replace("`", "")[2:-2].split(" | ") for line in table.strip().splitlines()[2:]]
    peers = ((3, "FBGEMM, row-wise Adagrad"), (6, "torch.nn.EmbeddingBag, Adagrad"))
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.45 * len(rows)), layout="constrained")
    for side, (column, label) in enumerate(peers):
        ratios = [float(row[column].split()[0]) for row in rows]
        places, lengths = (
            [y + 0.38 * side - 0.19 for y in range(len(rows))],
            [x - 1 for x in ratios],
        )
        bars = axes.barh(places, lengths, 0.36, left=1, color=COLOURS[side], label=label)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_xscale("log", base=2)
    axes.set_xlabel("Their time for a step over ours, on one thread each: right of 1 we win")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def draw_ratios(table: str) -> Any:
    """One line for each work and peer, with the median and quartiles on 1 and 2 threads."""
    lines: dict[str, dict[str, list[float]]] = {}
    for line in table.strip().splitlines()[2:]:
        work, threads, peer, _, _, ratio, quartiles = line.replace("`", "")[2:-2].split(" | ")
        if threads in ("1", "2") and not work.startswith("Growth"):
            figures = [float(figure) for figure in (ratio, *quartiles.split(" to "))]
            lines.setdefault(f"{work}: {peer}", {})[threads] = figures

    figure, axes = pyplot.subplots(figsize=(9, 1 + 0.23 * len(lines)), layout="constrained")
    for side, (threads, label) in enumerate((("1", "1 thread"), ("2", "2 threads"))):
        points = [(y, *line[threads]) for y, line in enumerate(lines.values()) if threads in line]
        places, ratios, lows, highs = zip(*points)
        places = tuple(y + 0.3 * side - 0.15 for y in places)
        axes.hlines(places, lows, highs, color=COLOURS[side])
        axes.plot(ratios, places, MARKERS[side], color=COLOURS[side], markersize=4, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(lines)), list(lines), fontsize=8)
    axes.set(xscale="log", xlabel="Their time over ours: right of 1 we win", ylim=(len(lines), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="#e5e5e5")
    axes.legend()
    return figure


def draw_quality(measured: str) -> Any:
    """Each score against the time of a whole run, labelled with its epochs."""
    curves: dict[str, dict[str, dict[str, float]]] = json.loads(measured)
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for axes, score, title in zip(panels, ("wordsim", "simlex"), ("WordSim-353", "SimLex-999")):
        for (name, runs), colour, marker in zip(curves.items(), COLOURS, MARKERS):
            points = {n: (runs[n]["seconds"], runs[n][score]) for n in sorted(runs, key=int)}
            axes.plot(*zip(*points.values()), marker=marker, color=colour, label=name)
            for epochs, point in points.items():
                axes.annotate(epochs, point, (4, -10), textcoords="offset points", color=colour)
        axes.set(xlim=0, xlabel="Seconds of training; numbers are epochs", title=title)
        axes.margins(y=0.12)
        axes.grid(color="#e5e5e5")
    panels[0].set_ylabel("Spearman's correlation")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main() -> None:
    """Write each chart whose measurements are given."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the charts go")
    parser.add_argument("--shapes", type=Path, help="what `benches/python/run shapes` printed")
    parser.add_argument("--ratios", type=Path, help="what the `peers` benchmark printed")
    parser.add_argument("--quality", type=Path, help="the curves.json of `benches/word2vec/run`")
    arguments = parser.parse_args()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    for name, draw in (("shapes", draw_shapes), ("ratios", draw_ratios), ("quality", draw_quality)):
        if source := getattr(arguments, name):
            chart = arguments.folder / f"{name}.svg"
            draw(source.read_text()).savefig(chart, metadata={"Date": None, "Creator": None})
    print(f"\nThe charts are in {arguments.folder}.")


if __name__ == "__main__":
    main()
