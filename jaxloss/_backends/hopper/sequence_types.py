"""The types and sizes that the sequence kernel shares with its caller.

A *span* is the entries between two offsets, and its *total* is its sum or maximum. One thread block
handles a *stretch* of consecutive entries, and each of its threads a *run* of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxloss._backends.hopper.common import THREADS

# Entries per thread. It is odd, which avoids shared-memory bank conflicts, and a run's start flags
# plus the next one fill an int32.
RUN = 31
STRETCH = THREADS * RUN


class Rule(NamedTuple):
    """What the kernel computes: `function(segments, positions, entries, scalars)`."""

    function: Callable[[Any, Array, Any, Any], Array]
    totals: tuple[str, ...]  # The reductions ("sum" or "max") that it calls, in order.


class Cuts(NamedTuple):
    """Where the spans start."""

    starts: Any  # For each run, one start bit for each of its entries and one for the next entry.
    first: Any  # For each stretch, the position of its first start, or STRETCH if it has none.
    last: Any  # Likewise for its last start.


class Ends(NamedTuple):
    """For each stretch, totals for the spans before its first start and from its last start on."""

    head: Any
    tail: Any
