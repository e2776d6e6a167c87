"""`linear_token_loss`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.helpers import (
    AUTO,
    EXPLICIT,
    NAN,
    axis_types,
    close,
    cpu_mesh,
    f32,
    head_problem,
    in_context,
    near,
    place,
)

HIDDEN, TABLE, _, LABELS = head_problem((4, 5), 3, 8)
ADVANTAGES, OLD = f32([[1], [-2], [0.5], [-1]]), f32(np.linspace(-3, -0.5, 20).reshape(4, 5))
KEPT = LABELS >= 0


def plain(token_loss, hidden, table, *args):
    log_p = jnp.take_along_axis(jax.nn.log_softmax(hidden @ table.T), LABELS[..., None] % 8, -1)
    losses = jnp.vectorize(token_loss)(*jnp.broadcast_arrays(log_p[..., 0], *args))
    return jnp.where(KEPT, losses, 0).sum() / KEPT.sum()


def fused(token_loss, hidden, table, *args, labels=LABELS, **options):
    return jaxloss.linear_token_loss(token_loss, hidden, table, labels, *args, **options)


def grpo(beta, log_p, old, advantage):
    ratio = jnp.exp(log_p - old)
    gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    return beta * jax.nn.softplus(old - log_p) - gain


def step(function):
    def loss(hidden, table, old, advantages, beta):
        return function(functools.partial(grpo, beta), hidden, table, old, advantages)

    return jax.jit(jax.value_and_grad(loss, range(5)))


INPUTS = HIDDEN, TABLE, OLD, ADVANTAGES, f32(0.3)


def test_gradients_reach_the_arguments_and_the_closure(route):
    got = step(functools.partial(fused, chunk_size=6, **route))(*INPUTS)
    jax.tree.map(near, got, step(plain)(*INPUTS))


def test_the_log_probs_come_with_no_gradient(route):
    def both(hidden):
        return fused(jnp.negative, hidden, TABLE, return_log_probs=True, **route)

    loss, log_p = both(HIDDEN)
    close(loss, jaxloss.linear_cross_entropy(HIDDEN, TABLE, LABELS))
    close(log_p, jaxloss.linear_log_probs(HIDDEN, TABLE, LABELS))
    assert not jax.grad(lambda x: both(x)[1].sum())(HIDDEN).any()


@pytest.mark.slow
@axis_types
@pytest.mark.parametrize("ambient", [False, True])
def test_a_closure_over_arrays_on_a_mesh(kind, ambient):
    mesh, specs = cpu_mesh((2, 2), kind), (("data",), ("model",), ("data",), ("data",), ())
    with in_context(mesh, ambient):
        placed = [place(mesh, x, *spec) for x, spec in zip(INPUTS, specs, strict=True)]
        got = step(functools.partial(fused, schedule="fast", chunk_size=3))(*placed)
    jax.tree.map(near, got, step(plain)(*INPUTS))


@pytest.mark.slow
def test_a_closure_over_a_shard_and_a_parameter_does_not_deadlock():
    """The parameter's gradient needs a `psum`, and the shards have different numbers of chunks."""
    labels = np.where(np.arange(4)[:, None] < 1, -100, LABELS)

    def local(hidden, labels, scale, beta):
        def loss(log_p):
            return scale[0] * jnp.exp(beta * log_p)

        return fused(loss, hidden, TABLE, labels=labels, chunk_size=2, batch_axis_name="data")

    def whole(hidden, labels, scale, beta):
        log_p = jaxloss.linear_log_probs(hidden, TABLE, labels)
        return (scale.repeat(2)[:, None] * jnp.exp(beta * log_p)).mean(where=labels >= 0)

    specs = {"in_specs": (P("data"),) * 3 + (P(),), "out_specs": P()}
    split = jax.shard_map(local, mesh=cpu_mesh((2, 1)), **specs)
    got, want = (
        jax.jit(jax.value_and_grad(f, (0, 2, 3)))(HIDDEN, labels, f32([1, 3]), 0.5)
        for f in (split, whole)
    )
    jax.tree.map(near, got, want)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["fast", "stored"])
