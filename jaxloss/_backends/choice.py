"""Whether a kernel runs: on request wherever it can, and by default where it is faster."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType

from jaxloss._checks import MOSAIC_GPU, cannot_run
from jaxloss._sharding.layout import axes_of, count_shards, hidden_shards, mesh_of

SMOOTHS_BY_CLASS = "takes class_weights or label_smoothing, but not both"

_FEWEST_ENTRIES = 2**24  # Below this a kernel saves microseconds, and takes seconds to compile.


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
