"""The fused head's log-probabilities at several classes of each token: given ones, or the top."""

import dataclasses

import jax
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss import _checks as checks
from jaxloss._api.linear_checks import Running, check_head, prepare_head
from jaxloss._api.slot_checks import prepare_slots
from jaxloss._checks import ArrayInput, errors_of
from jaxloss._head import picks
from jaxloss._head.call import run_head
from jaxloss._head.top_k import TopK
from jaxloss._math.stats import Want
from jaxloss._sharding.axes import AxisName, BatchAxes
from jaxloss._sharding.layout import AnyMesh
from jaxloss.typing import Implementation, Schedule, WeightLayout


def linear_log_probs_at(
    hidden: ArrayInput,
    weight: ArrayInput,
    ids: ArrayInput,
    *,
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
) -> Array:
    """`log_softmax(hidden @ weight + bias)` at several classes of each token, in bounded memory.

    Args:
        hidden: `[..., H]`.
        weight: `[H, V]` or `[V, H]`.
        ids: Integer classes, `[..., K]`. They may repeat.
        ignore_index: Marks an empty slot of `ids`.
        mask: Broadcasts to `[...]`. Tokens where it is False are ignored.

    The other arguments are those of `linear_cross_entropy`.

    Returns:
        The log-probabilities in float32, `[..., K]`. They are differentiable, and 0 in empty slots
        and for ignored tokens.

    Examples:
        >>> import jaxloss
        >>> log_p = jaxloss.linear_log_probs_at([[1.0]], [[0.0, 1.0, 2.0]], [[2, 0, -100]])
        >>> print(*(f"{x:.4f}" for x in log_p[0]))
        -0.4076 -2.4076 0.0000
    """
    with errors_of("linear_log_probs_at"):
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
        inputs, settings = prepare_slots(
            head,
            running,
            "ids",
            ids,
            ignore_index,
            reduction="none",
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
        )
    return run_head(picks.log_probs_at, head, inputs, settings)[0]


def linear_top_k(
    hidden: ArrayInput,
    weight: ArrayInput,
    k: int,
    *,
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
) -> tuple[Array, Array]:
    """The `k` most likely classes of each token, in bounded memory. It carries no gradient.

    The result is exact. It is ordered by the logits from the largest, with the lowest id first on
    ties.

    Args:
        hidden: `[..., H]`.
        weight: `[H, V]` or `[V, H]`.
        k: From 1 to the number of classes.
        mask: Broadcasts to `[...]`. Tokens where it is False are skipped.

    The other arguments are those of `linear_cross_entropy`. `schedule` has no effect.

    Returns:
        `(log_probs, ids)`, each `[..., k]`, in float32 and int32, as
        `linear_top_k_distillation_loss` takes them. A masked token gets 0 and -100. A token whose
        softmax is NaN gets NaN and -1.

    Examples:
        >>> import jaxloss
        >>> log_p, ids = jaxloss.linear_top_k([[1.0]], [[0.0, 1.0, 2.0]], 2)
        >>> print(*(f"{x:.4f}" for x in log_p[0]), ids[0])
        -0.4076 -1.4076 [2 1]
    """
    with errors_of("linear_top_k"):
        k = checks.static_int("k", k)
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
            wants=Want.ARGMAX if k == 1 else Want.WHOLE_ROWS,
            reduction="none",
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
        )
        if not 1 <= k <= inputs.options.classes:
            raise ValueError(
                f"k must lie between 1 and the {inputs.options.classes} classes, got {k}"
            )
    settings = dataclasses.replace(settings, schedule=None, is_lean=True)
    return run_head(TopK(k), *jax.tree.map(_frozen, (head, inputs)), settings)[0]


def _frozen(x: ArrayInput) -> ArrayInput:
    return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x