def test_a_closure_on_mixed_axes(schedule):
    mesh = cpu_mesh((2, 2), (AUTO, EXPLICIT))
    with jax.set_mesh(mesh):
        placed = [place(mesh, x, *["model"] * (x.ndim == 3)) for x in INPUTS]
        got = step(functools.partial(fused, schedule=schedule))(*placed)
    jax.tree.map(near, got, step(plain)(*INPUTS))


@pytest.mark.parametrize("schedule", ["fast", "stored"])
def test_a_closure_over_a_split_array(schedule):
    mesh = cpu_mesh(kind=EXPLICIT)

    def loss(function, hidden, factors):
        return function(lambda log_p: log_p * factors.sum(), hidden, TABLE)

    ours = functools.partial(loss, functools.partial(fused, schedule=schedule))
    with jax.set_mesh(mesh):
        placed = place(mesh, HIDDEN), place(mesh, f32([1, 2, 3, 4]), "model")
        got = jax.jit(jax.grad(ours, (0, 1)))(*placed)
    jax.tree.map(near, got, jax.grad(loss, (1, 2))(plain, HIDDEN, f32([1, 2, 3, 4])))


def test_the_function_is_read_at_each_call_and_compiled_once(caplog):
    factor = 1.0

    def loss(log_p):
        return -factor * log_p

    first = fused(loss, HIDDEN, TABLE)
    factor = 3.0
    close(fused(loss, HIDDEN, TABLE), 3 * first)
    with jax.log_compiles():
        fused(lambda log_p: -3.0 * log_p, HIDDEN, TABLE)
    assert "Compiling" not in caplog.text


def test_none_is_passed_on():
    got = fused(
        lambda log_p, old, factor: factor * (log_p if old is None else old), HIDDEN, TABLE, None, -1
    )
    close(got, jaxloss.linear_cross_entropy(HIDDEN, TABLE, LABELS))


def test_an_argument_that_fits_both_sequences_and_positions():
    with pytest.warns(UserWarning, match="one for each sequence"):
        fused(jnp.multiply, HIDDEN[:, :4], TABLE, ADVANTAGES[:, 0], labels=LABELS[:, :4])


def test_integer_arguments_keep_their_type():
    table, index = jnp.array([1.0, 0, 2]), np.arange(5) % 3
    got = fused(lambda log_p, i, on: table[i] * log_p * on, HIDDEN, TABLE, index, True)
    close(got, plain(jnp.multiply, HIDDEN, TABLE, table[index][None]))


def test_with_every_token_ignored(route):
    def loss(hidden, beta):
        arrays = hidden, TABLE, np.full(LABELS.shape, NAN)
        return fused(lambda log_p, x: beta * jnp.log(x) / log_p, *arrays, mask=False, **route)

    value, gradients = jax.value_and_grad(loss, (0, 1))(HIDDEN * NAN, 1.0)
    assert value == 0 and not any(x.any() for x in gradients)


def test_a_formula_cannot_swallow_a_bad_label(route):
    def loss(hidden, labels):
        return fused(lambda x: jnp.where(x > 9, x, 0), hidden, TABLE, labels=labels, **route)

    value, gradient = jax.jit(jax.value_and_grad(loss))(HIDDEN, np.where(KEPT, 8, LABELS))
    assert np.isnan(value) and np.isnan(gradient[KEPT]).all() and not gradient[~KEPT].any()


@pytest.mark.parametrize(
    ("token_loss", "args", "error", "words"),
    [
        (lambda x: x * OLD[0, 0] + jnp.zeros(1), (), ValueError, r"a scalar .* got shape \(1,\)"),
        (lambda x: x * jnp.ravel(OLD), (), ValueError, "as token_args"),
        (lambda x: (x, x), (), TypeError, "one real scalar, got tuple"),
        (lambda x: None, (), TypeError, "one real scalar, got NoneType"),
        (lambda x: x, (OLD,), TypeError, r"\n.*token_loss\(log_prob, token_args\[0\]\)"),
        (HIDDEN, (), TypeError, "token_loss, must be a function"),
        (jnp.multiply, (OLD[:, 0],), ValueError, r"token_args\[0\] \(4,\) must .*None\]"),
    ],
)
def test_errors(token_loss, args, error, words):
    with pytest.raises(error, match=f"linear_token_loss: .*{words}"):
        fused(token_loss, HIDDEN, TABLE, *args)
