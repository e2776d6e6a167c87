"""A class mask from the caller, with which each row has classes of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss import _checks as checks
from jaxloss._backends.xla.dense import for_counting
from jaxloss._dense.shards import count_parts
from jaxloss._jax.faults import reported
from jaxloss._math import stats
from jaxloss._math.options import Inputs
from jaxloss._math.rows import Rows, for_each_row
from jaxloss._math.stages import describe_columns
from jaxloss._math.stats import Want, keep
from jaxloss._sharding.axes import packed, vary_alike
from jaxloss._sharding.layout import follow

_AT_LABEL = np.uint32(2**31)  # A bit above any count of classes.


class RowClasses(NamedTuple):
    """`mask` covers this shard's columns. The others hold for whole rows, over all shards."""

    mask: Array  # False in the padding too.
    size: Array  # How many classes the row has.
    has_label: Array | None  # The mask is true at the row's class index.
    malformed: Array | None  # A mask of numbers holds a value other than 0 and 1.
    lowest: Array | None  # The row's first class, if the softmax of ignored rows is wanted.


def read_class_mask(inputs: Inputs) -> RowClasses:
    values, options, axis = inputs.values, inputs.options, inputs.options.form.axis
    assert inputs.class_mask is not None and inputs.labels is not None
    column, shape = stats.columns(values, axis), list(inputs.class_mask.shape)
    shape[axis] = values.shape[axis]
    given = follow(jnp.broadcast_to(inputs.class_mask, shape), values)
    first, real, _ = describe_columns(column, axis, None, options)
    mask = keep(real, given.astype(bool), False)
    operand, total_along = for_counting(mask, count_parts(values, axis))

    # One sum gives two results, so that the mask is read once. Its low bits count the row's
    # classes, and its top bit is set if the label is one of them.
    terms, indices = mask.astype(jnp.uint32), checks.is_integer(inputs.labels)
    if indices:
        label = checks.saturate(for_each_row(inputs.labels, values, axis), options.classes) - first
        terms = jnp.where(operand(column) == operand(label), terms * (_AT_LABEL + 1), terms)
    numeric = given.dtype != bool

    def add_up(x: Array) -> Array:
        return for_each_row(total_along(x.astype(jnp.uint32), axis), values, axis)

    sums = vary_alike(jax.tree.map(add_up, (terms, mask & (given != 1) if numeric else None)))
    total, malformed = packed(lax.psum, sums, options.vocab_axes)
    lowest = None
    if indices and Want.SOFTMAX in options.wants:
        own = jnp.where(mask, column + first, options.classes - 1).min(axis, initial=2**31 - 1)
        lowest = packed(lax.pmin, for_each_row(own, values, axis), options.vocab_axes)
    return RowClasses(
        mask,
        total & (_AT_LABEL - 1),
        total >= _AT_LABEL if indices else None,
        malformed > 0 if malformed is not None else None,
        lowest,
    )


def restricted(rows: Rows, classes: RowClasses) -> Rows:
    """`rows` with each row's class count, and invalid where the class mask makes them so."""
    invalid = rows.invalid
    if classes.malformed is not None:
        invalid |= reported(rows.row_mask & classes.malformed, checks.MASK_VALUES["class_mask"])
    if classes.has_label is not None:
        excluded = rows.row_mask & ~invalid & ~classes.has_label
        invalid |= reported(excluded, "{} labels are classes that class_mask leaves out")
    if classes.lowest is not None and rows.label is not None:
        # The sum under the softmax counts the target, even in an ignored row.
        rows = rows._replace(label=keep(rows.row_mask, rows.label, classes.lowest))
    return rows._replace(invalid=invalid, classes=jnp.maximum(classes.size, 1))
