"""What passes between the head's kernel and its caller."""

from typing import Any, NamedTuple

from jaxloss._backends.hopper.partials import nothing
from jaxloss._math.stats import Form, RowStats

LINE = 64  # The bfloat16 entries in the 128 bytes that the tensor cores and the TMA swizzle.
# For each class axis, the multiples that the TMA needs the weight's two dimensions to be.
ALIGNMENTS = (1, 8), (8, LINE)


class Request(NamedTuple):
    """The inputs of the head's kernel, which also select what it computes.

    Without `shift`, it returns the rows' statistics. With `shift`, it also writes the matrix of
    exponentials (see `scaled_exp`). With `d_sums` too, it writes only the gradient in the logits.
    """

    label: Any
    hidden: Any
    weight: Any
    bias: Any
    scale: Any
    tokens: Any  # The number of rows to compute. Later rows may be skipped.
    class_range: Any  # The start and stop of the columns that are not padding, if any are.
    shift: Any
    d_sums: Any
    labelled: Any = None  # Whether each tile holds a label.

    def empty_row(self, form: Form) -> RowStats:
        return nothing(form, watch=True, frozen=self.shift is not None)
