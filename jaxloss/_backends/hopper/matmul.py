"""A matmul that hands each tile of logits to its caller, in registers.

The kernel is persistent: a thread block stays on its multiprocessor and takes job after job. One of
its warpgroups copies operands into a ring buffer of *stages* in shared memory, and two multiply
them, each for a tile of its own. The two blocks of a cluster work on the same classes for different
tokens, and share the copies of the weight. The sizes were tuned on an H100.
"""

import dataclasses
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper.head_types import LINE
from jaxloss._checks import cannot_run
from jaxloss._jax.mosaic import GROUP, PART, block_index, is_interpreted, launch, union

TILE = 128  # A tile has this many tokens and this many classes.
_GROUPS = 2  # The warpgroups that multiply.
# The classes of two neighbouring tiles, one for each of those warpgroups.
PAIR = _GROUPS * TILE

# Up to this many features, the warpgroups take turns at the tensor cores. Above it, the memory
# traffic of taking turns makes the matmul up to 30% slower. See `Matmul._sharing`.
_FEW_FEATURES = 1536
# Jobs that run at the same time lie in this many bands of tokens (see `Matmul.band`), whose hidden
# states stay in the L2 cache.
_CACHED_BANDS = 8
# The fewest jobs that a band is cut into, given enough clusters and classes.
_FEWEST_RUNS = 16
_SLOTS = TILE // LINE  # The square buffers in which a warpgroup stages `LINE` columns of output.
_SWIZZLED = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
_TILED = (plgpu.TilingTransform((8, LINE)), *_SWIZZLED)  # type: ignore[abstract]


class Job(NamedTuple):
    """`TILE` tokens, starting at `row`, by one share of the classes.

    `share` numbers a thread block's share, or, in the job that a `Consumer` gets, its warpgroup's.
    """

    row: Array
    share: Array


class Consumer(Protocol):
    """What a warpgroup does with its tiles of one job."""

    def begin(self) -> Any:
        """The state before the job's first tile."""

    def expect(self, first: Array) -> Callable[[Any, Array], Any]:
        """Called before the matmul of the tile that starts at class `first`.

        Returns a function that takes the state and that tile, and gives the next state.
        """

    def end(self, state: Any) -> None: ...


class _Scratch(NamedTuple):
    hidden: Any
    weight: Any
    full: Any
    empty: Any
    staging: Any


