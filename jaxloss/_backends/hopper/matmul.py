"""A matrix product that hands each tile of logits to its caller, in registers.

A block stays on its multiprocessor and takes job after job. One of its warpgroups copies operands
into a ring of stages, and two multiply them, each for a tile of its own. The two blocks of a
cluster have the same classes, and share the copies of the weight. Sizes were tuned on an H100.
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

TILE = 128  # Tokens, and classes.
_GROUPS = 2  # The warpgroups that multiply.
PAIR = _GROUPS * TILE

_FEW_FEATURES = 1536
_CACHED_BANDS = 8  # Jobs that run together lie in this many bands, which stay in the L2 cache.
_FEWEST_RUNS = 16
_SLOTS = TILE // LINE  # The square buffers through which a warpgroup stores a line of columns.
_SWIZZLED = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
_TILED = (plgpu.TilingTransform((8, LINE)), *_SWIZZLED)  # type: ignore[abstract]


class Job(NamedTuple):
    """`TILE` tokens by some of the classes: those of a block, or for a consumer its own."""

    row: Array
    share: Array


class Consumer(Protocol):
    """What a warpgroup does with its tiles of one job."""

    def begin(self) -> Any:
        """The first state."""

    def expect(self, first: Array) -> Callable[[Any, Array], Any]:
        """Called before the tile from class `first` is formed. The result takes state and tile."""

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
    parts: int  # The blocks of a cluster.

    @property
    def band(self) -> int:
        """The tokens that a cluster takes at once."""
        return self.parts * TILE

    @property
    def pairs(self) -> int:
        return -(-self.classes // PAIR)

    @property
    def shares(self) -> int:
        """Into how many parts the warpgroups divide a row: the range of a consumer's `share`."""
        return self._runs * _GROUPS

    @property
    def _runs(self) -> int:
        """The jobs in a band: as many as give each cluster the same number in all."""
        even = self.clusters // math.gcd(self.clusters, -(-self.tokens // self.band))
        return min(even * -(-min(_FEWEST_RUNS, self.clusters) // even), self.pairs)

    @property
    def _steps(self) -> int:
        return self.features // LINE

    @property
    def _sharing(self) -> int:
        """The warpgroups that read each stage.

        Two need fewer copies, but leave the matrix units idle while they consume their tiles. With
        few features that would be much of the time, so they take turns instead.
        """
        return 1 if self.features <= _FEW_FEATURES else _GROUPS

    @property
    def _stages(self) -> int:
        return 6 if self._sharing == 1 else 4  # 192 KiB.

    @property
    def _two_views(self) -> bool:
        """A tiled copy takes a multiple of 8 rows. A plain one takes any, to the same places."""
        return self.class_axis == 0 and not is_interpreted()

    def launch(
        self, consumer: Callable[..., Consumer], inputs: Any, results: Any, name: str
    ) -> Any:
        """Runs `consumer(job, store, inputs, results)`, on references, up to `inputs.tokens`.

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
            # A waiter must see every phase of a barrier, so those that take turns have their own.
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
        """`function` takes each pair's first class. Shares interleave, which saves up to 3%."""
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
        # A block must outlive the signals that its neighbour sends it.
        pl.loop(0, jnp.minimum(count, stages))(lambda i: plgpu.barrier_wait(scratch.empty.at[i]))

    def _consume(self, consumer: Any, inputs: Any, results: Any, scratch: _Scratch) -> None:
        group = lax.axis_index(GROUP)
        others = self._steps if self._sharing == 1 else 0  # The stages of the other's turn.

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
        """A tile from the stages that begin at `slot`, and the slot after them."""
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
    """Writes `LINE` columns of a tile. The copy engine drops what lies outside the matrix."""
    for slot in range(_SLOTS):
        buffer, top = staging.at[lax.axis_index(GROUP), slot], slot * LINE
        plgpu.wait_smem_to_gmem(_SLOTS - 1, wait_read_only=True)
        buffer[...] = x[top : top + LINE]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, matrix.at[pl.ds(row + top, LINE), pl.ds(column, LINE)])


def choose_grid() -> tuple[int, int]:
    """The clusters that fill this process's GPU, and their blocks. Any give the right result."""
    if not is_interpreted():
        cores = (d.core_count for d in jax.local_devices() if hasattr(d, "compute_capability"))
        return next(cores, 132) // 2, 2
    # A waiting warpgroup can hold one of XLA's threads, of which each core or device brings one.
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if max(usable or 1, jax.local_device_count()) < 8:
        raise cannot_run("needs 8 cores or jax_num_cpu_devices=8 in the interpreter")
    return 2, 1
