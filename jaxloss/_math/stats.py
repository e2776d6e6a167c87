"""Row statistics: the sums over classes that every loss is made of. This is their definition.

**From logits to sums.** A class's *score* `s` is its logit, or `tanh(logit / softcap)`, and a logit
of -inf has that score either way. Its final logit is `z = c * s`, where the *scale* `c` is
`softcap / temperature`. Take any *shift* `m` for the row, near its top score, and let `d = s - m`.
Only such differences are scaled, so that an offset which all logits share is never rounded. For the
*target* class `t`, which is the label,

    E = sum over j != t of exp(c * d[j])                     `sum_exp_others`
    L = log(exp(c * d[t]) + E) = logsumexp(z) - c * m
    -log p[j] = L - c * d[j]

The target stays out of `E` so that `-log p[t] = log1p(E * exp(-c * d[t]))` keeps its digits when it
is tiny. With soft labels, the class with the largest logit plays that role.

Any loss `sum(a[j] * -log p[j])` is then `L * sum(a) - c * sum(a * d)`, which takes two more sums.
Soft labels and label smoothing are of that form, and `Sums` has a pair for each. The entropy is
`L - c * sum(p * d)`, and takes one. `_math.objectives` evaluates these formulas.

**The gradient.** The loss does not depend on `m`, so `m` is held constant. Autodiff through the
objective gives a cotangent `g` for each sum, and off the target the chain rule gives

    d loss / d s[j] = g[E] * c * exp(c * d[j]) + g[sum(a * d)] * a[j]

At the target, the cotangent of `d[t]` replaces the first term. For plain cross entropy,
`g[E] = exp(-L)`, and this is the familiar `c * (p - one_hot)`.

**Blocks.** A block is any range of a row's classes: the whole row, a mesh shard or a tile. Its sums
are sums over those classes. `rebase` moves them to another shift, and sums with the same shift add.

Probabilities and log-probabilities are blocks whose score is the log-probability, with no `E`.
Arrays with one value for each row keep the class axis at size 1, for as long as they must
broadcast against a block.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._jax.mapped import mapped_alike
from jaxloss._jax.wanted import filled
from jaxloss._math.numerics import (
    compute_type,
    is_probability,
    log_probability,
    masking_tanh,
    times,
)
from jaxloss._sharding.axes import vary_alike
from jaxloss._sharding.layout import explicit_sharding, follow

Kind: TypeAlias = Literal["logits", "log_probs", "probs"]

# Replaces a distance of -inf, so that multiplying it by an exponential of 0 does not give NaN. A
# derivative multiplies it by the cotangent first, and this leaves room for one of up to 1e18.
FAR_BELOW = -1e20
_LEAST_SCALED = -1e30  # The same under `exp`, where it must outweigh a small scale instead.
_TANH_ERROR = 2.0**-20  # Bounds the relative difference between two roundings of a float32 tanh.


class Want(enum.Flag):
    """What a call needs beyond the cross entropy of a class index. See `_backends.base`."""

    SOFT_LABELS = enum.auto()
    CLASS_MASK = enum.auto()  # The caller's, which may leave out any classes of any row.
    CLASS_WEIGHTS = enum.auto()
    SMOOTHING = enum.auto()
    WEIGHTED_SMOOTHING = enum.auto()  # Both of the last two, so a weight for every class.
    WEIGHTED_SOFT_LABELS = enum.auto()  # Likewise, class weights with soft labels.
    ARGMAX = enum.auto()  # For the accuracy.
    ENTROPY = enum.auto()
    SCALE_SLOPE = enum.auto()  # `entropy_sum` for the temperature's gradient. It gets no cotangent.
    SOFTMAX = enum.auto()  # It is returned for ignored rows too, so those are computed as well.
    FORMULA = enum.auto()  # The loss is a `Formula`, so the sums can get any cotangent.
    WHOLE_ROWS = enum.auto()  # A loss of the fused head reads the logits, and not just their sums.


@dataclasses.dataclass(frozen=True)
class Form:
    """The static part of a block: what its values are, and what is wanted of them."""

    kind: Kind
    axis: int
    softcap: float | None
    # The scale may magnify the rounding of a soft-capped score; see `distance_from`.
    needs_tanh_tie_fix: bool
    wants: Want

    @property
    def smooths(self) -> bool:
        return Want.SMOOTHING in self.wants

    @property
    def has_constant_scale(self) -> bool:
        """Known only under a soft-cap, where a traced temperature needs the fix for ties."""
        return self.softcap is not None and not self.needs_tanh_tie_fix

    @property
    def wants_argmax(self) -> bool:
        return Want.ARGMAX in self.wants

    @property
    def wants_entropy(self) -> bool:
        return bool(self.wants & (Want.ENTROPY | Want.SCALE_SLOPE))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """The inputs for a range of classes. All arrays have the rank of `values`, or are scalars."""

    values: Any  # An array, or for the head's kernel a `Head` that has not been multiplied out.
    label: Array | None  # The label's column, which is out of range if another block holds it.
    soft: Array | None  # Soft labels, in place of `label`.
    class_weights: Array | None
    scale: Array | None  # Turns a score into a final logit.
    row_mask: Array | None  # False for ignored rows, which may hold NaN and get gradient 0.
    class_mask: Array | None  # False for absent classes, such as padding; likewise.
    form: Form = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return compute_type(self.values.dtype)

    def replace(self, **changes: Any) -> "Block":
        return dataclasses.replace(self, **changes)


class Argmax(NamedTuple):
    """The largest entry of each row and the first column that holds it."""

    value: Array
    column: Array


class Sums(NamedTuple):
    """The row statistics that carry a gradient. Those that a call does not need are None.

    Here `d = score - shift`, `w` is the class weights, and `a` is `w` times the soft label.
    """

    sum_exp_others: Array | None = None  # The sum of exp(scale * d), without the target.
    soft_sum: Array | None = None  # The sum of a * d, without the target.
    mass: Array | None = None  # The sum of a, without the target.
    smoothing_sum: Array | None = None  # The sum of w * d.
    smoothing_mass: Array | None = None  # The sum of w.
    shifted_target: Array | None = None  # d at the target.
    target_mass: Array | None = None  # a at the target, or w there for a class index.
    has_target: Array | None = None  # 1 if the target lies in this block, else 0.
    entropy_sum: Array | None = None  # The sum of exp(scale * d) * d, without the target.


class RowStats(NamedTuple):
    """What is known of each row from a block of its classes. Only `sums` carries a gradient.

    Every back end fills in this record, and `_math.merge` joins those of several blocks. Fields
    that a call does not need are None.
    """

    sums: Sums
    shift: Array
    target: Array | None = None  # The column that the sums leave out.
    argmax: Argmax | None = None  # Of the values, for the accuracy.
    soft_argmax: Argmax | None = None  # Of the soft labels, likewise.
    has_nan: Array | None = None  # A score is NaN or +inf. Needed if the softmax is returned.
    # The largest logit. It is the target's with soft labels, and checks a shift that was guessed.
    top: Array | None = None
    # The label's logit, for a back end that does not store the logits. A kernel picks it up as they
    # pass, so it is 0 in the threads that do not see it.
    target_logit: Array | None = None

    def with_sums(self, sums: Sums) -> "RowStats":
        return self._replace(sums=sums)


def columns(x: Array, axis: int) -> Array:
    """0, 1, 2, ... along `axis`, shaped to broadcast against `x`."""
    shape = [size if i == axis else 1 for i, size in enumerate(x.shape)]
    return follow(lax.broadcasted_iota(jnp.int32, shape, axis), x)


def keep(where: Array | None, x: Array, other: Array | float = 0) -> Array:
    return x if where is None else jnp.where(where, x, other)


def score(x: Array, form: Form) -> Array:
    if form.kind == "probs":
        return log_probability(x)
    return x if form.softcap is None else masking_tanh(x / form.softcap)


def through_score(x: Array, form: Form, cotangent: Array) -> Array:
    """The cotangent of `x`, from that of its score."""
    return jax.vjp(lambda x: score(x, form), x)[1](cotangent)[0]


def shift_for(largest: Array, form: Form) -> Array:
    """The score of the largest logit, kept above -inf so that it can be subtracted."""
    return jnp.maximum(score(largest, form), jnp.finfo(largest.dtype).min)


def may_magnify_ties(softcap: float | None, temperature: Array | float | None) -> bool:
    """Whether `distance_from` must check for ties. The check costs a kernel up to 20%."""
    if softcap is None:
        return False
    if isinstance(temperature, float | None):
        return softcap * _TANH_ERROR > (temperature or 1)
    return True  # A traced temperature can be arbitrarily small.


def distance_from(shift: Array, scores: Array, scale: Array | None, fix_ties: bool) -> Array:
    """`scores - shift`. With `fix_ties`, a score within rounding error of the shift gives 0.

    A rounded `tanh` is not monotonic, and XLA may compute it twice with two results. So the top
    score can differ from the shift in its last bits. A scale of 1e9 would turn that into an
    exponential of 0 or infinity instead of 1. Such scores are treated as ties only where final
    logits exceed 1e6 (in float32), whose rounding errors are of order 1 in any case.
    """
    distance = scores - shift
    if scale is None or not fix_ties:
        return distance
    # float64 has 29 more bits of precision than float32.
    error = abs(shift) * (_TANH_ERROR if distance.dtype == np.float32 else _TANH_ERROR * 2.0**-29)
    tied = abs(distance) < keep(error * scale > 1, error)
    return distance - lax.stop_gradient(keep(tied, distance))


def finite(distance: Array) -> Array:
    """Clamps a distance from below, at a point where its exponential is 0 in any case."""
    return jnp.maximum(distance, FAR_BELOW)


def exponent(distance: Array, scale: Array | None, *, constant: bool = False) -> Array:
    """`scale * distance` for use under `exp`, with a finite derivative in `scale` at -inf.

    That takes one more operation, which a scale that is known to be `constant` is spared.
    """
    if scale is None:
        return distance
    return scale * (distance if constant else jnp.maximum(distance, _LEAST_SCALED))


def widened(block: Block) -> Block:
    """Casts the block to the compute type once, so that gradients are summed before rounding."""
    values, soft = jax.tree.map(lambda x: x.astype(block.dtype), (block.values, block.soft))
    return dataclasses.replace(block, values=values, soft=soft)


def _frozen_at_infinity(weight: Array, distance: Array) -> Array:
    """The weight of a class at -inf has an infinite derivative. This makes it 0, at any shift."""
    return jnp.where(jnp.isinf(distance), lax.stop_gradient(weight), weight)


def _unless_unlabelled(values: Array, soft: Array, form: Form) -> Array:
    """Gives a score of 0 to invalid (log-)probabilities whose soft label is 0.

    These inputs are not normalised, so a class index reads only its own entry. The equivalent
    one-hot label must give the same loss.
    """
    valid = is_probability(values) if form.kind == "probs" else ~jnp.isnan(values)
    return keep(valid | (soft != 0), values, int(form.kind == "probs"))


def class_terms(block: Block, column: Array, target: Array | None, shift: Array) -> Sums:
    """Each entry's terms of the sums, for a `widened` block. `column` is each entry's index."""

    def clean(x: Array) -> Array:
        # Mask the inputs rather than the results, because a zero cotangent times NaN is still NaN.
        return keep(block.row_mask, keep(block.class_mask, x))

    def distance_of(values: Array) -> Array:
        scores = score(clean(values), block.form)
        return keep(
            block.class_mask,
            distance_from(shift, scores, block.scale, block.form.needs_tanh_tie_fix),
        )

    distance = distance_of(block.values)
    others = None if target is None else column != target
    weights = block.class_weights
    if weights is not None and Want.CLASS_MASK in block.form.wants:
        weights = keep(block.class_mask, weights)  # That of an absent class may be 1 / 0.
    product = jnp.multiply if block.form.kind == "probs" else times  # Their scores are finite.
    terms = Sums()
    if block.form.kind == "logits":
        power = exponent(distance, block.scale, constant=block.form.has_constant_scale)
        sum_exp_others = jnp.exp(keep(others, keep(block.class_mask, power, -jnp.inf), -jnp.inf))
        terms = Sums(
            sum_exp_others,
            entropy_sum=sum_exp_others * finite(distance) if block.form.wants_entropy else None,
        )
    if block.soft is not None:
        mass = keep(others, clean(block.soft) if weights is None else clean(block.soft) * weights)
        labelled = distance
        if block.form.kind != "logits":
            labelled = distance_of(_unless_unlabelled(block.values, block.soft, block.form))
        mass = _frozen_at_infinity(mass, labelled)
        terms = terms._replace(soft_sum=product(mass, labelled), mass=mass)
    if block.form.smooths:
        if weights is None:
            smoothing_mass = keep(block.class_mask, jnp.ones(column.shape, block.dtype))
            smoothing_sum = distance
        else:
            smoothing_mass = _frozen_at_infinity(keep(block.class_mask, weights), distance)
            smoothing_sum = product(smoothing_mass, distance)
        terms = terms._replace(smoothing_sum=smoothing_sum, smoothing_mass=smoothing_mass)
    return terms


def soft_terms(block: Block) -> Array:
    """Each entry's term of `soft_sum` for (log-)probabilities, which have no target or shift."""
    column, shift = columns(block.values, block.form.axis), jnp.zeros((), block.dtype)
    terms = class_terms(widened(block), column, None, shift).soft_sum
    assert terms is not None
    return terms


