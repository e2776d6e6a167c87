"""The `Metrics` pytree. Old pickles name this module, so it must stay importable."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._math.numerics import divide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metrics:
    """Sums over the rows of one or more batches. They carry no gradient.

    `a + b` and `sum([a, b])` merge steps, so that a mean over an epoch weighs every row alike.
    The sums are float32, so they count exactly only up to 2**24.

    Attributes:
        loss_sum: The summed loss, with smoothing and z-loss.
        nll_sum: The same without smoothing and z-loss.
        weight_sum: The total weight of the rows that count, from `weights` and `class_weights`.
            A mean divides by it unless `normalizer` is given.
        correct: The total weight of rows whose top class is the label's. Ties go to the
            lowest index, in the input and in soft labels.
        invalid: The number of rows with bad input: a label that is out of range or outside
            `class_mask`, a mask that is neither 0 nor 1, or a negative weight in a mean.

    Examples:
        >>> import jaxloss
        >>> _, first = jaxloss.cross_entropy([[0.0, 1.0]], [1], return_metrics=True)
        >>> _, second = jaxloss.cross_entropy([[0.0, 1.0]] * 3, [0] * 3, return_metrics=True)
        >>> float((first + second).accuracy)
        0.25
    """

    loss_sum: Array
    nll_sum: Array
    weight_sum: Array
    correct: Array
    invalid: Array

    @property
    def loss(self) -> Array:
        """The mean loss."""
        return divide(self.loss_sum, self.weight_sum)

    @property
    def accuracy(self) -> Array:
        """The top-1 accuracy, weighted as the mean is: by `weights` and by `class_weights`."""
        return divide(self.correct, self.weight_sum)

    @property
    def perplexity(self) -> Array:
        """`exp` of the mean negative log-likelihood."""
        return jnp.exp(divide(self.nll_sum, self.weight_sum))

    def __add__(self, other: "Metrics") -> "Metrics":
        if not isinstance(other, Metrics):
            return NotImplemented
        return jax.tree.map(jnp.add, self, other)

    def __radd__(self, other: int) -> "Metrics":
        return self if isinstance(other, int) and other == 0 else NotImplemented
