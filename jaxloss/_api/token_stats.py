"""All that a trainer reads off a token, from one pass of the fused head."""

from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss._api.linear_checks import Running, check_head, check_labels, prepare_head
from jaxloss._checks import ArrayInput, errors_of
from jaxloss._head import losses
from jaxloss._head.call import run_head
from jaxloss._math.stats import Want
from jaxloss._math.token_stats import TokenStats
from jaxloss._sharding.axes import AxisName, BatchAxes
from jaxloss._sharding.layout import AnyMesh
from jaxloss.typing import Implementation, Schedule, WeightLayout


def linear_token_stats(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    with_entropy: bool = False,
    with_argmax: bool = False,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    bias: ArrayInput | None = None,
    adapter: tuple[ArrayInput, ArrayInput] | None = None,
    layout: WeightLayout | None = None,
    chunk_size: int | None = None,
    memory_budget: int | None = None,
    schedule: Schedule | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: BatchAxes = None,
    implementation: Implementation | None = None,
    temperature: ArrayInput | None = None,
    softcap: float | None = None,
    num_classes: int | None = None,
) -> TokenStats:
    """Each token's log-probability, logsumexp, entropy and argmax, from one pass over its logits.

    It costs what `linear_log_probs` does. With it you can write a z-loss of your own, a margin, a
    sampled softmax or greedy-match evaluation.

    Args:
        hidden: `[..., H]`.
        weight: `[H, V]` or `[V, H]`.
        labels: The class whose log-probability each token takes, `[...]`.
        with_entropy: Whether to compute `entropy`.
        with_argmax: Whether to compute `argmax`.

    The other arguments are those of `linear_cross_entropy`.

    Returns:
        A `TokenStats`. All but its `argmax` are differentiable. An ignored token gets 0, and -100
        as its `argmax`. Bad input gets NaN, and -1 as its `argmax`.

    Examples:
        >>> import jaxloss
        >>> found = jaxloss.linear_token_stats([[1.0]], [[0.0, 1.0, 2.0]], [1], with_argmax=True)
        >>> print(f"{found.log_prob[0]:.4f} {found.logsumexp[0]:.4f}", found.argmax)
        -1.4076 2.4076 [2]
    """
    with errors_of("linear_token_stats"):
        head = check_head(hidden, weight, bias, adapter, layout, precision, preferred_element_type)
        running = Running(
            chunk_size,
            memory_budget,
            schedule,
            reduce_dtype,
            mesh,
            vocab_axis_name,
            batch_axis_name,
            implementation,
        )
        inputs, settings = prepare_head(
            head,
            running,
            labels=check_labels(labels, head.hidden),
            reduction="none",
            ignore_index=ignore_index,
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            return_entropy=with_entropy,
            wants=Want.ARGMAX if with_argmax else Want(0),
        )
    return run_head(losses.token_stats, head, inputs, settings)[0]
