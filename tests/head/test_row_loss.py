"""`linear_row_loss` with the functions and arguments that users write, against the unfused call."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss.compat import optax as drop_in
from tests.helpers import AUTO, EXPLICIT, NAN, close, compiled, cpu_mesh, head_problem, near, place
from tests.programs.token_losses import clip_gradient

HIDDEN, TABLE, _, LABELS = head_problem((2, 6), 5, 12)
TEACHER, TEACHER_TABLE = head_problem((2, 6), 3, 12, seed=1)[:2]
KEPT = LABELS >= 0


def distil(table, logits, label, teacher):
    log_p = jax.nn.log_softmax(table @ teacher)
    kl = (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(logits))).sum()
    aux = {"kl": kl, "agree": logits.argmax() == log_p.argmax(), "top": (logits.argmax(), None)}
    return kl / jnp.linalg.norm(teacher) + jaxloss.cross_entropy(logits, label), aux


def clipped(table, *given):
    loss, aux = distil(table, *given)
    return clip_gradient(loss), aux


def fused(function, hidden, weight, table, teacher, labels, **options):
    given = functools.partial(function, table), hidden, weight, labels, teacher
    loss, aux = jaxloss.linear_row_loss(*given, mask=labels >= 0, has_aux=True, **options)
    return 3 * loss, aux


def unfused(function, hidden, weight, table, teacher, labels):
    rows = jax.vmap(jax.vmap(functools.partial(function, table)))
    found = rows(hidden @ weight.T, jnp.maximum(labels, 0), teacher)
    loss, aux = jax.tree.map(lambda x: jnp.where(KEPT, x, jnp.zeros_like(x)), found)
    return 3 * loss.sum() / KEPT.sum(), aux


def check(function, wanted, put=lambda x, *_: x, **options):
    """Ignored tokens hold NaN, and at a teacher's state of 0 the loss has no derivative."""
    clean = HIDDEN, TABLE, TEACHER_TABLE, TEACHER, LABELS
    hidden, teacher = (np.where(KEPT[..., None], x, NAN) for x in (HIDDEN, TEACHER))
    arrays = put(hidden, "data"), put(TABLE, "model"), put(TEACHER_TABLE, "model")
    arrays += put(teacher, "data"), put(LABELS, "data")
    ours, plain = (
        jax.jit(jax.value_and_grad(each, wanted, has_aux=True))
        for each in (
            functools.partial(fused, function, **options),
            functools.partial(unfused, function),
        )
    )
    got, want = ours(*arrays), plain(*clean)
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, want)
    jax.tree.map(lambda x, y: near(x, np.asarray(y, float)), got, want)


