"""What the callers of the kernels share. Importing it does not import Pallas."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from jaxloss._checks import MOSAIC_GPU

THREADS = 128  # In a warpgroup.
Result = TypeVar("Result")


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
    from jaxloss._jax import deferred

    return deferred.call(implementation == MOSAIC_GPU, kernel, rank, results, *operands)
