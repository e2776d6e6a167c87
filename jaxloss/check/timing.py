"""Compiles functions, and times them side by side."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxloss.check.machine import is_cpu_mesh

_ROUND_SECONDS, _SUSTAINED_SECONDS = 0.05, 0.25


@dataclasses.dataclass(frozen=True)
class Runner:
    """A contestant that is ready to run. `call` returns a value and its gradients."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    to_jax: Callable[[Any], Any]
    temporary_bytes: Callable[[], int | None]
    compile_seconds: float | None = None  # From tracing to the end of XLA's work.


def jax_runner(function: Callable[..., Any], *args: Any) -> Runner:
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    # With many calls in their queues, a CPU's devices can deadlock in a collective.
    waits = is_cpu_mesh(compiled.output_shardings)
    return Runner(
        lambda: jax.block_until_ready(compiled(*args)) if waits else compiled(*args),
        jax.block_until_ready,
        lambda result: jax.tree.leaves(result[:2]),
        lambda: None if memory is None else memory.temp_size_in_bytes,
        seconds,
    )


def _seconds_per_call(runner: Runner, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = None  # Frees the last gradient before the next is allocated.
        result = runner.call()
    runner.wait(result)
    return (time.perf_counter() - start) / calls


def calls_per_round(runner: Runner, sustained: bool) -> int:
    """How many calls fill a round, which is 0 if one call outlasts it."""
    seconds = _SUSTAINED_SECONDS if sustained else _ROUND_SECONDS
    return min(int(seconds / _seconds_per_call(runner, 2)), 50)


def time_in_turns(
    ready: dict[str, tuple[Runner, int]], rounds: int, sustained: bool
) -> dict[str, dict[str, float]]:
    """The time of one call for each contestant, which comes with its `calls_per_round`.

    `sustained` is for work that takes a GPU to its power limit, where the clock depends on what ran
    just before. Its rounds are longer, and each follows an untimed one by the same contestant.
    """
    # Contestants take turns, so that a drifting clock or a noisy neighbour hits them alike. The
    # order changes, because a long run leaves a GPU hot and slow for whoever comes next.
    times: dict[str, list[float]] = {name: [] for name in ready}
    for turn in range(rounds):
        for name, (runner, calls) in random.Random(turn).sample(list(ready.items()), len(ready)):
            if sustained and calls:  # A call that outlasts a round settles by itself.
                _seconds_per_call(runner, calls)
            times[name].append(_seconds_per_call(runner, max(calls, 1)) * 1e3)
    return {
        name: {"median_ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
        for name, ms in times.items()
    }
