"""Cross entropy on one shard of the fused head: the steps around the loop over tiles.

Each loss returns a pair for `run_head`: results for each token, and totals.
"""

from jax import Array, lax

from jaxloss._drivers.head.run import Shard
from jaxloss._drivers.head.work import Loss, Statistics, with_kernel
from jaxloss._drivers.stages import finish, merge_rows, scale_of, to_rows, weigh
from jaxloss._math import stats
from jaxloss._math.metrics import Metrics
from jaxloss._math.numerics import poison
from jaxloss._math.objectives import Objective, entropy
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import Frame, Sums, Want, keep


def cross_entropy(shard: Shard) -> tuple[Array | None, tuple[Array | None, Metrics | None]]:
    plan, targets = shard.plan, shard.targets
    class_weights = shard.operands.extras.by_class.class_weights
    if shard.choice.schedule == "fast":
        work = with_kernel(Loss(plan, shard.choice.scaled_exp), shard.kernel)
        total, (nll, correct) = shard.run(work, whole_rows=True)
        rows = to_rows(total, None if class_weights is None else _label_weight(shard), targets)
        if Want.ARGMAX in plan.wants:
            nll, correct = lax.stop_gradient((nll, correct))
            rows = rows._replace(nll=nll, correct=correct, invalid=targets.invalid)
    else:
        frame, _, row = _recomputed(shard)
        rows = weigh(row, frame, targets, class_weights is not None)
    loss, metrics = reduce_rows(rows, plan.reduction, shard.scalars.normalizer, plan.batch_axes)
    return (loss, (None, metrics)) if plan.reduction == "none" else (None, (loss, metrics))


def log_probs(shard: Shard) -> tuple[tuple[Array, Array | None], None]:
    frame, sums, row = _recomputed(shard)
    targets, entropies = shard.targets, None
    if Want.ENTROPY in shard.plan.wants:
        scale = scale_of(shard.scalars, shard.plan, row.loss.dtype)
        bad = targets.invalid | (targets.row_mask & row.all_masked)
        entropies = keep(targets.row_mask, poison(entropy(sums, row, scale), bad))
    return (0 - weigh(row, frame, targets, by_class=False).loss, entropies), None


def _recomputed(shard: Shard) -> tuple[Frame, Sums, Objective]:
    """The statistics and objective of whole rows, merged from those of strips and shards."""
    plan, scalars = shard.plan, shard.scalars
    sums, frame = shard.run(with_kernel(Statistics(plan), shard.kernel), whole_rows=False)
    frame, sums = merge_rows(lax.stop_gradient(frame), sums, 0, scalars, plan, stacked=True)
    return frame, sums, finish(frame, sums, shard.targets, scalars, plan)


def _label_weight(shard: Shard) -> Array:
    """The class weight of each token's label, from whichever shard holds that class."""
    number, _, class_weights = shard.operands.extras.by_class
    label, axes = shard.targets.label, shard.plan.vocab_axes
    assert label is not None
    at = label - number[0, 0]
    found = keep(stats.look_up(number[0], at) == label, stats.look_up(class_weights[0], at))
    return lax.psum(found, axes) if axes else found
