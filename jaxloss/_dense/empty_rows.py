"""Finds the rows whose soft labels are all 0, such as `jax.nn.one_hot` makes of a padding label.

They are ignored, and a mean's one-pass gradient needs their number before the logits are read. So
they are found first, which in general costs one more read of the labels. But a teacher's or a
smoothed distribution shows a nonzero entry among the first few of each row, and then that suffices.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.base import may_be_split
from jaxloss._backends.xla.slabs import cut
from jaxloss._jax.target import lies_in_memory
from jaxloss._math import stats
from jaxloss._math.options import Inputs
from jaxloss._math.rows import for_each_row
from jaxloss._math.stages import describe_columns
from jaxloss._math.stats import keep
from jaxloss._sharding.axes import packed
from jaxloss._sharding.layout import follow

_GLANCE = 16  # The classes to look at first.
_FEWEST_ENTRIES = 2**20  # Reading fewer takes no longer than a branch does.


def may_glance(inputs: Inputs) -> bool:
    """Whether `has_labels` tries the first few classes, which needs an inlined `jit`."""
    values, axis = inputs.values, inputs.options.form.axis
    if not inputs.options.skips_empty or inputs.class_mask is not None:
        return False
    large = isinstance(values.size, int) and values.size >= _FEWEST_ENTRIES
    return large and values.shape[axis] > 4 * _GLANCE and not may_be_split(values, axis)


def has_labels(inputs: Inputs, class_mask: Array | None) -> Array:
    """Whether each row has a nonzero label on one of its classes. Masked rows may get either."""
    values, options, axis = inputs.values, inputs.options, inputs.options.form.axis
    assert inputs.labels is not None
    labels = follow(lax.stop_gradient(inputs.labels), values)

    def among_first(count: int) -> Array:
        real = describe_columns(stats.columns(values, axis), axis, None, options).class_mask
        arrays = labels, real if class_mask is None else class_mask
        if count < values.shape[axis]:
            arrays = cut(arrays, axis, 0, count)
        some, present = arrays
        return for_each_row(keep(present, some != 0, False).any(axis), values, axis)

    if may_glance(inputs):
        found = among_first(_GLANCE)
        kept = True if inputs.mask is None else for_each_row(inputs.mask, values, axis) != 0
        # Labels that XLA computes on the way would have to be written to memory for a branch.
        settled = lies_in_memory(labels) & (found >= kept).all()
        found = lax.cond(settled, lambda: found, lambda: among_first(values.shape[axis]))
    else:
        found = among_first(values.shape[axis])
    return packed(lax.pmax, found.astype(jnp.int32), options.vocab_axes) > 0
