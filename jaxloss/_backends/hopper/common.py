"""What the callers of the kernels share. Importing it does not import Pallas."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType

from jaxloss._backends.base import Result, device_of, max_auto_shards
from jaxloss._checks import MOSAIC_GPU, cannot_run
from jaxloss._jax.target import on_one_gpu
from jaxloss._sharding.layout import axes_of, count_shards, mesh_of
from jaxloss.typing import Implementation

THREADS = 128  # In a warpgroup.
FEWEST_ENTRIES = 2**24  # Below this a kernel saves microseconds, and takes seconds to compile.
_HOPPER = re.compile(r"\bG?H\d{2,3}(?!\d)")  # "NVIDIA H20", "NVIDIA GH200", "GRID H100XM-80C".


class Written(NamedTuple):
    """What a kernel on logits or on the head writes. Any part may be None."""

    rows: Any  # `RowStats`. Each field is first a description, then a ref, and at last an array.
    matrix: Any  # One entry for each logit, such as its gradient or its exponential.
    offsets: Any = None  # Those of `half_logits`.


class Fallback(NamedTuple):
    """XLA's way to a kernel's results, for a choice that is made when the program is lowered."""

    run: Callable[..., Any]  # Takes the kernel's operands, and returns all its results.
    rank: int  # Of the first operand, without the axes of a `vmap`.
    is_better: Callable[..., bool]  # Given the `_jax.origin` of each of the `large` operands.
    class_axis: int  # Of the first operand, from the end. The kernel cannot take it split.
    large: int  # How many leading operands have the shape of the first.


def gpu_generations() -> set[str]:
    """The compute capabilities of this process's GPUs."""
    return {d.compute_capability for d in jax.local_devices() if hasattr(d, "compute_capability")}


def kernel_declines(
    implementation: Implementation | None,
    x: Array,
    entries: int,
    cannot: str | None,
    slower: str | None,
    tries_auto: bool = False,
) -> str | None:
    """Why a kernel does not get `x`, if so. The caller says if its own `cannot` or is `slower`."""
    kind, generations = device_of(x).kind, gpu_generations()
    # A mesh has only the device's name. That decides if the process has no such device to ask.
    if kind and not (generations and all(d.device_kind == kind for d in jax.local_devices())):
        generations = {"9.0" if _HOPPER.search(kind) else kind}
    if implementation is None and not generations:
        return "needs a Hopper GPU, and there is none"
    mesh = mesh_of(x)
    count = count_shards(mesh, auto := axes_of(mesh, AxisType.Auto))
    cannot = cannot or _no_kernel_can(x, generations)
    if count > 1 and not (tries_auto and implementation is None):
        cannot = cannot or (
            f"would gather its input over the Auto mesh axes {auto}, which Explicit axes or a "
            "jax.shard_map avoid"
        )
    if cannot:
        if implementation == MOSAIC_GPU:
            raise cannot_run(cannot)
        return cannot
    if x.size == 0:
        return "has nothing to do"
    if implementation == MOSAIC_GPU:
        return None
    if entries < FEWEST_ENTRIES * count:
        return f"is not worth compiling for under {FEWEST_ENTRIES} entries"
    return slower


def _no_kernel_can(x: Array, generations: set[str]) -> str | None:
    if others := generations - {"9.0"}:
        return f"needs a Hopper GPU (compute capability 9.0, such as an H100), got {min(others)}"
    if jax.typeof(x).dtype == np.float64:
        return "takes float16, bfloat16 or float32, got float64"
    if not all(isinstance(size, int) for size in x.shape):
        return f"needs a fixed shape, got {x.shape}"
    if jax.check_tracer_leaks.value:
        return "cannot run under jax.checking_leaks, which every Pallas GPU kernel fails"
    return None


def on_cuda(
    implementation: Implementation | None,
    x: Any,
    kernel: Callable[[], Result],
    portable: Callable[[], Result],
) -> Result:
    """Runs `kernel` on CUDA and `portable` elsewhere, as a GPU host can have arrays on its CPU.

    If the operand `x` shows no mesh, the program must also have one device, or XLA might have to
    gather `x`. A kernel that was asked for by name has no fallback, and raises on another
    platform.
    """
    if implementation == MOSAIC_GPU:
        return kernel()
    if max_auto_shards(mesh_of(x)) > 1:
        return lax.cond(on_one_gpu(), kernel, portable)
    return lax.platform_dependent(cuda=kernel, default=portable)


def defer(
    implementation: Implementation | None,
    kernel: Callable[..., Any],
    results: Any,
    *operands: Any,
    rank: int | None = None,
    fallback: Fallback | None = None,
) -> Any:
    """`deferred.call`, imported late so that its rules are registered only if a kernel is used."""
    from jaxloss._jax import deferred

    named = implementation == MOSAIC_GPU
    return deferred.call(named, kernel, rank, None if named else fallback, results, *operands)
