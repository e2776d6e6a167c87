"""Writes a run as Markdown, for a terminal or a bug report."""

import json
import platform
import re
from collections.abc import Iterable, Iterator

import jax

from jaxloss.check.machine import device_gib, device_name, versions
from jaxloss.check.platforms import Settings
from jaxloss.check.problems import IGNORED_EVERY
from jaxloss.check.run import OURS, PLAIN, Outcome

_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-rocm7-plugin", "libtpu")
_COLUMNS = ("Call", "Input", "Devices", "Back end", "Schedule", "Error", "Result", OURS, PLAIN)
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


def opening(settings: Settings) -> Iterator[str]:
    found = versions(("jax", "jaxlib", *_PLUGINS, "numpy")) | {"Python": platform.python_version()}
    yield f"- Versions: {', '.join(f'{name} {version}' for name, version in found.items())}"
    memory = f", with {device_gib():.0f} GiB for JAX" if device_gib() else ""
    yield f"- Devices: {jax.device_count()} x {device_name()}{memory}"
    yield f"- Processes: {jax.process_count()}, on {platform.system()}"
    limits = " and ".join(f"{x:.0e} in {dtype}" for dtype, x in settings.tolerances.items())
    yield "- Error: that of the value / the gradients against float64, in the worst row, relative"
    yield "  to that row or to the average row, whichever is larger. Values are always float32."
    yield f"  A call passes with at most {limits}."
    yield "- The head's input is tokens x features x classes. Its times are for the loss and both"
    yield "  gradients, and its memory is what a device holds beyond the inputs and results."
    yield f"- One label in {IGNORED_EVERY} is ignored. A mesh splits the tokens x the classes, and"
    yield "  both are rounded up to sizes that it divides."
    yield ""
    yield _cells(_COLUMNS)
    yield "|---" * len(_COLUMNS) + "|"


def row(outcome: Outcome) -> str:
    result = "RAISED" if OURS in outcome.failures else "ok" if outcome.passed else "WRONG"
    given = f"{outcome.call.dtype} {_product(outcome.size)}"
    errors = " / ".join(f"{error:.1e}" for error in outcome.errors)
    cells = (_name(outcome), given, _devices(outcome), outcome.backend, outcome.schedule, errors)
    return _cells((*cells, result, _cost(outcome, OURS), _cost(outcome, PLAIN)))


def closing(outcomes: list[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        for name, message in outcome.failures.items():
            if name == OURS or not _OUT_OF_MEMORY.search(message):
                yield f"\nIn {name}, {_name(outcome)} ({_devices(outcome)}) raised:"
                yield f"\n```text\n{message}\n```"
    failed = sum(not outcome.passed for outcome in outcomes)
    count = f"{failed} of {len(outcomes)} calls FAILED" if failed else "All calls passed"
    yield f"\n{count}."


def _cells(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _product(sizes: Iterable[int]) -> str:
    return " x ".join(map(str, sizes))


def _name(outcome: Outcome) -> str:
    options = ", ".join(f"{key}={json.dumps(value)}" for key, value in outcome.call.options.items())
    return f"`{outcome.call.function}({options})`"


def _devices(outcome: Outcome) -> str:
    return "alone" if outcome.place.is_alone else f"mesh {_product(outcome.place.mesh.axis_sizes)}"


def _cost(outcome: Outcome, name: str) -> str:
    if name in outcome.failures:
        return "does not fit" if _OUT_OF_MEMORY.search(outcome.failures[name]) else "raised"
    if name not in outcome.costs:
        return ""
    ms, held = outcome.costs[name]
    return f"{ms:.2f} ms" + ("" if held is None else f", {held / 2**20:.0f} MiB")
