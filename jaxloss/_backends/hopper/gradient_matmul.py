"""The two matmuls that turn the gradient of the logits into those of `hidden` and the weight.

cuBLAS is as fast, but the host must know its sizes. To skip ignored tokens with it, the host would
have to wait for their count, and the weight's gradient would have to be added up from chunks in a
float32 buffer. This kernel reads a list of the blocks of rows that have a gradient, on the device.
It also adds to the weight's gradient in place, and needs no tuning when it is compiled. See
`pipeline` for its structure.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper import pipeline
from jaxloss._backends.hopper.head_types import LINE, HiddenRequest, WeightRequest, most_planes
from jaxloss._backends.hopper.pipeline import GROUPS, STORED_ROWS, TILED, Grid
from jaxloss._jax.mosaic import GROUP, PART, is_interpreted, load
from jaxloss._math.stats import keep
from jaxloss._sharding.layout import pad_to

_HEIGHT = GROUPS * STORED_ROWS  # The rows of a thread block's tile.
# The widths that a tile can have, each with its relative cost for one column. A narrow tile moves
# more operands through shared memory for the same arithmetic.
_WIDTHS = {256: 1.0, 192: 1.03, 128: 1.15}
# Jobs that run at the same time span at most this many tiles of the features, so that they find
# most of their operands in the L2 cache.
_CACHED_TILES = 16
# A tile of the array that is added to is fetched into the L2 cache this many steps before the end.
# That saves 5% with 2048 tokens. Fetched much earlier, it pushes operands out.
_PREFETCH_STEPS = 8
_LAYOUT = plgpu.Layout.WGMMA


class _Inputs(NamedTuple):
    left: Any
    right: Any
    tiles: Any  # How many tiles to compute along the result's axis that is not the features.
    steps: Any  # How many `LINE`s of the contracted axis to add up.
    # The tokens lie along one of those two axes. This lists which of its tiles or steps are meant.
    blocks: Any
    planes: Any = None  # If given, the steps are dealt over this many partial results.
    scale: Any = None  # A factor on the product.
    outer: Any = None  # A vector for each axis, whose outer product is added to the result.
    overwrites: Any = None  # If given and 0, the result is added to what its array holds.


class _Scratch(NamedTuple):
    left: Any
    right: Any
    full: Any
    empty: Any
    staging: Any


class _Job(NamedTuple):
    row: Array
    column: Array
    plane: Any
    first_step: Any
    steps: Array


def hidden_gradient(class_axis: int, request: HiddenRequest) -> Array:
    """`matrix @ weight` in float32. The rows that are not live are 0.

    This result has few tiles, each a sum over all classes, and too few of them would leave
    multiprocessors idle. So the classes are dealt over several *planes* of partial sums, as many as
    fill the last round of jobs best.
    """
    matrix, weight = _aligned(request.matrix), _aligned(request.weight)
    tokens, features = len(matrix), weight.shape[1 - class_axis]
    matmul = _Matmul(
        pipeline.choose_grid(request.matrix), (tokens, features), 1, (False, class_axis == 1)
    )
    most = min(most_planes(tokens, features), steps := matrix.shape[1] // LINE)
    blocks, tiles = pipeline.blocks_with(request.live, matmul.cluster_tile[0])
    counts = jnp.arange(1, most + 1, dtype=jnp.int32)
    rounds = -(-tiles * matmul.feature_tiles * counts // matmul.grid.clusters)
    # Storing a tile takes about as long as 8 steps.
    planes = 1 + lax.argmin(rounds * (-(-steps // counts) + 8), 0, jnp.int32)
    inputs = _Inputs(matrix, weight, tiles, jnp.int32(steps), blocks, planes)
    parts = matmul.run(
        inputs, jax.ShapeDtypeStruct((most, tokens, features), jnp.float32), "hidden"
    )
    # A plane that is not in use is read as the first, which is then in the cache.
    used = counts <= planes
    total = keep(used[:, None, None], parts[keep(used, counts - 1)]).sum(0)
    return keep(request.live, total[: len(request.matrix), : request.weight.shape[1 - class_axis]])


def weight_gradient(class_axis: int, dtype: Any, request: WeightRequest) -> Array:
    """`scale * matrix.T @ hidden + outer` over the live tokens, laid out as the weight."""
    given = request.matrix, request.hidden
    order = slice(None, None, -1 if class_axis else 1)
    (left, right), (height, width) = map(_aligned, given[order]), (x.shape[1] for x in given[order])
    shape = left.shape[1], right.shape[1]
    matmul = _Matmul(pipeline.choose_grid(request.matrix), shape, 1 - class_axis, (True, False))
    tiles: Any = jnp.int32(-(-shape[class_axis] // matmul.cluster_tile[class_axis]))
    result: Any = jax.ShapeDtypeStruct(shape, dtype)
    (blocks, steps), overwrites = pipeline.blocks_with(request.live, LINE), None
    if request.total is not None:
        assert request.overwrites is not None
        result, overwrites = _aligned(request.total), request.overwrites.astype(jnp.int32)
        tiles = keep(request.overwrites | (steps > 0), tiles)
    outer = None
    if request.outer is not None:  # Padded so that no plain load overruns them.
        pairs = zip(request.outer[order], matmul.cluster_tile, strict=True)
        outer = tuple(pad_to(x[0], 0, multiple) for x, multiple in pairs)
    inputs = _Inputs(left, right, tiles, steps, blocks, None, request.scale, outer, overwrites)
    return matmul.run(inputs, result, "weight")[:height, :width]


def _aligned(x: Array) -> Array:
    return pad_to(pad_to(x, 0, LINE), 1, LINE)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    """`left @ right`, in tiles whose rows the two warpgroups of a block divide between them."""

    grid: Grid
    shape: tuple[int, int]  # Of the result.
    feature_axis: int  # Of the result.
    transposed: tuple[bool, bool]  # Whether `left` and `right` are stored transposed.

    @property
    def _sums_tokens(self) -> bool:
        return self.transposed[0]

    @property
    def _width(self) -> int:
        return min(_WIDTHS, key=lambda width: -(-self.shape[1] // width) * width * _WIDTHS[width])

    @property
    def _cluster_axis(self) -> int:
        """The axis along which a cluster's tiles lie. Along the rows they share more operands."""
        return int(self.feature_axis == 0 and -(-self.shape[0] // _HEIGHT) % self.grid.parts != 0)

    @property
    def cluster_tile(self) -> tuple[int, int]:
        parts = (1, self.grid.parts) if self._cluster_axis else (self.grid.parts, 1)
        return _HEIGHT * parts[0], self._width * parts[1]

    @property
    def feature_tiles(self) -> int:
        return -(-self.shape[self.feature_axis] // self.cluster_tile[self.feature_axis])

    @property
    def _stages(self) -> int:
        return pipeline.STAGE_BYTES // ((_HEIGHT + self._width) * LINE * 2)

    def run(self, inputs: _Inputs, result: Any, name: str) -> Array:
        """`result` is the type of a new array, or an array to add to."""

        def stages(shape: tuple[int, int], transposed: bool) -> Any:
            shape = shape[::-1] if transposed else shape
            return plgpu.SMEM((self._stages, *shape), inputs.left.dtype, transforms=TILED)

        scratch = _Scratch(
            stages((_HEIGHT, LINE), self.transposed[0]),
            stages((LINE, self._width), self.transposed[1]),
            *pipeline.barriers(self._stages, GROUPS),
            pipeline.staging_for(result.dtype),
        )
        name = f"head_{name}_gradient"
        return self.grid.launch(self._copy, self._consume, inputs, result, scratch, name)

    def _over_jobs(self, inputs: _Inputs, function: Any, state: Any) -> Any:
        count, across = inputs.tiles * self.feature_tiles, self.feature_tiles
        # Each group reads all of the long operand, so a narrow last one would wait on memory.
        group = -(-across // -(-across // _CACHED_TILES))

        def on_number(number: Array, state: Any) -> Any:
            plane, first, steps = None, jnp.int32(0), inputs.steps
            if inputs.planes is not None:
                plane, number = lax.div(number, count), lax.rem(number, count)
                first = lax.div(plane * steps, inputs.planes)
                steps = lax.div((plane + 1) * steps, inputs.planes) - first
            before = lax.div(number, group * inputs.tiles) * group
            number -= before * inputs.tiles
            here = jnp.minimum(across - before, group)
            along = lax.div(number, here)
            along = along if self._sums_tokens else inputs.blocks[along]
            tile = before + lax.rem(number, here), along
            tile = tile[::-1] if self.feature_axis else tile
            corner = [index * size for index, size in zip(tile, self.cluster_tile, strict=True)]
            axis = self._cluster_axis
            corner[axis] += lax.axis_index(PART) * (_HEIGHT, self._width)[axis]
            return function(_Job(corner[0], corner[1], plane, first, steps), state)

        planes = 1 if inputs.planes is None else inputs.planes
        return self.grid.over_jobs(count * planes, on_number, state)

    def _copy(self, inputs: _Inputs, result: Any, scratch: _Scratch) -> None:
        def on_step(job: _Job, step: Array, count: Array) -> Array:
            line = inputs.blocks[step] if self._sums_tokens else job.first_step + step
            slot, inner = (
                pipeline.claim(scratch.empty, self._stages, count),
                pl.ds(line * LINE, LINE),
            )
            windows = (pl.ds(job.row, _HEIGHT), inner), (inner, pl.ds(job.column, self._width))
            for i, window in enumerate(windows):
                plgpu.copy_gmem_to_smem(
                    inputs[i].at[window[::-1] if self.transposed[i] else window],
                    scratch[i].at[slot],
                    scratch.full.at[slot],
                    collective_axes=None if i == self._cluster_axis else PART,
                )
            if inputs.overwrites is not None:
                due = step == jnp.maximum(job.steps - _PREFETCH_STEPS, 0)
                tile = result.at[windows[0][0], windows[1][1]]
                pl.when(due & (inputs.overwrites == 0))(lambda: plgpu.async_prefetch(tile))
            return count + 1

        def on_job(job: _Job, count: Array) -> Array:
            return lax.fori_loop(0, job.steps, partial(on_step, job), count)

        pipeline.drain(scratch.empty, self._stages, self._over_jobs(inputs, on_job, 0))

    def _consume(self, inputs: _Inputs, result: Any, scratch: _Scratch) -> None:
        top = lax.axis_index(GROUP) * STORED_ROWS

        def when_full(slot: Array) -> tuple[Any, Any]:
            plgpu.barrier_wait(scratch.full.at[slot])
            left, right, rows = (
                scratch.left.at[slot],
                scratch.right.at[slot],
                pl.ds(top, STORED_ROWS),
            )
            return (
                left.at[:, rows].transpose((1, 0)) if self.transposed[0] else left.at[rows],
                right.transpose((1, 0)) if self.transposed[1] else right,
            )

        def on_job(job: _Job, slot: Array) -> Array:
            shape = STORED_ROWS, self._width
            tile, slot = pipeline.multiply(
                shape, when_full, scratch.empty, self._stages, slot, job.steps
            )
            self._store(inputs, result, scratch.staging, job._replace(row=job.row + top), tile)
            return slot

        self._over_jobs(inputs, on_job, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)

    def _store(self, inputs: _Inputs, result: Any, staging: Any, job: _Job, tile: Array) -> None:
        line, rows = pipeline.line_of(staging.dtype), pl.ds(job.row, STORED_ROWS)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The turns start again.

        def spread(vector: Any, axis: int, at: Any) -> Array:
            x = load(vector.at[at], _LAYOUT.reduce(1 - axis))
            return plgpu.layout_cast(lax.broadcast_in_dim(x, (STORED_ROWS, line), (axis,)), _LAYOUT)

        def on_line(turn: int) -> None:
            x, at = tile[:, turn * line :][:, :line], pl.ds(job.column + turn * line, line)
            x = x if inputs.scale is None else x * inputs.scale
            if inputs.outer is not None:
                x += spread(inputs.outer[0], 0, rows) * spread(inputs.outer[1], 1, at)
            buffer = pipeline.stage(staging, turn, x)
            window = result.at[(rows, at) if job.plane is None else (job.plane, rows, at)]
            overwrite = partial(plgpu.copy_smem_to_gmem, buffer, window)
            if inputs.overwrites is None:
                overwrite()
            else:
                lax.cond(inputs.overwrites != 0, overwrite, partial(_add, buffer, window))

        @pl.when(job.row < self.shape[0])
        def _() -> None:
            for turn in range(self._width // line):
                inside = self.shape[1] % self.cluster_tile[1] == 0
                pl.when(inside or job.column + turn * line < self.shape[1])(partial(on_line, turn))


def _add(buffer: Any, window: Any) -> None:
    """The TMA adds in the L2 cache. Each entry gets one term, so the result is deterministic."""
    if is_interpreted():  # The interpreter has no such copy.
        window[...] += buffer[...]
    else:
        plgpu.copy_smem_to_gmem(buffer, window, reduction_op="add")
