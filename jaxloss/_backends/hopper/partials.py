"""The arithmetic of the dense and head kernels: `_math.stats` and its gradient, on tiles."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.base import LossVjp
from jaxloss._backends.xla import gradient
from jaxloss._math import stats
from jaxloss._math.leader import Leader, challenge
from jaxloss._math.scaled_exp import unit_gradient
from jaxloss._math.stats import Argmax, Block, Form, RowStats, Sums, keep

_NO_COLUMN = np.int32(2**30)


class RowInputs(NamedTuple):
    """A kernel's inputs besides the logits. Each leaf has a value for each row, or one for all."""

    label: Any  # None with soft labels, or if the tile is known to hold no label.
    scale: Array | None
    classes: Array | None  # The number of classes. Later columns are padding.
    row_mask: Any = None  # Needed only for the gradient, like `others`, which `LossVjp` reads.
    others: Any = None

    @property
    def model(self) -> Any:
        """An array with the shape of the rows. With soft labels, `row_mask` must be given."""
        return self.row_mask if self.label is None else self.label


class Edge(NamedTuple):
    """A tile at `start`, of which only the classes from `first` up to `stop` count."""

    start: Any
    first: Any
    stop: Any


class Fragment(NamedTuple):
    values: Array
    start: Any  # Its first class.
    edge: Edge | None = None
    soft: Array | None = None


def nothing(form: Form, watch: bool, frozen: bool = False) -> RowStats:
    """The statistics of no classes, from which a thread starts.

    With `watch`, it picks up the target's logit as the tiles pass. With `frozen`, its shift is to
    be fixed in advance, and the maximum is tracked beside it as `top`.
    """
    numbers: Any = np.array([0, np.finfo(np.float32).min, -np.inf], np.float32)
    zero, lowest, minus_inf = numbers
    smoothing, entropy_sum, target_logit = (
        zero if wanted else None for wanted in (form.smooths, form.wants_entropy, watch)
    )
    sums = Sums(zero, smoothing_sum=smoothing, smoothing_mass=smoothing, entropy_sum=entropy_sum)
    argmax = Argmax._make((minus_inf, np.int32(0))) if form.wants_argmax else None
    top = minus_inf if frozen else None
    return RowStats(sums, lowest, argmax=argmax, top=top, target_logit=target_logit)


def nothing_soft(form: Form) -> tuple[RowStats, Leader]:
    """`nothing` for soft labels, whose target is found on the way."""
    row = nothing(form, watch=False)
    zero = row.sums.sum_exp_others
    sums = row.sums._replace(soft_sum=zero, mass=zero)
    leader = Leader(np.float32(-np.inf), zero, np.int32(0))
    return row._replace(sums=sums, soft_argmax=row.argmax), leader


def _as_block(form: Form, tile: Fragment, column: Array, rows: RowInputs) -> tuple[Block, Array]:
    """The tile as a block whose columns count from 0, and the target's column in it."""
    class_mask = None if rows.classes is None else column < rows.classes - tile.start
    if tile.edge is not None:
        inside = (column >= tile.edge.first - tile.start) & (column < tile.edge.stop - tile.start)
        class_mask = inside if class_mask is None else class_mask & inside
    target: Any = np.int32(-1) if rows.label is None else rows.label - tile.start
    return Block(tile.values, None, tile.soft, None, rows.scale, None, class_mask, form), target


def absorb(
    form: Form, so_far: RowStats, tiles: list[Fragment], column: Array, rows: RowInputs
) -> RowStats:
    """Adds `tiles` to `so_far` elementwise. The shift is updated once for all of them."""
    return _absorb(form, so_far, tiles, column, rows)[0]


def absorb_soft(
    form: Form,
    state: tuple[RowStats, Leader],
    tiles: list[Fragment],
    column: Array,
    rows: RowInputs,
) -> tuple[RowStats, Leader]:
    """`absorb` for soft labels."""
    (so_far, leader), losers = state, []
    pieces: Any = [stats.widened(_as_block(form, tile, column, rows)[0]) for tile in tiles]
    for piece, tile in zip(pieces, tiles, strict=True):
        leader, loser = challenge(leader, piece, column + tile.start)
        losers.append(loser)
    shift = jnp.maximum(so_far.shift, stats.shift_for(leader.logit, form))
    earlier = stats.rebase(so_far.sums, so_far.shift, shift, rows.scale, form.needs_tanh_tie_fix)
    sums = stats.add(*(stats.class_terms(x, column, None, shift) for x in losers), earlier)
    if so_far.argmax is not None and so_far.soft_argmax is not None:
        logits = [keep(x.class_mask, x.values, -jnp.inf) for x in pieces]
        labels = [keep(x.class_mask, x.soft, -jnp.inf) for x in pieces]
        so_far = so_far._replace(
            argmax=_higher_argmax(so_far.argmax, logits, tiles, column),
            soft_argmax=_higher_argmax(so_far.soft_argmax, labels, tiles, column),
        )
    return so_far._replace(sums=sums, shift=shift), leader


def absorb_and_exponentiate(
    form: Form, so_far: RowStats, tiles: list[Fragment], column: Array, rows: RowInputs
) -> tuple[RowStats, list[Array]]:
    """`absorb`, and each tile's gradient for a cotangent of 1 on `sum_exp_others` alone."""
    so_far, terms = _absorb(form, so_far, tiles, column, rows)
    pieces = (_as_block(form, tile, column, rows)[0] for tile in tiles)
    return so_far, list(map(unit_gradient, pieces, terms))


