"""Calls that meet in JAX's caches, or under settings that change, do not affect each other."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxloss
from jaxloss._backends.hopper import common
from tests.calls import NAMES, arguments, scalar
from tests.helpers import KERNEL_PARAM, head_problem, near, own_error_first

HIDDEN, TABLE, _, LABELS = head_problem((6,), 4, 10)
TEACHER = head_problem((6,), 4, 10, seed=1)[:2]
EXACT = {"precision": "highest"}


def log_softmax(hidden, table):
    return jax.nn.log_softmax(jnp.dot(hidden, table.T, **EXACT))


def plain_log_probs(hidden, table):
    return (log_softmax(hidden, table) * jax.nn.one_hot(LABELS, 10)).sum(1)


def plain_loss(hidden, table):
    return -plain_log_probs(hidden, table).sum()


def plain_divergence(hidden, table):
    log_p = log_softmax(*TEACHER)
    return (jnp.exp(log_p) * (log_p - log_softmax(hidden, table))).sum()


def loss(hidden, table, **options):
    return jaxloss.linear_cross_entropy(hidden, table, LABELS, reduction="sum", **options)


def divergence(hidden, table, **options):
    return jaxloss.linear_distillation_loss(hidden, table, *TEACHER, reduction="sum", **options)


def log_probs(hidden, table, **options):
    return jaxloss.linear_log_probs(hidden, table, LABELS, **options)


HEADS = {
    "stored": (functools.partial(loss, schedule="stored"), plain_loss),
    "fast": (functools.partial(loss, schedule="fast"), plain_loss),
    "lean": (functools.partial(loss, schedule="lean"), plain_loss),
    "log-probs": (log_probs, plain_log_probs),
    "distillation": (divergence, plain_divergence),
    "fast distillation": (functools.partial(divergence, schedule="fast"), plain_divergence),
    "lean distillation": (functools.partial(divergence, schedule="lean"), plain_divergence),
}
every_head = pytest.mark.parametrize("name", HEADS)


def in_turn(function, first, second):
    """Gradients of three calls. The last finds its forward rule cached, and not the latest one."""

    def total(first, second):
        frozen = lax.stop_gradient((first, second))
        pairs = (first, frozen[1]), (frozen[0], second), (first, frozen[1])
        return sum(i * function(*pair).sum() for i, pair in enumerate(pairs, 1))

    return jax.jit(jax.grad(total, (0, 1)))(first, second)


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "vmap"])
@every_head
@pytest.mark.slow
def test_calls_that_freeze_different_inputs(name, mapped):
    """Under a shared `vmap`, JAX also remembers which of the residuals were mapped."""
    ours, plain = functools.partial(HEADS[name][0], **EXACT), HEADS[name][1]
    hidden = np.stack([HIDDEN, -HIDDEN]) if mapped else HIDDEN
    ours, plain = (jax.jit(jax.vmap(f, (0, None))) if mapped else f for f in (ours, plain))
    jax.tree.map(near, in_turn(ours, hidden, TABLE), in_turn(plain, hidden, TABLE))


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "vmap"])
@pytest.mark.parametrize("route", ["beside a GPU", KERNEL_PARAM])
@pytest.mark.slow
def test_the_one_pass_rule_in_a_shared_jit(route, mapped, monkeypatch):
    """On a host with a GPU, large logits take that rule even if they lie on the CPU."""
    monkeypatch.setattr(common, "gpu_generations", lambda: {"9.0"})
    monkeypatch.setattr(common, "FEWEST_ENTRIES", 0)
    named, rng = route == "mosaic_gpu", np.random.default_rng(0)
    x, weights = np.float32(rng.normal(size=(2, 64, 8))), np.float32(rng.random(64))
    labels = np.arange(64) % 8

    def gradients(implementation):
        def call(x, weights):
            options = {"weights": weights, "implementation": implementation}
            return jaxloss.cross_entropy(x, labels, **options)

        function = jax.jit(jax.vmap(call, (0, None)) if mapped else call)
        return in_turn(function, x if mapped else x[0], weights)

    with jax.default_device(None if named else jax.devices("cpu")[0]):
        jax.tree.map(near, gradients(route if named else None), gradients("autodiff"))
    jax.clear_caches()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
@pytest.mark.sampled
def test_grad_of_vmap_with_shared_labels(name):
    """A rule and its primal must map the same results, also those that only the labels decide."""
    floats, others = arguments(name, rows=6)
    key, loss = next(iter(floats)), scalar(name)
    examples = np.stack([floats[key], floats[key] / 2])

    def of_example(x):
        return loss(floats | {key: x}, others)

    got = jax.jit(jax.grad(lambda x: jax.vmap(of_example)(x).sum()))(examples)
    near(got, jax.jit(jax.vmap(jax.grad(of_example)))(examples))


def test_separate_jits_with_the_entropy():
    def both(hidden, table):
        return log_probs(hidden, table, return_entropy=True, **EXACT)

    def plain(hidden, table):
        log_p = log_softmax(hidden, table)
        return plain_log_probs(hidden, table), -(jnp.exp(log_p) * log_p).sum(1) * (LABELS >= 0)

    for argument, count in ((0, 1), (1, 1), (0, 2)):
        got, want = (
            jax.jit(jax.grad(lambda *a, f=f, n=count: sum(f(*a)[:n]).sum(), argument))(
                HIDDEN, TABLE
            )
            for f in (both, plain)
        )
        near(got, want)


@every_head
@pytest.mark.slow
def test_a_frozen_reference_as_in_dpo(name):
    def gradients(function):
        def objective(hidden, table):
            margin = function(hidden, table) - lax.stop_gradient(function(TEACHER[0], table))
            return jax.nn.log_sigmoid(margin.sum() / 10)

        return jax.jit(jax.grad(objective, (0, 1)))(HIDDEN, TABLE)

    ours, plain = HEADS[name]
    jax.tree.map(near, gradients(functools.partial(ours, **EXACT)), gradients(plain))


def precisions(function):
    text = jax.jit(function).lower(HIDDEN, TABLE).as_text()
    found = re.findall(r"dot_general.*", text)
    assert len(found) >= 3
    return {"HIGHEST" in line for line in found}


@every_head
@pytest.mark.slow
def test_the_default_precision_is_read_at_the_call(name):
    def inside(hidden, table):
        with jax.default_matmul_precision("highest"):
            return HEADS[name][0](hidden, table).sum()

    def around_the_backward_pass(hidden, table):
        _, pull_back = jax.vjp(lambda *a: HEADS[name][0](*a).sum(), hidden, table)
        with jax.default_matmul_precision("highest"):
            return pull_back(1.0)

    assert precisions(jax.grad(inside, (0, 1))) == {True}
    assert precisions(jax.grad(jax.checkpoint(inside), (0, 1))) == {True}
    assert precisions(around_the_backward_pass) == {False}


@every_head
@pytest.mark.slow
def test_x64_inside_the_differentiated_function(name):
    def gradient(function):
        return jax.jit(jax.grad(lambda hidden: function(hidden, TABLE).sum()))(HIDDEN)

    ours, plain = HEADS[name]
    near(gradient(jax.enable_x64()(functools.partial(ours, **EXACT))), gradient(plain))


@contextlib.contextmanager
def doubled_matmuls():
    original = lax.dot_general
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "dot_general", lambda *args, **options: 2 * original(*args, **options))
        yield


@every_head
@pytest.mark.slow
def test_a_patched_dot_general_reaches_no_call(name):
    def gradients(function):
        return jax.value_and_grad(lambda *a: function(*a).sum(), (0, 1))(HIDDEN, TABLE)

    ours = functools.partial(HEADS[name][0], chunk_size=5, **EXACT)  # Not yet in the cache.
    with doubled_matmuls():
        during = gradients(ours)
    for got in (during, gradients(ours)):
        jax.tree.map(near, got, gradients(HEADS[name][1]))


@every_head
@pytest.mark.slow
def test_grad_of_grad_names_the_fix(name):
    def penalty(hidden, **options):
        inner = jax.grad(lambda hidden: HEADS[name][0](hidden, TABLE, **options).sum())
        return jnp.square(inner(hidden)).sum()

    for function in (jax.grad(penalty), jax.jit(jax.grad(jax.jit(penalty)))):
        with pytest.raises(ValueError, match=r'grad of grad.* implementation="autodiff"'):
            function(HIDDEN)
    assert jax.eval_shape(jax.grad(functools.partial(penalty, implementation="autodiff")), HIDDEN)


@own_error_first
@pytest.mark.parametrize("name", [*HEADS, "logits"])
def test_forward_mode_names_the_fix(name):
    def function(hidden):
        if name == "logits":
            return jaxloss.cross_entropy(hidden @ TABLE.T, LABELS)
        return HEADS[name][0](hidden, TABLE)

    for each in (jax.jacfwd(function), jax.jit(lambda x: jax.jvp(function, (x,), (x,)))):
        with pytest.raises(TypeError, match=r'forward mode.* implementation="autodiff"'):
            each(HIDDEN)
