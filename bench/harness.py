"""Checks and times the contestants of one case, whatever framework they use."""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloss.check import machine
from jaxloss.check.timing import Runner, calls_per_round, time_in_turns
from jaxloss.check.timing import jax_runner as jax_runner

FLOOR = "floor"
PORTABLE = "jaxloss, xla"
_PACKAGES = (
    "jax",
    "optax",
    "torch",
    "liger_kernel",
    "quack_kernels",
    "nvidia_cutlass_dsl",
    "cut_cross_entropy",
    "tokamax",
    "marin_levanter",
    "torch_geometric",
    "paddlepaddle",
)


@dataclasses.dataclass(frozen=True)
class Contest:
    """Contestants on the same inputs, each with the result that it must produce.

    The floor computes something else, so it expects None. `lenient` holds wider tolerances by name.
    `time_in_turns` explains `sustained`.
    """

    input_bytes: int
    tolerance: float
    entrants: dict[str, tuple[Callable[[], Runner], Any]]
    lenient: dict[str, float] = dataclasses.field(default_factory=dict)
    sustained: bool = False


def untuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` for inputs and references. They run once, so on a GPU tuning would take far longer."""
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(function, compiler_options=options)


def versions() -> dict[str, str]:
    return machine.versions(_PACKAGES)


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
            ready[name] = runner, calls_per_round(runner, contest.sustained)
    for name, times in time_in_turns(ready, rounds, contest.sustained).items():
        records[name] |= times
    return records
