"""The recipes of `docs/post_training.md` and `docs/head_recipes.md` give what their formulas do."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloss
from tests.helpers import cpu_mesh, f32, head_problem, near
from tests.test_docs import EXAMPLES, defined_by

pytestmark = pytest.mark.slow

tuning, recipes = (defined_by(EXAMPLES[page]) for page in ("post_training", "head_recipes"))

V, rng = 40, np.random.default_rng(0)
H, TABLE, LOG_Q, LABELS = head_problem((4, 6), 8, V)
W, TOKENS, KEPT = TABLE.T, abs(LABELS) % V, LABELS >= 0
TEACHER_H, TEACHER_TABLE = head_problem((4, 6), 5, V, seed=1)[:2]
TEACHER = TEACHER_H @ TEACHER_TABLE.T
ADVANTAGES = f32([1, -1, 0.5, 0])
COMPLETION = np.arange(6) < np.array([[6], [2], [4], [3]])  # Unequal, so that the averages differ.
nll = optax.softmax_cross_entropy_with_integer_labels
OLD, REFERENCE = (-nll(scale * H @ W, TOKENS) for scale in (0.6, 0.5))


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

    def from_stored_logits(h, w, *arguments):
        options = {"mask": KEPT, "has_aux": True}
        return jaxloss.linear_row_loss(tuning.hard_and_soft, h, w, *arguments, **options)[0]

    check(tuning.from_a_head, formula, LABELS, TEACHER_H, TEACHER_TABLE.T)
    check(from_stored_logits, lambda z: formula(z)[0], LABELS, TEACHER)


@pytest.mark.every_jax
def test_a_stored_teacher():
    teacher = TEACHER_H, TEACHER_TABLE.T
    file = io.BytesIO()
    np.savez(file, *tuning.store_teacher(*teacher, KEPT))
    file.seek(0)
    stored = list(np.load(file).values())

    def over_nine_outcomes(z):
        ids = jax.lax.top_k(TEACHER, 8)[1]
        q, p = (jnp.take_along_axis(jax.nn.softmax(x), ids, -1) for x in (z, TEACHER))
        q, p = (jnp.append(x, 1 - x.sum(-1, keepdims=True), -1) for x in (q, p))
        return (p * jnp.log(p / q)).sum(-1).mean(where=KEPT)

    check(tuning.from_top_classes, over_nine_outcomes, *stored)
    full = jaxloss.linear_distillation_loss(H, W, *teacher, mask=KEPT)
    assert tuning.from_top_classes(H, W, *stored) < full


def test_reverse_kl_on_the_students_top_classes():
    def formula(z):
        ids = jax.lax.top_k(z, 8)[1]
        q, p = (jnp.take_along_axis(jax.nn.softmax(x), ids, -1) for x in (z, TEACHER))
        q, p = (jnp.append(x, 1 - x.sum(-1, keepdims=True), -1) for x in (q, p))
        return (q * jnp.log(q / p)).sum(-1).mean()

    check(tuning.on_policy, formula, TEACHER_H, TEACHER_TABLE.T)


@pytest.mark.every_jax
def test_packed_sequences():
    segments = np.array([[1, 1, 1, 2, 2, 2], [1, 1, 1, 1, 0, 0], [1, 1, 2, 2, 2, 0], [1] * 6])
    is_prompt = np.array([[1, 0, 0, 1, 1, 0], [1, 1, 0, 0, 0, 0], [0] * 6, [1, 1, 1, 0, 0, 0]])
    counts = np.array([[1, 1, 0, 0, 1], [0, 1, 1, 0, 0], [1, 0, 1, 1, 0], [0, 0, 1, 1, 1]])

    def formula(z):
        return nll(z[:, :-1], TOKENS[:, 1:]).mean(where=counts == 1)

    check(tuning.packed, formula, TOKENS, segments, is_prompt == 1)


def ratios(z):
    return jnp.exp(-nll(z, TOKENS) - OLD)


def clipped(z, low, high):
    advantage = ADVANTAGES[:, None]
    return -jnp.minimum(ratios(z) * advantage, ratios(z).clip(low, high) * advantage)


@pytest.mark.every_jax
def test_grpo():
    def formula(z):
        gap, p = REFERENCE + nll(z, TOKENS), jax.nn.softmax(z)
        loss = clipped(z, 0.8, 1.2) + 0.04 * (jnp.exp(gap) - gap - 1)
        is_clipped = jnp.where(ADVANTAGES[:, None] < 0, ratios(z) < 0.8, ratios(z) > 1.2)
        metrics = (x.mean(where=COMPLETION) for x in (is_clipped, -(p * jnp.log(p)).sum(-1)))
        return loss.mean(1, where=COMPLETION).mean(), *metrics

    assert 0 < formula(H @ W)[1] < 1
    check(tuning.grpo, formula, TOKENS, COMPLETION, OLD, ADVANTAGES[:, None], REFERENCE)
    assert jax.grad(tuning.dapo)(-1.0, -100.0, 1.0) == 0  # The ratio would overflow.


@pytest.mark.every_jax
def test_dapo_and_cispo():
    def cispo(z):
        importance = jax.lax.stop_gradient(ratios(z).clip(max=1.5))
        return (importance * ADVANTAGES[:, None] * nll(z, TOKENS)).mean(where=COMPLETION)

    assert (ratios(H @ W) > 1.5)[:3].any(where=COMPLETION[:3])
    arguments = TOKENS, COMPLETION, OLD, ADVANTAGES[:, None]
    check(tuning.policy_loss, lambda z: clipped(z, 0.8, 1.28).mean(where=COMPLETION), *arguments)
    check(functools.partial(tuning.policy_loss, objective=tuning.cispo), cispo, *arguments)


@pytest.mark.every_jax
def test_dpo():
    def formula(z):
        gains = ((-nll(z, TOKENS) - REFERENCE) * COMPLETION).sum(1)
        return jnp.log1p(jnp.exp(0.1 * (gains[2:] - gains[:2]))).mean()

    check(tuning.dpo, formula, TOKENS, COMPLETION, REFERENCE)


def test_gspo():
    def formula(z):
        ratio = ratios(z).prod(1, where=KEPT) ** (1 / KEPT.sum(1))
        return jnp.maximum(-ratio * ADVANTAGES, -ratio.clip(0.9997, 1.0004) * ADVANTAGES).mean()

    check(tuning.gspo, formula, TOKENS, KEPT, OLD, ADVANTAGES)


@pytest.mark.every_jax
def test_greedy_match():
    answers = (H @ W).argmax(-1)
    answers[0, 2] = (answers[0, 2] + 1) % V
    answers[1, 5] = (answers[1, 5] + 1) % V  # This mistake lies outside the mask.
    assert recipes.is_greedy(H, W, answers, COMPLETION).tolist() == [False, True, True, True]


@pytest.mark.every_jax
def test_several_depths():
    coefficients = f32([1, 0.3, 0.1])

    def formula(z):
        means = [nll(z[n - 1, :, :-n], TOKENS[:, n:]).mean() for n in (1, 2, 3)]
        return jnp.stack(means) @ coefficients

    stacked = head_problem((3, 4, 6), 8, V)[0]
    check(recipes.depths, formula, TOKENS, coefficients, head=(stacked, W))


@pytest.mark.every_jax
def test_a_scale_before_the_cap():
    def formula(z):
        return nll(5 * jnp.tanh(3 * z / 5), TOKENS).mean()

    check(recipes.scaled_then_capped, formula, TOKENS)
    check(lambda h, w: jaxloss.linear_cross_entropy(3 * h, w, TOKENS, softcap=5.0), formula)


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
    assert abs(jaxloss.linear_log_probs(h, w, TOKENS) - sampler).max() > 0.01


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
