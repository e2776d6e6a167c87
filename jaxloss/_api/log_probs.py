"""The log-probability of each row's label, and the entropy, from logits."""

from typing import Any, Literal, Unpack, overload

from jax import Array

from jaxloss._api.dense_checks import prepare
from jaxloss._api.keywords import LogProbKeywords
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._dense.loss import dense_log_probs
from jaxloss._sharding.axes import AxisName
from jaxloss.typing import Implementation


@overload
def log_probs(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[LogProbKeywords],
) -> Array: ...
@overload
def log_probs(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_entropy: Literal[True],
    **options: Unpack[LogProbKeywords],
) -> tuple[Array, Array]: ...
@overload
def log_probs(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    return_entropy: bool,
    **options: Unpack[LogProbKeywords],
) -> Array | tuple[Array, Array]: ...
def log_probs(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    class_mask: ArrayInput | None = None,
    return_entropy: bool = False,
    temperature: Scalar | None = None,
    softcap: float | None = None,
    num_classes: int | None = None,
    vocab_axis_name: AxisName = None,
    implementation: Implementation | None = None,
) -> Any:
    """`log_softmax(logits)` at each row's label, as a policy gradient needs it.

    Args:
        logits: Of any shape, with the classes on `axis`.
        labels: Class indices, such as the actions that were taken.
        return_entropy: Whether to return the entropy of each row's softmax too. Classes that
            `class_mask` leaves out, or whose logit is -inf, add nothing to it.

    The other arguments and the errors are those of `cross_entropy`.

    Returns:
        The log-probabilities in at least float32, shaped like `logits` without the class axis. With
        `return_entropy`, `(log_probs, entropy)`. Both are differentiable, and 0 where ignored.

    Examples:
        >>> import jaxloss
        >>> log_p, entropy = jaxloss.log_probs(
        ...     [[0.0, 9.0, 0.0]], [2], class_mask=[[True, False, True]], return_entropy=True
        ... )
        >>> print(f"{log_p[0]:.4f} {entropy[0]:.4f}")
        -0.6931 0.6931
    """
    with errors_of("log_probs"):
        inputs = prepare(
            "logits",
            logits,
            labels,
            reduction="none",
            indices_only=True,
            axis=axis,
            ignore_index=ignore_index,
            mask=mask,
            class_mask=class_mask,
            return_entropy=return_entropy,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            vocab_axis_name=vocab_axis_name,
            implementation=implementation,
        )
    return dense_log_probs(inputs)