@pytest.mark.parametrize(
    ("function", "wanted", "options"),
    [
        (distil, (0, 1), {"chunk_size": 5}),
        (distil, (0, 1, 2, 3), {"chunk_size": 5}),
        pytest.param(distil, (0,), {}, marks=pytest.mark.slow),
        pytest.param(distil, (1, 2, 3), {"implementation": "autodiff"}, marks=pytest.mark.slow),
        pytest.param(clipped, (0, 1, 2, 3), {"chunk_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_gradients_reach_the_head_the_arguments_and_the_closure(function, wanted, options):
    check(function, wanted, **options)


@pytest.mark.parametrize(
    ("kind", "function", "wanted"),
    [(AUTO, distil, (0, 1, 2, 3)), (EXPLICIT, distil, (0, 1)), (EXPLICIT, clipped, (1, 2))],
)
@pytest.mark.slow
def test_on_a_mesh(kind, function, wanted):
    mesh = cpu_mesh(kind=kind)
    put = functools.partial(place, mesh)
    check(function, wanted, put, mesh=mesh, vocab_axis_name="model", chunk_size=5)


@pytest.mark.parametrize(
    "function",
    [
        optax.softmax_cross_entropy_with_integer_labels,
        drop_in.softmax_cross_entropy_with_integer_labels,
        lambda z, y: jaxloss.focal_loss(z, y, class_mask=z > -1),
        lambda z, y: optax.safe_softmax_cross_entropy(z, jax.nn.one_hot(y, 12)),
        lambda z, y: jnp.sort(z.at[y].add(-0.3)).cumsum()[3] + jax.lax.top_k(z, 2)[0].sum(),
    ],
)
@pytest.mark.every_jax
def test_the_usual_functions_take_three_matmuls(function, caplog):
    def loss(hidden, weight):
        return jaxloss.linear_row_loss(function, hidden, weight, LABELS, chunk_size=4)

    with caplog.at_level(logging.DEBUG, "jaxloss"):
        text = jax.jit(jax.grad(loss, (0, 1))).lower(HIDDEN, TABLE).as_text()
    assert "cannot run" not in caplog.text and text.count("dot_general") == 3


def test_arguments_of_every_kind():
    allowed = np.arange(24).reshape(2, 1, 3, 4) % 5 > 0
    half = TEACHER.astype(jnp.bfloat16)

    def function(logits, allowed, by_position, number, nothing, half):
        assert allowed.shape == (3, 4) and nothing is None and half.dtype == jnp.bfloat16
        return logits.sum(where=allowed.ravel()) * by_position + number

    arguments = allowed, np.arange(6.0)[None], 2, None, half
    got = jaxloss.linear_row_loss(function, HIDDEN, TABLE, *arguments, reduction="none")
    want = (HIDDEN @ TABLE.T).sum(-1, where=allowed.reshape(2, 1, 12)) * np.arange(6) + 2
    near(got, want)


@pytest.mark.slow
def test_a_broadcast_argument_sums_its_gradient_in_float32():
    hidden, table, _, _ = head_problem((2, 2000), 3, 9)

    def loss(scales):
        return jaxloss.linear_row_loss(lambda z, x: jax.nn.logsumexp(z * x), hidden, table, scales)

    near(*(jax.jit(jax.grad(loss))(jnp.ones((2, 1, 9), x)) for x in ("bfloat16", "float32")), 2**-7)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.slow
def test_soft_labels_that_are_split_by_class(kind):
    mesh, soft = cpu_mesh(kind=kind), abs(TEACHER @ TEACHER_TABLE.T).astype(jnp.bfloat16)
    options = {"mesh": mesh, "vocab_axis_name": "model", "chunk_size": 5}

    def loss(*arrays, **options):
        return jaxloss.linear_row_loss(optax.softmax_cross_entropy, *arrays, **options)

    arrays = (
        place(mesh, HIDDEN, "data"),
        place(mesh, TABLE, "model"),
        place(mesh, soft, "data", None, "model"),
    )
    for wanted in ((0, 1), (1, 2)):
        step = compiled(jax.value_and_grad(functools.partial(loss, **options), wanted), *arrays)
        want = jax.jit(jax.value_and_grad(loss, wanted))(HIDDEN, TABLE, soft)
        jax.tree.map(
            lambda x, y: near(x, np.float32(y), 1e-5 + (x.dtype.itemsize == 2) / 128),
            step(*arrays),
            want,
        )
        assert "all-gather" not in step.as_text()


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.slow
def test_a_weight_of_0_hides_a_derivative_of_nan(chunk_size):
    weights = np.float32(np.arange(12) < 4).reshape(2, 6)

    def loss(hidden):
        options = {"weights": weights, "chunk_size": chunk_size}
        return jaxloss.linear_row_loss(
            lambda z, x: jnp.linalg.norm(z * x), hidden, TABLE, weights, **options
        )

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(HIDDEN).any(-1), weights > 0)


@pytest.mark.slow
def test_an_export_with_a_symbolic_batch():
    def loss(hidden, scales):
        function = lambda z, x: clip_gradient(z @ x)  # noqa: E731
        return jaxloss.linear_row_loss(function, hidden, TABLE, scales, chunk_size=5)

    arrays, step = (HIDDEN, HIDDEN[:, :1] @ TABLE.T), jax.jit(jax.value_and_grad(loss))
    exported = jax.export.export(step)(*jax.export.symbolic_args_specs(arrays, "b, ..."))
    jax.tree.map(near, exported.call(*arrays), step(*arrays))


def test_a_single_token():
    got = jaxloss.linear_row_loss(jnp.take, HIDDEN[0, 0], TABLE, 3)
    near(got, HIDDEN[0, 0] @ TABLE[3])


def test_the_function_sees_the_final_logits():
    options = {"softcap": 2.0, "temperature": 0.5, "num_classes": 9, "reduction": "none"}
    _, got = jaxloss.linear_row_loss(lambda z: (0, list(z)), HIDDEN, TABLE, has_aux=True, **options)
    close(np.stack(got, -1), 4 * np.tanh(HIDDEN @ TABLE[:9].T / 2))


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        (jax.nn.log_softmax, (), {}, r"must return a scalar for one token, got shape \(12,\)"),
        (lambda z: (z[0], z[1]), (), {}, "pass has_aux=True"),
        (jnp.sum, (), {"has_aux": True}, r"must return a pair \(loss, aux\)"),
        (lambda z: (z[0], {"p": z}), (), {"has_aux": True}, r"as aux\['p'\], got shape"),
        (jnp.dot, (np.ones(12),), {}, r"token_args\[0\] \(12,\) must start with the batch shape"),
        (jnp.dot, (np.ones((6, 2, 12)),), {}, r"must start with the batch shape \(2, 6\)"),
        (jnp.take, (LABELS + 2**40,), {}, "has integers beyond int32"),
        (HIDDEN, (), {}, "must be a function"),
    ],
)
def test_mistakes(function, arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=f"linear_row_loss: .*{message}"):
        jaxloss.linear_row_loss(function, HIDDEN, TABLE, *arguments, **options)


@pytest.mark.parametrize("schedule", ["stored", "fast"])
@pytest.mark.slow
def test_the_aux_of_a_token_loss(schedule):
    def function(log_p, entropy):
        return -log_p, {"entropy": entropy, "likely": log_p > -2}

    def step(hidden):
        options = {"with_entropy": True, "return_log_probs": True, "has_aux": True}
        loss, *others = jaxloss.linear_token_loss(
            function, hidden, TABLE, LABELS, schedule=schedule, **options
        )
        return loss + others[1]["entropy"].sum(), others

    gradient, (log_p, aux) = jax.jit(jax.grad(step, has_aux=True))(HIDDEN)
    want, entropy = jaxloss.linear_log_probs(HIDDEN, TABLE, LABELS, return_entropy=True)
    jax.tree.map(near, (log_p, aux["entropy"]), (want, entropy))
    np.testing.assert_array_equal(aux["likely"], (want > -2) & KEPT, strict=True)
    near(gradient, jax.grad(jaxloss.linear_cross_entropy)(HIDDEN, TABLE, LABELS))


@pytest.mark.slow
def test_a_gradient_is_summed_over_class_shards_before_it_is_rounded():
    """The two shards' parts, 1 + 2^-10 and -1, would cancel in bfloat16."""
    table, options = np.float32([[1 + 2**-10], [-1]]), {"implementation": "autodiff"}

    @jax.shard_map(mesh=cpu_mesh((1, 2)), in_specs=(P(), P("model")), out_specs=P())
    def loss(hidden, table):
        given = options | {"layout": "vh", "precision": "highest", "vocab_axis_name": "model"}
        return jaxloss.linear_row_loss(jnp.sum, hidden, table, **given)

    assert jax.jit(jax.grad(loss))(jnp.ones((1, 1), jnp.bfloat16), table) == 2**-10
