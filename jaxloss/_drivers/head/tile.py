"""The interface between the head's loops and a loss: a `Tile` of logits, and the `Work` on it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.hopper.head_call import HeadKernel
from jaxloss._jax.wanted import filled, only
from jaxloss._math.product import Gradient, Product
from jaxloss._math.stats import Sums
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


class Stored(NamedTuple):
    """What a forward pass keeps of each row, so that the backward pass need not form its logits.

    The fields that a `Shortcut` does not use are None.
    """

    matrix: Any = None  # An entry for each logit.
    projection: Any = None  # In place of `matrix`: `Shortcut.project`'s gradient times the weight.
    offsets: Any = None  # If `matrix` holds `half_logits`.
    by_row: Any = None  # If `matrix` holds a `Gradient`.
    total: Any = None  # A divergence.
    shift: Any = None  # This and the rest are as in `RowStats`.
    target_logit: Any = None
    sums: Sums = Sums()


class Tile(NamedTuple):
    """The operands and extras for a chunk of tokens and a strip of classes.

    Rows that only pad the chunk come last, and have 0 for their logits and their extras.
    """

    products: tuple[Product, ...]  # Without the bias, which is among the extras.
    extras: Extras
    class_mask: Array | None  # False for padding and for columns that belong to another tile.
    # In a backward pass: the cotangent of the outputs, and the results of the forward pass.
    cotangent: Any = None
    aux: Any = None
    stored: Stored = Stored()

    def logits(self) -> tuple[Array, ...]:
        return tuple(product.logits() for product in self.products)


class TileGradients(NamedTuple):
    outputs: Any  # This and `aux` are read only if the tile has no cotangent.
    aux: Any
    d_extras: Extras
    d_logits: Any  # An array in the compute type, or from a `Shortcut` a `Gradient`.


@dataclasses.dataclass(frozen=True)
class Work:
    """The definition of what a loss computes on one tile. Autodiff gives all its derivatives."""

    axes: Axes  # The mesh axes over which it has collectives.

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Any, Any]:
        """Returns differentiable outputs, and aux with no gradient. Leaves are [tokens, 1]."""
        raise NotImplementedError

    def join(self, outputs: Any, aux: Any, shared: Any) -> tuple[Any, Any]:
        """The results of whole rows, from those of the strips on a leading axis."""
        return jax.tree.map(lambda x: x.squeeze(0), (outputs, aux))

    def evaluate(self, tile: Tile) -> tuple[Any, Any]:
        """The outputs and the aux, in a pass that forms no gradients."""
        # `jax.vjp` runs the custom forward rules inside, which a second derivative needs.
        outputs, _, aux = jax.vjp(lambda logits: self(logits, tile), tile.logits(), has_aux=True)
        return outputs, aux

    def vjp(self, tile: Tile, wanted: Extras) -> TileGradients:
        """The results, with gradients for the first logits and the extras not None in `wanted`."""
        first, *others = tile.logits()

        def call(first: Array, tile: Tile) -> tuple[Any, Any]:
            return self((first, *others), tile)

        return differentiate(call, first, tile, wanted)


# How gradients are formed: by a schedule, or for a frozen weight by `Shortcut.project`.
Use: TypeAlias = Literal["stored", "fast", "lean", "projected"]


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """Faster ways to the values and first derivatives of a `Work`. It is never differentiated."""

    work: Any
    kernel: HeadKernel | None

    @property
    def axes(self) -> Axes:
        return self.work.axes

    @property
    def skips(self) -> bool:
        """Whether a chunk with no tokens costs so little that a loop need not stop before it."""
        return False

    def serves(self, use: Use, wanted: Extras) -> bool:
        """Whether it has the gradients of these extras, and is faster than the `work` itself."""
        raise NotImplementedError

    def evaluate(self, tile: Tile) -> tuple[Any, Any]:
        raise NotImplementedError

    def store(self, tile: Tile, wanted: Extras) -> tuple[Any, Any, Stored]:
        """`evaluate`, and what `vjp` needs in order to do without the logits."""
        raise NotImplementedError

    def vjp(self, tile: Tile, wanted: Extras) -> TileGradients:
        raise NotImplementedError

    def project(self, tile: Tile, wanted: Extras) -> tuple[Any, Any, Stored, Gradient]:
        """`store` without the matrix, and a gradient of the logits for some fixed cotangent.

        That is multiplied by the weight, and stored as the `projection`.
        """
        raise NotImplementedError

    def from_projection(self, tile: Tile, wanted: Extras) -> tuple[Extras, Array]:
        """The gradients of the extras and of the hidden states, with no matmul."""
        raise NotImplementedError


Route: TypeAlias = Work | Shortcut


def differentiate(
    function: Callable[[Any, Tile], tuple[Any, Any]], x: Any, tile: Tile, wanted: Extras
) -> TileGradients:
    """Its `d_logits` is the gradient in `x`. A tile with no cotangent stands for one of ones."""

    def call(chosen: Extras, x: Any) -> tuple[Any, Any]:
        extras = filled(chosen, tile.extras)
        return function(x, tile._replace(extras=extras))

    outputs, pull_back, aux = jax.vjp(call, only(wanted, tile.extras), x, has_aux=True)
    cotangent = jax.tree.map(jnp.ones_like, outputs) if tile.cotangent is None else tile.cotangent
    return TileGradients(outputs, aux, *pull_back(cotangent))
