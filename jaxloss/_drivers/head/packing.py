"""Packs the tokens that count into chunks, so that a loop can stop after the last of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._math.stats import keep


class Packing(NamedTuple):
    """Packed rows hold the tokens that count, in their order, and then padding.

    So the first rows are the same for any size of chunk.
    """

    tokens: Array  # [chunks, size]: the token in each row, which is out of range for padding.
    rows: Array  # The row of each token, which is out of range if the token is ignored.
    used: Array  # How many rows hold a token.

    def chunk(self, index: Any, tree: Any) -> Any:
        """One chunk of arrays that have a row for each token, with zeros for the padding."""
        return _gather(self.tokens[index], tree)

    def unpack(self, tree: Any) -> Any:
        """Packed arrays with a row for each token again, and zeros for the ignored ones."""
        return _gather(self.rows, tree)


def pack(row_mask: Array, chunks: int, size: int) -> Packing:
    tokens, counts = row_mask.shape[0], row_mask[:, 0]
    position = jnp.arange(chunks * size, dtype=jnp.int32)
    rows = keep(counts, counts.cumsum(dtype=jnp.int32) - 1, chunks * size)
    held = (tokens + position).at[rows].set(position[:tokens], mode="drop")
    return Packing(held.reshape(chunks, size), rows, counts.sum(dtype=jnp.int32))


def _gather(rows: Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), tree)
