"""Distillation through the fused head, from a teacher's own head or from its stored top classes."""

import dataclasses
from typing import get_args

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss import _checks as checks
from jaxloss._api.linear_checks import (
    Running,
    check_head,
    check_teacher,
    prepare_head,
)
from jaxloss._api.slot_checks import prepare_slots, with_teacher
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._head.call import run_head
from jaxloss._head.distillation import Distillation
from jaxloss._head.picks import TopKDistillation
from jaxloss._math.stages import public
from jaxloss._math.stats import Want
from jaxloss._sharding.axes import AxisName, BatchAxes
from jaxloss._sharding.layout import AnyMesh
from jaxloss.typing import Divergence, Implementation, Reduction, Schedule, Tail, WeightLayout


def _beta_for(divergence: Divergence, beta: Scalar) -> Scalar | None:
    """None unless the divergence reads it, since a trainer's `beta` may be meant for another."""
    if divergence != "js":
        return None
    return 0.5 if beta is None else beta


def linear_distillation_loss(
    hidden: ArrayInput,
    weight: ArrayInput,
    teacher_hidden: ArrayInput,
    teacher_weight: ArrayInput,
    *,
    divergence: Divergence = "kl",
    beta: Scalar = 0.5,
    teacher_bias: ArrayInput | None = None,
    teacher_softcap: float | None = None,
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
    weights: ArrayInput | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
) -> Array:
    """A divergence between `p`, the teacher's softmax, and `q`, the student's, for each token.

        "kl"          sum(p * log(p / q))
        "reverse_kl"  sum(q * log(q / p))
        "js"          beta * kl(p, m) + (1 - beta) * kl(q, m),  with m = beta * p + (1 - beta) * q

    Args:
        hidden: The student's, `[..., H]`.
        weight: The student's, `[H, V]` or `[V, H]`.
        teacher_hidden: The same tokens, with any number of features. It gets no gradient.
        teacher_weight: The same classes. It gets no gradient. With `num_classes`, it may be
            padded to another width than `weight`.
        divergence: One of the three above.
        beta: Between 0 and 1. Only `"js"` reads it.
        teacher_bias: As wide as `teacher_weight`. It gets no gradient. `bias` and `adapter` are the
            student's alone.
        teacher_softcap: None takes `softcap`, and 0 is no cap.
        layout: That of both weights. None infers each one's.
        temperature: Divides the logits of both. No factor of its square is applied.

    The other arguments and the result are those of `linear_cross_entropy`.

    Examples:
        >>> import jaxloss
        >>> loss = jaxloss.linear_distillation_loss([[1.0]], [[0.0, 0.0]], [[1.0]], [[0.0, 99.0]])
        >>> print(f"{loss:.4f}")
        0.6931
    """
    with errors_of("linear_distillation_loss"):
        checks.one_of("divergence", divergence, get_args(Divergence))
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
        teacher = check_head(
            teacher_hidden,
            teacher_weight,
            teacher_bias,
            None,
            layout,
            precision,
            preferred_element_type,
            "teacher_",
        )
        inputs, settings = prepare_head(
            head,
            running,
            teacher=teacher,
            wants=Want.WHOLE_ROWS,
            beta=_beta_for(divergence, beta),
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            weights=weights,
            reduction=reduction,
            normalizer=normalizer,
        )
        form = check_teacher(head, teacher, inputs, num_classes, teacher_softcap)
    loss = Distillation(divergence, form)
    settings = dataclasses.replace(settings, footprint=loss.footprint)
    each, totals = run_head(loss, head, inputs, settings, teacher)
    return public(each, *totals)


def linear_top_k_distillation_loss(
    hidden: ArrayInput,
    weight: ArrayInput,
    teacher_log_probs: ArrayInput,
    teacher_ids: ArrayInput,
    *,
    tail: Tail = "bucket",
    divergence: Divergence = "kl",
    beta: Scalar = 0.5,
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
    weights: ArrayInput | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
) -> Array:
    """A divergence from a teacher that is known only at K classes of each token.

    `p` is the teacher and `q` the student, and `P` and `Q` are their masses on those classes.
    `tail` says what becomes of the other classes, shown here for `"kl"`:

        "bucket"       sum(p * log(p / q)) + (1 - P) * log((1 - P) / (1 - Q))
        "renormalize"  sum(p / P * log((p / P) / (q / Q)))
        "zero"         sum(p / P * log((p / P) / q))

    The first is a lower bound of the full KL. The second teaches only the ratios between the K
    classes, and the third teaches the student to put all its mass on them.

    Args:
        hidden: The student's, `[..., H]`.
        weight: The student's, `[H, V]` or `[V, H]`.
        teacher_log_probs: `[..., K]`, as from `linear_top_k`. It gets no gradient. Under the last
            two tails, raw logits serve as well.
        teacher_ids: Their classes, `[..., K]`, which must differ within a token.
        tail: `"bucket"` makes the other classes one more outcome. `"renormalize"` drops them on
            both sides. `"zero"` gives them no mass in the teacher alone, and takes only `"kl"`.
        divergence: As in `linear_distillation_loss`, between those outcomes.
        beta: Likewise.
        ignore_index: Marks an empty slot of `teacher_ids`. A token with no other is ignored.
        temperature: Applies to the student alone, as do `softcap` and `num_classes`. To soften the
            teacher too, also pass it to `linear_top_k`.

    The other arguments and the result are those of `linear_cross_entropy`.

    With `"bucket"`, `1 - Q` is summed from the other classes and keeps its digits at any size, but
    rounding limits `1 - P`:

    - Store `teacher_log_probs` in float32. In bfloat16, `1 - P` is uncertain by about 1e-3, which
      changes a reverse KL considerably and the other divergences little.
    - A `P` from 1 to 1.05 counts as 1, and `p` is divided by it. A larger one is bad input.
    - A reverse KL would be infinite at `P = 1`. So for it alone, the teacher gets the excess
      `P - 1` on the other classes, or at least 6e-8 in float32.
    - If the student has banned all other classes, by -inf or by a fill such as -1e9, a `1 - P`
      within rounding error of 0 counts as 0.

    Examples:
        >>> import jaxloss
        >>> teacher = jaxloss.linear_top_k([[1.0]], [[0.0, 1.0, 2.0]], 1)
        >>> loss = jaxloss.linear_top_k_distillation_loss([[1.0]], [[0.0, 0.0, 0.0]], *teacher)
        >>> print(f"{loss:.4f}")
        0.2291
    """
    with errors_of("linear_top_k_distillation_loss"):
        checks.one_of("divergence", divergence, get_args(Divergence))
        checks.one_of("tail", tail, get_args(Tail))
        if tail == "zero" and divergence != "kl":
            raise ValueError(
                f'tail="zero" takes only divergence="kl", got {divergence!r}; '
                'pass tail="bucket" or tail="renormalize"'
            )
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
            "teacher_ids",
            teacher_ids,
            ignore_index,
            beta=_beta_for(divergence, beta),
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            weights=weights,
            reduction=reduction,
            normalizer=normalizer,
        )
        inputs = with_teacher(head, inputs, teacher_log_probs, tail)
    each, totals = run_head(TopKDistillation(divergence, tail), head, inputs, settings)
    return public(each, *totals)
