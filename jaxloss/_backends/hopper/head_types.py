"""What passes between the head's kernel and its caller."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jax import Array

from jaxloss._backends.hopper.partials import nothing
from jaxloss._backends.xla.half_logits import Code
from jaxloss._math.stats import Form, RowStats, Sums

LINE = 64  # The bfloat16 entries in the 128 bytes that the tensor cores and the TMA swizzle.
# For each class axis, the multiples that the TMA needs the weight's two dimensions to be.
ALIGNMENTS = (1, 8), (8, LINE)

# What the kernel writes for each logit. But for `NO_STATISTICS`, it also returns the statistics.
# - "sums" is nothing, for a forward pass without gradients.
# - "exponentials" serve "stored" and "fast", and "half_logits" do where `scaled_exp` cannot.
# - "logits" serve distillation and the top `k`, and "only_logits" several ids and a row loss.
# - "gradient" is for the backward pass of "lean", at the shift of the forward pass.
Writes: TypeAlias = Literal[
    "sums", "exponentials", "logits", "half_logits", "only_logits", "gradient"
]
NO_STATISTICS = ("only_logits", "gradient")


class Request(NamedTuple):
    """The inputs of the kernel that forms the logits."""

    label: Array
    hidden: Array
    weight: Array
    bias: Array | None
    adapter: (
        tuple[Array, Array] | None
    )  # More features: a pair like `hidden` and `weight`, or None.
    scale: (
        Array | None
    )  # A scalar, or a value for each row. The same goes for the fields of `code`.
    needed: Array | None  # The rows to compute. The results of the others may hold anything.
    class_range: (
        tuple[Array, Array] | None
    )  # The start and stop of the columns that are not padding, if any are.
    shift: Array | None = None  # For the exponentials and the gradient.
    d_sums: Sums | None = None  # For the gradient.
    code: Code | None = None  # For `half_logits`.
    # `head_kernel` fills these in.
    labelled: Array | None = None  # Whether each tile holds a label.
    bands: Any = None  # See `Matmul.launch`.

    @property
    def pairs(self) -> list[tuple[Array, Array]]:
        """The operands whose products add up to the logits."""
        return [(self.hidden, self.weight), *([] if self.adapter is None else [self.adapter])]

    def matrix_dtype(self, writes: Writes) -> Any:
        return np.float32 if writes in ("logits", "only_logits") else self.hidden.dtype

    def empty_row(self, form: Form) -> RowStats:
        return nothing(form, watch=True, frozen=self.shift is not None)


class HiddenRequest(NamedTuple):
    """The inputs of the matmul for the gradient of the hidden states."""

    matrix: Array  # The gradient of the logits, without any factors on its rows.
    weight: Array
    live: Array  # The rows that have a gradient. The others may hold anything.


def most_planes(tokens: int, features: int) -> int:
    """The most partial sums that `d_hidden` may have: 16, and 128 MiB of them."""
    return max(min(2**27 // (4 * tokens * features), 16), 1)


class WeightRequest(NamedTuple):
    """The inputs of the matmul for the gradient of the weight."""

    matrix: Array  # It must be finite in each block of `LINE` rows that has a live one.
    hidden: Array  # In the other rows of such a block, this or the matrix must be 0.
    live: Array
    scale: Array | None
    outer: tuple[Array, Array] | None  # `[1, classes]` and `[1, features]`.
    total: Array | None  # If given, the result is added to this float32 array, in place.
    overwrites: Array | None  # Whether to disregard what `total` holds.
