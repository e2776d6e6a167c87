"""Reads the row statistics of `_math.stats`, from which cross entropy and its relatives follow.

The back end takes the cotangent of the sums to the head. Two more inputs reach the sums, and their
gradients need no logits. A class weight is a factor of `target_mass`. The temperature moves only
`sum_exp_others`, whose derivative in the scale is `entropy_sum`.

**A frozen weight** needs no matrix for the backward pass. Off the target, the logits' gradient
is the cotangent of `sum_exp_others` times a matrix that does not depend on it. So the forward pass
multiplies that by the weight, and keeps the *projection*, which is as large as the hidden states.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.base import Save, lacks
from jaxloss._backends.planner import Purpose
from jaxloss._head.reader import Reader, Reading, vjp
from jaxloss._math import stats
from jaxloss._math.head import WeightSum
from jaxloss._math.merge import ALONE, counted_from, merge
from jaxloss._math.stages import scale_of
from jaxloss._math.stats import RowStats, Sums, Want
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Arrays

# A new sum has its gradient by the definition until it is listed here.
_ABILITIES = Want.CLASS_WEIGHTS | Want.SMOOTHING | Want.WEIGHTED_SMOOTHING | Want.ARGMAX
_ABILITIES |= Want.ENTROPY | Want.FORMULA


class _Saved(NamedTuple):
    of_backend: Arrays
    target_logit: Array | None = None
    entropy_sum: Array | None = None  # For the temperature's gradient.
    projection: Array | None = None


@dataclasses.dataclass(frozen=True)
class Statistics(Reader):
    """The parts are `Sums`, and the rest of the `RowStats` is fixed."""

    @property
    def empty(self) -> _Saved:
        return _Saved(self.backend.empty)

    def define(self, tile: Tile, logits: Array, fixed: RowStats | None = None) -> Reading:
        block = tile.block(logits)
        return _reading(tile, stats.definition(block, fixed and fixed._replace(target=block.label)))

    def serves(self, purpose: Purpose, need: Tile) -> bool:
        if lacks(_ABILITIES, (form := need.options.form).wants):
            return False
        if purpose == "projected":
            uneven = form.softcap is not None or Want.CLASS_WEIGHTS in form.wants
            return not (form.wants_entropy or (form.smooths and uneven))
        if need.temperature and (form.wants_entropy or purpose == "lean"):
            return False
        return not (need.columns.class_weights and form.smooths)

    def read(self, tile: Tile, purpose: Purpose, need: Tile | None) -> Reading:
        if need is None:
            return _reading(tile, self.backend.forward(tile, Save.NOTHING)[0])
        asked = (
            tile._replace(options=tile.options.wanting(Want.SCALE_SLOPE))
            if need.temperature
            else tile
        )
        save = Save.FOR_ALL_CHUNKS if purpose == "stored" else Save.FOR_THIS_CHUNK
        row, of_backend = self.backend.forward(asked, save)
        saved = _Saved(of_backend, row.target_logit)
        if need.temperature:
            saved = saved._replace(entropy_sum=row.sums.entropy_sum)
            row = row.with_sums(row.sums._replace(entropy_sum=None))
        if purpose == "projected":
            unit = Sums(jnp.ones_like(row.shift))
            into = WeightSum(tile.head.dtype)
            projection = self.backend.backward(tile, row, unit, of_backend, need.head, into).hidden
            saved = saved._replace(of_backend=self.backend.empty, projection=projection)
        return _reading(tile, row)._replace(saved=saved)

    def gradient(
        self, tile: Tile, reading: Reading, d_parts: Sums, need: Tile, into: WeightSum
    ) -> Tile:
        sums, fixed, saved = reading
        block, head = tile.block(tile.head), tile.head
        assert block.label is not None
        if saved.projection is None:
            row = RowStats(sums, fixed.shift, block.label, target_logit=saved.target_logit)
            d_head = self.backend.backward(tile, row, d_parts, saved.of_backend, need.head, into)
        else:
            at_target = stats.target_gradient(block, saved.target_logit, d_parts)
            d_hidden = d_parts.sum_exp_others * saved.projection
            d_hidden += at_target * head.vectors(block.label[:, 0]).astype(head.dtype)
            if d_parts.smoothing_sum is not None:
                d_hidden += d_parts.smoothing_sum * head.summed_over_classes()
            d_head = need.head.replace(hidden=d_hidden)

        def beside_logits(tile: Tile, _: None) -> tuple[Sums, None]:
            """The sums, as far as their derivatives in the other inputs go."""
            block = tile.block(head)
            moved = sums._replace(target_mass=stats.label_mass(block))
            if saved.entropy_sum is not None:
                moved = moved._replace(sum_exp_others=saved.entropy_sum * block.scale)
            return moved, None

        return vjp(beside_logits, tile, None, need)[2](d_parts)[0]._replace(head=d_head)

    def join(self, tile: Tile, left: Reading, right: Reading) -> Reading:
        options = lax.stop_gradient(tile.row_options)
        scale = scale_of(options, left.fixed.shift.dtype)
        strips = [x.fixed.with_sums(x.parts) for x in (left, right)]
        row = merge(ALONE, strips, scale, options.form.needs_tanh_tie_fix)
        sums = row.sums._replace(has_target=left.parts.has_target + right.parts.has_target)
        return Reading(sums, row.with_sums(Sums()))


def _reading(tile: Tile, row: RowStats) -> Reading:
    fixed = RowStats(Sums(), row.shift, argmax=row.argmax)
    return Reading(row.sums, counted_from(tile.columns.first, fixed))
