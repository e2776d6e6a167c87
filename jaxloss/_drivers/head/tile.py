"""The interface between the head's loops and a loss: a `Tile` of logits, and the `Work` on it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._jax.wanted import filled, only
from jaxloss._math.product import Product
from jaxloss._sharding.axes import Axes


class Extras(NamedTuple):
    """A loss's inputs other than the logits, as pytrees that the loops slice for each tile."""

    by_token: Any  # Leaves [tokens, 1].
    by_class: Any  # Leaves [1, classes].
    shared: Any


class Operands(NamedTuple):
    """Logits come from each pair of `hidden` and `weight`. Only the first pair has gradients."""

    hidden: tuple[Array, ...]
    weight: tuple[Array, ...]
    extras: Extras


class Tile(NamedTuple):
    """The operands and extras for a chunk of tokens and a strip of classes.

    Rows that only pad the chunk have 0 for their logits and their extras.
    """

    products: tuple[Product, ...]  # Without the bias, which is among the extras.
    extras: Extras
    class_mask: Array | None  # False for padding and for columns that belong to another tile.
    aux: Any = None  # When a tile is recomputed, the aux of the forward pass.

    def logits(self) -> tuple[Array, ...]:
        return tuple(product.logits() for product in self.products)


class TileGradients(NamedTuple):
    outputs: Any  # This and `aux` are read only if no cotangent was given.
    aux: Any
    d_extras: Extras
    d_logits: Array
    by_row: Array | None = None  # A factor for each row, yet to be multiplied into `d_logits`.


@dataclasses.dataclass(frozen=True)
class Work:
    """What a loss computes on one tile. The loops call it and differentiate it."""

    axes: Axes  # The mesh axes over which it has collectives.

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Any, Any]:
        """Returns differentiable outputs, and aux with no gradient. Leaves are [tokens, 1]."""
        raise NotImplementedError

    def evaluate(self, tile: Tile) -> tuple[Any, Any]:
        """The outputs and the aux, in a pass that forms no gradients."""
        # `jax.vjp` runs the custom forward rules inside, which a second derivative needs.
        outputs, _, aux = jax.vjp(lambda logits: self(logits, tile), tile.logits(), has_aux=True)
        return outputs, aux

    def vjp(self, tile: Tile, wanted: Extras, cotangent: Any) -> TileGradients:
        """The results, with gradients for the first logits and the extras not None in `wanted`."""
        first, *others = tile.logits()

        def call(first: Array, tile: Tile) -> tuple[Any, Any]:
            return self((first, *others), tile)

        return TileGradients(*differentiate(call, first, tile, wanted, cotangent))


def differentiate(
    function: Callable[[Any, Tile], tuple[Any, Any]],
    x: Any,
    tile: Tile,
    wanted: Extras,
    cotangent: Any,
) -> tuple[Any, Any, Extras, Any]:
    """Returns `(outputs, aux, d_extras, d_x)`. A `cotangent` of None stands for ones."""

    def call(chosen: Extras, x: Any) -> tuple[Any, Any]:
        extras = filled(chosen, tile.extras)
        return function(x, tile._replace(extras=extras))

    outputs, pull_back, aux = jax.vjp(call, only(wanted, tile.extras), x, has_aux=True)
    cotangent = jax.tree.map(jnp.ones_like, outputs) if cotangent is None else cotangent
    d_extras, d_x = pull_back(cotangent)
    return outputs, aux, d_extras, d_x
