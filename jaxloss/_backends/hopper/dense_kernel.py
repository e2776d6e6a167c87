"""The dense kernel: the statistics of rows of logits, and their gradient, from one read.

In a first pass, each thread sums its own entries with its own running maximum as the shift. The
threads and thread blocks of a row then merge their sums. For a gradient, each differentiates the
row's loss and makes a second pass over its entries, which stay on chip if they fit. Soft labels
travel beside the logits, tile for tile.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.base import LossVjp
from jaxloss._backends.hopper import cluster, partials, tuning
from jaxloss._backends.hopper.common import THREADS, Written
from jaxloss._backends.hopper.partials import Fragment, RowInputs
from jaxloss._backends.hopper.row_layouts import RowLayout
from jaxloss._jax.inline import inlined
from jaxloss._jax.mosaic import PART, full, launch, load, store, sync
from jaxloss._jax.wanted import only
from jaxloss._math.leader import with_leader
from jaxloss._math.merge import ALONE, merge
from jaxloss._math.stats import Form
from jaxloss._sharding.layout import pad_to


class _Scratch(NamedTuple):
    """What a thread block needs for one input."""

    tiling: Any
    stash: Any  # Shared memory for the whole tiles. If None, a second pass reads them again.
    arrival: Any  # The barrier that signals the end of the TMA copy into the stash.


def run(
    form: Form, loss_vjp: LossVjp | None, wanted: Written, inputs: Any, rows: RowInputs
) -> Written:
    """The `wanted` results for `inputs`: the logits, and the soft labels or None."""
    values, soft = inputs
    axis, shape = form.axis, values.shape
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if 1 < inner < THREADS:

        def swap(x: Array) -> Array:
            return jnp.swapaxes(x, axis, -1) if x.ndim else x

        form = dataclasses.replace(form, axis=values.ndim - 1)
        return jax.tree.map(swap, run(form, loss_vjp, wanted, *jax.tree.map(swap, (inputs, rows))))

    second_pass = wanted.matrix is not None
    dtypes = [x.dtype for x in jax.tree.leaves(inputs)]
    tiling = tuning.choose((outer, shape[axis], inner), dtypes, form, second_pass)
    per_row = (tiling.shape[0], *tiling.shape[2:])

    def flatten(x: Array, shape: tuple[int, ...]) -> Array:
        """Reshapes `x` for the kernel. It is padded only if its rows do not fill one block."""
        x = x.astype(jnp.int8) if x.dtype == bool else x
        return pad_to(x.reshape(outer, *shape[1:]), 0, shape[0]) if x.ndim else x

    operands = (
        [flatten(x, tiling.shape).reshape(tiling.stored_shape) for x in jax.tree.leaves(inputs)],
        jax.tree.map(lambda x: flatten(x, per_row), rows),
    )
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(per_row, x.dtype), wanted)
    if second_pass:
        results = results._replace(matrix=jax.ShapeDtypeStruct(tiling.stored_shape, values.dtype))
    slots, post = cluster.allocate(tiling.blocks, tiling.parts, 8 if soft is None else 16)
    scratch = [
        _Scratch(
            tiling.scratch(dtype),
            plgpu.SMEM(tiling.stash_shape, dtype) if tiling.stashes else None,
            plgpu.Barrier() if tiling.copies else None,
        )
        for dtype in dtypes
    ]

    found, _ = launch(
        partial(_body, tiling, form, loss_vjp, jax.tree.map(lambda x: x.dtype, rows)),
        operands,
        (results, slots),
        (scratch, post),
        name="sums_and_gradient" if second_pass else "sums",
        blocks=tiling.blocks,
        parts=tiling.parts,
    )
    gradient = found.matrix.reshape(tiling.shape)[:outer].reshape(shape) if second_pass else None
    return Written(
        jax.tree.map(lambda x: x[:outer].reshape(rows.model.shape), found.rows), gradient
    )


class _Walk:
    """Reads and writes a thread block's tiles: in a loop of steps, then left-overs and edges."""

    def __init__(self, tiling: RowLayout, logits: Any, scratch: _Scratch) -> None:
        self.tiling, self.logits, self.scratch, self.place = tiling, logits, scratch, tiling.place()
        if tiling.copies:
            source, mode = tiling.whole(logits, self.place), plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            plgpu.copy_gmem_to_smem(source, scratch.stash, scratch.arrival, oob_mode=mode)
        tiling.begin(logits, self.place, scratch.tiling)

    def _read(self, start: Any, at_edge: bool = False) -> Array:
        view = self.tiling.view(self.logits, self.place, start, self.scratch.tiling, at_edge)
        return self.tiling.read(view, self.scratch.tiling, at_edge)

    def _whole(self, indices: Any, stashed: bool) -> list[Fragment]:
        tiling, tiles = self.tiling, []
        for index in indices:
            start = self.place.base + index * tiling.width
            slot = tiling.slot(self.scratch.stash, index) if stashed else None
            tiles.append(
                Fragment(load(slot, tiling.layout) if stashed else self._read(start), start)
            )
        return tiles

    def edges(self) -> list[Fragment]:
        return [
            Fragment(self._read(edge.start, True), edge.start, edge) for edge in self.place.edges
        ]

    def step(self, number: Array, again: bool) -> list[Fragment]:
        tiling, stash = self.tiling, self.scratch.stash
        indices = [number * tiling.step + i for i in range(tiling.step)]
        stashed = tiling.copies or (again and stash is not None)
        tiles = self._whole(indices, stashed)
        if stash is not None and not stashed:
            # This needs no barrier, because no other thread reads these entries.
            for index, tile in zip(indices, tiles, strict=True):
                store(tiling.slot(stash, index), tile.values, tiling.layout)
        return tiles

    def left_over(self) -> list[Fragment]:
        tiling = self.tiling
        return self._whole(range(tiling.steps * tiling.step, tiling.whole_tiles), tiling.copies)

    def write(self, ref: Any, tile: Fragment, x: Array) -> None:
        at_edge = tile.edge is not None
        view = self.tiling.view(ref, self.place, tile.start, self.scratch.tiling, at_edge)
        self.tiling.write(view, x, self.scratch.tiling, at_edge)
        if at_edge:
            sync()  # Edges are written first, so this fixes the order of the stores to an overlap.


