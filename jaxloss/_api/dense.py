"""Cross entropy on logits."""

from typing import Any, Literal, Unpack, overload

from jax import Array

from jaxloss._api.dense_checks import prepare
from jaxloss._api.keywords import LogitKeywords
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._dense.one_pass import loss_on_logits
from jaxloss._math.metrics import Metrics
from jaxloss._sharding.axes import AxisName
from jaxloss.typing import Implementation, Reduction


@overload
def cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[LogitKeywords],
) -> Array: ...
@overload
def cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[True],
    **options: Unpack[LogitKeywords],
) -> tuple[Array, Metrics]: ...
@overload
def cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: bool,
    **options: Unpack[LogitKeywords],
) -> Array | tuple[Array, Metrics]: ...
def cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    class_mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    softcap: float | None = None,
    temperature: Scalar | None = None,
    z_loss: Scalar = 0.0,
    num_classes: int | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: Implementation | None = None,
) -> Any:
    """Softmax cross entropy between logits and class indices or soft labels.

    For one row, with `y` the one-hot or soft label, `C` the number of real classes and `w`
    the class weights:

        z     = softcap * tanh(logits / softcap) / temperature
        q     = (1 - label_smoothing) * y + label_smoothing / C
        loss  = weights * (-sum(w * q * log_softmax(z)) + z_loss * logsumexp(z)**2)
        share = weights * (sum(w * y) with class weights, else 1)
        mean  = sum(loss) / sum(share)

    Args:
        logits: float16, bfloat16, float32 or float64, of any shape. Pass half types as they
            are: arithmetic is at least float32 in any case.
        labels: Integer class indices, shaped like `logits` without the class axis or with it
            at size 1; or one-hot or soft labels shaped like `logits`, which may be floating,
            integer or boolean and need not sum to 1. A row of zeros is ignored.
        axis: The class axis.
        ignore_index: Rows with this label have loss, share and gradient 0, whatever they hold.
            It may be a real class. None turns it off. It does not apply to soft labels.
        mask: Rows where it is False or 0 are ignored, like rows labelled `ignore_index`. It
            broadcasts to the batch shape. A floating mask must hold only 0 and 1.
        class_mask: False or 0 for the classes that a row does not have, such as illegal actions
            or the padding of a list. It broadcasts to `logits`. Those classes get no probability,
            smoothing or gradient, whatever they hold, and do not count in `C`. Soft labels on
            them are dropped, and a class index on one is an error. A row that is left with no
            class or no label is ignored. For an additive mask of 0 and -inf, pass `additive == 0`.
            Under `vocab_axis_name` it covers this shard's classes.
        weights: A factor for each row. Broadcasts to the batch shape. If any is negative, as
            advantages are, a mean needs `normalizer`. A weight of 0 does not ignore a row, so a NaN
            there still reaches the loss.
        class_weights: A factor for each class, `[C]`, with the same rule for negative ones. Under
            `vocab_axis_name`, either all of them or this shard's.
        label_smoothing: In `[0, 1]`. May be traced.
        softcap: A positive bound on the logits, or 0 or None for no cap. Static. A logit of -inf
            stays -inf.
        temperature: A positive divisor of the logits. May be traced.
        z_loss: The factor of the squared log-normaliser, which must not be negative. May be traced.
        num_classes: The number of real classes on a padded class axis. Later columns get no
            probability, smoothing or gradient, whatever they hold.
        reduction: `"mean"`, `"sum"` or `"none"`. A mean with denominator 0 is the sum.
        normalizer: Replaces the mean's denominator, so that microbatches add up. May be traced.
        return_metrics: Whether to append a `Metrics` to the result.
        vocab_axis_name: Inside a `shard_map`, the mesh axes that split the classes into equal,
            contiguous shards. Integer labels stay global class ids.
        batch_axis_name: Inside a `shard_map`, the mesh axes that split the rows. The sum, the
            mean and the metrics then cover all of them.
        implementation: `"xla"` has a `custom_vjp` backward pass. `"autodiff"` is the same
            maths with no custom rule, for `jax.jvp` and `jax.jacfwd`. `"mosaic_gpu"` is a kernel
            for Hopper GPUs, and raises where it cannot run. None picks the
            faster, which is XLA if it can fuse a cast or a slice of the logits into the loss.

    Returns:
        The loss in float32, or float64 for float64 logits. It is a scalar, or for `"none"` has the
        shape of `logits` without the class axis. With `return_metrics`, `(loss, metrics)`.

    Raises:
        TypeError, ValueError: For a wrong type, shape or option, or a concrete label outside
            the row's classes. A traced one makes the loss and its row's gradient NaN.

    Examples:
        >>> import jaxloss
        >>> loss = jaxloss.cross_entropy([[1.0, 2.0, 3.0], [9.0, 0.0, 0.0]], [2, -100])
        >>> print(f"{loss:.4f}")
        0.4076
    """
    with errors_of("cross_entropy"):
        inputs = prepare(
            "logits",
            logits,
            labels,
            axis=axis,
            ignore_index=ignore_index,
            mask=mask,
            class_mask=class_mask,
            weights=weights,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            softcap=softcap,
            temperature=temperature,
            z_loss=z_loss,
            num_classes=num_classes,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
            vocab_axis_name=vocab_axis_name,
            batch_axis_name=batch_axis_name,
            implementation=implementation,
        )
    return loss_on_logits(inputs)


@overload
def softmax_with_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[LogitKeywords],
) -> tuple[Array, Array]: ...
@overload
def softmax_with_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[True],
    **options: Unpack[LogitKeywords],
) -> tuple[Array, Array, Metrics]: ...
@overload
def softmax_with_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: bool,
    **options: Unpack[LogitKeywords],
) -> tuple[Array, Array] | tuple[Array, Array, Metrics]: ...
def softmax_with_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    class_mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    softcap: float | None = None,
    temperature: Scalar | None = None,
    z_loss: Scalar = 0.0,
    num_classes: int | None = None,
    reduction: Reduction = "none",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: Implementation | None = None,
) -> tuple[Any, ...]:
    """`cross_entropy`, together with the softmax that it normalised.

    The arguments are those of `cross_entropy`, but `reduction` defaults to `"none"`.

    Returns:
        `(loss, softmax)`, or `(loss, softmax, metrics)`. The softmax has the shape and type of
        `logits`, includes the soft-cap and temperature, and is differentiable. Ignored rows
        have one too; where it is undefined it is NaN, and their gradient stays 0.

    Examples:
        >>> import jaxloss
        >>> loss, softmax = jaxloss.softmax_with_cross_entropy([[0.0, 0.0]], [1])
        >>> print(f"{loss[0]:.4f}", softmax)
        0.6931 [[0.5 0.5]]
    """
    with errors_of("softmax_with_cross_entropy"):
        inputs = prepare(
            "logits",
            logits,
            labels,
            return_softmax=True,
            axis=axis,
            ignore_index=ignore_index,
            mask=mask,
            class_mask=class_mask,
            weights=weights,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            softcap=softcap,
            temperature=temperature,
            z_loss=z_loss,
            num_classes=num_classes,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
            vocab_axis_name=vocab_axis_name,
            batch_axis_name=batch_axis_name,
            implementation=implementation,
        )
    return loss_on_logits(inputs)
