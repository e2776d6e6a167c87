"""Picks the dense kernel's row layout and its sizes. The numbers were measured on an H100."""

import dataclasses
import math

import numpy as np

from jaxloss._backends.hopper.common import THREADS
from jaxloss._backends.hopper.row_layouts import (
    VECTOR_BYTES,
    BlocksPerRow,
    LanesPerRow,
    RowLayout,
    ThreadPerRow,
    ThreadPerShortRow,
)
from jaxloss._math.numerics import power_below
from jaxloss._math.stats import Form

# In classes. A short row gets one thread if it is unaligned, and a long row gets whole thread
# blocks. All other rows get up to a warp.
_SHORT_ROW, _LONG_ROW = 128, 4096
# The bytes of shared memory in which a thread block keeps its logits. At this size three blocks fit
# on a multiprocessor, and take turns at loading, summing and storing.
_USUAL_STASH = 72 * 1024
# For rows that `_MOST_PARTS` usual stashes cannot hold. Still longer rows are read twice.
_LARGEST_STASH = 200 * 1024
_MOST_PARTS = 8  # The largest cluster that every Hopper GPU can run.
# Without a gradient, rows are split only as far as it takes to have this many thread blocks.
_ENOUGH_BLOCKS = 4096


def choose(
    shape: tuple[int, int, int], dtypes: list[np.dtype], form: Form, second_pass: bool
) -> RowLayout:
    """The layout for logits [A, classes, B], where B is 1 or at least `THREADS`.

    `dtypes` are those of the logits and of any soft labels.
    """
    (rows, classes, inner), dtype = shape, _narrowest(dtypes)
    if inner > 1:
        vector = 2 if inner % 2 == 0 and inner >= 8 * THREADS else 1
        tiling = ThreadPerRow(shape, dtype, (THREADS * vector,), vector, step=20)
        return _with_stash(tiling, dtypes, _USUAL_STASH) if second_pass else tiling
    if classes > _LONG_ROW:
        return _long_rows(rows, classes, dtypes, form, second_pass)
    if classes <= _SHORT_ROW and classes * dtype.itemsize % VECTOR_BYTES:
        return ThreadPerShortRow((max(rows, THREADS), classes), dtype, (THREADS,), 1, step=32)
    return _medium_rows(rows, classes, dtypes, second_pass)


def _long_rows(
    rows: int, classes: int, dtypes: list[np.dtype], form: Form, second_pass: bool
) -> RowLayout:
    dtype, row_bytes = _narrowest(dtypes), classes * sum(x.itemsize for x in dtypes)
    parts = min(_power_above(-(-row_bytes // _USUAL_STASH)), _MOST_PARTS)
    if not second_pass:
        parts = min(parts, _power_above(-(-_ENOUGH_BLOCKS // rows)))
        return BlocksPerRow((rows, classes), dtype, (THREADS * 4,), 4, step=8, parts=parts)
    # Each entry of a vector has its own sums, so options that need more registers get short ones.
    short = form.softcap or form.smooths or form.wants_argmax or len(dtypes) > 1
    vector = 4 if short else VECTOR_BYTES // dtype.itemsize
    tiling = BlocksPerRow((rows, classes), dtype, (THREADS * vector,), vector, step=4, parts=parts)
    return _with_stash(tiling, dtypes, _LARGEST_STASH, copies=True)


def _medium_rows(rows: int, classes: int, dtypes: list[np.dtype], second_pass: bool) -> RowLayout:
    dtype = _narrowest(dtypes)
    most = 4 if len(dtypes) > 1 else VECTOR_BYTES // dtype.itemsize
    vector = math.gcd(classes, most)
    # Enough lanes that each has at most 128 entries, and that together they read 64 adjacent bytes.
    lanes = max(_power_above(-(-classes * len(dtypes) // 128)), 64 // (vector * dtype.itemsize))
    lanes = min(lanes, 32, power_below(classes // vector))
    width = max(min(lanes * most, power_below(classes // 4)), lanes * vector)
    tile = (THREADS // lanes, width)
    # The TMA needs aligned rows, and Pallas needs a whole number of bytes for each thread.
    row_bytes = classes * dtype.itemsize
    copies = row_bytes % VECTOR_BYTES == 0 and tile[0] * row_bytes % THREADS == 0
    shape = (max(rows, tile[0]), classes)
    tiling = LanesPerRow(shape, dtype, tile, vector, step=2 if copies and len(dtypes) == 1 else 4)
    return _with_stash(tiling, dtypes, _USUAL_STASH, copies) if second_pass or copies else tiling


def _with_stash(
    tiling: RowLayout, dtypes: list[np.dtype], limit: int, copies: bool = False
) -> RowLayout:
    """`tiling` with a stash for each input, if those are needed and fit in `limit` bytes."""
    stashing = dataclasses.replace(tiling, stashes=True, copies=copies)
    size = math.prod(stashing.stash_shape) * sum(x.itemsize for x in dtypes)
    return stashing if 0 < size <= limit else tiling


def _narrowest(dtypes: list[np.dtype]) -> np.dtype:
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()
