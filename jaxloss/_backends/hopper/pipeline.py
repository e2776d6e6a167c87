"""What the head's matmul kernels share: their warpgroups, their ring buffer and their stores.

These kernels are persistent: a thread block stays on its multiprocessor and takes job after job.
One of its warpgroups copies operands into a ring buffer of *stages* in shared memory, and two
multiply them. The two blocks of a cluster have one operand in common, and share its copies.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper.head_types import LINE
from jaxloss._checks import cannot_run
from jaxloss._jax.mosaic import GROUP, PART, block_index, is_interpreted, launch
from jaxloss._math.selection import positions
from jaxloss._sharding.layout import mesh_of, pad_to

GROUPS = 2  # The warpgroups that multiply.
STAGE_BYTES = 192 * 2**10  # The shared memory for all stages together.
SWIZZLED = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
TILED = (plgpu.TilingTransform((8, LINE)), *SWIZZLED)  # type: ignore[abstract]
_SLOTS = 2  # The buffers in which a warpgroup stages its output.
STORED_ROWS = 64  # The rows of each of them, which are those of one tensor-core instruction.


class Grid(NamedTuple):
    clusters: int
    parts: int  # The number of thread blocks in a cluster.

    def launch(
        self, copy: Any, consume: Any, inputs: Any, results: Any, scratch: Any, name: str
    ) -> Any:
        """Runs `copy` on one warpgroup and `consume` on the others. See `mosaic.launch`."""

        def body(*refs: Any) -> None:
            @pl.when(lax.axis_index(GROUP) == GROUPS)
            def _() -> None:
                plgpu.set_max_registers(24, action="decrease")
                copy(*refs)

            @pl.when(lax.axis_index(GROUP) < GROUPS)
            def _() -> None:
                plgpu.set_max_registers(240, action="increase")
                consume(*refs)

        sizes = {"blocks": self.clusters, "parts": self.parts, "groups": GROUPS + 1}
        return launch(body, inputs, results, scratch, name=name, **sizes)

    def over_jobs(self, count: Array, function: Callable[[Array, Any], Any], state: Any) -> Any:
        """Folds `function` over this cluster's share of the job numbers below `count`."""
        turns = lax.div(count - block_index() + (self.clusters - 1), self.clusters)
        return lax.fori_loop(
            0, turns, lambda i, state: function(block_index() + i * self.clusters, state), state
        )


def choose_grid(operand: Array) -> Grid:
    """The grid that fills the GPU. The kernels' results are right for any grid.

    That GPU is the one that the operand's mesh shows, or else this process's, or else an H100 SXM.
    """
    if not is_interpreted():
        shown = getattr(mesh_of(operand).abstract_device, "num_cores", None)
        own = (d.core_count for d in jax.local_devices() if hasattr(d, "compute_capability"))
        return Grid((shown or next(own, 132)) // 2, 2)
    # In the interpreter, a waiting warpgroup can block one of XLA's host threads. XLA has one of
    # those for each core or device.
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if max(usable or 1, jax.local_device_count()) < 8:
        raise cannot_run("needs 8 cores or jax_num_cpu_devices=8 in the interpreter")
    return Grid(2, 1)


def blocks_with(rows: Array, size: int) -> tuple[Array, Array]:
    """The numbers of the blocks of `size` rows in which any of `rows` is True, and their count."""
    chosen = pad_to(rows.ravel(), 0, size).reshape(-1, size).any(1)
    numbers, count = positions(chosen, len(chosen))
    return numbers[0], count


def barriers(stages: int, readers: int) -> tuple[Any, Any]:
    """The barriers that say a stage is full, and that its `readers` warpgroups have emptied it.

    A waiter must see every phase of a barrier, so warpgroups that take turns at the stages each
    have their own barriers of the first kind.
    """
    return (
        plgpu.Barrier(num_arrivals=2, num_barriers=stages * GROUPS // readers),
        plgpu.ClusterBarrier(collective_axes=(PART,), num_arrivals=readers, num_barriers=stages),
    )


def claim(empty: Any, stages: int, count: Array) -> Array:
    """Waits until the stage after the first `count` can be overwritten, and returns its slot."""
    slot = lax.rem(count, stages)
    pl.when(count >= stages)(lambda: plgpu.barrier_wait(empty.at[slot]))
    return slot


def drain(empty: Any, stages: int, count: Array) -> None:
    """A block must not exit before the signals from the other block of its cluster arrive."""
    pl.loop(0, jnp.minimum(count, stages))(lambda i: plgpu.barrier_wait(empty.at[i]))


def multiply(
    shape: tuple[int, int],
    when_full: Callable[[Array], tuple[Any, Any]],
    empty: Any,
    stages: int,
    slot: Array,
    steps: Any,
) -> tuple[Array, Array]:
    """The sum of the products of `steps` stages from `slot` on, and the slot after them.

    `when_full(slot)` waits for a stage and returns its two operands.
    """

    def add_up(total: Any) -> tuple[Array, Array]:
        def on_step(step: Array, slots: tuple[Array, Array]) -> tuple[Array, Array]:
            last, slot = slots
            plgpu.wgmma(total, *when_full(slot))
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(empty.at[last]))
            return slot, jnp.where(slot == stages - 1, 0, slot + 1)

        last, following = lax.fori_loop(0, steps, on_step, (slot, slot))
        product = total[...]
        pl.when(steps > 0)(lambda: plgpu.barrier_arrive(empty.at[last]))
        return product, following

    return pl.run_scoped(add_up, plgpu.ACC(shape, jnp.float32))


def line_of(dtype: Any) -> int:
    """The entries in the 128 bytes that one row of a store holds."""
    return 2 * LINE // jnp.dtype(dtype).itemsize


def staging_for(dtype: Any) -> Any:
    tiled = (plgpu.TilingTransform((8, line_of(dtype))), *SWIZZLED)  # type: ignore[abstract]
    return plgpu.SMEM((GROUPS, _SLOTS, STORED_ROWS, line_of(dtype)), dtype, transforms=tiled)


def stage(staging: Any, turn: int, x: Array) -> Any:
    """Puts `x` in a buffer from which the TMA can store it. Turns must follow each other."""
    buffer = staging.at[lax.axis_index(GROUP), turn % _SLOTS]
    plgpu.wait_smem_to_gmem(_SLOTS - 1, wait_read_only=True)
    buffer[...] = x.astype(staging.dtype)
    plgpu.commit_smem()
    return buffer
