"""The jitted implementations of the public functions on ragged data."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss import _checks as checks
from jaxloss._backends import choice
from jaxloss._backends.report import reporting_jit
from jaxloss._backends.xla.segments import tuning_for
from jaxloss._jax.faults import reported
from jaxloss._math import segment_softmax as core
from jaxloss._math import segments
from jaxloss._math.numerics import compute_type, leading, poison
from jaxloss._math.options import within_range
from jaxloss._math.reduction import RowLosses, divides_by_weights, negative, reduce_rows
from jaxloss._math.rows import read_mask
from jaxloss._math.segments import Segments
from jaxloss._ragged.parts import over_parts
from jaxloss._sharding.axes import Axes, Part, bound_size
from jaxloss._sharding.layout import follow, mesh_of, on_mesh, whole
from jaxloss.typing import Implementation, Reduction


def as_offsets(table: Any, size: int, are_lengths: bool) -> tuple[Any, Any]:
    """The int32 offsets, and which of them are out of order or out of range."""
    xp = np if isinstance(table, np.ndarray) else jnp
    offsets = checks.saturate(table, size + 1)
    if are_lengths:
        offsets = xp.pad(xp.cumsum(offsets, dtype=np.int32), (1, 0))
    return offsets, (offsets < xp.pad(offsets[:-1], (1, 0))) | (offsets > size)


def _for_each_entry(mask: Array | None, x: Array) -> Array | None:
    if mask is None:
        return None
    mask = leading(mask, x.ndim)
    return jnp.broadcast_to(mask, x.shape[:1] + mask.shape[1:])


def _scores(x: Array, groups: Segments, mask: Array | None) -> tuple[Array, Array]:
    """`x` in the compute type with -inf at masked entries, and which entries are present."""
    x, present = x.astype(compute_type(x.dtype)), leading(groups.inside(), x.ndim)
    if mask is None:
        return x, present
    kept, bad = read_mask(mask)
    x = x if bad is None else poison(x, bad & present)
    return jnp.where(kept, x, -jnp.inf), present & kept


@reporting_jit("axes", "are_lengths", "implementation")
def softmax_of_sequences(
    x: Array, table: Array, axes: Axes, are_lengths: bool, implementation: Implementation | None
) -> Array:
    size, mesh = x.shape[0] * bound_size(axes), mesh_of((x, table))

    def on_part(part: Part, x: Array, offsets: Array) -> Array:
        groups = segments.from_offsets(offsets, x.shape[0], part, tuning_for(x))
        scores, _ = _scores(x, groups, None)
        return core.softmax(scores, groups, autodiff=implementation == "autodiff").astype(x.dtype)

    with on_mesh(mesh):
        offsets, bad = as_offsets(whole(jnp.asarray(table), mesh), size, are_lengths)
        bad = reported(bad.any(), f"offsets must ascend within [0, {size}]")
        # Invalid offsets are replaced by one sequence over all entries, whose result is NaN. The
        # last offset is repeated so that even a table with one offset has room for that sequence.
        everything = jnp.minimum(jnp.arange(offsets.shape[0] + 1, dtype=jnp.int32), 1) * size
        offsets = jnp.where(bad, everything, jnp.append(offsets, offsets[-1]))

        def portable() -> Array:
            return over_parts(on_part, axes, (poison(x, bad),), (offsets,))

        return choice.softmax_of_spans(implementation, axes, portable, x, offsets, bad)


@functools.partial(jax.jit, static_argnames=("count", "axes", "are_sorted", "autodiff", "log"))
def softmax_of_segments(
    x: Array,
    ids: Array,
    mask: Array | None,
    count: int,
    axes: Axes,
    are_sorted: bool,
    autodiff: bool,
    log: bool,
) -> Array:
    function = core.log_softmax if log else core.softmax

    def on_part(part: Part, x: Array, ids: Array, mask: Array | None) -> Array:
        ids = checks.saturate(ids, count)
        groups = segments.from_ids(ids, count, part, tuning_for(x), are_sorted=are_sorted)
        scores, present = _scores(x, groups, mask)
        result = function(scores, groups, autodiff=autodiff)
        # The select keeps the cotangents of absent entries out of their segment's sum.
        return (jnp.where(present, result, -jnp.inf) if log else result).astype(x.dtype)

    return over_parts(on_part, axes, (x, ids, _for_each_entry(mask, x)))


@functools.partial(jax.jit, static_argnames=("count", "axes", "reduction", "autodiff"))
def loss_of_segments(
    logits: Array,
    labels: Array,
    ids: Array,
    mask: Array | None,
    weights: Array | None,
    normalizer: Array | None,
    count: int,
    axes: Axes,
    reduction: Reduction,
    autodiff: bool,
) -> Array:
    def on_part(part: Part, x: Array, labels: Array, ids: Array, mask: Array | None) -> Any:
        ids = checks.saturate(ids, count)
        groups = segments.from_ids(ids, count, part, tuning_for(x), are_sorted=False)
        scores, present = _scores(x, groups, mask)
        labels = jnp.where(present, labels.astype(scores.dtype), 0)
        labels = poison(labels, reported(labels < 0, "segment labels must not be negative"))
        return [
            table[:count] for table in core.cross_entropy(scores, labels, groups, autodiff=autodiff)
        ]

    entries = (logits, labels, ids, _for_each_entry(mask, logits))
    loss, mass, occupied = over_parts(on_part, axes, entries, tables=True)
    with on_mesh(mesh_of((loss, weights))):
        losses = RowLosses(loss, (mass > 0).astype(loss.dtype))
        if weights is not None:
            weights = follow(jnp.broadcast_to(weights.astype(loss.dtype), loss.shape), loss)
            weights = jnp.where(occupied | (mass != 0), weights, 0)
            losses = RowLosses(loss * weights, losses.share * weights)
            if divides_by_weights(reduction, normalizer):
                losses = losses._replace(
                    loss=poison(losses.loss, negative("weights", losses.share < 0))
                )
        if normalizer is not None:
            normalizer = within_range("normalizer", jnp.asarray(normalizer, loss.dtype))
        return reduce_rows(losses, reduction, normalizer)[0]
