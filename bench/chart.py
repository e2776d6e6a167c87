"""Draws stored runs as one chart of jaxloss's time over that of the fastest peer."""

import argparse
import collections
import json
from fractions import Fraction
from pathlib import Path

from bench.harness import FLOOR
from bench.ragged import COPIES
from bench.report import Record, check_format
from jaxloss._extras import require

require("bench.chart", "dev", "matplotlib")

import matplotlib  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

# A case goes by the first key with which its suite and name begin.
_KINDS = {
    "calls": "calls of training code",
    "post-training": "post-training",
    "edges": "edges of the head",
    "wide": "class indices, wide rows",
    "alone": "the same, no gradient",
    "few": "class indices, few classes",
    "other soft labels": "soft labels",
    "other probabilities, soft": "probabilities, soft labels",
    "other": "nll_loss and probabilities",
    "classifiers": "masks, focal loss, small calls",
    "ragged": "softmax over segments",
    "head, no gradient": "fused head, no gradient",
    "head": "fused head",
}
_FASTER, _SLOWER = "#0b6fb8", "#d1495b"
_TICKS = [Fraction(2) ** power for power in range(-6, 2)]


def ratio(case: Record) -> float | None:
    """jaxloss's time over the fastest peer's, or None if the case lacks either."""
    times = {name: r["median_ms"] for name, r in case["results"].items() if "median_ms" in r}
    peers = [ms for name, ms in times.items() if not name.startswith(("jaxloss", FLOOR, COPIES))]
    return times["jaxloss"] / min(peers) if peers and "jaxloss" in times else None


def draw(*runs: Record) -> Figure:
    panels: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for run in runs:
        check_format(run)
    newest_first = sorted(runs, key=lambda run: run["versions"]["jaxloss"], reverse=True)
    for run in sorted(newest_first, key=lambda run: run["size"] == "cpu"):
        for case in run["cases"]:
            if (found := ratio(case)) is not None:
                label = f"{case['suite']} {case['name']}"
                kind = next(kind for start, kind in _KINDS.items() if label.startswith(start))
                title = "{}, jaxloss {jaxloss}, JAX {jax}".format(run["device"], **run["versions"])
                panels[title].setdefault(kind, []).append(found)
    if not panels:
        raise ValueError("no case in these runs timed both jaxloss and a peer")

    # The panels lie one above another, so that the labels keep their size in a column of text.
    heights = [len(panel) + 1 for panel in panels.values()]
    figure = Figure(figsize=(8, 0.8 + 0.29 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (title, panel) in zip(grid[:, 0], panels.items(), strict=True):
        kinds = [kind for kind in _KINDS.values() if kind in panel]
        for kind, ratios in panel.items():
            colours = [_SLOWER if each > 1 else _FASTER for each in ratios]
            axes.scatter(ratios, [kinds.index(kind)] * len(ratios), 30, colours, alpha=0.75)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(map(float, _TICKS)), list(map(str, _TICKS)))
        axes.tick_params(labelbottom=True)
        axes.set_yticks(range(len(kinds)), kinds, fontsize=11)
        axes.set_ylim(len(kinds) - 0.5, -0.5)
        axes.set_title(title, fontsize=11, loc="left")
        axes.grid(axis="y", linewidth=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    text = "jaxloss's time over the fastest peer's. One dot for each shape; red where it is slower."
    figure.supxlabel(text, fontsize=11)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="the JSON from python -m bench")
    parser.add_argument("chart", type=Path, help="the output: .svg or .png")
    args = parser.parse_args(argv)
    runs = (json.loads(path.read_text()) for path in args.runs)
    # Text stays text, and the same runs give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxloss"}):
        draw(*runs).savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
