"""Draws a stored run as a chart of each contestant's time over the floor."""

import argparse
import json
from pathlib import Path

from bench.harness import FLOOR, PORTABLE
from bench.report import Record, check_format
from jaxloss._extras import require

require("bench.chart", "dev", "matplotlib")

import matplotlib  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

_PEERS = (
    "optax",
    "jax.numpy",
    "jax.ops",
    "torch",
    "torch.compile",
    "Liger",
    "PyG index",
    "PyG ptr",
)
_SUITES = {"wide": "cross entropy", "few": "cross entropy", "ragged": "sequence softmax"}
_SERIES = {
    "jaxloss": "#0b6fb8",
    'jaxloss, implementation="xla"': "#93c4e6",
    "fastest peer": "#b0b0b0",
}


def bars(case: Record) -> list[tuple[float, str]]:
    """The ratio and the label of each series. Empty if the case lacks one of them."""
    times = {name: r["median_ms"] for name, r in case["results"].items() if "median_ms" in r}
    peer = min(times.keys() & _PEERS, key=times.__getitem__, default=None)
    if case["suite"] not in _SUITES or peer is None or not {"jaxloss", PORTABLE} <= times.keys():
        return []
    ratios = [times[name] / times[FLOOR] for name in ("jaxloss", PORTABLE, peer)]
    return [(r, f"{r:.2f}x{note}") for r, note in zip(ratios, ("", "", f" {peer}"), strict=True)]


def draw(run: Record) -> Figure:
    check_format(run)
    cases = [case for case in run["cases"] if bars(case)]
    if not cases:
        raise ValueError("no case in this run has both implementations and a peer; use a GPU run")
    figure = Figure(figsize=(8, 0.62 * len(cases) + 1), layout="constrained")
    axes, longest = figure.subplots(), 7
    for place, (name, colour) in enumerate(_SERIES.items()):
        ratios, labels = zip(*(bars(case)[place] for case in cases), strict=True)
        rows = [row + 0.27 * (place - 1) for row in range(len(cases))]
        drawn = axes.barh(rows, [min(r, longest) for r in ratios], 0.27, color=colour, label=name)
        cut = [
            f"... {text}" if r > longest else text for r, text in zip(ratios, labels, strict=True)
        ]
        axes.bar_label(drawn, cut, padding=3, fontsize=8)
    names = [f"{_SUITES[case['suite']]}\n{case['name']}" for case in cases]
    axes.set_yticks(range(len(cases)), names, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xlim=(0, longest + 2), ylim=(len(cases) - 0.5, -0.5), xticks=range(longest + 1))
    axes.set_xlabel(f"Value and gradient, time / floor, on one {run['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False, fontsize=9)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("run", type=Path, help="the JSON from python -m bench")
    parser.add_argument("chart", type=Path, help="the output: .svg or .png")
    args = parser.parse_args(argv)
    # Text stays text, and the same run gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxloss"}):
        draw(json.loads(args.run.read_text())).savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
