"""Contests on the calls of classifiers, segmentation, policies, ranking and graphs.

Each has the loss and its gradient by jaxloss, and by the code that a user would write without it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxloss
from bench.dense import Shape, inputs
from bench.harness import FLOOR, Contest, jax_runner, untuned
from bench.ragged import plain_softmax

SUITE, PLAIN = "classifiers", "plain JAX"
_SMOOTHING, _SOFTCAP, _VOID, _BONUS = 0.1, 30.0, 255, 0.01

Loss = Callable[..., Array]


def _contest(ours: Loss, plain: Loss, x: Array, *others: Any) -> Contest:
    expected = untuned(jax.value_and_grad(plain))(x, *others)
    entrants: Any = {FLOOR: (partial(jax_runner, lambda x: x + 1, x), None)}
    for name, loss in (("jaxloss", ours), (PLAIN, plain)):
        entrants[name] = partial(jax_runner, jax.value_and_grad(loss), x, *others), expected
    return Contest(x.nbytes, 1e-4 if x.dtype == jnp.float32 else 1e-2, entrants)


def _nll(x: Array, labels: Array, axis: int = 1) -> Array:
    """The faster of the usual forms, and that of optax: it does not store `log_softmax`."""
    x = x.astype(jnp.float32)
    at_label = jnp.take_along_axis(x, jnp.expand_dims(labels, axis), axis).squeeze(axis)
    return jax.nn.logsumexp(x, axis) - at_label


def mean(shape: Shape, dtype: str) -> Contest:
    return _contest(
        partial(jaxloss.cross_entropy, axis=1),
        lambda x, labels: _nll(x, labels).mean(),
        *inputs(shape, dtype),
    )


def smoothing(shape: Shape, dtype: str, soft: bool) -> Contest:
    def plain(x: Array, labels: Array) -> Array:
        labels = labels if soft else jax.nn.one_hot(labels, shape[1], axis=1)
        labels = (1 - _SMOOTHING) * labels + _SMOOTHING / shape[1]
        return -(labels * jax.nn.log_softmax(x.astype(jnp.float32), 1)).sum(1).mean()

    ours = partial(jaxloss.cross_entropy, axis=1, label_smoothing=_SMOOTHING)
    return _contest(ours, plain, *inputs(shape, dtype, soft=soft))


def softcap(shape: Shape, dtype: str) -> Contest:
    def plain(x: Array, labels: Array) -> Array:
        return _nll(_SOFTCAP * jnp.tanh(x.astype(jnp.float32) / _SOFTCAP), labels).mean()

    ours = partial(jaxloss.cross_entropy, axis=1, softcap=_SOFTCAP)
    return _contest(ours, plain, *inputs(shape, dtype))


def segmentation(shape: Shape, dtype: str, last: bool) -> Contest:
    """A tenth of the pixels are void, and the classes have weights and lie `last` or on axis 1."""
    x, labels = inputs(shape, dtype)
    labels = jnp.where(jax.random.bernoulli(jax.random.key(1), 0.1, labels.shape), _VOID, labels)
    x, axis = (jnp.moveaxis(x, 1, -1), -1) if last else (x, 1)

    def ours(x: Array, labels: Array, weights: Array) -> Array:
        options: Any = {"axis": axis, "ignore_index": _VOID, "class_weights": weights}
        return jaxloss.cross_entropy(x, labels, **options)

    def plain(x: Array, labels: Array, weights: Array) -> Array:
        known = jnp.where(labels == _VOID, 0, labels)
        weights = jnp.where(labels == _VOID, 0, weights[known])
        return (weights * _nll(x, known, axis)).sum() / weights.sum()

    return _contest(ours, plain, x, labels, jnp.linspace(0.5, 2, shape[1]))


def class_mask(shape: Shape, dtype: str) -> Contest:
    """Each row has its label and a random half of the other classes."""
    x, labels = inputs(shape, dtype)

    @untuned
    def draw(labels: Array) -> Array:
        half = jax.random.bits(jax.random.key(1), shape, jnp.uint8) < 128
        return half | jax.nn.one_hot(labels, shape[1], axis=1, dtype=bool)

    return _contest(
        lambda x, labels, legal: jaxloss.cross_entropy(x, labels, axis=1, class_mask=legal),
        lambda x, labels, legal: _nll(jnp.where(legal, x, -jnp.inf), labels).mean(),
        x,
        labels,
        draw(labels),
    )


def policy(shape: Shape, dtype: str) -> Contest:
    """A policy gradient with an entropy bonus."""
    x, actions = inputs(shape, dtype)

    def ours(x: Array, actions: Array, advantages: Array) -> Array:
        log_p, entropy = jaxloss.log_probs(x, actions, axis=1, return_entropy=True)
        return -(advantages * log_p + _BONUS * entropy).mean()

    def plain(x: Array, actions: Array, advantages: Array) -> Array:
        every = jax.nn.log_softmax(x.astype(jnp.float32), 1)
        log_p = jnp.take_along_axis(every, actions[:, None], 1)[:, 0]
        return -(advantages * log_p - _BONUS * (jnp.exp(every) * every).sum(1)).mean()

    advantages = jax.random.uniform(jax.random.key(1), actions.shape, minval=-0.5)
    return _contest(ours, plain, x, actions, advantages)


def focal(shape: Shape, dtype: str) -> Contest:
    def plain(x: Array, labels: Array) -> Array:
        nll = _nll(x, labels)
        return ((1 - jnp.exp(-nll)) ** 2 * nll).mean()

    return _contest(partial(jaxloss.focal_loss, axis=1), plain, *inputs(shape, dtype))


def ranking(lists: int) -> Contest:
    """Lists of 5 to 120 entries, of which one is relevant."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 121, lists)
    ids = np.arange(lists).repeat(lengths)
    labels = np.zeros(len(ids), np.float32)
    labels[lengths.cumsum() - 1 - rng.integers(lengths)] = 1

    def plain(x: Array, labels: Array, ids: Array) -> Array:
        x -= jax.ops.segment_max(jax.lax.stop_gradient(x), ids, lists)[ids]
        log_p = x - jnp.log(jax.ops.segment_sum(jnp.exp(x), ids, lists))[ids]
        return -jax.ops.segment_sum(labels * log_p, ids, lists).mean()

    arrays = map(jnp.asarray, (np.float32(rng.normal(size=len(ids))), labels, ids))
    ours = partial(jaxloss.segment_cross_entropy, num_segments=lists)
    return _contest(ours, plain, *arrays)


def attention(edges: int, nodes: int) -> Contest:
    """The softmax of 8 heads over each node's unsorted edges, and a weighted sum of the result."""
    x, values = jax.random.normal(jax.random.key(0), (2, edges, 8))
    ids = jax.random.randint(jax.random.key(1), (edges,), 0, nodes)

    def loss(softmax: Callable[..., Array], x: Array, values: Array, ids: Array) -> Array:
        return (softmax(x, ids, nodes) * values**2).mean()

    ours, plain = partial(loss, jaxloss.segment_softmax), partial(loss, plain_softmax)
    return _contest(ours, plain, x, values, ids)
