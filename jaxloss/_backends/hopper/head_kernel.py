"""The fused head's kernel: what it does with each tile of logits that `matmul` leaves in registers.

A row's classes are divided into shares, each of which goes to one warpgroup. Each thread sums its
own entries of a share, as in the dense kernel. XLA merges the shares after the kernel.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper import partials
from jaxloss._backends.hopper.common import Written
from jaxloss._backends.hopper.head_types import ALIGNMENTS, LINE, NO_STATISTICS, Request, Writes
from jaxloss._backends.hopper.matmul import PAIR, TILE, Job, Matmul
from jaxloss._backends.hopper.partials import Edge, Fragment, RowInputs
from jaxloss._backends.hopper.pipeline import blocks_with, choose_grid, line_of
from jaxloss._jax.inline import inlined
from jaxloss._jax.mosaic import full, load, side_by_side, store
from jaxloss._jax.wanted import filled, only
from jaxloss._math.merge import Group, merge, merge_stacked
from jaxloss._math.stats import Form, RowStats, keep
from jaxloss._sharding.layout import pad_to

_LAYOUT = plgpu.Layout.WGMMA
_PIECE = (TILE, 8)  # The narrowest part of a tile in which every thread has entries.


def run(form: Form, class_axis: int, writes: Writes, wanted: Written, given: Request) -> Written:
    tokens, classes = len(given.hidden), given.weight.shape[class_axis]
    inputs = _aligned(given, class_axis)
    features = sum(hidden.shape[1] for hidden, _ in inputs.pairs)
    shape = len(inputs.hidden), features, classes
    matmul = Matmul(*shape, class_axis, choose_grid(given.hidden), busy=writes == "half_logits")
    tile = (inputs.label // TILE).reshape(-1, TILE, 1)
    every_tile = jnp.arange(matmul.pairs * PAIR // TILE, dtype=tile.dtype)
    labelled = (tile == every_tile[None, None]).any(1).astype(jnp.int32)
    assert inputs.needed is not None
    bands = blocks_with(inputs.needed, matmul.band)

    shares, matrix, offsets = matmul.launch(
        partial(_Consumer, form, classes, writes),
        inputs._replace(needed=None, labelled=labelled, bands=bands),
        _results(form, writes, matmul, inputs),
        name=f"head_{writes}",
    )
    rows = None
    if shares is not None:
        merged = merge_stacked(shares, inputs.scale, form.needs_tanh_tie_fix)
        rows = jax.tree.map(lambda x: keep(given.needed, x[:tokens, None], 0), merged)
    matrix = None if matrix is None else matrix[:tokens, :classes]
    offsets = None if offsets is None else offsets[: -(-classes // TILE), :tokens].T
    return only(wanted, Written(rows, matrix, offsets))


def _results(form: Form, writes: Writes, matmul: Matmul, inputs: Request) -> Written:
    def for_each_row(count: int, like: Any) -> Any:
        return jax.ShapeDtypeStruct((count, *inputs.label.shape), like.dtype)

    matrix: Any = None
    shares = offsets = None
    if writes not in NO_STATISTICS:
        shares = jax.tree.map(partial(for_each_row, matmul.shares), inputs.empty_row(form))
    if writes != "sums":
        # The matrix is at least two `LINE`s wide. With only one, Mosaic drops the index of the
        # line, and stores that lie past the last column would land on that line.
        shape = (matmul.tokens, max(matmul.classes + -matmul.classes % LINE, 2 * LINE))
        matrix = jax.ShapeDtypeStruct(shape, inputs.matrix_dtype(writes))
    if writes == "half_logits":
        offsets = for_each_row(matmul.pairs * PAIR // TILE, jnp.float32)
    return Written(shares, matrix, offsets)


def _aligned(inputs: Request, class_axis: int) -> Request:
    """Pads the inputs to shapes that the TMA accepts and that no plain load overruns."""
    rows, columns = ALIGNMENTS[class_axis]
    names = ("label", "needed", "shift", "d_sums", "scale", "code")
    by_row = jax.tree.map(
        lambda x: pad_to(x[:, 0], 0, PAIR) if x.ndim else x,
        {name: getattr(inputs, name) for name in names},
    )

    def operands(hidden: Array, weight: Array) -> tuple[Array, Array]:
        return pad_to(pad_to(hidden, 0, 8), 1, LINE), pad_to(pad_to(weight, 0, rows), 1, columns)

    hidden, weight = operands(inputs.hidden, inputs.weight)
    adapter = inputs.adapter and operands(
        inputs.adapter[0], pad_to(inputs.adapter[1], 1 - class_axis, LINE)
    )
    bias = None if inputs.bias is None else pad_to(inputs.bias[0], 0, PAIR)
    return inputs._replace(hidden=hidden, weight=weight, bias=bias, adapter=adapter, **by_row)


class _Threads(Group):
    def across(self, reduce: Callable[..., Array], tree: Any) -> Any:
        return jax.tree.map(lambda x: reduce(x, 1), tree)

    def spread(self, x: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, _PIECE, (0,)), _LAYOUT)


class _Consumer:
    """The `matmul.Consumer` that turns tiles into sums, and into what it `writes`."""

    def __init__(
        self,
        form: Form,
        classes: int,
        writes: Writes,
        job: Job,
        write: Any,
        refs: Request,
        out: Written,
    ) -> None:
        self.writes = writes
        self._traced = cache(lambda function: inlined(partial(function, form)))
        self.form, self.job, self.write, self.refs, self.out = form, job, write, refs, out
        self.class_range = refs.class_range or ((0, classes) if classes % PAIR else None)
        self.at = pl.ds(job.row, TILE)
        self.label, self.shift, self.d_sums, self.scale, self.code = jax.tree.map(
            lambda x: _Threads().spread(self._of_rows(x)) if x.ndim else x,
            (refs.label, refs.shift, refs.d_sums, refs.scale, refs.code),
        )

    def _of_rows(self, ref: Any) -> Array:
        return load(ref.at[self.at], _LAYOUT.reduce(1))

    def begin(self) -> RowStats | None:
        if self.out.rows is None:
            return None
        state = jax.tree.map(lambda x: full(_PIECE, x, _LAYOUT), self.refs.empty_row(self.form))
        return state if self.shift is None else state._replace(shift=self.shift)

    def expect(self, first: Array) -> Callable[[Any, Array], Any]:
        """Tiles with no label and no padding, the majority, skip masks: half the instructions."""
        assert self.refs.labelled is not None
        masked = self.refs.labelled[lax.div(self.job.row, TILE), lax.div(first, TILE)] != 0
        if self.class_range is not None:
            masked |= (first < self.class_range[0]) | (first + TILE > self.class_range[1])

        def take(state: Any, logits: Array) -> Any:
            if self.refs.bias is not None:
                bias = load(self.refs.bias.at[pl.ds(first, TILE)], _LAYOUT.reduce(0))
                logits += plgpu.layout_cast(lax.broadcast_in_dim(bias, logits.shape, (1,)), _LAYOUT)
            ways = (partial(self._take, way, first, logits) for way in (True, False))
            return lax.cond(masked, *ways, state)

        return take

    def _take(self, masked: bool, first: Array, logits: Array, state: Any) -> Any:
        rows, edge = RowInputs(None, self.scale, None), None
        if masked:
            rows = rows._replace(label=self.label)
            edge = self.class_range and Edge(first, *self.class_range)
            # Without this, the compiler hoists the work that both branches share, and runs out of
            # registers.
            logits = lax.optimization_barrier(logits)
        width = _PIECE[1]
        column = plgpu.broadcasted_iota(jnp.int32, _PIECE, 1, layout=_LAYOUT)
        pieces = [
            Fragment(logits[:, i : i + width], first + i, edge) for i in range(0, TILE, width)
        ]
        if self.writes == "sums":
            return self._traced(partials.absorb)(state, pieces, column, rows)
        offset = self._offset(first, pieces, column, rows) if self.writes == "half_logits" else None
        dtype, count = self.out.matrix.dtype, line_of(self.out.matrix.dtype) // width
        for start in range(0, len(pieces), count):
            state, found = self._line(state, pieces[start : start + count], column, rows, offset)
            if state is not None:
                # The barrier keeps the sums from being put off until after the stores, which free
                # the registers.
                fixed = state if self.shift is None else state._replace(shift=None)
                state = filled(lax.optimization_barrier(fixed), state)
            self.write(first + start * width, side_by_side(found).astype(dtype))
        return state

    def _offset(self, first: Array, pieces: list[Fragment], *where: Any) -> Array:
        """The tile's offset for `half_logits`, which this also stores."""
        others = (self._traced(partials.other_logits)(x, *where) for x in pieces)
        code = jax.tree.map(lambda x: self._of_rows(x) if x.ndim else x, self.refs.code)
        offset = code.offset(reduce(jnp.maximum, others).max(1))
        store(self.out.offsets.at[lax.div(first, TILE), self.at], offset, None)
        return _Threads().spread(offset)

    def _line(
        self, state: Any, line: list[Fragment], column: Array, rows: RowInputs, offset: Any
    ) -> tuple[Any, list[Array]]:
        """The state after the pieces of one store, and what to write for each."""
        if self.writes == "gradient":
            differentiate = self._traced(partials.of_tile)
            return state, [differentiate(x, column, rows, self.shift, self.d_sums) for x in line]
        if self.writes == "only_logits":
            return state, [x.values for x in line]
        if self.writes == "exponentials":
            return self._traced(partials.absorb_and_exponentiate)(state, line, column, rows)
        state = self._traced(partials.absorb)(state, line, column, rows)
        if self.writes == "logits":
            return state, [x.values for x in line]
        others = (self._traced(partials.other_logits)(x, column, rows) for x in line)
        return state, [self.code.encode(x, offset, self.out.matrix.dtype) for x in others]

    def end(self, state: RowStats | None) -> None:
        if state is not None:
            over_threads = inlined(
                partial(merge, _Threads(), fix_ties=self.form.needs_tanh_tie_fix)
            )
            row = over_threads([state], self.scale)
            at = (self.job.share, self.at)
            jax.tree.map(lambda ref, x: store(ref.at[at], x, None), self.out.rows, row)
