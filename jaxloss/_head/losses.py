"""Cross entropy and the labels' log-probabilities, on one device's `Shard` of the fused head."""

import jax
from jax import Array, lax

from jaxloss._head.call import Shard
from jaxloss._head.statistics import Statistics
from jaxloss._math import stages, stats
from jaxloss._math.metrics import Metrics
from jaxloss._math.objectives import Objective
from jaxloss._math.stats import RowStats, Sums, Want, keep
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Arrays


def cross_entropy(shard: Shard) -> tuple[Arrays, tuple[Array | None, Metrics | None]]:
    """Any loss for each token and a formula's log-probabilities; then any total and metrics."""
    rows = shard.tile.rows
    loss, aux = shard.losses(Statistics(shard.backend), _conclude)
    nll, correct, log_p = lax.stop_gradient(aux)
    losses = stages.with_shares(loss, _label_weight(shard.tile), rows)
    if Want.ARGMAX in shard.tile.options.wants:
        losses = losses._replace(nll=nll, correct=correct, invalid=rows.invalid)
    each, totals = shard.reduced(losses)
    return (each, None if log_p is None else log_p[:, 0]), totals


def log_probs(shard: Shard) -> tuple[tuple[Array, Array | None], None]:
    """With the entropy, if that is wanted."""
    rows, options = shard.tile.rows, shard.tile.row_options
    result, row = _objective(shard.tile, *shard.read(Statistics(shard.backend))[:2])
    entropy = stages.row_entropy(result, row, rows, options) if options.form.wants_entropy else None
    return jax.tree.map(lambda x: x[:, 0], (stages.log_prob(result, rows), entropy)), None


def _conclude(tile: Tile, sums: Sums, fixed: RowStats) -> tuple[Array, Arrays]:
    """The aux holds the terms of the metrics, and for a formula the log-probabilities."""
    result, row = _objective(tile, sums, fixed)
    losses = stages.weigh(result, row, tile.rows, tile.options)
    log_p = tile.options.formula and stages.log_prob(result, tile.rows)
    return losses.loss, (losses.nll, losses.correct, log_p)


def _objective(tile: Tile, sums: Sums, fixed: RowStats) -> tuple[Objective, RowStats]:
    row = stages.merge_shards(lax.stop_gradient(fixed).with_sums(sums), tile.row_options)
    return stages.finish(row, tile.rows, tile.row_options), row


def _label_weight(tile: Tile) -> Array | None:
    """The class weight of each token's label, from whichever shard holds that class."""
    (first, _, class_weights), axes = tile.columns, tile.options.vocab_axes
    if class_weights is None:
        return None
    assert tile.rows.label is not None
    at = tile.rows.label - first
    found = keep((at >= 0) & (at < tile.head.classes), stats.look_up(class_weights[0], at))
    return lax.psum(found, axes) if axes else found
