"""Losses on inputs that are already normalised: probabilities and log-probabilities."""

from typing import Any, Literal, Unpack, overload

from jax import Array

from jaxloss._api.dense_checks import prepare
from jaxloss._api.keywords import LikelihoodKeywords
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._dense.loss import dense_loss
from jaxloss._math.metrics import Metrics
from jaxloss._sharding.axes import AxisName
from jaxloss.typing import PortableImplementation, Reduction


@overload
def cross_entropy_from_probs(
    probs: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[LikelihoodKeywords],
) -> Array: ...
@overload
def cross_entropy_from_probs(
    probs: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[True],
    **options: Unpack[LikelihoodKeywords],
) -> tuple[Array, Metrics]: ...
@overload
def cross_entropy_from_probs(
    probs: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: bool,
    **options: Unpack[LikelihoodKeywords],
) -> Array | tuple[Array, Metrics]: ...
def cross_entropy_from_probs(
    probs: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: PortableImplementation | None = None,
) -> Any:
    """Cross entropy on probabilities: `weights * -sum(w * q * log(probs))` for each row.

    Args:
        probs: Floating, of any shape, with the classes on `axis`. They are not renormalised.
            `log(0)` counts as -1e20, with gradient 0 there.
        implementation: None or `"xla"`, or `"autodiff"` for `jax.jvp` and `jax.jacfwd`.

    The other arguments, the result and the errors are those of `cross_entropy`.

    Examples:
        >>> import jaxloss
        >>> print(f"{jaxloss.cross_entropy_from_probs([[0.5, 0.0, 0.5]], [0]):.4f}")
        0.6931
    """
    with errors_of("cross_entropy_from_probs"):
        inputs = prepare(
            "probs",
            probs,
            labels,
            axis=axis,
            ignore_index=ignore_index,
            mask=mask,
            weights=weights,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
            vocab_axis_name=vocab_axis_name,
            batch_axis_name=batch_axis_name,
            implementation=implementation,
        )
    return dense_loss(inputs)


@overload
def nll_loss(
    log_probs: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[LikelihoodKeywords],
) -> Array: ...
@overload
def nll_loss(
    log_probs: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[True],
    **options: Unpack[LikelihoodKeywords],
) -> tuple[Array, Metrics]: ...
@overload
def nll_loss(
    log_probs: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: bool,
    **options: Unpack[LikelihoodKeywords],
) -> Array | tuple[Array, Metrics]: ...
def nll_loss(
    log_probs: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: PortableImplementation | None = None,
) -> Any:
    """Negative log-likelihood: `weights * -sum(w * q * log_probs)` for each row.

    Args:
        log_probs: Floating, of any shape; pass `axis=1` for `[N, C, d1, ...]`.
        implementation: None or `"xla"`, or `"autodiff"` for `jax.jvp` and `jax.jacfwd`.

    The other arguments, the result and the errors are those of `cross_entropy`. The total weight
    that a mean divides by is `Metrics.weight_sum`.

    Examples:
        >>> import jaxloss
        >>> loss, metrics = jaxloss.nll_loss(
        ...     [[-1.0, -2.0], [-3.0, -5.0]], [0, 1], class_weights=[1, 3], return_metrics=True
        ... )
        >>> float(loss), float(metrics.weight_sum)
        (4.0, 4.0)
    """
    with errors_of("nll_loss"):
        inputs = prepare(
            "log_probs",
            log_probs,
            labels,
            axis=axis,
            ignore_index=ignore_index,
            mask=mask,
            weights=weights,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
            vocab_axis_name=vocab_axis_name,
            batch_axis_name=batch_axis_name,
            implementation=implementation,
        )
    return dense_loss(inputs)
