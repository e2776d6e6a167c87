"""One pass over the tiles of the logits, with or without gradients.

The outer loop cuts the classes into *strips*, so that a strip's weight gradient is complete in
float32 before it is rounded. The inner one goes over *chunks* of the tokens, which are packed so
that it can skip the ignored ones. A tile is one chunk by one strip.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType

from jaxloss._backends.planner import ALIGNMENT, Plan
from jaxloss._jax.mapped import largest_over_examples, mapped_alike
from jaxloss._jax.refusals import refusing_reverse_mode
from jaxloss._jax.wanted import only
from jaxloss._math.head import Head, WeightSum
from jaxloss._math.stats import keep
from jaxloss._math.tile import Tile, map_tile, without_padding
from jaxloss._sharding.axes import (
    Arrays,
    Axes,
    is_summed,
    may_differ_over,
    vary,
    vary_alike,
    zeros_as,
)
from jaxloss._sharding.layout import axes_of, mesh_of


class Found(NamedTuple):
    """What a step returns for its tile, and a pass for all tiles. A later pass is given it."""

    results: Arrays  # A row for each token. A pass adds an axis of strips, and 0 where ignored.
    saved: Arrays  # Likewise, but a pass has only one strip, and leaves them packed.
    # In the compute type. The weight's includes the earlier chunks', and after a pass that was
    # given results it may be in the weight's own type.
    gradient: Tile


@dataclasses.dataclass(frozen=True)
class Loop:
    """`step` takes a tile, its rows of any results and saved arrays, and the weight's sum."""

    step: Callable[[Tile, Arrays, Arrays, WeightSum], Found]
    plan: Plan
    need: Tile  # The gradients that the step returns.
    axes: Axes  # Those of the step's collectives.
    is_widened: bool  # The weight is to get the matmuls' type back; see `shards.py`.

    def __call__(self, tile: Tile, results: Arrays = None, saved: Arrays = None) -> Found:
        (tokens, classes), head, width = tile.head.shape, tile.head, self.plan.strip
        # The weight's gradient can be rounded at once unless it is yet to be scaled or summed.
        is_backward = results is not None
        final = is_backward and not is_summed(head.weight, tile)
        dtype = head.weight.dtype if final or width < classes else head.dtype
        given = _varying(tile, self.axes)
        tile = given._replace(head=given.head.narrowed(weight=self.is_widened))
        size = self.plan.chunk or jax.tree.leaves(saved)[0].shape[0]
        packing = _pack(tile.rows.row_mask, -(-tokens // size) if self.plan.chunk else 1, size)

        def on_strip(fresh: Any, so_far: Tile | None) -> tuple[Array, Found]:
            first = jnp.minimum(fresh, classes - width)  # The last strip may overlap its neighbour.
            strip = _cut_strip(tile, self.plan, first, fresh)
            found = self._over_chunks(strip, packing, results, saved, dtype, so_far)
            return first, found._replace(results=packing.unpack(found.results))

        def next_strip(total: Tile, fresh: Array) -> tuple[Tile, Arrays]:
            first, found = on_strip(fresh, total)

            def put(part: Array, whole: Array, axis: int) -> Array:
                return lax.dynamic_update_slice_in_dim(whole, part, first, axis)

            return map_tile(found.gradient, total, by_class=put), found.results

        if width == classes:
            found = on_strip(0, None)[1]
            found = found._replace(results=jax.tree.map(lambda x: x[None], found.results))
        else:
            # In reverse, so that a strip's own columns overwrite the zeros of the overlap.
            starts = jnp.arange(0, classes, width, dtype=jnp.int32)
            start = _before_strips(only(self.need, given), packing.tokens.size)
            gradient, by_strip = lax.scan(next_strip, start, starts, reverse=True)
            found = Found(by_strip, None, gradient)
        return found._replace(gradient=map_tile(found.gradient, by_token=packing.unpack))

    def _over_chunks(
        self,
        strip: Tile,
        packing: "_Packing",
        results: Arrays,
        saved: Arrays,
        dtype: np.dtype,
        so_far: Tile | None,
    ) -> Found:
        """One strip's packed results, with the weight's gradient in `dtype`.

        The gradients that all strips share are added to those of the earlier ones, in `so_far`.
        """
        chunks, size = packing.tokens.shape

        def visit(index: Any, into: WeightSum) -> Found:
            chunk = functools.partial(packing.chunk, index)
            kept = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, size), saved)
            return self.step(map_tile(strip, by_token=chunk), chunk(results), kept, into)

        if isinstance(chunks, int) and chunks == 1:
            found = visit(0, WeightSum(dtype))
            gradient = found.gradient
            if so_far is not None:
                gradient = map_tile(gradient, so_far, by_token=jnp.add, shared=jnp.add)
        else:
            found = self._in_turns(visit, strip, packing, so_far)
            gradient = found.gradient
        # If every token is ignored, a chunk of padding may still have run. A NaN in a parameter
        # would then reach the gradients that all tokens share, which must be 0.
        d_weight = jax.tree.map(lambda x: x.astype(dtype), gradient.head.weight)
        if_used = functools.partial(keep, packing.used > 0)
        gradient = gradient.with_head(weight=None)
        gradient = map_tile(gradient, by_class=lambda x, axis: if_used(x), shared=if_used)
        return refusing_reverse_mode(found._replace(gradient=gradient.with_head(weight=d_weight)))

    def _in_turns(
        self,
        visit: Callable[[Array, WeightSum], Found],
        strip: Tile,
        packing: "_Packing",
        so_far: Tile | None,
    ) -> Found:
        """Calls `visit` on each chunk. The loop's state holds the weight's gradient apart."""
        chunks, size = packing.tokens.shape

        @jax.jit  # Traced once, for the types of the results and for the loop.
        def on_chunk(index: Array, total: Array | None) -> tuple[Found, Array | None]:
            found = visit(index, WeightSum(strip.head.dtype, total, index == 0))
            gradient = found.gradient
            return found._replace(gradient=gradient.with_head(weight=None)), gradient.head.weight

        def put(index: Array, adds: bool, whole: Array, part: Array) -> Array:
            part = part + lax.dynamic_slice_in_dim(whole, index * size, size) if adds else part
            return lax.dynamic_update_slice_in_dim(whole, part, index * size, 0)

        def next_chunk(index: Array, state: tuple[Found, Array | None]) -> tuple[Found, Any]:
            before, (found, total) = state[0], on_chunk(index, state[1])
            results, saved = jax.tree.map(
                functools.partial(put, index, False), before[:2], found[:2]
            )
            gradient = map_tile(
                before.gradient,
                found.gradient,
                by_token=functools.partial(put, index, so_far is not None),
                by_class=lambda a, b, axis: a + b,
                shared=jnp.add,
            )
            return Found(results, saved, gradient), total

        def whole(like: Any, axis: int = 0) -> Array:
            return zeros_as(like, like.shape, packing.used)

        def packed(like: Any, is_saved: bool = False) -> Array:
            # Nothing reads a saved matrix where the loop skips, unless a step spans two chunks.
            is_matrix = is_saved and like.shape[1] == self.plan.strip >= ALIGNMENT
            filled = not (is_matrix and size % ALIGNMENT == 0)
            return zeros_as(like, (chunks * size, like.shape[1]), packing.used, filled=filled)

        total = None
        if self.need.head.weight:
            like = jax.typeof(strip.head.weight).update(dtype=strip.head.dtype)
            total = zeros_as(like, like.shape, packing.used, filled=not self.plan.overwrites)
        types, _ = jax.eval_shape(on_chunk, jnp.zeros((), jnp.int32), total)
        gradient = map_tile(types.gradient, by_token=packed, by_class=whole, shared=whole)
        if so_far is not None:
            earlier = so_far.with_head(weight=None)
            gradient = map_tile(gradient, earlier, by_token=lambda _, x: x, shared=lambda _, x: x)
        saved = jax.tree.map(functools.partial(packed, is_saved=True), types.saved)
        state = Found(jax.tree.map(packed, types.results), saved, gradient), total

        if (length := self._length(packing, strip.options.batch_axes)) is None:
            found, total = lax.fori_loop(np.int32(0), np.int32(chunks), next_chunk, state)
        else:
            found, total = lax.fori_loop(jnp.zeros_like(length), length, next_chunk, state)
        return found._replace(gradient=found.gradient.with_head(weight=total))

    def _length(self, packing: "_Packing", batch_axes: Axes) -> Array | None:
        """How many chunks the loop must visit, or None if it is to visit them all."""
        if self.plan.visits_all:
            return None
        # Under `vmap`, a loop with a mapped trip count would copy all its state at each step. So
        # all examples run as many chunks as the longest.
        chunks = -(-packing.used // packing.tokens.shape[1])
        length = largest_over_examples(jnp.maximum(chunks, int(self.plan.overwrites)))
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if not set(self.axes) & set(manual) or not (apart := may_differ_over(length)):
            return length
        # Every device must run a collective equally often, even one outside its group. Devices
        # agree on the longest loop over the axes that the call names. Over any other axis, some of
        # them may not be making this call, as in a pipeline, so no collective is safe and the loop
        # runs to its end.
        named = tuple(name for name in manual if name in batch_axes + self.axes)
        return lax.pmax(vary(length, frozenset(named)), named) if set(apart) <= set(named) else None


class _Packing(NamedTuple):
    """Packed rows hold the tokens that count, in their order, and then padding.

    So the first rows are the same for any size of chunk.
    """

    tokens: Array  # [chunks, size]: the token in each row, which is out of range for padding.
    rows: Array  # The row of each token, which is out of range if the token is ignored.
    used: Array  # How many rows hold a token.

    def chunk(self, index: Any, tree: Arrays) -> Arrays:
        """One chunk of arrays that have a row for each token, with zeros for the padding."""
        return _gather(self.tokens[index], tree)

    def unpack(self, tree: Arrays) -> Arrays:
        """Packed arrays with a row for each token again, and zeros for the ignored ones."""
        return _gather(self.rows, tree)


def _pack(row_mask: Array, chunks: int, size: int) -> _Packing:
    # With no labels and no mask it is a constant, and XLA would spend seconds on folding the sums.
    tokens, counts = row_mask.shape[0], lax.optimization_barrier(row_mask[:, 0])
    position = jnp.arange(chunks * size, dtype=jnp.int32)
    rows = keep(counts, counts.cumsum(dtype=jnp.int32) - 1, chunks * size)
    held = (tokens + position).at[rows].set(position[:tokens], mode="drop")
    return _Packing(held.reshape(chunks, size), rows, counts.sum(dtype=jnp.int32))


def _gather(rows: Array, tree: Arrays) -> Arrays:
    if axes_of(mesh_of(rows), AxisType.Explicit):
        tree = mapped_alike(tree, rows)  # JAX cannot index a shared array by split examples.
    return jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), tree)


