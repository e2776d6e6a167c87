"""Several class ids for each row, in *slots*: which are empty, out of range or repeated."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.faults import reported
from jaxloss._math.rows import is_out_of_range
from jaxloss._math.stats import columns, keep

EMPTY = -2  # What `ignore_index` becomes. An id that is out of range stays so.
REPEATED = "the teacher_ids of a token must differ; mark a spare slot with ignore_index"


class Slots(NamedTuple):
    """Each field is `[rows, K]`. Every slot of an ignored row is empty."""

    distinct: Array  # The ids, with `EMPTY` in place of a repeat, and class 0 for one out of range.
    first: Array  # The first slot that holds the same id.
    out_of_range: Array
    repeated: Array


def read_slots(ids: Array, row_mask: Array, classes: int) -> Slots:
    ids = keep(row_mask, ids, EMPTY)
    bad = reported(
        (ids != EMPTY) & is_out_of_range(ids, classes),
        f"{{}} ids lie outside [0, {classes}) and are not ignored",
    )
    ids, slot = keep(~bad, ids), jnp.zeros_like(ids) + columns(ids, 1)
    # Equal ids become neighbours, in the order of their slots. Each run then takes its first slot.
    ordered, origin = lax.sort((ids, slot), 1, is_stable=True)
    starts = (slot == 0) | (ordered != jnp.roll(ordered, 1, 1))
    first = jnp.take_along_axis(origin, lax.cummax(keep(starts, slot), 1), 1, mode="clip")
    first = lax.sort((origin, first), 1)[1]
    repeated = (first != slot) & (ids != EMPTY)
    return Slots(keep(~repeated, ids, EMPTY), first, bad, repeated)
