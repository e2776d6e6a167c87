"""The statistics of a block of classes: the definition of all that touches the logits.

A block is a whole row, a mesh shard or a few columns. Given a frozen shift, each statistic is
a plain sum over its classes. One class of each row, the pivot, stays out of those sums: the
label, or the largest logit for soft labels. That keeps a tiny loss and its gradient accurate.

Sums are in the units of the *score*: the logit, `tanh(logit / softcap)` or the log-probability.
The soft-cap and temperature multiply only differences of scores, so that they do not round a
common offset. Per-row arrays keep the class axis, at size 1.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._math.numerics import compute_type, log_probability, tanh, times
from jaxloss._sharding.layout import follow, shown_sharding

Kind: TypeAlias = Literal["logits", "log_probs", "probs"]

_FAR_BELOW = -1e30
_TANH_ERROR = 2.0**-20  # Bounds the relative difference between two roundings of a float32 tanh.


class Want(enum.Flag):
    """What a call needs beyond the cross entropy of a class index. See `_backends.choice`."""

    SOFT_LABELS = enum.auto()
    CLASS_WEIGHTS = enum.auto()
    SMOOTHING = enum.auto()
    WEIGHTED_SMOOTHING = enum.auto()  # Both of the last two, so a weight for every class.
    ARGMAX = enum.auto()  # For the accuracy.
    ENTROPY = enum.auto()
    SOFTMAX = enum.auto()  # It is returned for ignored rows too, so those are computed as well.
    FORMULA = enum.auto()  # The loss is a `Formula`, so the sums can get any cotangent.
    TEACHER = enum.auto()  # The fused head forms a second set of logits.


@dataclasses.dataclass(frozen=True)
class Form:
    """The static part of a block: what its values are, and what is wanted of them."""

    kind: Kind
    axis: int
    softcap: float | None
    steep: bool  # The scale may magnify the rounding of a soft-capped score; see `distance_from`.
    wants: Want

    @property
    def spread(self) -> bool:
        return Want.SMOOTHING in self.wants

    @property
    def peaks(self) -> bool:
        return Want.ARGMAX in self.wants

    @property
    def moment(self) -> bool:
        return Want.ENTROPY in self.wants


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """The inputs for a range of classes, all of one rank."""

    values: Array
    label: Array | None  # The label's column; outside the block if another block holds it.
    soft: Array | None
    class_weights: Array | None
    scale: Array | None  # Turns a score into a final logit.
    live: Array | None  # Other rows may hold anything, and get gradient 0.
    real: Array | None  # Other columns are padding, and likewise.
    form: Form = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return compute_type(self.values.dtype)


class Peak(NamedTuple):
    """The largest entry of each row and the first column that holds it."""

    value: Array
    column: Array


class Frame(NamedTuple):
    """The per-row facts that carry no gradient."""

    shift: Array
    pivot: Array | None
    peak: Peak | None
    soft_peak: Peak | None
    pivot_logit: Array | None = None  # If the block chose its pivot, as with soft labels.
    broken: Array | None = None  # A score is NaN or +inf. Known only if the softmax is wanted.


class Sums(NamedTuple):
    """With `d = score - shift`, `w` the class weights and `a = w * label`; None if unwanted."""

    rest: Array | None = None  # sum of exp(scale * d), without the pivot
    dot: Array | None = None  # sum of a * d, without the pivot
    mass: Array | None = None  # sum of a, without the pivot
    spread: Array | None = None  # sum of w * d
    span: Array | None = None  # sum of w
    gap: Array | None = None  # d at the pivot
    pivot_mass: Array | None = None  # a at the pivot
    held: Array | None = None  # 1 if the pivot lies in this block, else 0
    moment: Array | None = None  # sum of exp(scale * d) * d, without the pivot


def columns(x: Array, axis: int) -> Array:
    """0, 1, 2, ... along `axis`, shaped to broadcast against `x`."""
    shape = [size if i == axis else 1 for i, size in enumerate(x.shape)]
    return follow(lax.broadcasted_iota(jnp.int32, shape, axis), x)


def keep(where: Array | None, x: Array, other: float = 0) -> Array:
    return x if where is None else jnp.where(where, x, other)


def score(x: Array, form: Form) -> Array:
    if form.kind == "probs":
        return log_probability(x)
    return x if form.softcap is None else tanh(x / form.softcap)


def through_score(x: Array, form: Form, cotangent: Array) -> Array:
    """The cotangent of `x`, from that of its score."""
    return jax.vjp(lambda x: score(x, form), x)[1](cotangent)[0]


def shift_for(largest: Array, form: Form) -> Array:
    """The score of the largest logit, kept above -inf so that it can be subtracted."""
    return jnp.maximum(score(largest, form), jnp.finfo(largest.dtype).min)


def is_steep(softcap: float | None, temperature: Array | float | None) -> bool:
    """Whether `distance_from` may have ties to make. Looking for them costs a kernel up to 20%."""
    if softcap is None:
        return False
    if isinstance(temperature, float | None):
        return softcap * _TANH_ERROR > (temperature or 1)
    return True  # A traced temperature can be as small as it likes.


def distance_from(shift: Array, scores: Array, scale: Array | None, steep: bool) -> Array:
    """`scores - shift`, where a score within rounding of the shift ties with it, if that matters.

    A rounded `tanh` is not monotonic, and XLA may compute it twice with two results. So the top
    score can miss the shift in its last bits. A scale of 1e9 would turn that into an exponential
    of 0 or infinity, in place of 1. Ties are made only where final logits pass 1e6 (in float32),
    so that their rounding errors are of order 1 in any case.
    """
    distance = scores - shift
    if scale is None or not steep:
        return distance
    error = abs(shift) * (_TANH_ERROR if distance.dtype == np.float32 else _TANH_ERROR * 2.0**-29)
    tied = abs(distance) < keep(error * scale > 1, error)
    return distance - lax.stop_gradient(keep(tied, distance))


def finite(distance: Array) -> Array:
    """Keeps a distance finite, where its exponential is 0 in any case."""
    return jnp.maximum(distance, _FAR_BELOW)


def exponent(distance: Array, scale: Array | None, *, bounded: bool = False) -> Array:
    """`scale * distance` for use under `exp`, with a finite derivative in `scale` at -inf."""
    if scale is None:
        return distance
    return scale * (distance if bounded else finite(distance))


def widened(block: Block) -> Block:
    """The block in the compute type. One cast, so that gradients are added before rounding."""
    values, soft = jax.tree.map(lambda x: x.astype(block.dtype), (block.values, block.soft))
    return dataclasses.replace(block, values=values, soft=soft)


def _frozen_at_infinity(weight: Array, distance: Array) -> Array:
    """The derivative in the weight of a class at -inf is infinite. Here it is 0, at any shift."""
    return jnp.where(jnp.isinf(distance), lax.stop_gradient(weight), weight)


def _unless_unlabelled(values: Array, soft: Array, form: Form) -> Array:
    """Probabilities or their logarithms, with a score of 0 for invalid ones whose label is 0.

    With no normaliser a class index reads only its own entry, and its one-hot must agree.
    """
    valid = (values >= 0) & (values < jnp.inf) if form.kind == "probs" else ~jnp.isnan(values)
    return keep(valid | (soft != 0), values, int(form.kind == "probs"))


def class_terms(block: Block, column: Array, pivot: Array | None, shift: Array) -> Sums:
    """What each entry of a widened block adds to the sums. `column` numbers the entries."""

    def clean(x: Array) -> Array:
        # On the way in, because a zero cotangent times NaN is still NaN.
        return keep(block.live, keep(block.real, x))

    def distance_of(values: Array) -> Array:
        scores = score(clean(values), block.form)
        return keep(block.real, distance_from(shift, scores, block.scale, block.form.steep))

    distance = distance_of(block.values)
    others = None if pivot is None else column != pivot
    weights = block.class_weights
    bounded = block.form.softcap is not None or block.form.kind == "probs"
    product = jnp.multiply if bounded else times
    terms = Sums()
    if block.form.kind == "logits":
        power = exponent(distance, block.scale, bounded=bounded)
        rest = jnp.exp(keep(others, keep(block.real, power, -jnp.inf), -jnp.inf))
        terms = Sums(rest, moment=rest * finite(distance) if block.form.moment else None)
    if block.soft is not None:
        mass = keep(others, clean(block.soft) if weights is None else clean(block.soft) * weights)
        labelled = distance
        if block.form.kind != "logits":
            labelled = distance_of(_unless_unlabelled(block.values, block.soft, block.form))
        mass = _frozen_at_infinity(mass, labelled)
        terms = terms._replace(dot=product(mass, labelled), mass=mass)
    if block.form.spread:
        span = keep(block.real, jnp.ones(column.shape, block.dtype) if weights is None else weights)
        span = span if weights is None else _frozen_at_infinity(span, distance)
        spread = distance if weights is None else product(span, distance)
        terms = terms._replace(spread=spread, span=span)
    return terms


def look_up(table: Array, column: Array) -> Array:
    return table.at[column].get(mode="clip", out_sharding=shown_sharding(column))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def pick(x: Array, column: Array, axis: int) -> Array:
    """`x` at `column`, clipped into range, without reading the rest of `x`."""
    column = jnp.clip(column, 0, x.shape[axis] - 1)
    if x.shape[:axis] + x.shape[axis + 1 :] != column.shape[:axis] + column.shape[axis + 1 :]:
        # One row for all, as class weights are.
        return look_up(x.reshape(-1), column)
    return jnp.take_along_axis(x, column, axis, mode="clip")


@pick.defjvp
def _pick_tangent(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A masked sum, whose transpose is a select that fuses. A gather's is a scatter."""
    x, column = primals
    tangent = keep(columns(x, axis) == column, tangents[0]).sum(axis, keepdims=True)
    return pick(x, column, axis), tangent


