"""The layout of sums over segments for XLA's CPU back end.

It computes a cheap operand again for each of its readers, which for the ids of spans costs more
than the readers do. It stores the operand of a dense reduction if that holds a select, and it does
not vectorise a loop that stacks arrays along their last axis.
"""

from jax import Array, lax

from jaxloss._backends.base import device_of, may_be_split
from jaxloss._math.segments import Tuning

_FEWEST_STORED = 64  # Fewer entries cost less than another step does.


def _stored(x: Array) -> Array:
    """`x` in a buffer, which an update in place needs. `cpu.materialize` divides every entry."""
    if not isinstance(x.size, int) or x.size < _FEWEST_STORED:
        return x
    return lax.dynamic_update_index_in_dim(x, lax.optimization_barrier(x[:1]), 0, 0)


def tuning_for(x: Array) -> Tuning:
    """The tuning for entries `x`. Any platform can run the result."""
    if device_of(x).platform != "cpu" or may_be_split(x, 0):
        return Tuning()
    return Tuning(_stored, whole_blocks=True, sums_apart=True)
