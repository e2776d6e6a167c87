"""The divergence between a teacher's and a student's head, without the logits of either."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss._core import checks
from jaxloss._core.block import exponent, keep
from jaxloss._core.checks import ArrayInput, Scalar, errors_of
from jaxloss._core.divergences import DIVERGENCES
from jaxloss._core.layout import AnyMesh
from jaxloss._core.mesh import Axes, AxisName, bound_size
from jaxloss._core.numerics import poison
from jaxloss._core.reduction import reduce_rows
from jaxloss._core.statistics import by_autodiff
from jaxloss._losses.head import Shard, open_tile, run_head
from jaxloss._losses.head_request import Arrays, HeadPlan, prepare_head
from jaxloss._losses.request import Plan
from jaxloss._losses.stages import make_block, merge_rows, public, to_rows, weighted
from jaxloss._schedules.tile import Tile, Work


def linear_distillation_loss(
    hidden: ArrayInput,
    weight: ArrayInput,
    teacher_hidden: ArrayInput,
    teacher_weight: ArrayInput,
    *,
    layout: str | None = None,
    chunk_size: int | None = None,
    schedule: str | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: str | None = None,
    divergence: str = "kl",
    temperature: Scalar | None = None,
    mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    reduction: str = "mean",
    normalizer: Scalar | None = None,
) -> Array:
    """A divergence between `p`, the teacher's softmax, and `q`, the student's, for each token.

        "kl"          sum(p * log(p / q))
        "reverse_kl"  sum(q * log(q / p))
        "js"          (kl(p, m) + kl(q, m)) / 2,  with m = (p + q) / 2

    Args:
        hidden: The student's, `[..., H]`.
        weight: The student's, `[H, V]` or `[V, H]`.
        teacher_hidden: The same tokens, with any number of features. It gets no gradient.
        teacher_weight: The same classes. It gets no gradient. With `num_classes`, it may be
            padded to another width than `weight`.
        layout: That of both weights. None infers each one's.
        divergence: One of the three above.
        temperature: Divides the logits of both. No factor of its square is applied.

    The other arguments and the result are those of `linear_cross_entropy`. There is no kernel.

    Examples:
        >>> import jaxloss
        >>> loss = jaxloss.linear_distillation_loss([[1.0]], [[0.0, 0.0]], [[1.0]], [[0.0, 99.0]])
        >>> print(f"{loss:.4f}")
        0.6931
    """
    arguments = dict(locals())
    pairs = {
        p: (arguments.pop(f"{p}hidden"), arguments.pop(f"{p}weight")) for p in ("", "teacher_")
    }
    with errors_of("linear_distillation_loss"):
        checks.one_of("divergence", arguments.pop("divergence"), tuple(DIVERGENCES))
        arrays, inputs, plan, head = prepare_head(pairs, None, **arguments)
        _check_teacher(arrays, plan, head, num_classes)
    return public(*run_head(_OnShard(divergence), arrays, inputs, plan, head))


def _check_teacher(arrays: Arrays, plan: Plan, head: HeadPlan, num_classes: int | None) -> None:
    student, teacher = arrays.hidden
    if student.shape[:-1] != teacher.shape[:-1]:
        raise ValueError(
            f"teacher_hidden {teacher.shape} and hidden {student.shape} must hold the same "
            "tokens: only their last dimensions may differ"
        )
    ours, theirs = (
        w.shape[how.class_axis] for w, how in zip(arrays.weight, head.products, strict=True)
    )
    padded_apart = num_classes is not None and bound_size(plan.vocab_axes) == 1
    if theirs != ours and not (padded_apart and theirs >= plan.classes):
        raise ValueError(
            f"teacher_weight has {theirs} classes and weight has {ours}; if they differ only in "
            "padding, pass the real count as num_classes (outside a shard_map)"
        )


@dataclasses.dataclass(frozen=True)
class _Divergence(Work):
    name: str
    plan: Plan

    @property
    def axes(self) -> Axes:
        return self.plan.vocab_axes

    def __call__(self, tile: Tile) -> tuple[Array, None]:
        _, targets, columns, scalars = open_tile(tile)
        axes = self.axes

        def log_softmax(logits: Array) -> Array:
            block = make_block(logits, targets._replace(label=None), columns, scalars, self.plan)
            _, frame, sums = by_autodiff(block)
            if axes:
                frame, sums = merge_rows(frame, sums, columns.first, scalars, self.plan)
            assert sums.rest is not None
            power = exponent(keep(tile.real, logits - frame.shift), block.scale)
            return power - jnp.log(keep(targets.kept, sums.rest, 1))

        student, teacher = tile.logits
        terms = DIVERGENCES[self.name](
            log_softmax(teacher.astype(student.dtype)), log_softmax(student)
        )
        total = keep(tile.real, terms).sum(1, keepdims=True)
        total = lax.psum(total, axes) if axes else total
        return weighted(poison(total, targets.invalid), targets), None


@dataclasses.dataclass(frozen=True)
class _OnShard:
    divergence: str

    def __call__(self, shard: Shard) -> tuple[Any, Any]:
        plan, targets = shard.plan, shard.targets
        loss, _ = shard.run(_Divergence(self.divergence, plan), whole_rows=True)
        rows = to_rows(loss, None, targets)
        loss, _ = reduce_rows(rows, plan.reduction, shard.scalars.normalizer, plan.batch_axes)
        return (loss, None) if plan.reduction == "none" else (None, loss)