@dataclasses.dataclass(frozen=True)
class Matmul:
    tokens: int
    features: int
    classes: int
    class_axis: int
    clusters: int
    parts: int  # The number of thread blocks in a cluster.

    @property
    def band(self) -> int:
        """The number of tokens that a cluster takes at once."""
        return self.parts * TILE

    @property
    def pairs(self) -> int:
        return -(-self.classes // PAIR)

    @property
    def shares(self) -> int:
        """The number of shares in a row, which is the range of a consumer's `Job.share`."""
        return self._runs * _GROUPS

    @property
    def _runs(self) -> int:
        """The number of jobs in a band, chosen so that all clusters get equally many in total."""
        even = self.clusters // math.gcd(self.clusters, -(-self.tokens // self.band))
        return min(even * -(-min(_FEWEST_RUNS, self.clusters) // even), self.pairs)

    @property
    def _steps(self) -> int:
        return self.features // LINE

    @property
    def _sharing(self) -> int:
        """The number of warpgroups that read each stage.

        Sharing a stage takes fewer copies, but leaves the tensor cores idle while both warpgroups
        consume their tiles. With few features that would be much of the time, so they take turns.
        """
        return 1 if self.features <= _FEW_FEATURES else _GROUPS

    @property
    def _stages(self) -> int:
        return 6 if self._sharing == 1 else 4  # Either takes 192 KiB of shared memory.

    @property
    def _two_views(self) -> bool:
        """Whether the weight's stages are written through an untiled view and read as tiled.

        A tiled copy needs a multiple of 8 rows. An untiled one takes any number, and puts the
        entries in the same places.
        """
        return self.class_axis == 0 and not is_interpreted()

    def launch(
        self, consumer: Callable[..., Consumer], inputs: Any, results: Any, name: str
    ) -> Any:
        """Runs the matmul for the first `inputs.tokens` rows, with a new `Consumer` for each job.

        That is `consumer(job, store, inputs, results)`, where the last two hold references.
        `store(column, x)` writes `LINE` columns of a tile into `results.matrix`, if that is wanted.
        """

        def body(inputs: Any, results: Any, scratch: _Scratch) -> None:
            group = lax.axis_index(GROUP)
            written, read = scratch.weight if self._two_views else (scratch.weight,) * 2

            @pl.when(group == _GROUPS)
            def _() -> None:
                plgpu.set_max_registers(24, action="decrease")
                self._copy(inputs, scratch._replace(weight=written))

            @pl.when(group < _GROUPS)
            def _() -> None:
                plgpu.set_max_registers(240, action="increase")
                self._consume(consumer, inputs, results, scratch._replace(weight=read))

        scratch = self._scratch(inputs.hidden.dtype, stores=results.matrix is not None)
        sizes = {"blocks": self.clusters, "parts": self.parts, "groups": _GROUPS + 1}
        return launch(body, inputs, results, scratch, name=name, **sizes)

    def _scratch(self, dtype: Any, stores: bool) -> _Scratch:
        stages, width = self._stages, self._sharing * TILE
        shape = (stages, LINE, width) if self.class_axis else (stages, width, LINE)
        weight: Any = plgpu.SMEM(shape, dtype, transforms=_TILED)
        if self._two_views:
            weight = union(plgpu.SMEM(shape, dtype, transforms=_SWIZZLED), weight)
        staging = plgpu.SMEM((_GROUPS, _SLOTS, LINE, LINE), dtype, transforms=_TILED)
        return _Scratch(
            plgpu.SMEM((stages, TILE, LINE), dtype, transforms=_TILED),
            weight,
            # A waiter must see every phase of a barrier, so warpgroups that take turns each have
            # their own barriers.
            plgpu.Barrier(num_arrivals=2, num_barriers=stages * _GROUPS // self._sharing),
            plgpu.ClusterBarrier(
                collective_axes=(PART,), num_arrivals=self._sharing, num_barriers=stages
            ),
            staging if stores else None,
        )

    def _over_jobs(self, tokens: Array, function: Callable[[Job, Any], Any], state: Any) -> Any:
        bands, runs = lax.div(tokens + (self.band - 1), self.band), self._runs

        def on_turn(turn: Array, state: Any) -> Any:
            number = block_index() + turn * self.clusters
            before = lax.div(number, _CACHED_BANDS * runs) * _CACHED_BANDS
            number, here = number - before * runs, jnp.minimum(bands - before, _CACHED_BANDS)
            row = (before + lax.rem(number, here)) * self.band + lax.axis_index(PART) * TILE
            return function(Job(row, lax.div(number, here)), state)

        turns = lax.div(bands * runs - block_index() + (self.clusters - 1), self.clusters)
        return lax.fori_loop(0, turns, on_turn, state)

    def _over_pairs(self, job: Job, function: Callable[[Array, Any], Any], state: Any) -> Any:
        """Folds `function` over the job's pairs of tiles, giving it the first class of each.

        The pairs of different shares are interleaved, which saves up to 3%.
        """
        runs = self._runs
        count = lax.div(self.pairs - job.share + (runs - 1), runs)
        return lax.fori_loop(
            0, count, lambda i, state: function((job.share + i * runs) * PAIR, state), state
        )

    def _copy(self, inputs: Any, scratch: _Scratch) -> None:
        stages, width = self._stages, self._sharing * TILE

        def on_step(job: Job, first: Array, turn: int, step: Array, count: Array) -> Array:
            slot, features = lax.rem(count, stages), pl.ds(step * LINE, LINE)
            pl.when(count >= stages)(lambda: plgpu.barrier_wait(scratch.empty.at[slot]))
            full, classes = scratch.full.at[turn * stages + slot], pl.ds(first + turn * TILE, width)
            hidden = inputs.hidden.at[pl.ds(job.row, TILE), features]
            weight = inputs.weight.at[
                (features, classes) if self.class_axis else (classes, features)
            ]
            plgpu.copy_gmem_to_smem(hidden, scratch.hidden.at[slot], full)
            plgpu.copy_gmem_to_smem(weight, scratch.weight.at[slot], full, collective_axes=PART)
            return count + 1

        def on_pair(job: Job, first: Array, count: Array) -> Array:
            for turn in range(_GROUPS // self._sharing):
                count = lax.fori_loop(0, self._steps, partial(on_step, job, first, turn), count)
            return count

        count = self._over_jobs(
            inputs.tokens, lambda job, count: self._over_pairs(job, partial(on_pair, job), count), 0
        )
        # A block must not exit before the signals from the other block of its cluster arrive.
        pl.loop(0, jnp.minimum(count, stages))(lambda i: plgpu.barrier_wait(scratch.empty.at[i]))

    def _consume(self, consumer: Any, inputs: Any, results: Any, scratch: _Scratch) -> None:
        group = lax.axis_index(GROUP)
        # The stages to skip, which belong to the other warpgroup's turn.
        others = self._steps if self._sharing == 1 else 0

        def on_job(job: Job, slot: Array) -> Array:
            store = partial(_store, scratch.staging, results.matrix, job.row)
            work = consumer(Job(job.row, job.share * _GROUPS + group), store, inputs, results)

            def on_pair(first: Array, carry: Any) -> Any:
                take = work.expect(first + group * TILE)
                accumulator = plgpu.ACC((TILE, TILE), jnp.float32)
                logits, slot = pl.run_scoped(
                    partial(self._multiply, scratch, carry[0]), accumulator
                )
                return lax.rem(slot + others, self._stages), take(carry[1], logits)

            slot, state = self._over_pairs(job, on_pair, (slot, work.begin()))
            work.end(state)
            return slot

        self._over_jobs(inputs.tokens, on_job, lax.rem(group * others, self._stages))
        if scratch.staging is not None:
            plgpu.wait_smem_to_gmem(0)

    def _multiply(self, scratch: _Scratch, slot: Array, total: Any) -> tuple[Array, Array]:
        """Multiplies the stages from `slot` on. Returns the tile and the slot after them."""
        group, alone = lax.axis_index(GROUP), self._sharing == 1
        classes = slice(None) if alone else pl.ds(group * TILE, TILE)

        def on_step(step: Array, slots: tuple[Array, Array]) -> tuple[Array, Array]:
            last, slot = slots
            plgpu.barrier_wait(scratch.full.at[group * self._stages + slot if alone else slot])
            weight = scratch.weight.at[slot]
            weight = (
                weight.at[:, classes] if self.class_axis else weight.at[classes].transpose((1, 0))
            )
            plgpu.wgmma(total, scratch.hidden.at[slot], weight)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(scratch.empty.at[last]))
            return slot, jnp.where(slot == self._stages - 1, 0, slot + 1)

        last, following = lax.fori_loop(0, self._steps, on_step, (slot, slot))
        logits = total[...]
        plgpu.barrier_arrive(scratch.empty.at[last])
        return logits, following


def _store(staging: Any, matrix: Any, row: Array, column: Array, x: Array) -> None:
    """Writes `LINE` columns of a tile. The TMA drops what lies outside the matrix."""
    for slot in range(_SLOTS):
        buffer, top = staging.at[lax.axis_index(GROUP), slot], slot * LINE
        plgpu.wait_smem_to_gmem(_SLOTS - 1, wait_read_only=True)
        buffer[...] = x[top : top + LINE]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, matrix.at[pl.ds(row + top, LINE), pl.ds(column, LINE)])


def choose_grid() -> tuple[int, int]:
    """The number of clusters that fills this process's GPU, and the thread blocks in each.

    The result of the matmul is right for any grid.
    """
    if not is_interpreted():
        cores = (d.core_count for d in jax.local_devices() if hasattr(d, "compute_capability"))
        return next(cores, 132) // 2, 2
    # In the interpreter, a waiting warpgroup can block one of XLA's host threads. XLA has one of
    # those for each core or device.
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if max(usable or 1, jax.local_device_count()) < 8:
        raise cannot_run("needs 8 cores or jax_num_cpu_devices=8 in the interpreter")
    return 2, 1
