"""Checks one call in one place, and times it if it has a counterpart in plain JAX."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxloss
from jaxloss.check.calls import Call
from jaxloss.check.float64 import worst_error
from jaxloss.check.places import Place
from jaxloss.check.platforms import Settings
from jaxloss.check.processes import CallError, from_all, together
from jaxloss.check.timing import Runner, calls_per_round, jax_runner, time_in_turns

OURS, PLAIN = "jaxloss", "plain JAX"
_ROUNDS = 5
_CHOICE = re.compile(r'back end "(\w+)"(?:, schedule "(\w+)")?')


@dataclasses.dataclass
class Outcome:
    """What is known of a call, as far as it got. All processes agree on the errors and failures."""

    call: Call
    place: Place
    size: tuple[int, ...] = ()
    backend: str = ""
    schedule: str = ""
    errors: tuple[float, ...] = ()  # Of the value, and of the worst gradient.
    is_right: bool = False
    # These are by contestant. A cost is in milliseconds and in temporary bytes on a device.
    costs: dict[str, tuple[float, int | None]] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.is_right and OURS not in self.failures


def run(call: Call, place: Place, settings: Settings) -> Outcome:
    outcome = Outcome(call, place)
    try:
        ours, arrays = _check(outcome, settings)
        if outcome.is_right and call.plain:
            _time(outcome, ours, partial(jax_runner, _step(call.plain), *arrays), settings)
    except CallError as error:
        outcome.failures[OURS] = str(error)
    return outcome


def _check(outcome: Outcome, settings: Settings) -> tuple[Runner, list[Array | None]]:
    """Returns the compiled call and its arguments. No process runs it before all have compiled."""
    call, place = outcome.call, outcome.place
    shape = place.fit(settings.timed if call.plain else settings.small)
    problem = together(lambda: call.draw(shape, call.dtype, call.is_mean))
    outcome.size = problem.size
    arrays = together(lambda: [x and place.put(*x) for x in (problem.cotangent, *problem.inputs)])
    with _noting_the_choice(outcome):
        ours = together(lambda: jax_runner(_step(_function(call, place)), *arrays))

    def errors() -> list[float]:
        results = zip(ours.to_jax(ours.wait(ours.call())), problem.expected, strict=True)
        return [worst_error(got, want) for got, want in results]

    # NumPy's maximum keeps a NaN, which then fails the comparison.
    found = from_all(together(errors))
    value, gradient = outcome.errors = np.max(found[:, 0]), np.max(found[:, 1:])
    limits = settings.tolerances
    outcome.is_right = bool(value <= limits["float32"] and gradient <= limits[call.dtype])
    return ours, arrays


def _time(outcome: Outcome, ours: Runner, plain: Callable[[], Runner], settings: Settings) -> None:
    def prepare(runner: Runner) -> tuple[Runner, int]:
        """Each call may hold collectives, so all processes must make equally many."""
        calls = together(lambda: calls_per_round(runner, settings.sustained))
        return runner, int(from_all(calls).min())

    ready = {OURS: prepare(ours)}
    try:
        theirs = together(plain)
        together(lambda: theirs.wait(theirs.call()))  # The first call is slow.
        ready[PLAIN] = prepare(theirs)
    except CallError as error:
        outcome.failures[PLAIN] = str(error)
    times = together(lambda: time_in_turns(ready, _ROUNDS, settings.sustained))
    for name, (runner, _) in ready.items():
        outcome.costs[name] = times[name]["median_ms"], runner.temporary_bytes()


def _function(call: Call, place: Place) -> Callable[..., Array]:
    needed: dict[str, dict[str, Any]] = {
        "sharded_cross_entropy": {"mesh": place.mesh},
        "linear_cross_entropy": {"layout": "vh"},
    }
    return partial(getattr(jaxloss, call.function), **needed.get(call.function, {}), **call.options)


def _step(function: Callable[..., Array]) -> Callable[..., Any]:
    """The value and the gradients. A mean goes straight into `grad`, as the kernels like it."""

    def step(cotangent: Array | None, *inputs: Array) -> Any:
        *floats, integers = inputs
        if cotangent is None:
            return jax.value_and_grad(function, range(len(floats)))(*inputs)
        value, pull_back = jax.vjp(lambda *floats: function(*floats, integers), *floats)
        return value, pull_back(cotangent)

    return step


@contextlib.contextmanager
def _noting_the_choice(outcome: Outcome) -> Iterator[None]:
    """Reads the back end and the schedule from the library's log, where the last line holds."""

    def note(record: logging.LogRecord) -> bool:
        if choice := _CHOICE.search(record.getMessage()):
            outcome.backend, outcome.schedule = choice.groups("")
        return record.levelno > logging.DEBUG

    logger = logging.getLogger("jaxloss")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)
