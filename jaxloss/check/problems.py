"""Draws the inputs of each kind of call on the host, with the results that float64 gives.

The seed is fixed, so that all processes draw the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.sharding import PartitionSpec as P

from jaxloss.check import float64

IGNORED_EVERY = 32
# At this spread a few classes hold much of the softmax. In a flat one the label's own term would
# outweigh any error in the rest of the gradient.
_SPREAD = 3.0
_DISTINCT_TOKENS = 256


class Shape(NamedTuple):
    tokens: int
    features: int
    classes: int


class Problem(NamedTuple):
    """Each input comes with its layout on a mesh of the axes "data" and "model"."""

    size: tuple[int, ...]  # What the table shows.
    inputs: list[tuple[np.ndarray, P]]  # All but the last get a gradient.
    cotangent: tuple[np.ndarray, P] | None  # None is for a mean.
    expected: list[np.ndarray]  # The value, and then the gradients.


class _Tokens:
    """Which tokens count, and the factor of each one's loss in what is differentiated."""

    def __init__(self, rng: np.random.Generator, count: int, mean: bool) -> None:
        self.counts = np.arange(count) % IGNORED_EVERY != 1
        drawn = rng.uniform(0.5, 1.5, count).astype(np.float32)
        self.cotangent = None if mean else (drawn, P("data"))
        self.factors = self.counts * (1 / self.counts.sum() if mean else drawn.astype(np.float64))

    def labels(self, classes: np.ndarray) -> tuple[np.ndarray, P]:
        return np.where(self.counts, classes, -100).astype(np.int32), P("data")

    def value(self, losses: np.ndarray) -> np.ndarray:
        return np.asarray(losses * self.counts if self.cotangent else losses @ self.factors)


def _on_rows(
    exact: Callable[[np.ndarray, np.ndarray], float64.Pair],
    draw: Callable[[np.random.Generator, tuple[int, int]], np.ndarray],
) -> Callable[[Shape, str, bool], Problem]:
    def problem(shape: Shape, dtype: str, mean: bool) -> Problem:
        rng, size = np.random.default_rng(0), (shape.tokens, shape.classes)
        x, labels = draw(rng, size).astype(dtype), rng.integers(shape.classes, size=shape.tokens)
        tokens, (losses, gradient) = _Tokens(rng, shape.tokens, mean), exact(x, labels)
        inputs = [(x, P("data", "model")), tokens.labels(labels)]
        expected = [tokens.value(losses), tokens.factors[:, None] * gradient]
        return Problem(size, inputs, tokens.cotangent, expected)

    return problem


def _probs(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """They are of one magnitude, or the least likely label's gradient would dwarf the others."""
    x = rng.uniform(0.1, 1, size)
    return x / x.sum(1, keepdims=True)


logits = _on_rows(float64.cross_entropy, lambda rng, size: rng.normal(0, _SPREAD, size))
probs = _on_rows(float64.cross_entropy_from_probs, _probs)
log_probs = _on_rows(float64.nll_loss, lambda rng, size: np.log(_probs(rng, size)))


def sequences(shape: Shape, dtype: str, mean: bool) -> Problem:
    """Short and empty sequences fill half of the entries, and a long one lies between them."""
    rng, size = np.random.default_rng(0), shape.tokens * shape.features
    x, cotangent = rng.normal(size=(2, size)).astype(dtype)
    cuts = np.sort(rng.integers(size // 2, size=size // 16))
    offsets = np.concatenate([[0], np.where(cuts < size // 4, cuts, cuts + size // 2), [size]])
    ids = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    expected = float64.segment_softmax(x, cotangent, ids, len(offsets) - 1)
    split = P(("data", "model"))
    inputs = [(x, split), (offsets.astype(np.int32), P())]
    return Problem((size,), inputs, (cotangent, split), list(expected))


def head(shape: Shape, dtype: str, mean: bool) -> Problem:
    """The batch repeats a few tokens in random order, each time with a cotangent of its own.

    A device does the same work as for any batch, while the host needs the logits of those few only.
    So it can check every entry of the results at a size that takes an accelerator to compute.
    """
    rng, distinct = np.random.default_rng(0), _DISTINCT_TOKENS
    hidden = rng.normal(0, _SPREAD / shape.features**0.5, (distinct, shape.features)).astype(dtype)
    table = rng.standard_normal((shape.classes, shape.features), np.float32).astype(dtype)
    labels = rng.integers(shape.classes, size=distinct)
    order, tokens = rng.permutation(shape.tokens) % distinct, _Tokens(rng, shape.tokens, mean)
    totals = np.bincount(order, tokens.factors, distinct)
    losses, d_hidden, d_table = float64.head(hidden, table, labels, totals)
    inputs = [(hidden[order], P("data")), (table, P("model")), tokens.labels(labels[order])]
    expected = [tokens.value(losses[order]), tokens.factors[:, None] * d_hidden[order], d_table]
    return Problem(shape, inputs, tokens.cotangent, expected)


def head_by_class(shape: Shape, dtype: str, mean: bool) -> Problem:
    """FSDP by class. With a short chunk, four devices or more gather these tokens in rounds."""
    problem = head(Shape(4 * shape.tokens, shape.features, 8 * shape.tokens), dtype, mean)
    return problem._replace(inputs=[(x, P(("data", "model"))) for x, _ in problem.inputs])
