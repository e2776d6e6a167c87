"""The recipes of `docs/recipes.md` give what their plain formulas give."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.helpers import close, f32
from tests.test_docs import RECIPES, defined_by

nll = optax.softmax_cross_entropy_with_integer_labels


def normal(*shape, seed=0):
    return f32(np.random.default_rng(seed).normal(size=shape))


def check(ours, plain, *arrays):
    """Compares two losses, and their gradients in all the arrays."""
    steps = (jax.jit(jax.value_and_grad(lambda x, f=f: f(*x))) for f in (ours, plain))
    with jax.default_matmul_precision("highest"):  # A GPU's default would round float32.
        jax.tree.map(close, *(step(arrays) for step in steps))


def test_mixup():
    mixup, rng = defined_by(RECIPES["Mixup"]).mixup, np.random.default_rng(0)
    labels, partner = rng.integers(10, size=16), rng.permutation(16)
    soft = optax.smooth_labels(
        f32(0.3 * np.eye(10)[labels] + 0.7 * np.eye(10)[labels[partner]]), 0.1
    )
    check(
        lambda x: mixup(x, labels, partner, 0.3),
        lambda x: optax.softmax_cross_entropy(x, soft).mean(),
        normal(16, 10),
    )


def test_long_tailed_classes():
    page, prior = defined_by(RECIPES["Long-tailed classes"]), f32([0.7, 0.2, 0.07, 0.03])
    logits, labels = normal(64, 4), np.random.default_rng(0).choice(4, size=64, p=prior)
    check(
        lambda x: page.weighted(x, labels, prior),
        lambda x: jnp.average(nll(x, labels), weights=1 / prior[labels]),
        logits,
    )
    check(
        lambda x: page.adjusted(x, labels, prior),
        lambda x: nll(jnp.log(jnp.exp(x) * prior[None]), labels).mean(),
        logits,
    )
    check(
        lambda x: page.focal(x, labels),
        lambda x: ((1 - jnp.exp(-nll(x, labels))) ** 2 * nll(x, labels)).mean(),
        logits,
    )


def test_hardest_pixels():
    page = defined_by(RECIPES["Void pixels and hard examples"])
    labels = np.random.default_rng(0).integers(5, size=(2, 8, 8))
    labels[:, :2] = 255
    check(
        lambda x: page.hardest_pixels(x, labels),
        lambda x: jnp.sort(nll(x[labels != 255], labels[labels != 255]))[-32:].mean(),
        normal(2, 8, 8, 5),
    )


def test_legal_actions():
    page = defined_by(RECIPES["Legal actions"])
    legal = np.random.default_rng(0).random((32, 6)) < 0.5
    legal[:, 0] = True
    logits, advantages = normal(32, 6), normal(32, seed=1)
    actions = jax.random.categorical(jax.random.key(0), jnp.where(legal, logits, -jnp.inf))

    def plain(logits):
        log_p = jax.nn.log_softmax(jnp.where(legal, logits, -1e9))
        entropy = -(jnp.exp(log_p) * log_p).sum(-1)
        return -(advantages * log_p[np.arange(32), actions] + 0.01 * entropy).mean()

    check(lambda x: page.policy_loss(x, actions, legal, advantages), plain, logits)


def test_ranking_leaves_out_a_query_with_no_relevant_document():
    page = defined_by(RECIPES["Ranking"])
    real = np.arange(5) < np.array([[5], [2], [3], [4]])
    relevance = f32([[2, 0, 1, 0, 0], [0, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 1, 0, 3, 0]])
    weights, (query, _) = f32([1, 2, 1, 0.5]), np.nonzero(real)

    def plain(scores):
        losses = optax.softmax_cross_entropy(jnp.where(real, scores, -1e9), relevance)
        return jnp.average(losses, weights=weights * relevance.any(-1))

    check(lambda x: page.padded(x, relevance, real, weights), plain, normal(4, 5))
    check(lambda x: page.ragged(x[real], relevance[real], query, weights), plain, normal(4, 5))


def test_two_towers():
    page = defined_by(RECIPES["Two-tower retrieval"])
    ids = np.array([7, 3, 7, 1, 9, 3, 7, 4])
    log_q = f32(np.log(np.random.default_rng(0).dirichlet(np.ones(10))))[ids]
    duplicate = (ids[:, None] == ids[None]) & ~np.eye(8, dtype=bool)

    def plain(queries, items):
        logits = queries @ items.T / 0.5 - log_q[None]
        return nll(jnp.where(duplicate, -1e9, logits), np.arange(8)).mean()

    check(lambda *x: page.two_towers(*x, ids, log_q), plain, normal(8, 4), normal(8, 4, seed=1))


def test_clip():
    def plain(images, texts, log_scale):
        logits, pairs = images @ texts.T * jnp.exp(log_scale), jnp.arange(len(images))
        return (nll(logits, pairs) + nll(logits.T, pairs)).mean() / 2

    towers = (normal(32, 16, seed=seed) for seed in (0, 1))
    units = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in towers)
    check(defined_by(RECIPES["CLIP"]).clip_loss, plain, *units, f32(np.log(1 / 0.07)))
