"""Fills in the tables of docs/performance.md from the runs that are stored in bench/results.

A comment above each table holds the arguments of `table`, as JSON.
"""

import json
import re
from pathlib import Path

from bench.report import Record, check_format, spread

_RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs/performance.md"
_TABLE = re.compile(r"(<!-- (\{.*\}) -->\n\n)(?:\|.*\n)*")
_SHOWN_SPREAD = 0.025  # A smaller spread is left out.


def _cell(result: Record | None, units: str) -> str:
    if result is None or result["status"] != "ok":
        return "" if result is None else result["status"]
    if units == "compile":
        return f"{result['compile_seconds']:.1f}"
    parts, ms = [], result["median_ms"]
    if "ms" in units:
        parts.append(f"{ms:.{2 if ms < 10 else 1 if ms < 100 else 0}f}")
        parts += [f"±{spread(result):.0%}"] if spread(result) >= _SHOWN_SPREAD else []
    if "MiB" in units and (size := result["temporary_bytes"]) is not None:
        parts.append(f"[{size / 2**20:.0f}]")
    return " ".join(parts)


def table(
    run: str,
    suites: list[str],
    show: list[str],
    title: str,
    units: str = "ms",
    only: str = "",
    transposed: bool = False,
    over: str | None = None,
) -> str:
    """The contestants in `show`, on those cases of `suites` whose name matches `only`.

    With `over`, a last column has jaxloss's time over that contestant's.
    """
    stored = json.loads((_RESULTS / f"{run}.json").read_text())
    check_format(stored)
    cases = [c for c in stored["cases"] if c["suite"] in suites and re.search(only, c["name"])]
    rows = [[title, *show, *[f"jaxloss / {over}"] * bool(over)]]
    for case in cases:
        name = re.sub(r"(?<=\d )(b?f)loat", r"\1", case["name"])
        rows.append([name, *(_cell(case["results"].get(each), units) for each in show)])
        if over:
            ours, theirs = (case["results"][each]["median_ms"] for each in ("jaxloss", over))
            rows[-1].append(f"{ours / theirs:.2f}")
    head, *body = map(list, zip(*rows, strict=True)) if transposed else rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def filled(page: str) -> str:
    return _TABLE.sub(lambda found: found[1] + table(**json.loads(found[2])), page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
