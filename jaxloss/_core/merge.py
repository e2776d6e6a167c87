"""Merges the statistics of the class shards of a mesh: one `pmax` and one `psum`.

This lies outside the custom derivative rule, so JAX transposes the collectives itself.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core.block import Frame, Peak, Sums, exponent, keep, rebase
from jaxloss._core.mesh import Axes, packed
from jaxloss._core.numerics import times

_NO_CLASS = 2**31 - 1


def merge(
    frame: Frame, sums: Sums, flag: Array | None, scale: Array | None, offset: Array, axes: Axes
) -> tuple[Frame, Sums, Array | None]:
    """The frame and sums of whole rows, and whether any shard raised the row's `flag`.

    `offset` is this shard's first class. Peaks, if wanted, take a `pmin` more.
    """
    peaks = (frame.peak, frame.soft_peak)
    local = [None if peak is None else peak.value for peak in peaks]
    raised = None if flag is None else flag.astype(frame.shift.dtype)
    shift, tops, raised = packed(lax.pmax, (frame.shift, local, raised), axes)

    candidates = [
        None if peak is None else jnp.where(peak.value == top, peak.column + offset, _NO_CLASS)
        for peak, top in zip(peaks, tops, strict=True)
    ]
    peak, soft_peak = (
        None if top is None or column is None else Peak(top, column)
        for top, column in zip(tops, packed(lax.pmin, candidates, axes), strict=True)
    )

    sums = rebase(sums, frame.shift, shift, scale)
    if sums.dot is None:
        sums = packed(lax.psum, sums._replace(held=None), axes)
    else:
        sums = _add_with_one_pivot(sums, frame.shift == shift, scale, axes)
    return Frame(shift, None, peak, soft_peak), sums, None if raised is None else raised > 0


def _add_with_one_pivot(sums: Sums, leads: Array, scale: Array | None, axes: Axes) -> Sums:
    """With soft labels every shard has chosen a pivot, and a row can have only one.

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

    kept, (rest, dot, mass), held = packed(lax.psum, (kept, folded, held), axes)
    none = jnp.zeros_like(rest)
    tied = kept._replace(rest=rest, dot=dot, mass=mass, gap=none - jnp.inf, pivot_mass=none)
    return jax.tree.map(lambda a, b: jnp.where(held > 1, a, b), tied, kept)
