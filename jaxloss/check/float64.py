"""The references, and a result's distance from one. They use NumPy, as a TPU has no float64."""

from typing import Any, TypeAlias

import jax
import numpy as np

Pair: TypeAlias = tuple[np.ndarray, np.ndarray]
"""The loss of each row and the gradient of their sum, unless a function says otherwise."""

_BLOCK = 2**20  # The entries that are compared at a time, since a weight can take gigabytes.


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> Pair:
    """This has no sum in which a 1 would absorb the rest."""
    x, rows = logits.astype(np.float64), np.arange(len(labels))
    powers = np.exp(x - x[rows, labels][:, None])
    powers[rows, labels] = 0
    others = powers.sum(1)
    powers[rows, labels] = -others
    return np.log1p(others), powers / (1 + others[:, None])


def nll_loss(log_probs: np.ndarray, labels: np.ndarray) -> Pair:
    gradient = np.where(np.arange(log_probs.shape[1]) == labels[:, None], -1.0, 0.0)
    return (gradient * log_probs.astype(np.float64)).sum(1), gradient


def cross_entropy_from_probs(probs: np.ndarray, labels: np.ndarray) -> Pair:
    losses, gradient = nll_loss(np.log(probs.astype(np.float64)), labels)
    return losses, gradient / probs.astype(np.float64)


def head(
    hidden: np.ndarray, table: np.ndarray, labels: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's loss, its gradient in `hidden`, and that of `factors @ losses` in `table`."""
    hidden = hidden.astype(np.float64)
    losses, d_logits = cross_entropy(hidden @ table.astype(np.float64).T, labels)
    return losses, d_logits @ table.astype(np.float64), d_logits.T @ (factors[:, None] * hidden)


def segment_softmax(x: Any, cotangent: Any, ids: np.ndarray, count: int) -> Pair:
    """The softmax, and `cotangent` pulled back. The scores must be small, as they get no shift."""

    def total(values: np.ndarray) -> np.ndarray:
        columns = values.reshape(len(ids), -1).T
        table = np.stack([np.bincount(ids, column, count) for column in columns], 1)
        return table[ids].reshape(values.shape)

    p = np.exp(np.asarray(x, np.float64))
    p /= total(p)
    weighted = p * np.asarray(cotangent)
    return p, weighted - p * total(weighted)


def worst_error(got: jax.Array, want: np.ndarray) -> float:
    """The relative error of the worst row, in all the shards and copies that this process holds.

    A norm of the whole array would hide one wrong token among thousands. A row counts as no smaller
    than the root mean square of the rows, because it may be 0, or small by cancellation.
    """
    if got.shape != want.shape:
        raise ValueError(f"a result has shape {got.shape}, and should have {want.shape}")
    sizes = _row_norms(want)
    sizes = np.maximum(sizes, np.sqrt(np.mean(sizes**2)))
    errors = []
    for shard in got.addressable_shards:
        found, wanted = np.atleast_1d(np.asarray(shard.data), want[shard.index])
        blocks = (np.array_split(x, 1 + found.size // _BLOCK) for x in (found, wanted))
        distances = [_row_norms(x.astype(np.float64) - y) for x, y in zip(*blocks, strict=True)]
        errors.append(np.max(np.concatenate(distances) / sizes[shard.index[:1]]))
    return float(np.max(errors))


def _row_norms(x: np.ndarray) -> np.ndarray:
    """Each entry of a vector is a row, and so is a scalar."""
    return np.sqrt(np.einsum("ij,ij->i", x, x)) if x.ndim == 2 else abs(np.atleast_1d(x))
