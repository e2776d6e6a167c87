"""Builds the contests of a run, and can compile their JAX programs in threads before timing.

Compiling takes most of a run on a GPU, and much of it needs only one core.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax

from bench.cases import Case
from bench.harness import Contest, Runner

# Contestants with these prefixes do not run in JAX. They hold copies of the inputs, and torch's
# compiler has global state, so each is built just before it runs.
_FOREIGN = ("torch", "Liger", "quack", "CCE", "Paddle", "PyG")
_MOST_HELD = 0.25  # The share of the device's memory past which no more contests join a group.


def contests(cases: Sequence[Case], jobs: int) -> Iterator[Contest]:
    """The contest of each case. Nothing is being compiled while the caller holds one."""
    if jobs == 1:
        yield from (case.build() for case in cases)
        return
    waiting = list(cases)
    while waiting:
        group: list[Contest] = []
        with ThreadPoolExecutor(jobs) as pool:
            while waiting and (not group or (len(group) < jobs and _share_held() < _MOST_HELD)):
                group.append(_started(waiting.pop(0).build(), pool))
        while group:
            yield group.pop(0)


def _share_held() -> float:
    memory = jax.devices()[0].memory_stats()
    return memory["bytes_in_use"] / memory["bytes_limit"] if memory else 0


def _started(contest: Contest, pool: ThreadPoolExecutor) -> Contest:
    def start(name: str, build: Callable[[], Runner]) -> Callable[[], Runner]:
        return build if name.startswith(_FOREIGN) else partial(_finished, pool.submit(build))

    entrants = {name: (start(name, f), result) for name, (f, result) in contest.entrants.items()}
    return dataclasses.replace(contest, entrants=entrants)


def _finished(future: Future[Runner]) -> Runner:
    """Its time to compile is left out, as it includes waits for the other threads."""
    return dataclasses.replace(future.result(), compile_seconds=None)
