"""Merges the statistics of several blocks of a row's classes.

The merged shift is the largest of the blocks' shifts. Each block moves its sums to that shift, and
then they add. The same steps serve the slabs of one thread, the threads of a kernel, the strips of
the head and the shards of a mesh, which differ only in the `Group` that does the reducing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math.numerics import times
from jaxloss._math.stats import (
    Argmax,
    Block,
    Measure,
    RowStats,
    Sums,
    exponent,
    holds,
    keep,
    rebase,
)
from jaxloss._sharding.axes import Axes, Tree, packed, vary_alike
from jaxloss._sharding.layout import follow

_NO_CLASS = 2**31 - 1  # Larger than any column, so it matches none and loses every minimum.
# A column goes through a sum as two digits of this many bits, each of which is exact in float32.
_DIGIT_BITS = 16
_ELEMENTWISE: Any = {jnp.max: jnp.maximum, jnp.min: jnp.minimum, jnp.sum: jnp.add}
_COLLECTIVE: Any = {jnp.max: lax.pmax, jnp.min: lax.pmin, jnp.sum: lax.psum}


class Group:
    """Those that each hold a block of the same rows. This base class is a group of one."""

    def across(self, reduce: Callable[..., Array], tree: Tree) -> Tree:
        """Reduces each leaf over the group, where `reduce` is `jnp.max`, `jnp.min` or `jnp.sum`."""
        return tree

    def spread(self, x: Array) -> Array:
        """Broadcasts a reduced value, so that it combines with those of the members."""
        return x


ALONE = Group()


class Stack(Group):
    """Blocks that are stacked on a leading axis."""

    def across(self, reduce: Callable[..., Array], tree: Tree) -> Tree:
        return jax.tree.map(lambda x: reduce(x, 0), tree)

    def spread(self, x: Array) -> Array:
        return x[None]


@dataclasses.dataclass(frozen=True)
class Devices(Group):
    """The shards of mesh `axes`.

    A merge takes one `pmax` and one `psum`, and a `pmin` if there is an argmax. In a caller's
    `shard_map` it runs outside the custom derivative rule, so JAX transposes the collectives.
    """

    axes: Axes

    def across(self, reduce: Callable[..., Array], tree: Tree) -> Tree:
        return packed(_COLLECTIVE[reduce], tree, self.axes)


def counted_from(first: Array, row: RowStats) -> RowStats:
    """The statistics of a block whose first class is `first`, with classes in place of columns."""
    argmax, soft_argmax = (
        x and x._replace(column=x.column + first) for x in (row.argmax, row.soft_argmax)
    )
    target = None if row.target is None else row.target + first
    return row._replace(target=target, argmax=argmax, soft_argmax=soft_argmax)


def from_class(measure: Measure, first: Array, block: Block) -> RowStats:
    """Measures a range of classes that starts at `first`, with labels for the whole row."""
    label = None if block.label is None else block.label - first
    return counted_from(first, measure(block.replace(label=label)))


def as_a_whole(block: Block, merged: RowStats) -> RowStats:
    """Merged statistics, typed as if one back end had computed them for all of `block`."""
    _, row = vary_alike((block, jax.tree.map(lambda x: follow(x, block.values), merged)))
    row = row if block.label is None else row._replace(target=block.label)
    if row.target is None:
        return row
    # The block may itself be a shard, with the label in another.
    has_target = holds(block.replace(class_mask=None), row.target)
    return row.with_sums(row.sums._replace(has_target=has_target.astype(block.dtype)))


def merge(group: Group, parts: Sequence[RowStats], scale: Array | None, fix_ties: bool) -> RowStats:
    """The statistics over all `parts` of all members of `group`, whose columns must count alike.

    `scale` is a scalar, or has been `spread`. The result has a target only if the blocks chose
    their own, as they do for soft labels.
    """

    def combine(reduce: Callable[..., Array], of_part: Callable[[RowStats], Any]) -> Any:
        trees = map(of_part, parts)
        local = jax.tree.map(lambda *xs: functools.reduce(_ELEMENTWISE[reduce], xs), *trees)
        return group.across(reduce, local)

    def maxima(part: RowStats) -> Any:
        # Probabilities and log-probabilities have no exponentials, and so no shift.
        shift = None if part.sums.sum_exp_others is None else part.shift
        has_nan = None if part.has_nan is None else part.has_nan.astype(part.shift.dtype)
        return shift, [x and x.value for x in (part.argmax, part.soft_argmax)], part.top, has_nan

    shift, largest, top, has_nan = combine(jnp.max, maxima)

    def candidates(part: RowStats) -> Any:
        pairs = zip((part.argmax, part.soft_argmax), largest, strict=True)
        return [x and keep(x.value == group.spread(y), x.column, _NO_CLASS) for x, y in pairs]

    argmax, soft_argmax = (
        None if value is None else Argmax(value, column)
        for value, column in zip(largest, combine(jnp.min, candidates), strict=True)
    )

    def rebased(part: RowStats) -> Sums:
        if shift is None:
            return part.sums
        return rebase(part.sums, part.shift, group.spread(shift), scale, fix_ties)

    target = target_logit = None
    if shift is None or parts[0].sums.soft_sum is None:
        sums, target_logit = combine(
            jnp.sum, lambda part: (rebased(part)._replace(has_target=None), part.target_logit)
        )
    else:
        # Raw logits are compared, since XLA may compute a soft-capped shift twice and round it
        # differently.
        target, sums = _with_one_target(
            *combine(
                jnp.sum,
                lambda x: _target_cases(x.target, rebased(x), x.top == group.spread(top), scale),
            )
        )
    shift = jnp.zeros_like(jax.tree.leaves(sums)[0]) if shift is None else shift
    has_nan = None if has_nan is None else has_nan > 0
    return RowStats(sums, shift, target, argmax, soft_argmax, has_nan, top, target_logit)


def merge_stacked(rows: RowStats, scale: Array | None, fix_ties: bool) -> RowStats:
    """Merges blocks that are stacked on a leading axis, which `scale` does not have."""
    return merge(
        Stack(), [rows], scale[None] if scale is not None and scale.ndim else scale, fix_ties
    )


def _target_cases(column: Any, sums: Any, leads: Any, scale: Array | None) -> Any:
    """The terms to add up for a block that took its own largest logit, at `column`, as the target.

    The block with the row's largest logit, where `leads` is true, keeps its target. The others fold
    theirs back into their sums. If several blocks tie, all must fold, but a tie shows only once the
    terms are added up. So this returns the sums for one leader (`kept`) and for a tie (`folded`),
    with the number of leaders and the leader's column, and `_with_one_target` chooses afterwards.
    """
    # A block that was itself merged from a tie has no target to keep.
    leads &= sums.has_target > 0
    apart = (sums.sum_exp_others, sums.soft_sum, sums.mass)
    target = (
        keep(sums.has_target > 0, jnp.exp(exponent(sums.shifted_target, scale))),
        times(sums.target_mass, sums.shifted_target),
        sums.target_mass,
    )
    folded = tuple(a + b for a, b in zip(apart, target, strict=True))
    kept = _replace_totals(sums, map(functools.partial(jnp.where, leads), apart, folded))._replace(
        shifted_target=keep(leads, sums.shifted_target),
        target_mass=keep(leads, sums.target_mass),
        has_target=None,
    )
    count = keep(leads, sums.has_target)
    halves = column >> _DIGIT_BITS, column & (2**_DIGIT_BITS - 1)
    digits = [keep(count > 0, digit).astype(count.dtype) for digit in halves]
    return kept, folded, count, digits


def _with_one_target(kept: Sums, folded: Any, count: Array, digits: Any) -> tuple[Array, Sums]:
    """Picks among the summed `_target_cases`. A tied row needs no target: its loss is not tiny."""
    high, low = (digit.astype(jnp.int32) for digit in digits)
    none = jnp.zeros_like(count)
    tied = _replace_totals(kept, folded)._replace(shifted_target=none - jnp.inf, target_mass=none)
    sums = jax.tree.map(functools.partial(jnp.where, count == 1), kept, tied)
    sums = sums._replace(has_target=keep(count == 1, count))
    return keep(count == 1, high * 2**_DIGIT_BITS + low, _NO_CLASS), sums


def _replace_totals(sums: Sums, totals: Any) -> Sums:
    sum_exp_others, soft_sum, mass = totals
    return sums._replace(sum_exp_others=sum_exp_others, soft_sum=soft_sum, mass=mass)
