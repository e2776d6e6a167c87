"""What passes between the head's kernel and its caller."""

from typing import Any, NamedTuple

from jaxloss._backends.hopper.partials import Partial, nothing
from jaxloss._math.stats import Form

LINE = 64  # Entries in the 128 bytes that the matrix units and the copy engine swizzle.
ALIGNMENTS = (1, 8), (8, LINE)  # What the copy engine needs of a weight's shape, by class axis.


class Request(NamedTuple):
    """Without `shift`, the kernel finds the statistics of rows. With it, it also writes their
    exponentials; and with `d_sums` too, it writes only their gradient."""

    model: Any  # Zeros that are never read, and give `defer` the type of that matrix.
    hidden: Any
    weight: Any
    bias: Any
    label: Any
    scale: Any
    tokens: Any  # Later rows may be skipped.
    class_range: Any  # The first real column and the one after the last, if some are padding.
    shift: Any
    d_sums: Any
    labelled: Any = None  # Whether each tile holds a label.

    def empty_row(self, form: Form) -> Partial:
        return nothing(form, watch=True, frozen=self.shift is not None)


class Results(NamedTuple):
    rows: Any
    matrix: Any
