"""Small numbers beside huge ones: finite masks, tiny cotangents and a tiny `beta`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.helpers import INF, close, f32, head_problem, near, slow, typed_routes

HIDDEN, TABLE, BIAS, LABELS = head_problem((24,), 8, 20)
TEACHER = head_problem((24,), 8, 20, seed=1)[:2]
ALLOWED = np.arange(20) % 7 == 3


@pytest.mark.parametrize("stored", ["float32", *slow("bfloat16")])
@pytest.mark.parametrize("divergence", ["kl", *slow("reverse_kl", "js")])
@pytest.mark.parametrize("k", [5, *slow(3)])
def test_every_fill_bans_a_class_from_top_k_distillation(k, divergence, stored):
    @jax.jit
    @jax.value_and_grad
    def step(hidden, bias):
        log_p, ids = jaxloss.linear_top_k(*TEACHER, k, bias=bias)
        return jaxloss.linear_top_k_distillation_loss(
            hidden, TABLE, log_p.astype(stored), ids, bias=bias, divergence=divergence
        )

    def exact(hidden):
        logits = [oracle.wide(x) @ w[ALLOWED].T for x, w in (TEACHER, (hidden, TABLE))]
        return oracle.divergence(divergence, *logits).mean()

    want = exact(HIDDEN), oracle.derivative(exact, HIDDEN)
    for fill in (-INF, -1e4, -1e9, np.finfo(np.float32).min):
        for got, wanted in zip(step(HIDDEN, f32(np.where(ALLOWED, 0, fill))), want, strict=True):
            near(got, wanted, 1e-5 if stored == "float32" else 2**-6)


@typed_routes(dtypes=("float32", "bfloat16", "float16"))
@pytest.mark.slow
def test_a_soft_cap_keeps_a_bias_of_minus_infinity(route, dtype):
    hidden, table, labels = HIDDEN.astype(dtype), TABLE.astype(dtype), np.full(24, 10)

    def loss(hidden, table, bias):
        log_p, entropy = jaxloss.linear_log_probs(
            hidden, table, labels, bias=bias, softcap=5, return_entropy=True, **route
        )
        mean = jaxloss.linear_cross_entropy(hidden, table, labels, bias=bias, softcap=5, **route)
        return mean + (log_p * entropy).mean()

    def exact(hidden):
        logits = oracle.wide(hidden) @ oracle.wide(table)[ALLOWED].T
        log_p = oracle.final_log_probs(logits, softcap=5)[:, 1]
        return (log_p * (oracle.entropy(logits, softcap=5) - 1)).mean()

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    value, (d_hidden, d_table) = step(hidden, table, f32(np.where(ALLOWED, 0, -INF)))
    close(value, exact(hidden))
    near(d_hidden, oracle.derivative(exact, hidden), max(2 * float(jnp.finfo(dtype).eps), 1e-5))
    assert not d_table[~ALLOWED].any()


@pytest.mark.parametrize("fill", [-INF, np.finfo(np.float32).min])
def test_a_large_cotangent_beside_a_banned_class(fill):
    def total(hidden, temperature):
        options = {"bias": f32(np.where(ALLOWED, 0, fill)), "temperature": temperature}
        _, entropy = jaxloss.linear_log_probs(
            hidden, TABLE, np.full(24, 3), return_entropy=True, **options
        )
        return entropy.sum() + jaxloss.linear_distillation_loss(
            hidden, TABLE, *TEACHER, teacher_bias=options["bias"], divergence="js", **options
        )

    pull_back = jax.jit(lambda size: jax.vjp(total, HIDDEN, 0.5)[1](size))
    jax.tree.map(lambda got, want: near(got / 1e10, want), pull_back(1e10), pull_back(1.0))


def renormalised(hidden, table, **options):
    teacher = jaxloss.linear_top_k(*TEACHER, 5)
    return jaxloss.linear_top_k_distillation_loss(
        hidden / 64, table, *teacher, tail="renormalize", reduction="none", **options
    )


def far_from_the_guess(hidden, table, **options):
    """The last class leads by 36, and neither the labels nor the first classes show that."""
    table, bias = jnp.tile(table, (8, 1)), f32(np.arange(160) == 159) * 36
    return jaxloss.linear_log_probs(hidden / 64, table, LABELS, bias=bias, **options)


@typed_routes(("stored", "lean"))
@pytest.mark.parametrize("function", [renormalised, far_from_the_guess])
def test_gradients_are_linear_in_the_cotangent(function, route, dtype):
    @jax.jit
    def pull_back(size):
        arrays = HIDDEN.astype(dtype), TABLE.astype(dtype)
        result, vjp = jax.vjp(lambda *xs: function(*xs, **route), *arrays)
        return [x.astype(jnp.float32) / size for x in vjp(jnp.full_like(result, size))]

    for size in (2.0**-43, 2.0**-66, 2.0**33):  # About 1e-13, 1e-20 and 1e10.
        for got, want in zip(pull_back(size), pull_back(1.0), strict=True):
            near(got, want, 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("sharpness", [1, 30])
@pytest.mark.parametrize("beta", [1e-8, 1 - 1e-8, 0.3])
def test_any_share_in_a_jensen_shannon_divergence(beta, sharpness):
    def ours(hidden):
        return jaxloss.linear_distillation_loss(hidden, TABLE, *TEACHER, divergence="js", beta=beta)

    def exact(hidden):
        logits = (oracle.wide(x) @ w.T for x, w in (TEACHER, (hidden, TABLE)))
        return oracle.divergence("js", *logits, beta).mean()

    hidden = HIDDEN * sharpness
    value, gradient = jax.value_and_grad(ours)(hidden)
    close(value, exact(hidden), atol=0)
    near(gradient, oracle.derivative(exact, hidden), 1e-4)


def test_beta_is_checked_only_where_it_is_read():
    def loss(beta, divergence="kl"):
        return jaxloss.linear_distillation_loss(
            HIDDEN, TABLE, *TEACHER, beta=beta, divergence=divergence
        )

    close(loss(0.0), loss(0.5))
    close(jax.jit(loss)(0.0), loss(0.5))
    assert all(np.isnan(jax.jit(loss, static_argnums=1)(beta, "js")) for beta in (0.0, 1.0, 2.0))


@pytest.mark.parametrize("precision", ["highest", "high", jax.lax.DotAlgorithmPreset.F32_F32_F32])
@pytest.mark.parametrize("wide", ["weight", "adapter"])
@pytest.mark.slow
def test_a_precision_in_the_call_keeps_a_wider_operand(wide, precision):
    hidden, table, adapter = HIDDEN.astype(jnp.bfloat16), TABLE, None
    if wide == "adapter":
        table, adapter = TABLE.astype(jnp.bfloat16), (TEACHER[0][:8, :2], TEACHER[1].T[:2])

    def step(hidden, **options):
        return jax.value_and_grad(
            lambda w: jaxloss.linear_cross_entropy(hidden, w, LABELS, adapter=adapter, **options)
        )(table)

    want = step(f32(hidden), precision=precision)
    jax.tree.map(close, step(hidden, precision=precision), jax.tree.map(f32, want))
    assert abs(step(hidden)[0] - want[0]) > 1e-5  # The ambient "highest" changes no type.
