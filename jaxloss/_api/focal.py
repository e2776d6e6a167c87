"""The focal loss on logits."""

from typing import Any, Literal, Unpack, overload

from jax import Array

from jaxloss._api.dense_checks import prepare
from jaxloss._api.keywords import FocalKeywords
from jaxloss._checks import ArrayInput, Scalar, errors_of, scalar
from jaxloss._dense.one_pass import loss_on_logits
from jaxloss._math.formula import Formula
from jaxloss._math.metrics import Metrics
from jaxloss._math.objectives import focal
from jaxloss._math.options import within_range
from jaxloss._sharding.axes import AxisName
from jaxloss.typing import Implementation, Reduction


def _of_row(gamma: Array, log_prob: Array) -> Array:
    return focal(within_range("gamma", gamma.astype(log_prob.dtype)), log_prob)


@overload
def focal_loss(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[FocalKeywords],
) -> Array: ...
@overload
def focal_loss(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[True],
    **options: Unpack[FocalKeywords],
) -> tuple[Array, Metrics]: ...
@overload
def focal_loss(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: bool,
    **options: Unpack[FocalKeywords],
) -> Array | tuple[Array, Metrics]: ...
def focal_loss(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    gamma: Scalar = 2.0,
    axis: int = -1,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    class_mask: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    temperature: Scalar | None = None,
    softcap: float | None = None,
    num_classes: int | None = None,
    weights: ArrayInput | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: Implementation | None = None,
) -> Any:
    """Softmax cross entropy that gives less weight to the rows which the model already gets right.

    For one row, with `p` the softmax at its label `y` (Lin et al., 2017, arXiv:1708.02002):

        loss = weights * class_weights[y] * (1 - p)**gamma * -log(p)

    The mean divides as that of `cross_entropy` does, so `gamma=0` is `cross_entropy`. This is the
    loss for one class in each row. For independent labels, use `optax.sigmoid_focal_loss`.

    Args:
        logits: Of any shape, with the classes on `axis`.
        labels: Class indices.
        gamma: The exponent, which must not be negative. May be traced.
        class_weights: The paper's alpha, one for each class.

    The other arguments, the result and the errors are those of `cross_entropy`. In the `Metrics`,
    `nll_sum` and the perplexity are those of the plain cross entropy.

    Examples:
        >>> import jaxloss
        >>> print(f"{jaxloss.focal_loss([[0.0, 0.0]], [1]):.4f}")  # (1/2)**2 * log(2)
        0.1733
    """
    with errors_of("focal_loss"):
        if gamma is None:
            raise TypeError("gamma must be a real number, got None; 0 gives cross entropy")
        exponent = scalar("gamma", gamma, off=0)  # None if it is known to be 0.
        inputs = prepare(
            "logits",
            logits,
            labels,
            formula=None if exponent is None else Formula(_of_row, unguarded=True),
            constants=exponent,
            indices_only=True,
            axis=axis,
            ignore_index=ignore_index,
            mask=mask,
            class_mask=class_mask,
            class_weights=class_weights,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            weights=weights,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
            vocab_axis_name=vocab_axis_name,
            batch_axis_name=batch_axis_name,
            implementation=implementation,
        )
    return loss_on_logits(inputs)
