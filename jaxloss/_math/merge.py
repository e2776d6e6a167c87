"""Merges the statistics of blocks of classes. Over a mesh it takes one `pmax` and one `psum`.

Inside a caller's `shard_map`, the merge runs outside the custom derivative rule, so JAX transposes
the collectives itself.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math.numerics import times
from jaxloss._math.stats import Argmax, Frame, Sums, exponent, keep, rebase
from jaxloss._sharding.axes import Axes, packed

_ALONG_AXIS: Any = {lax.pmax: jnp.max, lax.pmin: jnp.min, lax.psum: jnp.sum}
_NO_CLASS = 2**31 - 1  # Larger than any column, so it matches none and loses every `pmin`.
# A column goes through the `psum` as two digits in this base, each of which is exact in float32.
_DIGIT = 2**16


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
    """The frame and sums of whole rows. The frame has a target only if the blocks chose their own.

    `first` is the index of each block's first class. If `stacked`, a leading axis holds several
    blocks of this shard. Merging argmaxes takes an extra `pmin`. Probabilities and
    log-probabilities have no shift to merge.
    """

    def across(collective: Any, tree: Any) -> Any:
        if stacked:
            tree = jax.tree.map(lambda x: _ALONG_AXIS[collective](x, 0, keepdims=True), tree)
        return packed(collective, tree, axes)

    argmaxes = (frame.argmax, frame.soft_argmax)
    local = [None if argmax is None else argmax.value for argmax in argmaxes]
    shift = None if sums.sum_exp_others is None else frame.shift
    has_nan = None if frame.has_nan is None else frame.has_nan.astype(frame.shift.dtype)
    shift, tops, lead, has_nan = across(lax.pmax, (shift, local, frame.target_logit, has_nan))

    candidates = [
        None if argmax is None else jnp.where(argmax.value == top, argmax.column + first, _NO_CLASS)
        for argmax, top in zip(argmaxes, tops, strict=True)
    ]
    argmax, soft_argmax = (
        None if top is None or column is None else Argmax(top, column)
        for top, column in zip(tops, across(lax.pmin, candidates), strict=True)
    )

    sums = sums if shift is None else rebase(sums, frame.shift, shift, scale, steep)
    if lead is None or frame.target is None:
        target, sums = None, across(lax.psum, sums._replace(has_target=None))
    else:
        # Compare raw logits, not shifts: XLA may compute a soft-capped shift twice and round it
        # differently.
        leads = jnp.asarray(lead == frame.target_logit)
        target, sums = _add_with_one_target(frame.target + first, sums, leads, scale, across)
    shift = jnp.zeros_like(jax.tree.leaves(sums)[0]) if shift is None else shift
    frame = Frame(
        shift, target, argmax, soft_argmax, lead, None if has_nan is None else has_nan > 0
    )
    return jax.tree.map(lambda x: x[0] if stacked else x, (frame, sums))


def _add_with_one_target(
    column: Array, sums: Sums, leads: Array, scale: Array | None, across: Callable[..., Any]
) -> tuple[Array, Sums]:
    """Adds blocks that each chose their own target `column` (soft labels), keeping one per row.

    The block with the largest logit, where `leads` is true, keeps its target. The others add theirs
    back into their sums. If several blocks tie, the row gets no target, which is safe because its
    loss cannot be tiny. A tie shows only after the `psum`, so that carries the sums for both cases.
    """
    sum_exp_others, soft_sum, mass, _, _, shifted_target, target_mass, has_target, _ = sums
    assert sum_exp_others is not None and soft_sum is not None and mass is not None
    assert shifted_target is not None and target_mass is not None and has_target is not None
    apart = (sum_exp_others, soft_sum, mass)
    target = (
        keep(has_target > 0, jnp.exp(exponent(shifted_target, scale))),
        times(target_mass, shifted_target),
        target_mass,
    )
    folded = tuple(a + b for a, b in zip(apart, target, strict=True))
    sum_exp_others, soft_sum, mass = (
        jnp.where(leads, a, b) for a, b in zip(apart, folded, strict=True)
    )
    shifted_target, target_mass, has_target = (
        keep(leads, x) for x in (shifted_target, target_mass, has_target)
    )
    kept = Sums(
        sum_exp_others,
        soft_sum,
        mass,
        sums.smoothing_sum,
        sums.smoothing_mass,
        shifted_target,
        target_mass,
    )
    digits = [
        keep(has_target > 0, digit).astype(has_target.dtype) for digit in divmod(column, _DIGIT)
    ]

    kept, (sum_exp_others, soft_sum, mass), has_target, digits = across(
        lax.psum, (kept, folded, has_target, digits)
    )
    high, low = (digit.astype(jnp.int32) for digit in digits)
    none = jnp.zeros_like(sum_exp_others)
    tied = kept._replace(
        sum_exp_others=sum_exp_others,
        soft_sum=soft_sum,
        mass=mass,
        shifted_target=none - jnp.inf,
        target_mass=none,
    )
    sums = jax.tree.map(lambda a, b: jnp.where(has_target == 1, a, b), kept, tied)
    return keep(has_target == 1, high * _DIGIT + low, _NO_CLASS), sums
