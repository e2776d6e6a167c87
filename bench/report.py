"""Judges a run against its targets, and prints its JSON as Markdown."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from bench.cases import Case

FORMAT_VERSION = 1

Record = dict[str, Any]


def judge(case: Case, record: Record, earlier: list[Record]) -> list[Record]:
    """The ratio for each target that could be measured."""
    results, verdicts = record["results"], []
    for target in case.targets:
        pools = {None: results} | {r["name"]: r["results"] for r in earlier}
        pool = pools.get(target.within, {})
        times = {n: pool[n][target.of] for n in target.against if pool.get(n, {}).get(target.of)}
        if times and target.of in results[target.subject]:
            best = min(times, key=lambda name: times[name])
            against = best if target.within is None else target.within
            ratio = results[target.subject][target.of] / times[best]
            field = "" if target.of == "median_ms" else f", {target.of}"
            verdicts.append((f"{target.subject} / {against}{field}", ratio, target.limit))
    sizes = {
        name: r["temporary_bytes"]
        for name, r in results.items()
        if r.get("temporary_bytes") is not None
    }
    for goal in case.memory:
        with contextlib.suppress(KeyError):  # A contestant did not run.
            verdicts.append(
                (goal.what, goal.ratio(sizes | {"input": record["input_bytes"]}), goal.limit)
            )
    return [{"what": w, "ratio": r, "limit": limit, "met": r <= limit} for w, r, limit in verdicts]


def spread(result: Record) -> float:
    """Half the range of the times over the rounds, relative to their median."""
    return (result["max_ms"] - result["min_ms"]) / 2 / result["median_ms"]


def _cell(result: Record | None) -> str:
    if result is None or result["status"] != "ok":
        return "" if result is None else result["status"]
    median = result["median_ms"]
    text = f"{median:.{2 if median < 100 else 0}f} ±{spread(result):.0%}"
    memory = result["temporary_bytes"]
    return text if memory is None else f"{text} [{memory / 2**20:.0f}]"


def check_format(run: Record) -> None:
    if run.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"format_version {run.get('format_version')!r} is not {FORMAT_VERSION}")


def markdown(run: Record) -> Iterator[str]:
    check_format(run)
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    yield f"{run['device']}; {versions}"
    yield "Median ms, ± half the range over the rounds, [MiB of temporaries]"
    for suite, group in itertools.groupby(run["cases"], lambda record: record["suite"]):
        records = list(group)
        names = list(dict.fromkeys(name for record in records for name in record["results"]))
        yield f"\n| {suite} | {' | '.join(names)} |"
        yield "|---" * (len(names) + 1) + "|"
        for record in records:
            cells = (_cell(record["results"].get(name)) for name in names)
            yield f"| {record['name']} | {' | '.join(cells)} |"
    yield ""
    for record in run["cases"]:
        for target in record["targets"]:
            yield (
                f"{'met   ' if target['met'] else 'MISSED'} {record['name']}: "
                f"{target['what']} = {target['ratio']:.2f} (at most {target['limit']})"
            )
