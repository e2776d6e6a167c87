"""Cross entropy and each token's statistics, on one device's `Shard` of the fused head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._head.call import Shard
from jaxloss._head.statistics import Statistics
from jaxloss._math import stages, stats
from jaxloss._math.metrics import Metrics
from jaxloss._math.objectives import Objective
from jaxloss._math.stats import RowStats, Sums, Want, keep
from jaxloss._math.tile import Tile
from jaxloss._math.token_stats import TokenStats, checked_ids
from jaxloss._sharding.axes import Arrays


def cross_entropy(shard: Shard) -> tuple[Arrays, tuple[Array | None, Metrics | None]]:
    """Any loss for each token and what a formula was given; then any total and metrics."""
    rows = shard.tile.rows
    loss, aux = shard.losses(Statistics(shard.backend), _conclude)
    nll, correct, given = lax.stop_gradient(aux)
    losses = stages.with_shares(loss, _label_weight(shard.tile), rows)
    if Want.ARGMAX in shard.tile.options.wants:
        losses = losses._replace(nll=nll, correct=correct, invalid=rows.invalid)
    each, totals = shard.reduced(losses)
    return (each, jax.tree.map(lambda x: x[:, 0], given)), totals


def log_probs(shard: Shard) -> tuple[tuple[Array, Array | None], None]:
    """With the entropy, if that is wanted."""
    (log_p, _, entropy, _), _ = token_stats(shard)
    return (log_p, entropy), None


def token_stats(shard: Shard) -> tuple[TokenStats, None]:
    tile, rows = shard.tile, shard.tile.rows
    result, row = _objective(tile, *shard.read(Statistics(shard.backend))[:2])
    (log_p, entropy), total = (
        _log_prob_and_entropy(tile, result, row),
        stages.logsumexp(result, rows),
    )
    argmax = row.argmax and checked_ids(row.argmax.column, rows.row_mask, jnp.isnan(total))
    return jax.tree.map(lambda x: x[:, 0], TokenStats(log_p, total, entropy, argmax)), None


def _log_prob_and_entropy(tile: Tile, result: Objective, row: RowStats) -> tuple[Array, Any]:
    rows, options = tile.rows, tile.row_options
    entropy = stages.row_entropy(result, row, rows, options) if options.form.wants_entropy else None
    return stages.log_prob(result, rows), entropy


def _conclude(tile: Tile, sums: Sums, fixed: RowStats) -> tuple[Array, Arrays]:
    """The aux holds the terms of the metrics, and what any formula was given."""
    result, row = _objective(tile, sums, fixed)
    losses = stages.weigh(result, row, tile.rows, tile.options)
    given = tile.options.formula and _log_prob_and_entropy(tile, result, row)
    return losses.loss, (losses.nll, losses.correct, given)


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
