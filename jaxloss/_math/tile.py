"""A `Tile`: some tokens by some classes of the fused head, with all that a loss needs of them.

A device's whole part of a call is one large tile, and the loops cut it into smaller ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._math.head import Head
from jaxloss._math.options import Options
from jaxloss._math.rows import Rows
from jaxloss._math.selection import take_rows, take_wide_rows
from jaxloss._math.stages import Columns, make_block
from jaxloss._math.stats import Block, keep
from jaxloss._sharding.axes import vary_alike


class Tile(NamedTuple):
    """Rows that only pad a chunk come last, and hold 0 in every leaf.

    A tile's gradient is a `Tile` too, with None for each leaf that is not needed. So is `need`,
    which has True for the others.
    """

    head: Head
    rows: Rows
    columns: Columns  # Its mask is False for padding, and for columns of another tile.
    options: Options
    teacher: Head | None = None  # It has no gradient.

    @property
    def temperature(self) -> Array | None:
        return self.options.temperature if self.rows.temperature is None else self.rows.temperature

    @property
    def row_options(self) -> Options:
        """The options, with any temperature for each token among them."""
        if self.rows.temperature is None:
            return self.options
        return self.options.replace(temperature=keep(self.rows.row_mask, self.rows.temperature, 1))

    def block(self, logits: Array | Head) -> Block:
        """The tile as the maths takes it. With no labels, `sum_exp_others` is over all classes."""
        block = make_block(logits, self.rows, self.columns, self.row_options)
        if block.label is None:
            block = block.replace(label=jnp.full_like(self.rows.row_mask, -1, jnp.int32))
        return vary_alike(block)

    @property
    def heads(self) -> tuple[Head, ...]:
        return (self.head,) if self.teacher is None else (self.head, self.teacher)

    def map_heads(self, function: Callable[[Head], Head]) -> "Tile":
        return self._replace(
            head=function(self.head), teacher=self.teacher and function(self.teacher)
        )

    def with_head(self, **changes: Any) -> "Tile":
        return self._replace(head=self.head.replace(**changes))

    def without_head(self) -> "Tile":
        return self._replace(head=jax.tree.map(lambda _: None, self.head))

    def with_rows(self, **changes: Any) -> "Tile":
        return self._replace(rows=self.rows._replace(**changes))


def _first(x: Array, *_: Any, axis: int = 0) -> Array:
    return x


def map_tile(
    tile: Tile,
    *others: Tile,
    by_token: Callable[..., Any] = _first,
    by_class: Callable[..., Any] = _first,
    shared: Callable[..., Any] = _first,
) -> Tile:
    """`jax.tree.map` with a function for each kind of leaf. `by_class` also gets the `axis`."""

    def along(axis: int) -> Callable[..., Any]:
        return lambda *leaves: by_class(*leaves, axis=axis)

    def of_head(head: Head) -> Any:
        adapter = head.adapter and (shared, along(1))
        weight = along(head.matmuls.class_axis)
        return head.replace(hidden=by_token, weight=weight, bias=along(1), adapter=adapter)

    columns = Columns._make((shared, along(1), along(1)))
    teacher = tile.teacher and of_head(tile.teacher)
    functions = Tile._make((of_head(tile.head), by_token, columns, shared, teacher))
    return jax.tree.map(jax.tree.map, functions, tile, *others)


def without_padding(head: Head, class_mask: Array | None) -> Head:
    """Zeroes the padding of the weight, where a NaN would reach the gradient of every token."""
    if class_mask is None or head.weight is None:
        return head
    return head.replace(
        weight=keep(class_mask if head.matmuls.class_axis else class_mask.T, head.weight)
    )


def take_tokens(at: Array, tile: Tile) -> Tile:
    """The tile of the tokens `at`, with zeros for those that are out of range."""
    extras = take_wide_rows(at, tile.rows.extras)
    tile = map_tile(tile.with_rows(extras=()), by_token=functools.partial(take_rows, at))
    return tile.with_rows(extras=extras)
