"""What a loop hands to a loss for each tile of logits, and what it wants back."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._jax.wanted import filled, only
from jaxloss._sharding.axes import Axes


class Extras(NamedTuple):
    """The inputs of a loss beside the logits: pytrees that a loop cuts to each tile."""

    by_token: Any  # Leaves [tokens, 1].
    by_class: Any  # Leaves [1, classes].
    shared: Any


class Operands(NamedTuple):
    """Logits come from each pair of `hidden` and `weight`. Only the first pair has gradients."""

    hidden: tuple[Array, ...]
    weight: tuple[Array, ...]
    extras: Extras


class Tile(NamedTuple):
    """Rows that only fill a chunk have 0 for their logits and their extras."""

    logits: tuple[Array, ...]
    extras: Extras
    class_mask: Array | None  # Other columns are padding, or belong to another tile.
    factors: tuple[Array, Array]  # The hidden states and the weight of the first logits.
    aux: Any = None  # On a second visit, those of the first.


class TileGradients(NamedTuple):
    outputs: Any
    aux: Any
    d_extras: Extras
    d_logits: Array
    by_row: Array | None = None  # A factor that `d_logits` still lacks.


@dataclasses.dataclass(frozen=True)
class Work:
    """The work of a loss on one tile."""

    @property
    def axes(self) -> Axes:
        """The mesh axes over which it has collectives."""
        return ()

    def __call__(self, tile: Tile) -> tuple[Any, Any]:
        """Differentiable outputs, and notes that carry no gradient. Leaves are [tokens, 1]."""
        raise NotImplementedError

    def vjp(self, tile: Tile, wanted: Extras, cotangent: Any) -> TileGradients:
        """The call with its gradients, for the extras that are not None in `wanted`."""

        def call(logits: Array, tile: Tile) -> tuple[Any, Any]:
            return self(tile._replace(logits=(logits, *tile.logits[1:])))

        return TileGradients(*differentiate(call, tile.logits[0], tile, wanted, cotangent))


def differentiate(
    function: Callable[[Any, Tile], tuple[Any, Any]],
    x: Any,
    tile: Tile,
    wanted: Extras,
    cotangent: Any,
) -> tuple[Any, Any, Extras, Any]:
    """Outputs, notes, and gradients in the wanted extras and in `x`. No cotangent means ones."""

    def call(chosen: Extras, x: Any) -> tuple[Any, Any]:
        extras = filled(chosen, tile.extras)
        return function(x, tile._replace(extras=extras))

    outputs, pull_back, aux = jax.vjp(call, only(wanted, tile.extras), x, has_aux=True)
    cotangent = jax.tree.map(jnp.ones_like, outputs) if cotangent is None else cotangent
    d_extras, d_x = pull_back(cotangent)
    return outputs, aux, d_extras, d_x
