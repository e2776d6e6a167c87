"""Finds the target of soft labels while the sums are taken, so that the logits are read once.

The target is the class with the largest logit, which `_math.stats` keeps out of the sums. It is not
known before the whole row has been seen. So the *leader*, the largest logit so far, is held aside.
Each new entry challenges it, and the loser of the two joins the sums like any other class.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._math.stats import Block, Form, RowStats, distance_from, keep, score


class Leader(NamedTuple):
    logit: Any  # While this is -inf, there is no leader.
    soft: Any
    column: Any


def challenge(leader: Leader, block: Block, column: Array) -> tuple[Leader, Block]:
    """The winners and the losers, entry by entry. The block is `widened` and has no weights."""
    assert block.soft is not None and block.class_weights is None
    logit, soft = keep(block.class_mask, block.values, -jnp.inf), keep(block.class_mask, block.soft)
    stays = ~(logit > leader.logit)
    # The leader comes first, as Mosaic makes an integer unsigned if a select begins with a scalar.
    choose: Any = functools.partial(jnp.where, stays)
    class_mask = None  # An absent entry is a logit of -inf with no label, which adds nothing...
    if block.form.smooths:  # ...except to this sum.
        class_mask = stays | (leader.logit > -jnp.inf)
        class_mask = class_mask if block.class_mask is None else class_mask & block.class_mask
    losers = dataclasses.replace(
        block,
        values=choose(logit, leader.logit),
        soft=choose(soft, leader.soft),
        class_mask=class_mask,
    )
    return jax.tree.map(choose, leader, Leader(logit, soft, column)), losers


def with_leader(form: Form, row: RowStats, leader: Leader, scale: Array | None) -> RowStats:
    """The statistics of the losers, with the leader as their target."""
    exists, sums = leader.logit > -jnp.inf, row.sums
    distance = keep(
        exists, distance_from(row.shift, score(leader.logit, form), scale, form.needs_tanh_tie_fix)
    )
    count = keep(exists, jnp.ones_like(distance))
    if sums.smoothing_sum is not None and sums.smoothing_mass is not None:  # They cover the target.
        sums = sums._replace(
            smoothing_sum=sums.smoothing_sum + distance, smoothing_mass=sums.smoothing_mass + count
        )
    sums = sums._replace(shifted_target=distance, target_mass=leader.soft, has_target=count)
    return row._replace(sums=sums, target=leader.column, top=leader.logit)
