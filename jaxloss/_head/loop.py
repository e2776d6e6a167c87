"""One pass over the tiles of the logits, with or without gradients.

The outer loop cuts the classes into *strips*, so that a strip's weight gradient is complete in
float32 before it is rounded. The inner one goes over *chunks* of the tokens, which are packed so
that it can skip the ignored ones. A tile is one chunk by one strip.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._backends.planner import ALIGNMENT, Plan
from jaxloss._head.packing import Packing, Part, pack
from jaxloss._jax.mapped import largest_over_examples
from jaxloss._jax.refusals import refusing_reverse_mode
from jaxloss._jax.wanted import only
from jaxloss._math.head import Head, WeightSum
from jaxloss._math.selection import take_rows
from jaxloss._math.stats import keep
from jaxloss._math.tile import Tile, map_tile, take_tokens, without_padding
from jaxloss._sharding.axes import (
    Arrays,
    Axes,
    is_summed,
    may_differ_over,
    vary,
    vary_alike,
    zeros_as,
)


class Found(NamedTuple):
    """What a step returns for its tile, and a pass for all tiles. A later pass is given it."""

    results: Arrays  # A row for each token. A pass has 0 for the tokens that it leaves out.
    saved: Arrays  # Likewise, but a pass leaves them packed, and has a tuple of its parts'.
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
    is_widened: bool  # The weight is to get the matmuls' type back; see `exchange.py`.
    join: Callable[[Tile, Arrays, Arrays], Arrays]  # The results for the classes of two strips.

    def __call__(
        self,
        tile: Tile,
        results: Arrays = None,
        saved: Sequence[Arrays] | None = None,
        total: Array | None = None,
    ) -> Found:
        """`total` is the weight's gradient from the tokens before those of the plan."""
        (tokens, classes), head, width = tile.head.shape, tile.head, self.plan.strip
        # The weight's gradient can be rounded at once unless it is yet to be scaled or summed.
        is_backward = results is not None
        final = (
            is_backward and not is_summed(head.weight, tile) and not self.plan.leaves_out(tokens)
        )
        dtype = head.weight.dtype if final or width < classes else head.dtype
        given = _varying(tile, self.axes)
        tile = given._replace(head=given.head.narrowed(weight=self.is_widened))
        shapes = self._shapes(saved)
        packing = pack(tile.rows, self.plan, shapes, only_live=saved is None)
        chunks = sum(n for n, _ in shapes)
        if (
            saved is not None
            and tile.rows.live is not None
            and isinstance(chunks, int)
            and chunks > 1
        ):
            packing, saved = packing.live_first(tile.rows.live, saved)

        def on_strip(fresh: Any, so_far: Tile | None) -> tuple[Array, Found]:
            first = jnp.minimum(fresh, classes - width)  # The last strip may overlap its neighbour.
            strip = _cut_strip(tile, self.plan, first, fresh)
            found = self._over_parts(
                strip, packing, results, saved, WeightSum(dtype, total), so_far
            )
            return first, found._replace(results=packing.unpack(found.results))

        if width == classes:
            found = on_strip(0, None)[1]
        else:
            start = _before_strips(only(self.need, given), packing.tokens.size)
            found = self._over_strips(jax.jit(on_strip), tile, start)
        return found._replace(gradient=map_tile(found.gradient, by_token=packing.unpack))

    def _shapes(self, saved: Sequence[Arrays] | None) -> list[tuple[Any, int]]:
        """The number of chunks in each part, and their size."""
        if saved is not None and self.plan.in_one_step:
            return [(1, jax.tree.leaves(x)[0].shape[0]) for x in saved]
        if len(parts := self.plan.parts) > 1:
            return [(1, rows) for rows in parts]
        return [(-(-parts[0] // self.plan.chunk), self.plan.chunk)]

    def _over_strips(self, on_strip: Callable[..., Any], tile: Tile, gradient: Tile) -> Found:
        """In reverse, so that a strip's own columns overwrite the zeros of the overlap."""
        starts = jnp.arange(0, tile.head.classes, self.plan.strip, dtype=jnp.int32)

        def next_strip(so_far: Found, fresh: Array) -> tuple[Found, None]:
            first, found = on_strip(fresh, so_far.gradient)

            def put(part: Array, whole: Array, axis: int) -> Array:
                return lax.dynamic_update_slice_in_dim(whole, part, first, axis)

            results = found.results
            if results is not None:
                joined = self.join(tile, results, so_far.results)
                results = jax.tree.map(
                    functools.partial(keep, fresh == starts[-1]), results, joined
                )
            return Found(
                results, None, map_tile(found.gradient, so_far.gradient, by_class=put)
            ), None

        types = jax.eval_shape(on_strip, starts[0], gradient)[1].results
        start = Found(jax.tree.map(lambda x: zeros_as(x, x.shape), types), None, gradient)
        return lax.scan(next_strip, start, starts, reverse=True)[0]

    def _over_parts(
        self,
        strip: Tile,
        packing: Packing,
        results: Arrays,
        saved: Sequence[Arrays] | None,
        into: WeightSum,
        so_far: Tile | None,
    ) -> Found:
        """One strip's packed results, with the weight's gradient added to `into`.

        The gradients that all strips share are added to those of the earlier ones, in `so_far`.
        """
        parts, total = packing.parts(), into.total
        each: list[Found] = []
        for number, part in enumerate(parts):
            kept = None if saved is None else saved[number]
            if number:  # Otherwise XLA might begin a part while it holds the last one's logits.
                each[-1], total, part, kept = lax.optimization_barrier(
                    (each[-1], total, part, kept)
                )
            dtype = into.dtype if len(parts) == 1 and total is None else strip.head.dtype
            is_first = not number and not self.plan.first and total is None
            before = WeightSum(dtype, total, None if is_first else jnp.zeros((), bool))
            found = self._over_chunks(strip, part, results, kept, before, so_far)
            total = found.gradient.head.weight
            each.append(found._replace(gradient=found.gradient.with_head(weight=None)))

        def stacked(*xs: Array) -> Array:
            return jnp.concatenate(xs) if len(xs) > 1 else xs[0]

        def added(*xs: Array, axis: int = 0) -> Array:
            return functools.reduce(jnp.add, xs)

        gradients = (x.gradient for x in each)
        gradient = map_tile(*gradients, by_token=stacked, by_class=added, shared=added)
        gradient = gradient.with_head(weight=None if total is None else total.astype(into.dtype))
        results = jax.tree.map(stacked, *(x.results for x in each))
        return refusing_reverse_mode(Found(results, tuple(x.saved for x in each), gradient))

    def _over_chunks(
        self,
        strip: Tile,
        part: Part,
        results: Arrays,
        saved: Arrays,
        into: WeightSum,
        so_far: Tile | None,
    ) -> Found:
        """Likewise for one part. `into.is_first` is None if no other part comes before it."""
        chunks, size = part.tokens.shape

        def visit(index: Any, into: WeightSum) -> Found:
            at = part.tokens[index]
            kept = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, size), saved)
            return self.step(take_tokens(at, strip), take_rows(at, results), kept, into)

        # A later chunk may be empty, and then a loop skips it. But a loop could not write to a
        # saved matrix without a copy, so there it is left to the back end to skip the matmuls.
        if isinstance(chunks, int) and chunks == 1 and (into.is_first is None or saved is not None):
            found = visit(0, into)
            gradient = found.gradient
            if so_far is not None:
                gradient = map_tile(gradient, so_far, by_token=jnp.add, shared=jnp.add)
        else:  # The packing has put the live tokens into the chunks that the loop visits.
            strip = strip.with_rows(live=None)
            found = self._in_turns(visit, strip, part, into.total, so_far)
            gradient = found.gradient
        # If every token is ignored, a chunk of padding may still have run. A NaN in a parameter
        # would then reach the gradients that all tokens share, which must be 0.
        d_weight, if_used = gradient.head.weight, functools.partial(keep, part.used > 0)
        gradient = gradient.with_head(weight=None)
        gradient = map_tile(gradient, by_class=lambda x, axis: if_used(x), shared=if_used)
        return found._replace(gradient=gradient.with_head(weight=d_weight))

    def _in_turns(
        self,
        visit: Callable[[Array, WeightSum], Found],
        strip: Tile,
        part: Part,
        earlier: Array | None,
        so_far: Tile | None,
    ) -> Found:
        """Calls `visit` on each chunk. The loop's state holds the weight's gradient apart."""
        chunks, size = part.tokens.shape

        @jax.jit  # Traced once, for the types of the results and for the loop.
        def on_chunk(index: Array, total: Array | None) -> tuple[Found, Array | None]:
            found = visit(
                index, WeightSum(strip.head.dtype, total, (index == 0) & (earlier is None))
            )
            gradient = found.gradient
            return found._replace(gradient=gradient.with_head(weight=None)), gradient.head.weight

        def put(index: Array, adds: bool, whole: Array, rows: Array) -> Array:
            rows = rows + lax.dynamic_slice_in_dim(whole, index * size, size) if adds else rows
            return lax.dynamic_update_slice_in_dim(whole, rows, index * size, 0)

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
            return zeros_as(like, like.shape, part.used)

        def packed(like: Any, is_saved: bool = False) -> Array:
            # Nothing reads a saved matrix where the loop skips, unless a step spans two chunks.
            is_matrix = is_saved and like.shape[1] == self.plan.strip >= ALIGNMENT
            filled = not (is_matrix and size % ALIGNMENT == 0)
            return zeros_as(like, (chunks * size, like.shape[1]), part.used, filled=filled)

        total = earlier
        if self.need.head.weight and earlier is None:
            like = jax.typeof(strip.head.weight).update(dtype=strip.head.dtype)
            total = zeros_as(like, like.shape, part.used, filled=not self.plan.overwrites)
        types, _ = jax.eval_shape(on_chunk, jnp.zeros((), jnp.int32), total)
        gradient = map_tile(types.gradient, by_token=packed, by_class=whole, shared=whole)
        if so_far is not None:
            others = so_far.with_head(weight=None)
            gradient = map_tile(gradient, others, by_token=lambda _, x: x, shared=lambda _, x: x)
        saved = jax.tree.map(functools.partial(packed, is_saved=True), types.saved)
        state = Found(jax.tree.map(packed, types.results), saved, gradient), total

        if (length := self._length(part, strip.options.batch_axes)) is None:
            found, total = lax.fori_loop(np.int32(0), np.int32(chunks), next_chunk, state)
        else:
            found, total = lax.fori_loop(jnp.zeros_like(length), length, next_chunk, state)
        return found._replace(gradient=found.gradient.with_head(weight=total))

    def _length(self, part: Part, batch_axes: Axes) -> Array | None:
        """How many chunks the loop must visit, or None if it is to visit them all."""
        if self.plan.visits_all:
            return None
        # Under `vmap`, a loop with a mapped trip count would copy all its state at each step. So
        # all examples run as many chunks as the longest.
        chunks = -(-part.used // part.tokens.shape[1])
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


def _varying(tile: Tile, axes: Axes) -> Tile:
    """Marks the inputs as varying over mesh axes, so that loops need collectives only on `axes`."""
    everything = vary_alike(tile)
    rows, options = vary_alike((tile.rows._replace(extras=()), tile.options), everything, but=axes)
    extras = tuple(vary_alike(x, rows) for x in tile.rows.extras)  # Some are split by class.
    return everything._replace(rows=rows._replace(extras=extras), options=options)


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
