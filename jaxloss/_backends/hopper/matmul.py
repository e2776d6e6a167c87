"""A matmul that hands each tile of logits to its caller, in registers.

Each of the two warpgroups that multiply (see `pipeline`) has a tile of its own. The two blocks of a
cluster work on the same classes for different tokens, and share the copies of the weight. The sizes
were tuned on an H100.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper import pipeline
from jaxloss._backends.hopper.head_types import LINE
from jaxloss._backends.hopper.pipeline import GROUPS, STORED_ROWS, SWIZZLED, TILED, Grid
from jaxloss._jax.mosaic import GROUP, PART, is_interpreted, union

TILE = 128  # A tile has this many tokens and this many classes.
# The classes of two neighbouring tiles, one for each of the warpgroups that multiply.
PAIR = GROUPS * TILE

# Up to this many features, the warpgroups take turns at the tensor cores. Above it, the memory
# traffic of taking turns makes the matmul up to 30% slower. See `Matmul._sharing`.
_FEW_FEATURES = 1536
_FEW_IF_BUSY = 2048  # The same for a consumer that takes about twice as long over a tile.
# Jobs that run at the same time lie in this many bands of tokens (see `Matmul.band`), whose hidden
# states stay in the L2 cache.
_CACHED_BANDS = 8
# The fewest jobs that a band is cut into, given enough clusters and classes.
_FEWEST_RUNS = 16
_SHORT_JOB, _JOB_COST = 4, 0.5  # In pairs of tiles. The second is for merging and storing the sums.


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
    features: int  # Of all the pairs of operands together.
    classes: int
    class_axis: int
    grid: Grid
    busy: bool

    @property
    def band(self) -> int:
        """The number of tokens that a cluster takes at once."""
        return self.grid.parts * TILE

    @property
    def pairs(self) -> int:
        return -(-self.classes // PAIR)

    @property
    def shares(self) -> int:
        """The number of shares in a row, which is the range of a consumer's `Job.share`."""
        return self._runs * GROUPS

    @property
    def _runs(self) -> int:
        """The number of jobs in a band, chosen so that all clusters get equally many in total.

        With few classes those jobs would be too short to repay their start and their end.
        """
        clusters, bands = self.grid.clusters, -(-self.tokens // self.band)
        even = clusters // math.gcd(clusters, bands)
        most = min(even * -(-min(_FEWEST_RUNS, clusters) // even), self.pairs)

        def time(runs: int) -> float:
            return -(-bands * runs // clusters) * (-(-self.pairs // runs) + _JOB_COST)

        return most if self.pairs >= _SHORT_JOB * most else min(range(most, 0, -1), key=time)

    @property
    def _steps(self) -> int:
        return self.features // LINE

    @property
    def _sharing(self) -> int:
        """The number of warpgroups that read each stage.

        Sharing a stage takes fewer copies, but leaves the tensor cores idle while both warpgroups
        consume their tiles. With few features that would be much of the time, so they take turns.
        """
        return 1 if self.features <= (_FEW_IF_BUSY if self.busy else _FEW_FEATURES) else GROUPS

    @property
    def _stages(self) -> int:
        return pipeline.STAGE_BYTES // ((1 + self._sharing) * TILE * LINE * 2)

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
        """Runs the matmul, with a new `Consumer` for each job.

        That is `consumer(job, store, inputs, results)`, where the last two hold references.
        `store(column, x)` writes 128 bytes of each row of a tile into `results.matrix`.
        `inputs.bands` holds the numbers of the bands to compute, and how many of those there are.
        """

        def with_view(view: int, function: Callable[..., None]) -> Callable[..., None]:
            return lambda inputs, results, scratch: function(
                inputs,
                results,
                scratch._replace(weight=scratch.weight[view]) if self._two_views else scratch,
            )

        copy, consume = with_view(0, self._copy), with_view(1, partial(self._consume, consumer))
        scratch = self._scratch(inputs.hidden.dtype, results.matrix)
        return self.grid.launch(copy, consume, inputs, results, scratch, name)

    def _scratch(self, dtype: Any, matrix: Any) -> _Scratch:
        stages, width = self._stages, self._sharing * TILE
        shape = (stages, LINE, width) if self.class_axis else (stages, width, LINE)
        weight: Any = plgpu.SMEM(shape, dtype, transforms=TILED)
        if self._two_views:
            weight = union(plgpu.SMEM(shape, dtype, transforms=SWIZZLED), weight)
        return _Scratch(
            plgpu.SMEM((stages, TILE, LINE), dtype, transforms=TILED),
            weight,
            *pipeline.barriers(stages, self._sharing),
            None if matrix is None else pipeline.staging_for(matrix.dtype),
        )

    def _over_jobs(self, inputs: Any, function: Callable[[Job, Any], Any], state: Any) -> Any:
        (numbers, bands), runs = inputs.bands, self._runs

        def on_number(number: Array, state: Any) -> Any:
            before = lax.div(number, _CACHED_BANDS * runs) * _CACHED_BANDS
            number, here = number - before * runs, jnp.minimum(bands - before, _CACHED_BANDS)
            row = numbers[before + lax.rem(number, here)] * self.band + lax.axis_index(PART) * TILE
            return function(Job(row, lax.div(number, here)), state)

        return self.grid.over_jobs(bands * runs, on_number, state)

    def _over_pairs(self, job: Job, function: Callable[[Array, Any], Any], state: Any) -> Any:
        """Folds `function` over the job's pairs of tiles, giving it the first class of each.

        The pairs of different shares are interleaved, which saves up to 3%.
        """
        runs = self._runs
        count = lax.div(self.pairs - job.share + (runs - 1), runs)
        return lax.fori_loop(
            0, count, lambda i, state: function((job.share + i * runs) * PAIR, state), state
        )

    def _copy(self, inputs: Any, _: Any, scratch: _Scratch) -> None:
        stages, width = self._stages, self._sharing * TILE

        def on_step(
            pair: Any, job: Job, first: Array, turn: int, step: Array, count: Array
        ) -> Array:
            slot, features = pipeline.claim(scratch.empty, stages, count), pl.ds(step * LINE, LINE)
            full, classes = scratch.full.at[turn * stages + slot], pl.ds(first + turn * TILE, width)
            hidden = pair[0].at[pl.ds(job.row, TILE), features]
            weight = pair[1].at[(features, classes) if self.class_axis else (classes, features)]
            plgpu.copy_gmem_to_smem(hidden, scratch.hidden.at[slot], full)
            plgpu.copy_gmem_to_smem(weight, scratch.weight.at[slot], full, collective_axes=PART)
            return count + 1

        def on_pair(job: Job, first: Array, count: Array) -> Array:
            for turn in range(GROUPS // self._sharing):
                for pair in inputs.pairs:
                    step = partial(on_step, pair, job, first, turn)
                    count = lax.fori_loop(0, pair[0].shape[1] // LINE, step, count)
            return count

        count = self._over_jobs(
            inputs, lambda job, count: self._over_pairs(job, partial(on_pair, job), count), 0
        )
        pipeline.drain(scratch.empty, stages, count)

    def _consume(self, consumer: Any, inputs: Any, results: Any, scratch: _Scratch) -> None:
        group = lax.axis_index(GROUP)
        # The stages to skip, which belong to the other warpgroup's turn.
        others = self._steps if self._sharing == 1 else 0
        when_full = partial(self._when_full, scratch)

        def on_job(job: Job, slot: Array) -> Array:
            store = partial(_store, scratch.staging, results.matrix, job.row)
            work = consumer(Job(job.row, job.share * GROUPS + group), store, inputs, results)

            def on_pair(first: Array, carry: Any) -> Any:
                take = work.expect(first + group * TILE)
                logits, slot = pipeline.multiply(
                    (TILE, TILE), when_full, scratch.empty, self._stages, carry[0], self._steps
                )
                return lax.rem(slot + others, self._stages), take(carry[1], logits)

            slot, state = self._over_pairs(job, on_pair, (slot, work.begin()))
            work.end(state)
            return slot

        self._over_jobs(inputs, on_job, lax.rem(group * others, self._stages))
        if scratch.staging is not None:
            plgpu.wait_smem_to_gmem(0)

    def _when_full(self, scratch: _Scratch, slot: Array) -> tuple[Any, Any]:
        group, alone = lax.axis_index(GROUP), self._sharing == 1
        classes = slice(None) if alone else pl.ds(group * TILE, TILE)
        plgpu.barrier_wait(scratch.full.at[group * self._stages + slot if alone else slot])
        weight = scratch.weight.at[slot]
        weight = weight.at[:, classes] if self.class_axis else weight.at[classes].transpose((1, 0))
        return scratch.hidden.at[slot], weight


def _store(staging: Any, matrix: Any, row: Array, column: Array, x: Array) -> None:
    """The TMA drops what lies outside the matrix."""
    for turn, top in enumerate(range(0, TILE, STORED_ROWS)):
        buffer = pipeline.stage(staging, turn, x[top : top + STORED_ROWS])
        window = pl.ds(row + top, STORED_ROWS), pl.ds(column, x.shape[1])
        plgpu.copy_smem_to_gmem(buffer, matrix.at[window])
