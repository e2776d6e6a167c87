"""The order in which a pass takes the tokens, so that its loops can stop after those that count.

Tokens with a weight of 0 come after the others. They have a loss but no gradient, so the gradients'
matmuls can stop before them, and they are the first that "stored" has no room for.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.planner import Plan
from jaxloss._jax.mapped import largest_over_examples
from jaxloss._math.rows import Rows
from jaxloss._math.selection import inverted, numbered, positions, put_rows, take_rows
from jaxloss._math.stats import keep
from jaxloss._sharding.axes import Arrays, vary_alike

_FEW = 256  # No back end saves time by skipping some of so few rows in a single chunk.


class Part(NamedTuple):
    """Neighbouring rows, in chunks of one size."""

    tokens: Array  # [chunks, size]
    used: Array  # How many of them hold a token.


class Packing(NamedTuple):
    """Packed rows hold tokens, and then padding."""

    tokens: Array  # The token in each row, which is out of range for padding.
    rows: Array  # The row of each token, which is out of range if the pass leaves it out.
    used: Array  # How many rows hold a token.
    shapes: Sequence[tuple[Any, int]]  # The number of chunks in each part, and their size.

    def parts(self) -> list[Part]:
        if len(self.shapes) == 1:
            return [Part(self.tokens.reshape(self.shapes[0]), self.used)]
        return [
            Part(self.tokens[start:stop].reshape(shape), (self.used - start).clip(0, stop - start))
            for shape, (start, stop) in zip(self.shapes, self._spans(), strict=True)
        ]

    def unpack(self, tree: Arrays) -> Arrays:
        """Packed arrays with a row for each token again, and zeros for those left out."""
        return take_rows(self.rows, tree)

    def live_first(self, live: Array, saved: Sequence[Arrays]) -> tuple["Packing", Any]:
        """Empties as many chunks as it can, and returns each part's `saved` rows to match.

        The `live` tokens of those chunks take the rows of others in earlier chunks, which are left
        out from then on. No row is both read and written, so they move in place, in batches.
        """
        capacity, tokens = len(self.tokens), len(self.rows)
        alive, row = take_rows(self.tokens, live[:, 0]), jnp.arange(capacity, dtype=jnp.int32)
        count, limit = jnp.maximum(alive.sum(dtype=jnp.int32), 1), jnp.zeros((), jnp.int32)
        for (start, stop), (_, size) in zip(self._spans(), self.shapes, strict=True):
            limit += (-((start - count) // size) * size).clip(0, stop - start)  # In whole chunks.
        batch = max(min(size for _, size in self.shapes) // 4, 1)
        sources, count = positions(alive & (row >= limit), batch)
        targets = positions(~alive, batch)[0]
        targets = keep(sources < capacity, targets, sources)

        def move(index: Array, saved: Sequence[Arrays]) -> Any:
            starts = [start for start, _ in self._spans()]
            found = [take_rows(sources[index] - at, x) for at, x in zip(starts, saved, strict=True)]
            rows = found[0]
            for at, x in zip(starts[1:], found[1:], strict=True):
                rows = jax.tree.map(functools.partial(keep, sources[index, :, None] >= at), x, rows)
            return [
                put_rows(targets[index] - at, x, rows) for at, x in zip(starts, saved, strict=True)
            ]

        steps = largest_over_examples(-(-count // batch))
        saved = lax.fori_loop(jnp.zeros_like(steps), steps, move, vary_alike(list(saved), live))
        held = put_rows(targets.ravel(), self.tokens, take_rows(sources.ravel(), self.tokens))
        held = keep(row < limit, held, tokens + row)
        used = jnp.minimum(self.used, limit)
        return Packing(held, inverted(held, tokens), used, self.shapes), saved

    def _spans(self) -> list[tuple[int, int]]:
        ends = itertools.accumulate((n * size for n, size in self.shapes), initial=0)
        return list(itertools.pairwise(ends))


def pack(rows: Rows, plan: Plan, shapes: Sequence[tuple[Any, int]], *, only_live: bool) -> Packing:
    """Packs the plan's tokens into chunks of these `shapes`.

    A token's rank depends on neither, so passes with different chunks agree on which are theirs.
    """
    tokens, capacity = rows.row_mask.shape[0], sum(n * size for n, size in shapes)
    counts = rows.row_mask[:, 0]
    if plan.parts == (tokens,) == (plan.chunk,) and tokens <= _FEW:
        position = jnp.arange(capacity, dtype=jnp.int32)
        held = keep(counts, position, tokens + position)
        return Packing(held, held, counts.sum(dtype=jnp.int32), shapes)
    rank = _ranks(rows) - plan.first
    if only_live and rows.live is not None:
        counts &= rows.live[:, 0] & (rank >= 0)
        rank = numbered(counts)
    counts &= (rank >= 0) & (rank < sum(plan.parts))  # The chunks may have room for more.
    rank = keep(counts, rank, capacity)
    return Packing(inverted(rank, capacity), rank, counts.sum(dtype=jnp.int32), shapes)


def in_chunks_of_no_weight(rows: Rows, chunk: int) -> Array:
    """Marks the tokens that are packed into a chunk in which every weight is 0."""
    assert rows.weights is not None
    weighted = (rows.row_mask & (rows.weights != 0)).sum(dtype=jnp.int32)
    return rows.row_mask & (_ranks(rows)[:, None] >= -(-weighted // chunk) * chunk)


def _ranks(rows: Rows) -> Array:
    """The place of each token that counts in the order of packing."""
    # With no labels and no mask it is a constant, and XLA would spend seconds on folding the sums.
    counts = lax.optimization_barrier(rows.row_mask[:, 0])
    if rows.weights is None:
        return numbered(counts)
    early = counts & (rows.weights[:, 0] != 0)
    return keep(early, numbered(early), early.sum(dtype=jnp.int32) + numbered(counts & ~early))
