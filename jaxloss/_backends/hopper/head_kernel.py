"""The fused head's kernel: what it does with each tile of logits that `matmul` leaves in registers.

A row's classes are divided into shares, each of which goes to one warpgroup. Each thread sums its
own entries of a share, as in the dense kernel. XLA merges the shares after the kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper import partials
from jaxloss._backends.hopper.common import Results
from jaxloss._backends.hopper.head_types import ALIGNMENTS, LINE, Request
from jaxloss._backends.hopper.matmul import PAIR, TILE, Job, Matmul, choose_grid
from jaxloss._backends.hopper.partials import Edge, Fragment, RowInputs
from jaxloss._jax.inline import inlined
from jaxloss._jax.mosaic import full, load, side_by_side, store
from jaxloss._jax.wanted import only
from jaxloss._math.merge import Group, Stack, merge
from jaxloss._math.stats import Form, RowStats, keep
from jaxloss._sharding.layout import pad_to

_LAYOUT = plgpu.Layout.WGMMA
_PIECE = (TILE, 8)  # The narrowest part of a tile in which every thread has entries.


def run(form: Form, class_axis: int, wanted: Results, inputs: Request) -> Results:
    tokens, classes = len(inputs.hidden), inputs.weight.shape[class_axis]
    inputs = _aligned(inputs, class_axis)
    matmul = Matmul(len(inputs.hidden), inputs.hidden.shape[1], classes, class_axis, *choose_grid())
    tile = (inputs.label // TILE).reshape(-1, TILE, 1)
    every_tile = jnp.arange(matmul.pairs * PAIR // TILE, dtype=tile.dtype)
    labelled = (tile == every_tile[None, None]).any(1)

    shares = matrix = None
    if inputs.d_sums is None:
        shape = (matmul.shares, *inputs.label.shape)
        shares = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(shape, x.dtype), inputs.empty_row(form)
        )
    if inputs.shift is not None:
        # The matrix is at least two `LINE`s wide. With only one, Mosaic drops the index of the
        # line, and stores that lie past the last column would land on that line.
        shape = (len(inputs.hidden), max(classes + -classes % LINE, 2 * LINE))
        matrix = jax.ShapeDtypeStruct(shape, inputs.hidden.dtype)
    shares, matrix = matmul.launch(
        partial(_Consumer, form, classes),
        inputs._replace(labelled=labelled.astype(jnp.int32)),
        Results(shares, matrix),
        name="head_sums" if matrix is None else "head_exponentials" if shares else "head_gradient",
    )
    rows = None
    if shares is not None:
        merged = merge(Stack(), [shares], inputs.scale, form.steep)
        written = jnp.arange(tokens, dtype=jnp.int32) < inputs.tokens
        rows = jax.tree.map(lambda x: keep(written, x[:tokens], 0)[:, None], merged)
    found = Results(rows, None if matrix is None else matrix[:tokens, :classes])
    return only(wanted, found)


def _aligned(inputs: Request, class_axis: int) -> Request:
    """Pads the inputs to shapes that the TMA accepts and that no plain load overruns."""
    rows, columns = ALIGNMENTS[class_axis]
    label, shift, d_sums = jax.tree.map(
        lambda x: pad_to(x[:, 0], 0, PAIR), (inputs.label, inputs.shift, inputs.d_sums)
    )
    return inputs._replace(
        hidden=pad_to(pad_to(inputs.hidden, 0, 8), 1, LINE),
        weight=pad_to(pad_to(inputs.weight, 0, rows), 1, columns),
        bias=None if inputs.bias is None else pad_to(inputs.bias[0], 0, PAIR),
        label=label,
        shift=shift,
        d_sums=d_sums,
    )


class _Threads(Group):
    def across(self, reduce: Callable[..., Array], tree: Any) -> Any:
        return jax.tree.map(lambda x: reduce(x, 1), tree)

    def spread(self, x: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, _PIECE, (0,)), _LAYOUT)


class _Consumer:
    """The `matmul.Consumer` that turns tiles into sums, exponentials or a gradient."""

    def __init__(
        self, form: Form, classes: int, job: Job, write: Any, refs: Request, out: Results
    ) -> None:
        self.form, self.job, self.write, self.refs, self.out = form, job, write, refs, out
        self.class_range = refs.class_range or ((0, classes) if classes % PAIR else None)
        self.at = pl.ds(job.row, TILE)
        self.label, self.shift, self.d_sums = jax.tree.map(
            lambda ref: _Threads().spread(load(ref.at[self.at], _LAYOUT.reduce(1))),
            (refs.label, refs.shift, refs.d_sums),
        )

    def begin(self) -> RowStats | None:
        if self.out.rows is None:
            return None
        state = jax.tree.map(lambda x: full(_PIECE, x, _LAYOUT), self.refs.empty_row(self.form))
        return state if self.shift is None else state._replace(shift=self.shift)

    def expect(self, first: Array) -> Callable[[Any, Array], Any]:
        """Tiles with no label and no padding, the majority, skip masks: half the instructions."""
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
        rows, edge = RowInputs(None, self.refs.scale, None), None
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
        if self.out.matrix is None:
            return inlined(partial(partials.absorb, self.form))(state, pieces, column, rows)

        exponentiate = inlined(partial(partials.absorb_and_exponentiate, self.form))
        differentiate = inlined(partial(partials.of_tile, self.form))
        for start in range(0, TILE, LINE):
            line = pieces[start // width : (start + LINE) // width]
            if state is None:
                found = [differentiate(x, column, rows, self.shift, self.d_sums) for x in line]
            else:
                state, found = exponentiate(state, line, column, rows)
                # The barrier keeps the sums from being put off until after the stores, which free
                # the registers.
                state = lax.optimization_barrier(state._replace(shift=None))
                state = state._replace(shift=self.shift)
            self.write(first + start, side_by_side(found).astype(self.out.matrix.dtype))
        return state

    def end(self, state: RowStats | None) -> None:
        if state is not None:
            over_threads = inlined(partial(merge, _Threads(), steep=self.form.steep))
            row = over_threads([state], self.refs.scale)
            at = (self.job.share, self.at)
            jax.tree.map(lambda ref, x: store(ref.at[at], x, None), self.out.rows, row)
