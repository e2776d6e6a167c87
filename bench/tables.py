"""Fills in the tables of docs/performance.md from the runs that are stored in bench/results.

A comment above each table names its entry in `TABLES`.
"""

import functools
import json
import re
from pathlib import Path
from typing import NamedTuple

from bench import jax_peers
from bench.calls import MASKED_SUM
from bench.report import Record, check_format, spread

_RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs/performance.md"
_TABLE = re.compile(r"(<!-- ([\w-]+) -->\n\n)(?:\|.*\n)*")
_SHOWN_SPREAD = 0.025  # A smaller spread is left out.
_PLAIN = ("plain JAX", "optax", "jax.numpy", "jax.ops")
_IN_JAX = (*_PLAIN, MASKED_SUM, *jax_peers.NAMES)
_IN_TORCH = ("torch", "torch.compile", "Liger", "quack", "PyG index", "PyG ptr")


class Column(NamedTuple):
    """The time of the fastest of `names` in `run`, or its ratio to the fastest of `over`."""

    names: tuple[str, ...]
    over: tuple[str, ...] = ()
    run: str = "h100-*"  # A pattern for the names of its files.


class Table(NamedTuple):
    title: str
    rows: str  # A regular expression for "suite: name". Its group, if any, labels the row.
    columns: dict[str, Column]
    transposed: bool = False
    dtype: str = "bfloat16"  # The labels leave this one out.


def _each(*names: str) -> dict[str, Column]:
    return {name: Column((name,)) for name in names}


_AGAINST_PLAIN = _each("jaxloss") | {"plain JAX": Column(_PLAIN)}
_AGAINST_PLAIN |= {"Ratio": Column(("jaxloss",), _PLAIN)}

TABLES = {
    "calls": Table("Call", "calls: (.*)", _AGAINST_PLAIN | _each("floor")),
    "edges": Table(
        "Call",
        "edges: (.*)",
        _AGAINST_PLAIN
        | {
            "With a budget": Column(("jaxloss, budget",), _PLAIN),
            "In XLA": Column(("jaxloss, xla",), _PLAIN),
            "Both": Column(("jaxloss, xla, budget",), _PLAIN),
        },
    ),
    "peers": Table(
        "",
        "head: (.*)",
        _each("floor", "jaxloss", "jaxloss, stored", "jaxloss, lean")
        | {"jaxloss, in XLA": Column(("jaxloss, xla",))}
        | _each("optax", "optax, padded", MASKED_SUM)
        | {"Levanter": Column(jax_peers.LEVANTER), "Tokamax": Column(jax_peers.TOKAMAX)}
        | _each("torch.compile", "Liger", "Liger, Hopper", "quack", "CCE"),
        transposed=True,
    ),
    "post-training": Table(
        "Work", "post-training: (.*), 32768", _AGAINST_PLAIN | _each("Liger, Hopper", "floor")
    ),
    "logits": Table(
        "Suite and shape",
        r"(?:wide|alone): (?:8192 x 128256|262144)|few: 16 x 19|ragged: .*(?: 8$|32768|uniform)"
        r"|(?:other|classifiers): .*8192 x 128256",
        _each("jaxloss")
        | {"In XLA": Column(("jaxloss, xla",)), "plain JAX": Column(_PLAIN)}
        | {"torch": Column(_IN_TORCH)}
        | _each("floor"),
    ),
    "cpu": Table(
        "Suite and shape",
        r"(?!ragged: .*(?:512|32768|power law))",
        {
            "jaxloss, JAX 0.10.2": Column(("jaxloss",), run="cpu-jax-0.10"),
            "Ratio": Column(("jaxloss",), _IN_JAX, "cpu-jax-0.10"),
            "Ratio, JAX 0.12.1": Column(("jaxloss",), _IN_JAX, "cpu-jax-0.12"),
        },
        dtype="float32",
    ),
}


@functools.cache
def _cases(run: str) -> dict[str, Record]:
    found: dict[str, Record] = {}
    for path in sorted(_RESULTS.glob(f"{run}.json")):
        check_format(stored := json.loads(path.read_text()))
        found |= {f"{case['suite']}: {case['name']}": case["results"] for case in stored["cases"]}
    return found


def _fastest(results: Record, names: tuple[str, ...]) -> Record | None:
    timed = (results[name] for name in names if "median_ms" in results.get(name, ()))
    return min(timed, key=lambda result: result["median_ms"], default=None)


def _cell(case: str, column: Column) -> str:
    results = _cases(column.run).get(case, {})
    if (result := _fastest(results, column.names)) is None:
        return next((results[name]["status"] for name in column.names if name in results), "")
    ms, size = result["median_ms"], result["temporary_bytes"]
    if column.over:
        other = _fastest(results, column.over)
        return f"{ms / other['median_ms']:.2f}" if other else ""
    text = f"{ms:.{2 if ms < 10 else 1 if ms < 100 else 0}f}"
    text += f"±{spread(result):.0%}" if spread(result) >= _SHOWN_SPREAD else ""
    return text if size is None else f"{text} [{size / 2**20:.0f}]"


def markdown(table: Table) -> str:
    rows = [[table.title, *table.columns]]
    for case in _cases(next(iter(table.columns.values())).run):
        if found := re.match(table.rows, case):
            label = re.sub(r"(?<=\d) x (?=\d)", "x", found[1] if found.groups() else case)
            label = label.removesuffix(f" {table.dtype}")
            rows.append([label, *(_cell(case, column) for column in table.columns.values())])
    head, *body = map(list, zip(*rows, strict=True)) if table.transposed else rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def filled(page: str) -> str:
    return _TABLE.sub(lambda found: found[1] + markdown(TABLES[found[2]]), page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