def other_logits(form: Form, tile: Fragment, column: Array, rows: RowInputs) -> Array:
    """The tile, with -inf at the target and in the padding."""
    piece, target = _as_block(form, tile, column, rows)
    others = None if rows.label is None else column != target
    return keep(others, keep(piece.class_mask, piece.values, -jnp.inf), -jnp.inf)


def _absorb(
    form: Form, so_far: RowStats, tiles: list[Fragment], column: Array, rows: RowInputs
) -> tuple[RowStats, list[Sums]]:
    pieces = [_as_block(form, tile, column, rows) for tile in tiles]
    # The maximum is taken before widening, as one instruction compares two half-precision entries.
    entries = [keep(piece.class_mask, piece.values, -jnp.inf) for piece, _ in pieces]
    largest = functools.reduce(jnp.maximum, entries).astype(jnp.float32)
    if so_far.top is None:
        shift = jnp.maximum(so_far.shift, stats.shift_for(largest, form))
        earlier = stats.rebase(
            so_far.sums, so_far.shift, shift, rows.scale, form.needs_tanh_tie_fix
        )
    else:
        shift, earlier = so_far.shift, so_far.sums
        so_far = so_far._replace(top=jnp.maximum(so_far.top, largest))

    terms, target_logit, argmax = [], so_far.target_logit, so_far.argmax
    for piece, target in pieces:
        piece = stats.widened(piece)
        terms.append(stats.class_terms(piece, column, target, shift))
        if target_logit is not None:
            elsewhere = keep(piece.class_mask, column != target, True)
            target_logit = jnp.where(elsewhere, target_logit, piece.values)
    sums = stats.add(*terms, earlier)
    if argmax is not None:
        argmax = _higher_argmax(argmax, entries, tiles, column)
    return so_far._replace(sums=sums, shift=shift, argmax=argmax, target_logit=target_logit), terms


def _higher_argmax(
    argmax: Argmax, entries: list[Array], tiles: list[Fragment], column: Array
) -> Argmax:
    top, first = functools.reduce(jnp.maximum, entries), jnp.full_like(argmax.column, _NO_COLUMN)
    for x, tile in zip(entries, tiles, strict=True):
        first = jnp.where(x == top, jnp.minimum(first, tile.start), first)
    return stats.higher_argmax(argmax, Argmax(top.astype(jnp.float32), first + column))


def conclude(form: Form, row: RowStats, scale: Array | None) -> RowStats:
    """Turns the target's logit into `shifted_target`, once the row's shift is final."""
    assert row.target_logit is not None
    score = stats.score(row.target_logit, form)
    shifted_target = stats.distance_from(row.shift, score, scale, form.needs_tanh_tie_fix)
    return row._replace(sums=row.sums._replace(shifted_target=shifted_target), target_logit=None)


def complete(block: Block, row: RowStats) -> RowStats:
    """Finishes in XLA the statistics that a kernel wrote.

    Those of ignored rows are arbitrary, and so is `shifted_target` if the label lies in another
    block. Both become 0 here.
    """
    sums, shift = jax.tree.map(lambda x: keep(block.row_mask, x), (row.sums, row.shift))
    if block.label is None:
        return row._replace(sums=sums, shift=shift)
    assert row.sums.shifted_target is not None
    has_target = stats.holds(block, block.label)
    sums = sums._replace(
        shifted_target=keep(has_target, row.sums.shifted_target),
        target_mass=stats.label_mass(block),
        has_target=has_target.astype(block.dtype),
    )
    return RowStats(sums, shift, block.label, row.argmax)


def find_cotangent(loss_vjp: LossVjp, row: RowStats, rows: RowInputs) -> tuple[Sums, Any]:
    """The cotangents of each row's sums, and its target for the second pass."""
    d_sums: Any = gradient.scaled_cotangent(
        loss_vjp(row.shift, row.sums, rows.row_mask, rows.others), rows.scale
    )
    if rows.label is None:
        return d_sums._replace(target_mass=None, has_target=None), row.target
    # The label is made to depend on the cotangents. Otherwise the compiler would save each of the
    # first pass's comparisons with the label, to reuse them in the second.
    return d_sums, jnp.where(jnp.isnan(d_sums.sum_exp_others), -1, rows.label)


def of_tile(
    form: Form, tile: Fragment, column: Array, rows: RowInputs, shift: Array, d_sums: Any
) -> Array:
    """A tile's gradient, valid in the rows that count. It is 0 for the classes outside `edge`."""
    piece, target = _as_block(form, tile, column, rows)
    return gradient.d_logits(piece, column, target, shift, d_sums)


def differentiate(
    form: Form, tile: Fragment, column: Array, rows: RowInputs, shift: Array, d_sums: Any
) -> Array:
    """The gradient as the dense kernel stores it: for the whole tile, and 0 in ignored rows."""
    result = of_tile(form, tile._replace(edge=None), column, rows, shift, d_sums)
    # `d_sums.shifted_target` is 0 in an ignored row. With a constant 0, the compiler would select
    # after the rounding, at three times the cost.
    return jnp.where(rows.row_mask, result, d_sums.shifted_target).astype(tile.values.dtype)
