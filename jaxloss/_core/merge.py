"""Merges the statistics of the class shards of a mesh: one `pmax` and one `psum`.

In a caller's `shard_map` this lies outside the custom derivative rule, so JAX transposes the
collectives itself.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core.block import Frame, Peak, Sums, exponent, keep, rebase
from jaxloss._core.mesh import Axes, packed
from jaxloss._core.numerics import times

_NO_CLASS = 2**31 - 1
_DIGIT = 2**16  # A column number travels as two digits, each exact in float32.


def merge(
    frame: Frame, sums: Sums, scale: Array | None, first: Array, axes: Axes
) -> tuple[Frame, Sums]:
    """The frame and sums of whole rows, with the pivot only if the shards chose it.

    `first` is this shard's first class. Peaks, if wanted, take a `pmin` more. Without a
    normaliser there is no shift to agree on.
    """
    peaks = (frame.peak, frame.soft_peak)
    local = [None if peak is None else peak.value for peak in peaks]
    shift = None if sums.rest is None else frame.shift
    broken = None if frame.broken is None else frame.broken.astype(frame.shift.dtype)
    shift, tops, lead, broken = packed(lax.pmax, (shift, local, frame.pivot_logit, broken), axes)

    candidates = [
        None if peak is None else jnp.where(peak.value == top, peak.column + first, _NO_CLASS)
        for peak, top in zip(peaks, tops, strict=True)
    ]
    peak, soft_peak = (
        None if top is None or column is None else Peak(top, column)
        for top, column in zip(tops, packed(lax.pmin, candidates, axes), strict=True)
    )

    sums = sums if shift is None else rebase(sums, frame.shift, shift, scale)
    if lead is None or frame.pivot is None:
        pivot, sums = None, packed(lax.psum, sums._replace(held=None), axes)
    else:
        # Not by the shift: XLA may compute a soft-capped one twice, and round it differently.
        leads = jnp.asarray(lead == frame.pivot_logit)
        pivot, sums = _add_with_one_pivot(frame.pivot + first, sums, leads, scale, axes)
    shift = jnp.zeros_like(jax.tree.leaves(sums)[0]) if shift is None else shift
    sums = sums._replace(held=None if sums.gap is None else jnp.ones_like(shift))
    return Frame(shift, pivot, peak, soft_peak, lead, None if broken is None else broken > 0), sums


def _add_with_one_pivot(
    column: Array, sums: Sums, leads: Array, scale: Array | None, axes: Axes
) -> tuple[Array, Sums]:
    """With soft labels every shard has chosen a pivot `column`, and a row can have only one.

    The shard with the largest logit keeps its pivot. If several tie, none does: the loss of
    such a row is not tiny. Only the `psum` reveals a tie, so it carries both outcomes.
    """
    rest, dot, mass, _, _, gap, pivot_mass, held = sums
    assert rest is not None and dot is not None and mass is not None
    assert gap is not None and pivot_mass is not None and held is not None
    apart = (rest, dot, mass)
    pivot = (keep(held > 0, jnp.exp(exponent(gap, scale))), times(pivot_mass, gap), pivot_mass)
    folded = tuple(a + b for a, b in zip(apart, pivot, strict=True))
    rest, dot, mass = (jnp.where(leads, a, b) for a, b in zip(apart, folded, strict=True))
    gap, pivot_mass, held = (keep(leads, x) for x in (gap, pivot_mass, held))
    kept = Sums(rest, dot, mass, sums.spread, sums.span, gap, pivot_mass)
    digits = [keep(held > 0, digit).astype(held.dtype) for digit in divmod(column, _DIGIT)]

    kept, (rest, dot, mass), held, digits = packed(lax.psum, (kept, folded, held, digits), axes)
    high, low = (digit.astype(jnp.int32) for digit in digits)
    none = jnp.zeros_like(rest)
    tied = kept._replace(rest=rest, dot=dot, mass=mass, gap=none - jnp.inf, pivot_mass=none)
    sums = jax.tree.map(lambda a, b: jnp.where(held == 1, a, b), kept, tied)
    return keep(held == 1, high * _DIGIT + low, _NO_CLASS), sums
