"""What a `token_loss` may hold. Each function gives its unfused result, wherever it runs."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.head.test_token_loss import HIDDEN, KEPT, LABELS, TABLE, fused, plain
from tests.helpers import AUTO, EXPLICIT, axis_types, cpu_mesh, f32, near, place, slow

INDEX = np.arange(20, dtype=np.int32).reshape(4, 5) % 3
KNOTS, SCALE = f32([-9, -2, -1, 0]), f32([0.5, 2, 3])


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


# Each takes a differentiated table, the log-probability and an index.
PLAIN = {
    "relu": lambda t, x, i: t[0] * jax.nn.relu(x + 2),
    "softplus": lambda t, x, i: jax.nn.softplus(t[1] * x),
    "table": lambda t, x, i: t[i] * x,
    "cond": lambda t, x, i: lax.cond(i > 0, lambda: t[2] * jnp.sin(x), lambda: x),
    "cond on a constant": lambda t, x, i: lax.cond(t[0] > 0, jnp.exp, jnp.sin, x),
}
OTHERS = {
    "custom_vjp": lambda t, x, i: clipping(x) * t[0],
    "interp": lambda t, x, i: jnp.interp(x, KNOTS, jnp.append(t, 1)),
    "digitize": lambda t, x, i: t[jnp.digitize(x, KNOTS[1:3])] * x,
    "loop": lambda t, x, i: lax.fori_loop(0, 2, lambda _, y: jnp.sin(y) * t[0], x),
    "key": lambda t, x, i: x * t[0] * jax.random.uniform(jax.random.fold_in(jax.random.key(0), i)),
}
FUNCTIONS = PLAIN | OTHERS


def step(head, name, **options):
    def loss(hidden, table, t):
        return head(functools.partial(FUNCTIONS[name], t), hidden, table, INDEX, **options)

    return jax.value_and_grad(loss, (0, 1, 2))


@functools.cache
def expected(name):
    return jax.jit(step(plain, name))(HIDDEN, TABLE, SCALE)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("schedule", ["fast", *slow("stored")])
@pytest.mark.slow
def test_on_one_device(name, schedule):
    got = jax.jit(step(fused, name, schedule=schedule, chunk_size=6))(HIDDEN, TABLE, SCALE)
    jax.tree.map(near, got, expected(name))


@pytest.mark.slow
@axis_types
@pytest.mark.parametrize("name", ["softplus", "table", "cond", "custom_vjp", "interp", "digitize"])
def test_on_a_mesh(name, kind):
    mesh = cpu_mesh((2, 2), kind)
    arrays = place(mesh, HIDDEN, "data"), place(mesh, TABLE, "model"), place(mesh, SCALE)
    with jax.set_mesh(mesh):
        got = jax.jit(step(fused, name, schedule="fast", chunk_size=3))(*arrays)
    jax.tree.map(near, got, expected(name))


@pytest.mark.parametrize("name", ["softplus", "cond", "custom_vjp"])
def test_only_a_plain_function_enters_the_loop(name, caplog):
    with caplog.at_level(logging.DEBUG, "jaxloss"):
        jax.eval_shape(step(fused, name, schedule="fast"), HIDDEN, TABLE, SCALE)
    assert ('schedule "fast"' in caplog.text) == (name in PLAIN)
    assert ('since it holds "custom_vjp_call"' in caplog.text) == (name not in PLAIN)


@pytest.mark.parametrize("name", ["relu", "cond", "cond on a constant", "custom_vjp"])
@pytest.mark.parametrize("schedule", ["fast", *slow("stored")])
def test_eager_calls_compile_once(name, schedule, caplog):
    def call():
        return step(fused, name, schedule=schedule)(HIDDEN, TABLE, jnp.asarray(SCALE))

    call()
    with jax.log_compiles():
        jax.tree.map(near, call(), expected(name))
        caplog.clear()
        call()
    assert "Compiling" not in caplog.text


def test_equal_functions_with_other_rules_are_not_confused():
    def with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda tangent, *_: slope * tangent)
        return jax.grad(lambda x: fused(function, x, TABLE, schedule="fast"))(HIDDEN)

    near(with_slope(3.0), 3 * with_slope(1.0))


@pytest.mark.slow
def test_second_derivatives_follow_the_rules():
    """At 0, autodiff of the formula inside `softplus` gives another curvature than its rule."""

    def hessian(head):
        def loss(hidden):
            return head(lambda x: jax.nn.softplus(x - lax.stop_gradient(x)), hidden, TABLE)

        return jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1])(HIDDEN)

    near(hessian(functools.partial(fused, schedule="fast")), hessian(plain))


def test_keys_as_token_arguments():
    keys = jax.random.split(jax.random.key(0), LABELS.shape)
    got = fused(lambda x, key: x * jax.random.uniform(key), HIDDEN, TABLE, keys)
    near(got, plain(jnp.multiply, HIDDEN, TABLE, jax.vmap(jax.vmap(jax.random.uniform))(keys)))


IN_A_SHARD_MAP = {
    "pmean of a constant": lambda scale, x: x / lax.pmean(scale, "data"),
    "pmean of a token": lambda scale, x: scale * x / (1 - lax.pmean(x, "data")),
    "axis index": lambda scale, x: scale * x * (1 + lax.axis_index("data")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_A_SHARD_MAP)
@pytest.mark.parametrize("check_vma", [True, False])
def test_in_a_shard_map_whose_devices_have_unequal_numbers_of_tokens(name, check_vma):
    labels = np.where(np.arange(20).reshape(4, 5) < 12, abs(LABELS) % 8, -100)

    def ours(function, hidden, labels):
        return fused(function, hidden, TABLE, labels=labels, chunk_size=4, batch_axis_name="data")

    def unfused(function, hidden, labels):
        log_p = (jax.nn.log_softmax(hidden @ TABLE.T) * jax.nn.one_hot(labels, 8)).sum(-1)
        total = jax.vmap(jax.vmap(function))(log_p).sum(where=labels >= 0)
        return lax.psum(total, "data") / 12

    def run(head):
        @jax.shard_map(
            mesh=cpu_mesh((2, 1)), in_specs=P("data"), out_specs=P(), check_vma=check_vma
        )
        def loss(hidden, scale, labels):
            return head(functools.partial(IN_A_SHARD_MAP[name], scale[0]), hidden, labels)

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(HIDDEN, SCALE[:2], labels)

    jax.tree.map(near, run(ours), run(unfused))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softplus", "custom_vjp"])
@pytest.mark.parametrize("schedule", ["fast", "stored"])
def test_grad_of_a_vmap_over_an_explicit_axis(name, schedule):
    def gradient(head, *arrays):
        def loss(hidden, table, t):
            function = functools.partial(FUNCTIONS[name], t)
            return jax.vmap(lambda x: head(function, x, table, INDEX))(hidden).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(*arrays)

    mesh, hidden = cpu_mesh((2, 2), EXPLICIT), np.stack([HIDDEN, -HIDDEN])
    with jax.set_mesh(mesh):
        arrays = place(mesh, hidden, "data"), place(mesh, TABLE, "model"), place(mesh, SCALE)
        got = gradient(functools.partial(fused, schedule=schedule), *arrays)
    jax.tree.map(near, got, gradient(plain, hidden, TABLE, SCALE))


@pytest.mark.parametrize("split", [False, *slow(True)])
def test_a_check_inside_is_reported(split):
    def checked(log_p, limit):
        checkify.debug_check(log_p < limit, "too likely")
        return -log_p

    hidden = place(cpu_mesh((2, 2), AUTO), HIDDEN, "data") if split else HIDDEN
    run = jax.jit(checkify.checkify(lambda x, limit: fused(checked, x, TABLE, limit)))
    assert run(hidden, 0.0)[0].get() is None  # An ignored token's 0 must not trip it.
    assert "too likely" in run(hidden, -1.0)[0].get()


def test_garbage_in_ignored_tokens_reaches_no_gradient_after_the_head():
    def loss(hidden, t, argument):
        return fused(lambda x, y: t * clipping(jnp.log(y) / x), hidden, TABLE, argument)

    run = jax.jit(jax.grad(loss, (0, 1, 2)))
    clean = np.full(KEPT.shape, 2, np.float32)
    jax.tree.map(near, run(HIDDEN, 0.5, np.where(KEPT, clean, np.nan)), run(HIDDEN, 0.5, clean))
    assert not any(
        x.any()
        for x in jax.grad(
            lambda x, t: fused(lambda y: t * clipping(y) / 0, x, TABLE, mask=False), (0, 1)
        )(HIDDEN, 1.0)
    )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [clipping, jax.jit], ids=["a rule", "a collective in a jit"])
def test_a_device_with_no_token_spoils_no_gradient(wrap):
    """The function is singular at the arguments of the ignored tokens, and at 1."""
    labels = np.where(np.arange(4)[:, None] < 2, LABELS, -100)
    argument = f32(np.where(labels < 0, 1, 0.5))

    @jax.shard_map(mesh=cpu_mesh((2, 1)), in_specs=(P(), *[P("data")] * 3), out_specs=P())
    def loss(c, hidden, labels, argument):
        def function(x, q):
            return jnp.log1p(-q) * (c if wrap is clipping else lax.pmean(c, "data")) - x

        wrapped = (lambda x, q: function(clipping(x), q)) if wrap is clipping else wrap(function)
        return fused(wrapped, hidden, TABLE, argument, labels=labels, batch_axis_name="data")

    near(jax.jit(jax.grad(loss))(0.3, HIDDEN, labels, argument), np.log(0.5))


def test_a_rule_that_is_never_needed_may_raise():
    rounded = jax.custom_jvp(jnp.floor)
    rounded.defjvp(lambda *_: 1 / 0)
    got = fused(lambda x, y: x * rounded(y), HIDDEN, TABLE, -1.5)
    near(got, 2 * jaxloss.linear_cross_entropy(HIDDEN, TABLE, LABELS))


def test_an_eager_call_under_the_transfer_guard():
    hidden, table, labels = jax.device_put((HIDDEN, TABLE, LABELS))
    with jax.transfer_guard_host_to_device("disallow"):
        got = fused(lambda x: -2.0 * clipping(x), hidden, table, labels=labels)
    near(got, 2 * jaxloss.linear_cross_entropy(HIDDEN, TABLE, LABELS))


def test_a_rule_cannot_swallow_a_bad_label():
    @jax.custom_vjp
    def swallowing(x):
        return jnp.nan_to_num(x)

    swallowing.defvjp(lambda x: (swallowing(x), None), lambda _, g: (jnp.nan_to_num(g),))

    def loss(hidden, labels):
        return jaxloss.linear_token_loss(swallowing, hidden, TABLE, labels)

    value, gradient = jax.jit(jax.value_and_grad(loss))(HIDDEN, np.where(KEPT, 8, LABELS))
    assert np.isnan(value) and np.isnan(gradient[KEPT]).all()