def look_up(table: Array, column: Array) -> Array:
    return table.at[column].get(mode="clip", out_sharding=explicit_sharding(column))


def _entry(x: Array, column: Array, axis: int) -> Array:
    """`x` at `column`, clipped into range, without reading the rest of `x`."""
    column = jnp.clip(column, 0, x.shape[axis] - 1)
    shape = (*column.shape[:axis], x.shape[axis], *column.shape[axis + 1 :])
    if x.shape != shape:
        if all(size == 1 for size in x.shape[:axis] + x.shape[axis + 1 :]):
            return look_up(x.reshape(-1), column)  # All rows share one, as with class weights.
        x = follow(jnp.broadcast_to(x, shape), column)
    # JAX cannot index an array that a `vmap` shares by examples that an Explicit axis splits.
    return jnp.take_along_axis(mapped_alike(x, column), column, axis, mode="clip")


pick = jax.custom_jvp(_entry, nondiff_argnums=(2,))


@pick.defjvp
def _pick_tangent(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Uses a masked sum, which transposes to a fusible select. A gather transposes to a scatter."""
    x, column = primals
    tangent = keep(columns(x, axis) == column, tangents[0]).sum(axis, keepdims=True)
    return pick(x, column, axis), tangent


def holds(block: Block, column: Array) -> Array:
    """True for rows that count and whose `column` is one of their classes in this block."""
    has_target = (column >= 0) & (column < block.values.shape[block.form.axis])
    # Reading the class mask at `column` costs a gather, which a class index does not need: one
    # that the mask leaves out has made its row invalid. Only the softmax reads ignored rows too,
    # and those may have no class at all.
    wants = block.form.wants
    checked = block.label is not None and Want.CLASS_MASK in wants and Want.SOFTMAX not in wants
    if block.class_mask is not None and not checked:
        has_target &= _entry(block.class_mask, column, block.form.axis)
    return keep(block.row_mask, has_target, False)


def put(block: Block, matrix: Array, at: Array, entries: Array | float) -> Array:
    """`matrix`, with `entries` in those of each row's distinct columns `at` that `block` holds."""
    rows = lax.broadcasted_iota(jnp.int32, at.shape, 0)
    at = jnp.where(holds(block, at), at, matrix.shape[1] + columns(at, 1))
    entries = jnp.asarray(entries).astype(matrix.dtype)
    return matrix.at[rows, at].set(entries, mode="drop", unique_indices=True)


def without_ignored_labels(block: Block) -> Block:
    """The block with soft labels of 0 in its ignored rows, for code that drops the row mask."""
    soft = None if block.soft is None else keep(block.row_mask, block.soft)
    return dataclasses.replace(block, soft=soft)


def label_mass(block: Block) -> Array:
    """`target_mass` for class indices, with no look at the values."""
    assert block.label is not None
    has_target = holds(block, block.label)
    if block.class_weights is None:
        return has_target.astype(block.dtype)
    return keep(has_target, pick(block.class_weights, block.label, block.form.axis))


def target_gradient(block: Block, target_logit: Array, cotangent: Sums) -> Array:
    """The gradient in the target's logit through `shifted_target`, or 0 if the block lacks it."""
    assert block.label is not None and cotangent.shifted_target is not None
    has_target = holds(block, block.label)
    value, _ = vary_alike((keep(has_target, target_logit), cotangent))
    return through_score(value, block.form, keep(has_target, cotangent.shifted_target))


def _target_terms(entries: Any, has_target: Array, shift: Array, block: Block) -> tuple[Array, ...]:
    """The terms of `shifted_target`, `target_mass` and `has_target`, which are 0 off target."""
    values, soft, class_weights = jax.tree.map(functools.partial(keep, has_target), entries)
    mass = count = has_target.astype(values.dtype)
    for factor in (soft, class_weights):
        mass = mass if factor is None else mass * factor
    distance = distance_from(
        shift, score(values, block.form), block.scale, block.form.needs_tanh_tie_fix
    )
    distance = keep(has_target, distance)
    return distance, mass if soft is None else _frozen_at_infinity(mass, distance), count


def with_target(block: Block, row: RowStats, *, masked: bool) -> Sums:
    """The sums of `row` with the target's added from a `widened` block, and 0 in ignored rows.

    If `masked`, the target's entries are read by a masked sum over all classes, so that their
    derivative needs no communication when the class axis is sharded. Otherwise they are gathered.
    """
    sums, target, axis = row.sums, row.target, block.form.axis
    if target is not None:
        entries = (block.values, block.soft, block.class_weights)
        if masked:
            has_target = keep(block.class_mask, columns(block.values, axis) == target, False)
            has_target = keep(block.row_mask, has_target, False)
        else:
            has_target = holds(block, target)
            entries = jax.tree.map(lambda x: pick(x, target, axis), entries)
        terms = _target_terms(entries, has_target, row.shift, block)
        shifted_target, mass, count = (x.sum(axis, keepdims=True) if masked else x for x in terms)
        sums = sums._replace(shifted_target=shifted_target, target_mass=mass, has_target=count)
    return jax.tree.map(lambda x: keep(block.row_mask, x), sums)


def block_sums(block: Block, row: RowStats, *, masked: bool) -> Sums:
    """The sums for the shift and target of `row`. Every back end must match these derivatives."""
    block = widened(block)
    terms = class_terms(block, columns(block.values, block.form.axis), row.target, row.shift)
    sums = jax.tree.map(lambda x: x.sum(block.form.axis, keepdims=True), terms)
    return with_target(block, row.with_sums(sums), masked=masked)


def find_argmax(x: Array, block: Block) -> Argmax:
    x, axis = keep(block.class_mask, x, -jnp.inf), block.form.axis
    column = jnp.expand_dims(lax.argmax(x, axis, np.int32), axis)
    return Argmax(x.max(axis, keepdims=True).astype(block.dtype), column)


def higher_argmax(a: Argmax, b: Argmax) -> Argmax:
    first = (a.value > b.value) | ((a.value == b.value) & (a.column < b.column))
    return jax.tree.map(functools.partial(jnp.where, first), a, b)


def find_shift(block: Block, argmax_of: Callable[[Array, Block], Argmax] = find_argmax) -> RowStats:
    """The shift, the target and the argmaxes, found in a pass of their own. It has no sums."""
    form, argmax = block.form, argmax_of(block.values, block)
    row = RowStats(Sums(), jnp.zeros_like(argmax.value), block.label)
    if form.kind == "logits":
        row = row._replace(shift=keep(block.row_mask, shift_for(argmax.value, form)))
        if block.soft is not None:
            row = row._replace(target=argmax.column, top=argmax.value)
    if form.wants_argmax:
        soft_argmax = None if block.soft is None else argmax_of(block.soft, block)
        row = row._replace(argmax=argmax, soft_argmax=soft_argmax)
    return row


def definition(block: Block, known: RowStats | None = None, *, masked: bool = True) -> RowStats:
    """A block's statistics in plain JAX: the maximum, unless a shift is `known`, then the sums."""
    row = lax.stop_gradient(known or find_shift(lax.stop_gradient(block)))
    return row.with_sums(block_sums(block, row, masked=masked))


def block_gradient(block: Block, row: RowStats, d_sums: Sums, *, masked: bool) -> Block:
    """The gradient in every array of the block, by autodiff. A cotangent of None is 0."""
    sums, transposed = jax.vjp(lambda x: definition(x, row, masked=masked).sums, block)
    return transposed(filled(d_sums, jax.tree.map(jnp.zeros_like, sums)))[0]


def rebase(
    sums: Sums, old_shift: Array, new_shift: Array, scale: Array | None, fix_ties: bool
) -> Sums:
    """Moves sums to a larger shift, so that the sums of several blocks can be added."""
    step = distance_from(new_shift, old_shift, scale, fix_ties)

    def moved(total: Array | None, weight: Array | None) -> Array | None:
        return None if total is None or weight is None else total + times(weight, step)

    def shrunk(total: Array | None) -> Array | None:
        return None if total is None else total * jnp.exp(exponent(step, scale))

    sum_exp_others, entropy_sum = shrunk(sums.sum_exp_others), shrunk(sums.entropy_sum)
    return sums._replace(
        sum_exp_others=sum_exp_others,
        entropy_sum=None
        if entropy_sum is None or sum_exp_others is None
        else entropy_sum + sum_exp_others * finite(step),
        soft_sum=moved(sums.soft_sum, sums.mass),
        smoothing_sum=moved(sums.smoothing_sum, sums.smoothing_mass),
        shifted_target=moved(sums.shifted_target, sums.has_target),
    )


def add(*terms: Sums) -> Sums:
    """Adds sums that have the same shift."""
    return jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *terms)


# A back end's function for computing the statistics of a block.
Measure: TypeAlias = Callable[[Block], RowStats]
