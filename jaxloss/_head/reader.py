"""The interface between the head's schedules and a loss.

Every loss of the head has two steps. A `Reader` boils each row of logits down to a few numbers, its
*parts*, such as the sums of cross entropy. A `Conclude` function then computes the loss from those.
Only the first step needs a derivative rule and a back end. The second is plain JAX.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.base import HeadBackend
from jaxloss._backends.planner import Plan, Purpose, Sizes
from jaxloss._jax.wanted import filled, only
from jaxloss._math.head import WeightSum
from jaxloss._math.numerics import at_least
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Arrays, Axes

# From a tile, its parts and what is fixed: each token's weighted loss, and aux with no gradient.
Conclude: TypeAlias = Callable[[Tile, Arrays, Arrays], tuple[Array, Arrays]]


class Reading(NamedTuple):
    """Each leaf has a row for each token. They hold for the classes of one device."""

    parts: Arrays
    fixed: Arrays = None  # What has no gradient, such as the shift that the parts are relative to.
    saved: Arrays = None  # For the reader's own `gradient`.


@dataclasses.dataclass(frozen=True)
class Reader:
    """`define` says what the parts are. `read` and `gradient` are the back end's faster way.

    Those two are never differentiated, and `need` tells them which gradients are asked for.
    """

    backend: HeadBackend

    @property
    def empty(self) -> Arrays:
        """`Reading.saved` with None in place of each array that it may hold."""
        raise NotImplementedError

    def axes(self, tile: Tile) -> Axes:
        """The mesh axes over which its methods have collectives."""
        return ()

    def plan(self, sizes: Sizes, purpose: Purpose) -> Plan:
        return self.backend.planner(sizes).plan(purpose)

    def define(self, tile: Tile, logits: Array, fixed: Arrays = None) -> Reading:
        """The reading in plain JAX, which takes over what an earlier one has `fixed`."""
        raise NotImplementedError

    def serves(self, purpose: Purpose, need: Tile) -> bool:
        """Whether `gradient` has all the gradients in `need`. Otherwise `ByDefinition` runs."""
        raise NotImplementedError

    def read(self, tile: Tile, purpose: Purpose, need: Tile | None) -> Reading:
        """With no `need`, there will be no backward pass that could use anything saved."""
        raise NotImplementedError

    def gradient(
        self, tile: Tile, reading: Reading, d_parts: Arrays, need: Tile, into: WeightSum
    ) -> Tile:
        """The tile's gradient. The reading is that of whole rows, even if the tile is a strip."""
        raise NotImplementedError

    def join(self, tile: Tile, left: Reading, right: Reading) -> Reading:
        """The reading of the classes of two strips. A reader of whole rows never gets any."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class ByDefinition(Reader):
    """Another reader's definition, with autodiff for its gradient. This one can be differentiated.

    Its `backend` only multiplies the gradient of the logits by the weight and the hidden states.
    """

    reader: Reader

    def define(self, tile: Tile, logits: Array, fixed: Arrays = None) -> Reading:
        return self.reader.define(tile, logits, fixed)

    def plan(self, sizes: Sizes, purpose: Purpose) -> Plan:
        """The other's strips, for which the operands have been padded, in chunks that fit."""
        plan = self.reader.plan(sizes, purpose)
        sizes = sizes._replace(footprint=sizes.footprint.differentiated())
        fitting = self.backend.planner(sizes).rows_of(plan.strip)
        chunk = plan.chunk if sizes.chunk else min(plan.chunk, fitting)
        return dataclasses.replace(plan, chunk=chunk, visits_all=False, overwrites=False)

    def join(self, tile: Tile, left: Reading, right: Reading) -> Reading:
        """Its strips take over what was fixed for whole rows, so their parts add up."""
        return jax.tree.map(jnp.add, left, right)

    def read(self, tile: Tile, purpose: Purpose, need: Tile | None) -> Reading:
        """Only for "fast". It saves the function that `jax.vjp` returns, for the same step."""
        assert need is not None
        return self._linearised(tile, None, need)

    def gradient(
        self, tile: Tile, reading: Reading, d_parts: Arrays, need: Tile, into: WeightSum
    ) -> Tile:
        if not callable(reading.saved):
            reading = self._linearised(tile, reading.fixed, need)
        d_tile, d_logits = reading.saved(d_parts)
        return d_tile._replace(head=self.backend.pull_back(tile, d_logits, need.head, into))

    def _linearised(self, tile: Tile, fixed: Arrays, need: Tile) -> Reading:
        define = functools.partial(self.define, fixed=fixed)
        return Reading._make(vjp(lambda *xs: define(*xs)[:2], tile, tile.head.logits(), need))


def vjp(
    function: Callable[[Tile, Any], tuple[Any, Any]], tile: Tile, x: Arrays, need: Tile
) -> tuple[Any, Any, Callable[[Any], tuple[Tile, Any]]]:
    """The result and aux of `function(tile, x)`, and the function that pulls a cotangent back.

    That returns the gradients of `x` and of what the tile holds beside its head, where in `need`.
    """

    def call(chosen: Tile, x: Arrays) -> tuple[Any, Any]:
        return function(filled(chosen, tile), x)

    # The loops add up the constants' gradients, which must not round them at every chunk.
    chosen = only(need.without_head(), tile)
    wide = jax.tree.map(lambda y: y.astype(at_least(y.dtype, tile.head.dtype)), chosen.options)
    result, pull_back, aux = jax.vjp(call, chosen._replace(options=wide), x, has_aux=True)
    return result, aux, pull_back
