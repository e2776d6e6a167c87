"""What the fused head's collectives send, and how much of it at a time.

An operand that shards share is gathered in the matmuls' type, and its gradient is summed in the
`reduce_dtype`. But JAX gives a gradient the type of its operand. So such an operand is *widened*
again after the gather. XLA cancels that against the cast before the matmuls, so no wide copy is
made.

Under Auto axes the compiler makes the reduce-scatter of the weight's gradient from an all-reduce
and a slice. It does so on a GPU, if the gradient goes on to be split as the weight is.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType

from jaxloss._head.loop import Found, Loop
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._math.selection import inverted, take_rows
from jaxloss._math.tile import Tile, map_tile, take_tokens
from jaxloss._sharding.axes import Axes, bound_size, vary, vary_alike
from jaxloss._sharding.layout import Layout, axes_of, constrain, pad_to, place

# The entries of the hidden states in a round. Fewer would make short collectives and matmuls.
_ROUND_ENTRIES = 2**24


class Exchange(NamedTuple):
    """The types in which devices exchange the hidden states or the weight."""

    gathered: np.dtype
    summed: np.dtype

    @property
    def wide(self) -> np.dtype:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(self.gathered, self.summed)

    def placed(self, x: Array, layout: Layout, mesh: Any) -> Array:
        """Outside the `shard_map`: `x` in `layout`, for which the compiler may gather it."""
        narrow = lax.stop_gradient(x).astype(self.gathered)
        if narrow.dtype.itemsize < x.dtype.itemsize:
            narrow = lax.optimization_barrier(narrow)  # Or XLA may cast after the gather.
        narrow, auto = place(narrow, layout, mesh), axes_of(mesh, AxisType.Auto)
        if narrow.dtype != self.wide or narrow.dtype != x.dtype:
            of_auto = [tuple(name for name in axes if name in auto) for axes in layout]
            narrow = constrain(narrow, dict(enumerate(of_auto)), mesh)
        values = narrow.astype(self.wide)
        return borrow_derivative(values, lambda x: place(x.astype(self.wide), layout, mesh), x)

    def shared(self, x: Array, layout: Layout, axes: frozenset[Any]) -> Array:
        """Inside it: `x`, gathered over `layout` and varying over `axes`.

        The transposes of those two steps are a reduce-scatter and an all-reduce of its result.
        """

        def in_type(dtype: np.dtype, x: Array) -> Array:
            x = vary(x.astype(dtype), axes)
            for axis, names in enumerate(layout):
                x = lax.all_gather(x, names, axis=axis, tiled=True) if names else x
            return x.astype(self.wide)

        values = in_type(self.gathered, lax.stop_gradient(x))
        return borrow_derivative(values, functools.partial(in_type, self.summed), x)


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Takes a pass over hidden states that are yet to be gathered, a few from each device at once.

    A device with few classes would otherwise hold little but the hidden states of all devices and
    their gradient, each of them both packed and unpacked. A round gathers its tokens, runs the pass
    on them, and scatters their gradient. That sends no more than one gather and one scatter do,
    provided that the schedule has only one pass, as "fast" does.

    In a tile that is taken in rounds, `head.hidden` and its gradient have only the device's own
    tokens. Every other array has the tokens of all devices, as usual.
    """

    exchange: Exchange
    batch: tuple[int, ...]  # The shape of a device's own tokens.
    layout: Layout  # The axes over which each of its dimensions is gathered.
    share: int  # How many of its own tokens a device gives to each round.

    @classmethod
    def plan(
        cls, exchange: Exchange, tile: Tile, layout: Layout, chunk: int | None
    ) -> "Rounds | None":
        """For a `tile` with its own tokens in the batch shape. None if they are best sent whole."""
        *batch, features = tile.head.hidden.shape
        own, devices = math.prod(batch), bound_size(sum(layout, ()))
        # A device holds a vector and a gradient for each class, so fewer tokens would save little.
        least = max(chunk or _ROUND_ENTRIES // max(features, 1), tile.head.classes, devices)
        count = own * devices // least
        # The sum comes before any loss scale, without which float16 lacks the range.
        if devices == 1 or count < 2 or exchange.summed == jnp.float16:
            return None
        return cls(exchange, tuple(batch), layout, -(-own // count))

    @property
    def tokens(self) -> int:
        """The tokens in one round."""
        return self.share * bound_size(self._axes)

    def own(self, x: Array) -> Array:
        """The rows of `x` for this device's own tokens."""
        return take_rows(self._by_device()[lax.axis_index(self._axes)], x)

    def run(self, loop: Loop, tile: Tile) -> Found:
        """`loop(tile)`, for a `loop` that takes the tokens of one round and saves nothing."""
        head, tokens = tile.head.narrowed(weight=loop.is_widened), tile.rows.row_mask.shape[0]
        shares = pad_to(head.hidden, 0, self.share).reshape(-1, self.share, head.hidden.shape[1])
        order = self._by_device()
        order = jnp.pad(order, ((0, 0), (0, -order.shape[1] % self.share)), constant_values=tokens)
        order = order.reshape(-1, len(shares), self.share).swapaxes(0, 1).reshape(len(shares), -1)
        others = tile._replace(head=head.replace(hidden=None))

        def next_round(total: Array | None, given: tuple[Array, Array]) -> tuple[Any, Found]:
            at, share = given
            hidden = self.exchange.shared(share, (self._axes,), frozenset())
            results, _, gradient = loop(
                take_tokens(at, others).with_head(hidden=hidden), total=total
            )
            d_hidden = jax.tree.map(self._scattered, gradient.head.hidden)
            found = Found(results, None, gradient.with_head(hidden=d_hidden, weight=None))
            return gradient.head.weight, found

        total = None
        if loop.need.head.weight:
            total = vary_alike(jnp.zeros(head.weight.shape, head.dtype), tile)
        total, found = lax.scan(next_round, total, (order, shares))
        gradient, rows = found.gradient, inverted(order.ravel(), tokens)

        def by_token(x: Array) -> Array:
            return take_rows(rows, lax.collapse(x, 0, 2))

        def added(x: Array, axis: int = 0) -> Array:
            return x.sum(0)

        d_hidden = jax.tree.map(
            lambda x: lax.collapse(x, 0, 2)[: len(head.hidden)], gradient.head.hidden
        )
        gradient = gradient.with_head(hidden=None)
        gradient = map_tile(gradient, by_token=by_token, by_class=added, shared=added)
        gradient = gradient.with_head(hidden=d_hidden, weight=total)
        return Found(jax.tree.map(by_token, found.results), None, gradient)

    @property
    def _axes(self) -> Axes:
        return sum(self.layout, ())

    def _by_device(self) -> Array:
        """Where each device's own tokens lie among those of all, as `[devices, own tokens]`."""
        shape = sum(zip(map(bound_size, self.layout), self.batch, strict=True), ())
        places = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        places = places.transpose(*range(0, len(shape), 2), *range(1, len(shape), 2))
        return places.reshape(-1, math.prod(self.batch))

    def _scattered(self, gradient: Array) -> Array:
        summed = lax.psum_scatter(gradient.astype(self.exchange.summed), self._axes, tiled=True)
        return summed.astype(gradient.dtype)
