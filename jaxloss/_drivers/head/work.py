"""The definition of cross entropy on one tile of the fused head."""

import dataclasses
from typing import Any

from jax import Array

from jaxloss._drivers.head.run import open_tile
from jaxloss._drivers.head.tile import Tile, Work
from jaxloss._drivers.rule import by_autodiff, summarise_tile
from jaxloss._drivers.stages import finish, make_block, merge_shards, scale_of, weigh
from jaxloss._math.merge import Stack, counted_from, merge
from jaxloss._math.stats import Block, RowStats, Sums
from jaxloss._sharding.axes import vary_alike


@dataclasses.dataclass(frozen=True)
class Statistics(Work):
    """The sums of a tile, with all its statistics as aux, for every schedule but "fast".

    The rest of the loss is computed outside the loop, so the sums can get any cotangent.
    """

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Sums, RowStats]:
        block = block_of(tile, *logits)
        if tile.extras.shared.implementation == "autodiff":
            return self.from_stats(tile, by_autodiff(block)[1])
        known = tile.aux and tile.aux._replace(target=block.label)
        return self.from_stats(tile, summarise_tile(block, known))

    def from_stats(self, tile: Tile, row: RowStats) -> tuple[Sums, RowStats]:
        return row.sums, counted_from(open_tile(tile)[1].first, row._replace(target=None))

    def join(self, outputs: Any, aux: Any, shared: Any) -> tuple[Any, Any]:
        if len(aux.shift) == 1:
            return super().join(outputs, aux, shared)
        row = merge(Stack(), [aux], scale_of(shared, aux.shift.dtype), shared.form.steep)
        sums = row.sums._replace(has_target=outputs.has_target.sum(0))
        return sums, row.with_sums(sums)


@dataclasses.dataclass(frozen=True)
class Loss(Work):
    """The weighted loss of whole rows, with the metrics' terms as aux, for the "fast" schedule."""

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Array, Any]:
        return self.from_stats(tile, summarise_tile(block_of(tile, *logits)))

    def from_stats(self, tile: Tile, row: RowStats) -> tuple[Array, Any]:
        targets, columns, options = open_tile(tile)
        if self.axes:
            row = merge_shards(counted_from(columns.first, row), options)
        rows = weigh(finish(row, targets, options), row, targets, options)
        return rows.loss, (rows.nll, rows.correct)


def block_of(tile: Tile, logits: Array | None = None) -> Block:
    """The tile's block, with the bias. Without `logits`, its values are the `Product`."""
    bias = tile.extras.by_class.bias
    values: Any = dataclasses.replace(tile.products[0], bias=bias)
    if logits is not None:
        values = logits if bias is None else logits + bias
    return vary_alike(make_block(values, *open_tile(tile)))
