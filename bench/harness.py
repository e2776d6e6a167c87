"""Checks and times the contestants of one case, whatever framework they use."""

import dataclasses
import importlib.util
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOOR = "floor"
PORTABLE = "jaxloss, xla"
_ROUND_SECONDS, _SUSTAINED_SECONDS = 0.05, 0.25


@dataclasses.dataclass(frozen=True)
class Runner:
    """A contestant that is ready to run. `call` returns a value and its gradients."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    to_jax: Callable[[Any], Any]
    temporary_bytes: Callable[[], int | None]
    compile_seconds: float | None = None  # From tracing to the end of XLA's work.


@dataclasses.dataclass(frozen=True)
class Contest:
    """Contestants on the same inputs, each with the result that it must produce.

    The floor computes something else, so it expects None. `lenient` holds wider tolerances by name.
    `sustained` is for work that takes a GPU to its power limit, where the clock depends on what ran
    just before. Its rounds are longer, and each follows an untimed one by the same contestant.
    """

    input_bytes: int
    tolerance: float
    entrants: dict[str, tuple[Callable[[], Runner], Any]]
    lenient: dict[str, float] = dataclasses.field(default_factory=dict)
    sustained: bool = False


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def torch_device() -> str | None:
    """The torch device that matches JAX's back end, if torch is installed and has one."""
    if not installed("torch"):
        return None
    import torch

    devices = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}
    return devices.get(jax.default_backend())


def to_torch(x: jax.Array) -> Any:
    """A copy, since a peer may overwrite its input."""
    import torch

    tensor = torch.from_dlpack(x.block_until_ready()).clone()
    return tensor if tensor.is_floating_point() else tensor.long()


def jax_runner(function: Callable[..., Any], *args: Any) -> Runner:
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    return Runner(
        lambda: compiled(*args),
        jax.block_until_ready,
        lambda result: jax.tree.leaves(result[:2]),
        lambda: None if memory is None else memory.temp_size_in_bytes,
        seconds,
    )


def torch_runner(function: Callable[..., Any], x: Any, cotangent: Any = None) -> Runner:
    """`x` is an array or a tuple of them."""
    import torch

    leaves = [to_torch(array).requires_grad_() for array in jax.tree.leaves(x)]
    leaf = leaves[0]

    def call() -> Any:
        value = function(*leaves)
        return value.detach(), *torch.autograd.grad(value, leaves, cotangent)

    def wait(_: Any) -> None:
        if leaf.is_cuda:
            torch.cuda.synchronize()

    def temporary_bytes() -> int | None:
        if not leaf.is_cuda:
            return None
        torch.cuda.reset_peak_memory_stats()
        result = call()
        wait(result)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    return Runner(call, wait, lambda result: [jnp.from_dlpack(t) for t in result], temporary_bytes)


@jax.jit
def _relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32).reshape(want.shape), want.astype(jnp.float32)
    return jnp.sqrt(jnp.sum((got - want) ** 2) / jnp.sum(want**2))


def _seconds_per_call(runner: Runner, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = None  # Frees the last gradient before the next is allocated.
        result = runner.call()
    runner.wait(result)
    return (time.perf_counter() - start) / calls


def _check(runner: Runner, expected: Sequence[Any] | None, tolerance: float) -> dict[str, Any]:
    result = runner.call()
    runner.wait(result)
    if expected is None:
        return {"status": "ok", "error": None}
    pairs = zip(runner.to_jax(result), jax.tree.leaves(expected), strict=True)
    error = float(np.max([_relative_error(got, want) for got, want in pairs]))
    status = "ok" if error <= tolerance else "wrong"
    return {"status": status, "error": error if np.isfinite(error) else None}


def measure(contest: Contest, rounds: int) -> dict[str, dict[str, Any]]:
    """One record for each contestant. Those that fail or give a wrong result are not timed."""
    records: dict[str, dict[str, Any]] = {}
    ready: dict[str, tuple[Runner, int]] = {}
    seconds = _SUSTAINED_SECONDS if contest.sustained else _ROUND_SECONDS
    for name, (build, expected) in contest.entrants.items():
        jax.block_until_ready(expected)  # A reference that failed is not the contestant's fault.
        try:
            runner = build()
            records[name] = _check(runner, expected, contest.lenient.get(name, contest.tolerance))
        except Exception as error:  # A broken peer is a result, not the end of the run.
            records[name] = {"status": "failed", "reason": type(error).__name__}
            print(f"  {name} failed: {error!r:.300}")
            continue
        if records[name]["status"] == "ok":
            records[name]["temporary_bytes"] = runner.temporary_bytes()
            records[name]["compile_seconds"] = runner.compile_seconds
            ready[name] = runner, min(int(seconds / _seconds_per_call(runner, 2)), 50)

    # Contestants take turns, so that a drifting clock or a noisy neighbour hits them alike. The
    # order changes, because a long run leaves a GPU hot and slow for whoever comes next.
    times: dict[str, list[float]] = {name: [] for name in ready}
    for turn in range(rounds):
        for name, (runner, calls) in random.Random(turn).sample(list(ready.items()), len(ready)):
            if contest.sustained and calls:  # A call that outlasts a round settles by itself.
                _seconds_per_call(runner, calls)
            times[name].append(_seconds_per_call(runner, max(calls, 1)) * 1e3)
    for name, ms in times.items():
        records[name] |= {"median_ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
    return records
