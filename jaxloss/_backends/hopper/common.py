"""What the callers of the kernels share. Importing it does not import Pallas."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jax import lax

from jaxloss._checks import MOSAIC_GPU
from jaxloss._jax.target import on_one_gpu
from jaxloss._sharding.layout import hidden_shards, mesh_of

THREADS = 128  # In a warpgroup.
Result = TypeVar("Result")


class Results(NamedTuple):
    """What a kernel on logits or on the head writes. Any part may be None."""

    rows: Any  # `RowStats`.
    matrix: Any  # One entry for each logit, such as its gradient or its exponential.
    offsets: Any = None  # Those of `half_logits`.


class Fallback(NamedTuple):
    """XLA's way to a kernel's results, for a choice that is made when the program is lowered."""

    run: Callable[..., Any]  # Takes the kernel's operands, and returns all its results.
    rank: int  # Of the first operand, without the axes of a `vmap`.
    is_better: Callable[..., bool]  # Given the `_jax.origin` of each of the `large` operands.
    class_axis: int  # Of the first operand, from the end. The kernel cannot take it split.
    large: int  # How many leading operands have the shape of the first.


def on_cuda(
    implementation: str | None, x: Any, kernel: Callable[[], Result], portable: Callable[[], Result]
) -> Result:
    """Runs `kernel` on CUDA and `portable` elsewhere, as a GPU host can have arrays on its CPU.

    If the operand `x` shows no mesh, the program must also have one device, or XLA might have to
    gather `x`. A kernel that was asked for by name has no fallback, and raises on another
    platform.
    """
    if implementation == MOSAIC_GPU:
        return kernel()
    if hidden_shards(mesh_of(x)) > 1:
        return lax.cond(on_one_gpu(), kernel, portable)
    return lax.platform_dependent(cuda=kernel, default=portable)


def defer(
    implementation: str | None,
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
