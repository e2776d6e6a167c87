"""Whether a kernel runs: on request wherever it can, and by default where it is faster."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType

from jaxloss._core.layout import axes_of, count_shards, hidden_shards, mesh_of

MOSAIC_GPU = "mosaic_gpu"
THREADS = 128  # In a warpgroup.
SMOOTHS_BY_CLASS = "takes class_weights or label_smoothing, but not both"

_FEWEST_ENTRIES = 2**24  # Below this a kernel saves microseconds, and takes seconds to compile.

Result = TypeVar("Result")


def cannot_run(reason: str) -> ValueError:
    return ValueError(f'implementation="{MOSAIC_GPU}" {reason}; leave it at None, or pass "xla"')


def gpu_generations() -> set[str]:
    """The compute capabilities of this process's GPUs."""
    return {d.compute_capability for d in jax.local_devices() if hasattr(d, "compute_capability")}


def use_kernel(
    implementation: str | None, x: Any, lack: str | None, faster: Callable[[], bool]
) -> bool:
    """Whether to give `x` to a kernel. `lack` says why the caller's cannot take it, if so."""
    if implementation == MOSAIC_GPU:
        if reason := lack or _obstacle(x):
            raise cannot_run(reason)
        return bool(x.size)
    if implementation is not None or not gpu_generations() or lack or _obstacle(x):
        return False
    return x.size >= _FEWEST_ENTRIES and faster() and hidden_shards(mesh_of(x)) == 1


def _obstacle(x: Any) -> str | None:
    if others := gpu_generations() - {"9.0"}:
        return f"needs a Hopper GPU (compute capability 9.0, such as an H100), got {min(others)}"
    if jax.typeof(x).dtype == np.float64:
        return "takes float16, bfloat16 or float32, got float64"
    if not all(isinstance(size, int) for size in x.shape):
        return f"needs a fixed shape, got {x.shape}"
    if jax.check_tracer_leaks.value:
        return "cannot run under jax.checking_leaks, which every Pallas GPU kernel fails"
    mesh = mesh_of(x)
    if count_shards(mesh, auto := axes_of(mesh, AxisType.Auto)) > 1:
        return (
            f"would gather its input over the Auto mesh axes {auto}, which Explicit axes or a "
            "jax.shard_map avoid"
        )
    return None


def on_cuda(
    implementation: str | None, kernel: Callable[[], Result], portable: Callable[[], Result]
) -> Result:
    """Arrays can lie on the CPU of a host with a GPU. A kernel asked for by name then raises."""
    if implementation == MOSAIC_GPU:
        return kernel()
    return lax.platform_dependent(cuda=kernel, default=portable)


def defer(
    implementation: str | None,
    kernel: Callable[..., Any],
    results: Any,
    *operands: Any,
    rank: int | None = None,
) -> Any:
    """`deferred.call`, whose rules a process without a kernel has no need to register."""
    from jaxloss._kernels import deferred

    return deferred.call(implementation == MOSAIC_GPU, kernel, rank, results, *operands)
