"""What passes between the sequence kernel and its caller."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxloss._backends.hopper.common import THREADS

RUN = 31  # Entries for each thread.
STRETCH = THREADS * RUN


class Rule(NamedTuple):
    """A function of the segments, each entry's position, the entries and some scalars."""

    function: Callable[[Any, Array, Any, Any], Array]
    totals: tuple[str, ...]  # The methods of the segments that it calls, in order.


class Cuts(NamedTuple):
    """Where the spans start."""

    starts: Any  # For each run, a bit for each of its entries and for the one after.
    first: Any  # For each stretch, the place of its first start, or its size.
    last: Any  # Likewise.


class Ends(NamedTuple):
    """For each stretch, a total of the span before its first start, and of that from its last."""

    head: Any
    tail: Any