def holds(block: Block, column: Array) -> Array:
    """Whether each live row's `column` is a real one of this block."""
    held = (column >= 0) & (column < block.values.shape[block.form.axis])
    held = held if block.real is None else held & look_up(block.real.reshape(-1), column)
    return keep(block.live, held, False)


def _pivot_terms(entries: Any, held: Array, shift: Array, block: Block) -> tuple[Array, ...]:
    """The gap, the mass and the count of those `entries` that are `held` pivots."""
    values, soft, class_weights = jax.tree.map(functools.partial(keep, held), entries)
    mass = count = held.astype(values.dtype)
    for factor in (soft, class_weights):
        mass = mass if factor is None else mass * factor
    gap = keep(held, distance_from(shift, score(values, block.form), block.scale, block.form.steep))
    return gap, mass if soft is None else _frozen_at_infinity(mass, gap), count


def with_pivot(sums: Sums, block: Block, frame: Frame, *, masked: bool) -> Sums:
    """Completes the class sums of a widened block with the pivot's, and zeroes dead rows.

    A `masked` pivot is one more sum over all classes, so that its derivative needs nothing from
    another device that shares the class axis. Otherwise it is looked up.
    """
    pivot, axis = frame.pivot, block.form.axis
    if pivot is not None:
        entries = (block.values, block.soft, block.class_weights)
        if masked:
            held = keep(block.real, columns(block.values, axis) == pivot, False)
            held = keep(block.live, held, False)
        else:
            held = holds(block, pivot)
            entries = jax.tree.map(lambda x: pick(x, pivot, axis), entries)
        terms = _pivot_terms(entries, held, frame.shift, block)
        gap, mass, count = (x.sum(axis, keepdims=True) if masked else x for x in terms)
        sums = sums._replace(gap=gap, pivot_mass=mass, held=count)
    return jax.tree.map(lambda x: keep(block.live, x), sums)