def _body(
    tiling: RowLayout,
    form: Form,
    loss_vjp: LossVjp | None,
    types: RowInputs,
    operands: tuple[list[Any], RowInputs],
    results: tuple[Written, Any],
    scratches: tuple[list[_Scratch], Any],
) -> None:
    (inputs, row_refs), (out, slots), (scratch, post) = operands, results, scratches
    walks = [_Walk(tiling, *pair) for pair in zip(inputs, scratch, strict=True)]
    walk, soft = walks[0], len(walks) > 1
    cluster.prepare(post)

    def read(tiles_of: Callable[[_Walk], list[Fragment]]) -> list[Fragment]:
        """The tiles of logits, each with that of any soft labels."""
        pairs = zip(*map(tiles_of, walks), strict=True)
        return [x._replace(soft=others[0].values) if others else x for x, *others in pairs]

    def of_row(ref: Any, dtype: np.dtype) -> Array:
        x = load(ref.at[walk.place.rows], tiling.row_layout) if ref.shape else ref
        return x.astype(jnp.int32) != 0 if dtype == np.bool else x

    def spread(tree: Any) -> Any:
        return jax.tree.map(lambda x: tiling.spread(x) if jnp.ndim(x) else x, tree)

    rows = jax.tree.map(of_row, row_refs, types)
    column, by_entry = tiling.columns(), spread(rows._replace(others=None))
    edges = read(_Walk.edges)
    target_logit = None if soft else tiling.look_up(inputs[0], walk.place, rows.label)
    absorb = inlined(partial(partials.absorb_soft if soft else partials.absorb, form))

    def first_pass(number: Array, so_far: Any) -> Any:
        return absorb(so_far, read(lambda x: x.step(number, again=False)), column, by_entry)

    start = partials.nothing_soft(form) if soft else partials.nothing(form, target_logit is None)
    row = jax.tree.map(lambda x: full(tiling.tile, x, tiling.layout), start)
    for each in scratch if tiling.copies else ():
        plgpu.barrier_wait(each.arrival)
    if tiling.steps:
        row = lax.fori_loop(0, tiling.steps, first_pass, row)
    if last := edges + read(_Walk.left_over):
        row = absorb(row, last, column, by_entry)
    if soft:
        row = inlined(partial(with_leader, form))(*row, by_entry.scale)
    row = inlined(partial(merge, tiling, fix_ties=form.needs_tanh_tie_fix))([row], by_entry.scale)
    if tiling.parts > 1:
        gathered = cluster.gather(row, slots, post)
        row = inlined(partial(merge, ALONE, fix_ties=form.needs_tanh_tie_fix))(gathered, rows.scale)
    if target_logit is not None:
        row = row._replace(target_logit=target_logit.astype(jnp.float32))
    if not soft:
        row = inlined(partial(partials.conclude, form))(row, rows.scale)

    @pl.when(tiling.parts == 1 or lax.axis_index(PART) == 0)
    def _() -> None:
        def write(ref: Any, x: Array) -> None:
            store(ref.at[walk.place.rows], x, tiling.row_layout)

        jax.tree.map(write, out.rows, only(out.rows, row))

    if loss_vjp is None or out.matrix is None:
        return
    d_sums, label = spread(inlined(partial(partials.find_cotangent, loss_vjp))(row, rows))
    facts = (column, by_entry._replace(label=label), spread(row.shift), d_sums)
    differentiate = inlined(partial(partials.differentiate, form))

    def second_pass(tiles: list[Fragment]) -> None:
        for tile in tiles:
            walk.write(out.matrix, tile, differentiate(tile, *facts))

    # The second pass runs backwards, so that it starts with the tiles most likely still cached.
    second_pass(edges + read(_Walk.left_over) if tiling.copies else last)
    if tiling.steps:

        @pl.loop(0, tiling.steps)
        def _(number: Array) -> None:
            second_pass(read(lambda x: x.step(tiling.steps - 1 - number, again=True)))

    tiling.end(out.matrix, walk.place, walk.scratch.tiling)