def _varying(tile: Tile, axes: Axes) -> Tile:
    """Marks the inputs as varying over mesh axes, so that loops need collectives only on `axes`."""
    everything = vary_alike(tile)
    rows, options = vary_alike((tile.rows, tile.options), everything, but=axes)
    return everything._replace(rows=rows, options=options)


def _before_strips(needed: Tile, rows: int) -> Tile:
    """The gradient before the first strip, in which those of the tokens are packed."""

    def zeros(x: Array, axis: int = 0, shape: tuple[int, ...] | None = None) -> Array:
        return zeros_as(jax.typeof(x), shape or x.shape).astype(needed.head.dtype)

    gradient = map_tile(
        needed.with_head(weight=None),
        by_token=lambda x: zeros(x, shape=(rows, x.shape[1])),
        by_class=zeros,
        shared=zeros,
    )
    return gradient.with_head(weight=jax.tree.map(jnp.empty_like, needed.head.weight))


def _cut_strip(tile: Tile, plan: Plan, first: Array, fresh: Array) -> Tile:
    """All tokens by the strip that starts at column `first`.

    Columns before `fresh` belong to the previous strip, and are masked like padding.
    """
    strip = map_tile(
        tile, by_class=lambda x, axis: lax.dynamic_slice_in_dim(x, first, plan.strip, axis)
    )
    class_mask = strip.columns.class_mask

    def as_operand(head: Head) -> Head:
        head = without_padding(head, class_mask) if plan.zeroes_padding else head
        return head.replace(weight=head.weight.astype(head.matmuls.dtype))

    strip = strip.map_heads(as_operand)
    if tile.head.classes % plan.strip:
        is_fresh = first + jnp.arange(plan.strip, dtype=jnp.int32)[None] >= fresh
        class_mask = keep(class_mask, is_fresh, False)
    columns = strip.columns._replace(first=strip.columns.first + first, class_mask=class_mask)
    return strip._replace(columns=columns)