def block_sums(block: Block, frame: Frame, *, masked: bool) -> Sums:
    """The definition of the statistics, which faster routes and their derivatives must match."""
    block = widened(block)
    terms = class_terms(block, columns(block.values, block.form.axis), frame.pivot, frame.shift)
    sums = jax.tree.map(lambda x: x.sum(block.form.axis, keepdims=True), terms)
    return with_pivot(sums, block, frame, masked=masked)


def find_peak(x: Array, block: Block) -> Peak:
    x, axis = keep(block.real, x, -jnp.inf), block.form.axis
    column = jnp.expand_dims(lax.argmax(x, axis, np.int32), axis)
    return Peak(x.max(axis, keepdims=True).astype(block.dtype), column)


def higher_peak(a: Peak, b: Peak) -> Peak:
    first = (a.value > b.value) | ((a.value == b.value) & (a.column < b.column))
    return jax.tree.map(functools.partial(jnp.where, first), a, b)


def find_frame(block: Block, peak_of: Callable[[Array, Block], Peak] = find_peak) -> Frame:
    """Finds the frame in a pass of its own."""
    form, peak = block.form, peak_of(block.values, block)
    if form.kind == "logits":
        shift = keep(block.live, shift_for(peak.value, form))
        pivot = block.label if block.soft is None else peak.column
    else:
        shift, pivot = jnp.zeros_like(peak.value), block.label
    soft_peak = peak_of(block.soft, block) if form.peaks and block.soft is not None else None
    chosen = form.kind == "logits" and block.soft is not None
    return Frame(
        shift, pivot, peak if form.peaks else None, soft_peak, peak.value if chosen else None
    )


def rebase(
    sums: Sums, old_shift: Array, new_shift: Array, scale: Array | None, steep: bool
) -> Sums:
    """The same sums about a larger shift, at which those of several blocks can be added."""
    step = distance_from(new_shift, old_shift, scale, steep)

    def moved(total: Array | None, weight: Array | None) -> Array | None:
        return None if total is None or weight is None else total + times(weight, step)

    def shrunk(total: Array | None) -> Array | None:
        return None if total is None else total * jnp.exp(exponent(step, scale))

    rest, moment = shrunk(sums.rest), shrunk(sums.moment)
    return sums._replace(
        rest=rest,
        moment=None if moment is None or rest is None else moment + rest * finite(step),
        dot=moved(sums.dot, sums.mass),
        spread=moved(sums.spread, sums.span),
        gap=moved(sums.gap, sums.held),
    )


def add(*terms: Sums) -> Sums:
    """The total of sums about one shift."""
    return jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *terms)


def add_rebased(
    parts: Sequence[tuple[Sums, Array]], scale: Array | None, steep: bool
) -> tuple[Sums, Array]:
    """The total of sums that each come with a shift, about the largest."""
    shift = functools.reduce(jnp.maximum, [shift for _, shift in parts])
    return add(*(rebase(*part, shift, scale, steep) for part in parts)), shift


Route: TypeAlias = Callable[[Block], tuple[Frame, Sums]]
