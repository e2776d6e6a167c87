"""Merges the statistics of blocks of classes. Over a mesh it takes one `pmax` and one `psum`.

In a caller's `shard_map` this lies outside the custom derivative rule, so JAX transposes the
collectives itself.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math.numerics import times
from jaxloss._math.stats import Frame, Peak, Sums, exponent, keep, rebase
from jaxloss._sharding.axes import Axes, packed

_ALONG_AXIS: Any = {lax.pmax: jnp.max, lax.pmin: jnp.min, lax.psum: jnp.sum}
_NO_CLASS = 2**31 - 1
_DIGIT = 2**16  # A column number travels as two digits, each exact in float32.


def merge(
    frame: Frame,
    sums: Sums,
    scale: Array | None,
    first: Array | int,
    axes: Axes,
    *,
    steep: bool,
    stacked: bool = False,
) -> tuple[Frame, Sums]:
    """The frame and sums of whole rows, with the pivot only if the blocks chose it.

    `first` is each block's first class. If `stacked`, a leading axis holds several blocks of this
    shard. Peaks, if wanted, take a `pmin` more. Without a normaliser there is no shift to agree on.
    """

    def across(collective: Any, tree: Any) -> Any:
        if stacked:
            tree = jax.tree.map(lambda x: _ALONG_AXIS[collective](x, 0, keepdims=True), tree)
        return packed(collective, tree, axes)

    peaks = (frame.peak, frame.soft_peak)
    local = [None if peak is None else peak.value for peak in peaks]
    shift = None if sums.rest is None else frame.shift
    broken = None if frame.broken is None else frame.broken.astype(frame.shift.dtype)
    shift, tops, lead, broken = across(lax.pmax, (shift, local, frame.pivot_logit, broken))

    candidates = [
        None if peak is None else jnp.where(peak.value == top, peak.column + first, _NO_CLASS)
        for peak, top in zip(peaks, tops, strict=True)
    ]
    peak, soft_peak = (
        None if top is None or column is None else Peak(top, column)
        for top, column in zip(tops, across(lax.pmin, candidates), strict=True)
    )

    sums = sums if shift is None else rebase(sums, frame.shift, shift, scale, steep)
    if lead is None or frame.pivot is None:
        pivot, sums = None, across(lax.psum, sums._replace(held=None))
    else:
        # Not by the shift: XLA may compute a soft-capped one twice, and round it differently.
        leads = jnp.asarray(lead == frame.pivot_logit)
        pivot, sums = _add_with_one_pivot(frame.pivot + first, sums, leads, scale, across)
    shift = jnp.zeros_like(jax.tree.leaves(sums)[0]) if shift is None else shift
    frame = Frame(shift, pivot, peak, soft_peak, lead, None if broken is None else broken > 0)
    return jax.tree.map(lambda x: x[0] if stacked else x, (frame, sums))


def _add_with_one_pivot(
    column: Array, sums: Sums, leads: Array, scale: Array | None, across: Callable[..., Any]
) -> tuple[Array, Sums]:
    """With soft labels every shard has chosen a pivot `column`, and a row can have only one.

    The shard with the largest logit keeps its pivot. If several tie, none does: the loss of
    such a row is not tiny. Only the `psum` reveals a tie, so it carries both outcomes.
    """
    rest, dot, mass, _, _, gap, pivot_mass, held, _ = sums
    assert rest is not None and dot is not None and mass is not None
    assert gap is not None and pivot_mass is not None and held is not None
    apart = (rest, dot, mass)
    pivot = (keep(held > 0, jnp.exp(exponent(gap, scale))), times(pivot_mass, gap), pivot_mass)
    folded = tuple(a + b for a, b in zip(apart, pivot, strict=True))
    rest, dot, mass = (jnp.where(leads, a, b) for a, b in zip(apart, folded, strict=True))
    gap, pivot_mass, held = (keep(leads, x) for x in (gap, pivot_mass, held))
    kept = Sums(rest, dot, mass, sums.spread, sums.span, gap, pivot_mass)
    digits = [keep(held > 0, digit).astype(held.dtype) for digit in divmod(column, _DIGIT)]

    kept, (rest, dot, mass), held, digits = across(lax.psum, (kept, folded, held, digits))
    high, low = (digit.astype(jnp.int32) for digit in digits)
    none = jnp.zeros_like(rest)
    tied = kept._replace(rest=rest, dot=dot, mass=mass, gap=none - jnp.inf, pivot_mass=none)
    sums = jax.tree.map(lambda a, b: jnp.where(held == 1, a, b), kept, tied)
    return keep(held == 1, high * _DIGIT + low, _NO_CLASS), sums
