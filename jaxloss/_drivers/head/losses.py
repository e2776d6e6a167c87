"""Cross entropy on one shard of the fused head: the steps around the loop over tiles.

Each loss returns a pair for `run_head`: results for each token, and totals.
"""

from typing import Any

from jax import Array, lax

from jaxloss._drivers.head.run import Shard
from jaxloss._drivers.head.shortcut import CrossEntropy
from jaxloss._drivers.head.work import Loss, Statistics
from jaxloss._drivers.stages import finish, merge_shards, scale_of, to_rows, weigh, weighted_loss
from jaxloss._math import stats
from jaxloss._math.metrics import Metrics
from jaxloss._math.numerics import poison
from jaxloss._math.objectives import Objective, entropy
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import RowStats, Want, keep


def cross_entropy(shard: Shard) -> tuple[Array | None, tuple[Array | None, Metrics | None]]:
    options, targets = shard.options, shard.targets
    class_weights = shard.operands.extras.by_class.class_weights
    if shard.choice.schedule == "fast":
        total, (nll, correct) = _run(shard, Loss(options.vocab_axes))
        rows = to_rows(total, None if class_weights is None else _label_weight(shard), targets)
        if Want.ARGMAX in options.wants:
            nll, correct = lax.stop_gradient((nll, correct))
            rows = rows._replace(nll=nll, correct=correct, invalid=targets.invalid)
    else:
        rows = weigh(*_of_whole_rows(shard), targets, options)
    loss, metrics = reduce_rows(rows, options.reduction, options.normalizer, options.batch_axes)
    return (loss, (None, metrics)) if options.reduction == "none" else (None, (loss, metrics))


def log_probs(shard: Shard) -> tuple[tuple[Array, Array | None], None]:
    result, row = _of_whole_rows(shard)
    targets, entropies = shard.targets, None
    if Want.ENTROPY in shard.options.wants:
        scale = scale_of(shard.options, result.loss.dtype)
        bad = targets.invalid | (targets.row_mask & result.all_masked)
        entropies = keep(targets.row_mask, poison(entropy(row.sums, result, scale), bad))
    return (0 - weighted_loss(result, targets), entropies), None


def _run(shard: Shard, work: Loss | Statistics) -> tuple[Any, Any]:
    form, dtype = shard.options.form, shard.head.matmuls[0].dtype
    return shard.run(CrossEntropy(work, shard.kernel, form, dtype, shard.choice.scaled_exp))


def _of_whole_rows(shard: Shard) -> tuple[Objective, RowStats]:
    """The objective and the statistics of whole rows, merged from those of the shards."""
    sums, row = _run(shard, Statistics(()))
    row = lax.stop_gradient(row).with_sums(sums)
    row = merge_shards(row, shard.options) if shard.options.vocab_axes else row
    return finish(row, shard.targets, shard.options), row


def _label_weight(shard: Shard) -> Array:
    """The class weight of each token's label, from whichever shard holds that class."""
    number, _, class_weights = shard.operands.extras.by_class
    label, axes = shard.targets.label, shard.options.vocab_axes
    assert label is not None
    at = label - number[0, 0]
    found = keep(stats.look_up(number[0], at) == label, stats.look_up(class_weights[0], at))
    return lax.psum(found, axes) if axes else found
