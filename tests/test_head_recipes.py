"""The recipes of `docs/head_recipes.md` give what their formulas on whole logits give."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import cpu_mesh, f32, head_problem, near
from tests.test_docs import EXAMPLES

pytestmark = pytest.mark.slow

recipes = types.ModuleType("recipes")
exec(EXAMPLES["head_recipes"], vars(recipes))

V, rng = 40, np.random.default_rng(0)
H, TABLE, LOG_Q, LABELS = head_problem((4, 6), 8, V)
W, TOKENS, KEPT = TABLE.T, abs(LABELS) % V, LABELS >= 0
TEACHER_H, TEACHER_TABLE = head_problem((4, 6), 5, V, seed=1)[:2]
TEACHER = TEACHER_H @ TEACHER_TABLE.T
ADVANTAGES = f32([1, -1, 0.5, 0])
nll = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def check(recipe, formula, *arguments, head=(H, W)):
    """`formula` takes the logits. Either may return metrics after the loss."""

    def step(function):
        def with_aux(*head):
            loss, *metrics = jax.tree.leaves(function(*head))
            return loss.sum(), metrics

        return jax.jit(jax.value_and_grad(with_aux, (0, 1), has_aux=True))(*head)

    got = step(lambda h, w: recipe(h, w, *map(jnp.asarray, arguments)))
    jax.tree.map(functools.partial(near, bound=1e-4), got, step(lambda h, w: formula(h @ w)))


def test_hard_and_soft_distillation():
    def formula(z):
        kl = optax.losses.kl_divergence(jax.nn.log_softmax(z / 2), jax.nn.softmax(TEACHER / 2))
        hard, agrees = nll(z, TOKENS), z.argmax(-1) == TEACHER.argmax(-1)
        return [x.mean(where=KEPT) for x in (hard / 2 + 2 * kl, agrees, hard, kl)]

    check(recipes.from_a_head, formula, LABELS, TEACHER_H, TEACHER_TABLE.T)
    check(lambda *xs: recipes.from_stored_logits(*xs)[0], lambda z: formula(z)[0], LABELS, TEACHER)


def test_reverse_kl_on_the_students_top_classes():
    def formula(z):
        ids = jax.lax.top_k(z, 8)[1]
        q, p = (jnp.take_along_axis(jax.nn.softmax(x), ids, -1) for x in (z, TEACHER))
        q, p = (jnp.append(x, 1 - x.sum(-1, keepdims=True), -1) for x in (q, p))
        return (q * jnp.log(q / p)).sum(-1).mean()

    check(recipes.on_policy, formula, TEACHER_H, TEACHER_TABLE.T)


def test_gspo_and_grpo():
    old, advantage = -nll(0.9 * H @ W, TOKENS), ADVANTAGES[:, None]

    def gspo(z):
        ratio = jnp.exp(-nll(z, TOKENS) - old).prod(1, where=KEPT) ** (1 / KEPT.sum(1))
        return jnp.maximum(-ratio * ADVANTAGES, -ratio.clip(0.9997, 1.0004) * ADVANTAGES).mean()

    def grpo(z):
        ratio, p = jnp.exp(-nll(z, TOKENS) - old), jax.nn.softmax(z)
        loss = jnp.maximum(-ratio * advantage, -ratio.clip(0.8, 1.2) * advantage)
        clipped = jnp.where(advantage < 0, ratio < 0.8, ratio > 1.2)
        return [x.mean(where=KEPT) for x in (loss, clipped, -(p * jnp.log(p)).sum(-1))]

    assert 0 < grpo(H @ W)[1] < 1
    check(recipes.gspo, gspo, TOKENS, KEPT, old, ADVANTAGES)
    check(recipes.grpo, grpo, TOKENS, KEPT, old, ADVANTAGES)


def test_sampling_and_its_replay():
    p = np.asarray(jax.nn.softmax(H @ W / 0.7))
    larger = p[..., None, :] > p[..., None]
    nucleus = ((larger * p[..., None, :]).sum(-1) < 0.9) & (larger.sum(-1) < 8)
    sample = jax.vmap(lambda key: recipes.sample(key, H, W, temperature=0.7))
    tokens, ids = jax.jit(sample)(jax.random.split(jax.random.key(0), 2000))
    np.testing.assert_array_equal(jax.nn.one_hot(ids[0], V).sum(-2), nucleus)
    wanted = p * nucleus / (p * nucleus).sum(-1, keepdims=True)
    near(jax.nn.one_hot(tokens, V).mean(0), wanted, 0.05)
    np.testing.assert_array_equal(recipes.greedy(H, W), p.argmax(-1))
    replayed = functools.partial(recipes.replayed_log_probs, temperature=0.7)
    check(
        replayed,
        lambda z: -nll(jnp.where(nucleus, z / 0.7, -jnp.inf), tokens[0]),
        tokens[0],
        ids[0],
    )


def test_matching_a_sampler():
    h, w = (jnp.asarray(x, jnp.bfloat16) for x in (4 * H, W))
    sampler = -nll((h @ w).astype(jnp.float32), TOKENS)
    near(recipes.as_the_sampler(h, w, TOKENS), sampler, 1e-6)
    assert abs(recipes.jaxloss.linear_log_probs(h, w, TOKENS) - sampler).max() > 0.01


def test_retrieval():
    items, own = np.arange(24) % 17, np.arange(24)
    duplicate = (items[:, None] == items[None]) & ~np.eye(24, dtype=bool)

    def formula(z):
        return nll(jnp.where(duplicate, -jnp.inf, z - LOG_Q[None, :24]), own).mean()

    check(recipes.retrieval, formula, items, LOG_Q[:24], head=(H.reshape(24, 8), W[:, :24]))


def test_sampled_softmax():
    negatives = rng.permutation(V)[:9]

    def formula(z):
        z -= LOG_Q[None, None]
        own = jnp.take_along_axis(z, TOKENS[..., None], -1)
        return nll(jnp.concatenate([own, z[..., negatives]], -1), 0 * TOKENS).mean()

    check(recipes.sampled_softmax, formula, TOKENS, negatives, LOG_Q)


def test_arcface_with_split_classes():
    def formula(z):
        moved = jnp.where(jax.nn.one_hot(TOKENS, V) > 0, jnp.cos(jnp.arccos(z) + 0.5), z)
        return nll(30 * moved, TOKENS).mean()

    head = H / np.linalg.norm(H, axis=-1, keepdims=True), W / np.linalg.norm(W, axis=0)
    split = functools.partial(recipes.arcface, mesh=cpu_mesh(), vocab_axis_name="model")
    check(split, formula, TOKENS, head=head)


def test_diffusion():
    t = f32([0.2, 0.9, 0.5, 0.6])
    masked = rng.random(TOKENS.shape) < t[:, None]
    check(
        recipes.diffusion,
        lambda z: (nll(z, TOKENS) * masked / t[:, None]).mean(),
        TOKENS,
        masked,
        t,
    )


def test_codebooks():
    labels, weights = np.stack([TOKENS, TOKENS[::-1]]), np.stack([W, -W])[:, None]
    check(
        lambda h, w, y: recipes.codebooks(h, w[:, 0], y),
        lambda z: nll(z, labels).mean(),
        labels,
        head=(H, weights),
    )


def test_t5x():
    soft = np.where(np.eye(V)[TOKENS], 0.9, 0.1 / (V - 1))
    check(
        recipes.as_t5x,
        lambda z: optax.losses.kl_divergence(jax.nn.log_softmax(z), soft).mean(),
        TOKENS,
    )
