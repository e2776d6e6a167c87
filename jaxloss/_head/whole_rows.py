"""The one path of the losses that need a tile's logits themselves, and not just their statistics.

The back end writes those in the compute type, for all of a device's classes. The loss reads its
parts off them, and with those a matrix from which the logits' gradient follows for any cotangent.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.planner import Purpose
from jaxloss._head.reader import Reader, Reading
from jaxloss._jax.wanted import only
from jaxloss._math.head import Gradient, WeightSum
from jaxloss._math.numerics import poison
from jaxloss._math.stages import weighted
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Arrays


class _Saved(NamedTuple):
    unit: Gradient
    projection: Array | None = None  # In its place for a frozen weight: `unit` times the weight.


@dataclasses.dataclass(frozen=True)
class WholeRows(Reader):
    """A subclass has `define` and `examine`, and `logits_gradient` unless it has a single part.

    Its call needs `Want.WHOLE_ROWS`, so that no tile is a strip.
    """

    def examine(self, tile: Tile, fixed: Arrays = None) -> Reading:
        """`define` by the back end. It saves the `Gradient` for a cotangent of 1 on a part."""
        raise NotImplementedError

    def logits_gradient(self, tile: Tile, reading: Reading, d_parts: Arrays) -> Gradient:
        """The gradient of the logits, from what `examine` found."""
        matrix, by_row, _ = reading.saved
        return Gradient(matrix, d_parts if by_row is None else d_parts * by_row)

    @property
    def empty(self) -> _Saved:
        return _Saved(Gradient._make([None] * 3))

    def serves(self, purpose: Purpose, need: Tile) -> bool:
        return not need.temperature

    def read(self, tile: Tile, purpose: Purpose, need: Tile | None) -> Reading:
        reading = self.examine(tile)
        if need is None:
            return reading._replace(saved=None)
        if purpose != "projected":
            return reading._replace(saved=_Saved(reading.saved))
        d_head = self.backend.pull_back(tile, reading.saved, need.head, WeightSum(tile.head.dtype))
        return reading._replace(saved=self.empty._replace(projection=d_head.hidden))

    def gradient(
        self, tile: Tile, reading: Reading, d_parts: Arrays, need: Tile, into: WeightSum
    ) -> Tile:
        unit, projection = reading.saved
        if projection is not None:
            d_head = need.head.replace(hidden=d_parts * projection)
        else:
            unit = self.examine(tile, reading.fixed).saved if unit.matrix is None else unit
            d_logits = self.logits_gradient(tile, reading._replace(saved=unit), d_parts)
            d_head = self.backend.pull_back(tile, d_logits, need.head, into)
        beside = only(need.without_head(), tile)  # Nothing else reaches the parts.
        return jax.tree.map(jnp.zeros_like, beside)._replace(head=d_head)


def sum_of_shares(tile: Tile, loss: Array, aux: Arrays) -> tuple[Array, Arrays]:
    """The `Conclude` of a reader whose one part, and any aux, is a device's share of the result."""
    if axes := tile.options.vocab_axes:
        loss, aux = lax.psum((loss, aux), axes)
    return weighted(poison(loss, tile.rows.invalid), tile.rows), aux
