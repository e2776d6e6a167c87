"""`linear_cross_entropy` against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxloss
from tests import oracle
from tests.helpers import (
    INF,
    NAN,
    close,
    every_option,
    f32,
    gpu_formulation,
    head_problem,
    near,
    typed_routes,
)

TABLE = f32([[1, 0], [0, 1], [1, 1]])
# The gradient of the logits is rounded for the products, and each result once more.
BOUNDS = {"float32": 1e-5, "bfloat16": 2**-7, "float16": 2**-10}
schedules = pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
both_types, one_type = typed_routes(), typed_routes(dtypes=["float32"])


def by_kernel(route):
    return route.get("implementation") == "mosaic_gpu"


def with_gradients(hidden, weight, labels, bias=None, scale=1.0, **options):
    """The result, and the gradients of `scale` times the loss in hidden states, weight and bias."""

    def total(hidden, weight, bias, labels):
        result = jaxloss.linear_cross_entropy(hidden, weight, labels, bias=bias, **options)
        return (jax.tree.leaves(result)[0] * scale).sum(), result

    both = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))
    gradients, result = both(hidden, weight, bias, np.asarray(labels))
    return result, gradients


def check(arrays, route, layout="vh", **options):
    hidden, table, bias, labels = arrays
    want = oracle.linear(hidden, table, labels, bias, **options)
    weight = table if layout == "vh" else table.T
    value, gradients = with_gradients(
        hidden, weight, labels, bias, layout=layout, **route, **options
    )
    close(value, want.loss)
    of_hidden, of_weight, of_bias = gradients
    assert (of_hidden.dtype, of_weight.dtype) == (hidden.dtype, table.dtype)
    got = of_hidden, of_weight if layout == "vh" else of_weight.T, of_bias
    for pair in zip(got, want.gradients, strict=True):
        near(*pair, BOUNDS[hidden.dtype.name])


@typed_routes(["stored", "fast", "lean"], ["float32"])
@pytest.mark.parametrize(
    ("batch", "features", "classes", "chunk", "layout"),
    [
        ((37,), 13, 301, 8, "vh"),
        ((3, 7), 16, 2111, 5, "hv"),
        ((300,), 8, 2560, None, "vh"),
        ((), 5, 5, None, "hv"),
        ((3,), 1, 2, 100, "vh"),
    ],
)
def test_any_size(route, dtype, batch, features, classes, chunk, layout):
    arrays = head_problem(batch, features, classes, dtype=jnp.dtype(dtype))
    check(arrays, route | {"chunk_size": chunk}, layout)


def check_every_option(route, dtype, **changes):
    arrays = head_problem((3, 7), 12, 2111, 2000, jnp.dtype(dtype))
    check(arrays, route | {"chunk_size": 8}, **every_option((3, 7), 2111, 2000) | changes)


@both_types
def test_every_option(route, dtype):
    """The kernel takes class weights or smoothing, but not both."""
    check_every_option(route, dtype, **{"class_weights": None} if by_kernel(route) else {})


@typed_routes(dtypes=["bfloat16", "float16"])
def test_every_option_but_smoothing(route, dtype):
    check_every_option(route, dtype, label_smoothing=0)


@schedules
@pytest.mark.slow
def test_the_gpu_formulation(schedule):
    arrays = head_problem((21,), 12, 2111, 2000)
    with gpu_formulation():
        check(arrays, {"schedule": schedule}, **every_option((21,), 2111, 2000))


@typed_routes(["stored", "fast", "lean"])
def test_metrics_and_a_normalizer(route, dtype):
    hidden, table, bias, labels = head_problem((21,), 12, 2111, dtype=jnp.dtype(dtype))
    options = every_option((21,), 2111) | {"normalizer": 7.0, "label_smoothing": 0}
    want = oracle.linear(hidden, table, labels, bias, **options)
    assert 0 < want.correct < want.weight_sum
    options |= route | {"chunk_size": 8, "return_metrics": True}
    trained, gradients = with_gradients(hidden, table, labels, bias, **options)
    near(gradients[1], want.gradients[1], BOUNDS[dtype])
    for value, metrics in (
        trained,
        jaxloss.linear_cross_entropy(hidden, table, labels, bias=bias, **options),
    ):
        close(value, want.loss)
        for field in ("loss_sum", "nll_sum", "weight_sum", "correct"):
            close(getattr(metrics, field), getattr(want, field))


@both_types
def test_gradient_of_every_other_input(route, dtype):
    hidden, table, _, labels = head_problem((6,), 4, 5, dtype=jnp.dtype(dtype))
    options = every_option((6,), 5) | {"normalizer": None}
    options["weights"][:2] = 0, 0.5
    names = ["weights", "class_weights", "temperature", "z_loss", "label_smoothing"]
    if dtype == "bfloat16":
        del options[names.pop()]
    inputs = {name: f32(options[name]) for name in names}

    def loss(inputs):
        return jaxloss.linear_cross_entropy(
            hidden, table, labels, chunk_size=4, **route, **options | inputs
        )

    for name, got in jax.jit(jax.grad(loss))(inputs).items():
        want = oracle.derivative(
            lambda v, name=name: oracle.linear(hidden, table, labels, **options | {name: v}).loss,
            inputs[name],
        )
        near(got, want)


def test_tied_embeddings(route):
    _, table, _, labels = head_problem((9,), 4, 11)
    tokens = np.arange(9) % 7

    def loss(table):
        return jaxloss.linear_cross_entropy(table[tokens], table, labels, **route)

    want = oracle.derivative(lambda t: oracle.linear(t[tokens], t, labels).loss, table)
    near(jax.jit(jax.grad(loss))(table), want)


@typed_routes(["stored", "fast", "lean"], ["bfloat16"])
def test_float32_master_weights(route, dtype):
    hidden, table, bias, labels = head_problem((21,), 12, 2111, dtype=jnp.dtype(dtype))
    check((hidden, f32(table), bias, labels), route)


@schedules
def test_logits_rounded_on_request(schedule):
    hidden, table = f32([[1, 1]]), f32([[256, 1], [256, 0], [256, -0.5]])
    options = {"schedule": schedule, "preferred_element_type": jnp.bfloat16}
    value, gradients = with_gradients(hidden, table, [0], **options)
    close(value, np.log(3))
    close(gradients[1][:, 0], [-2 / 3, 1 / 3, 1 / 3])


@schedules
def test_float64(schedule):
    hidden, table, _, labels = head_problem((9,), 4, 11, dtype=np.float64)
    want = oracle.linear(hidden, table, labels)
    with jax.enable_x64():
        value, gradients = with_gradients(hidden, table, labels, schedule=schedule, chunk_size=4)
        mixed, _ = with_gradients(f32(hidden), table, labels, schedule=schedule)
    close(mixed, want.loss)
    close(value, want.loss, 1e-13, 0)
    near(gradients[1], want.gradients[1], 1e-13)


@both_types
def test_nan_in_ignored_rows_and_padding(route, dtype):
    hidden = jnp.array([[1, 0], [NAN, NAN]], dtype)
    table = jnp.array([*TABLE, [NAN, INF]], dtype)
    options = {"reduction": "sum", "num_classes": 3, **route}
    value, gradients = with_gradients(hidden, table, [0, -100], f32([0, 0, 0, NAN]), **options)
    close(value, 0.8619948)
    assert all(np.isfinite(f32(g)).all() and not g[-1].any() for g in gradients)


@typed_routes(["stored", "fast", "lean"], ["float32"])
@pytest.mark.parametrize("features", [7, 8])
def test_checkify_sees_no_nan_in_skipped_tokens_or_padding(route, dtype, features):
    hidden, table, _, labels = head_problem((300,), features, 6, 5, jnp.dtype(dtype))
    table[5], labels[5:] = NAN, -100
    loss = functools.partial(jaxloss.linear_cross_entropy, num_classes=5, **route)
    error, value = jax.jit(checkify.checkify(loss, checkify.float_checks))(hidden, table, labels)
    assert error.get() is None
    close(value, oracle.linear(hidden, table[:5], labels).loss)


@one_type
def test_per_token_cotangents(route, dtype):
    options = {"scale": f32([1, 3]), "reduction": "none", "chunk_size": 1}
    _, gradients = with_gradients(jnp.eye(2, dtype=dtype), TABLE, [0, 2], **route, **options)
    want = [[-0.5776812, 0.4660872], [0.1553624, 1.266956], [0.4223188, -1.733044]]
    close(gradients[1], want, BOUNDS[dtype])


@typed_routes(dtypes=["bfloat16"], kernel=[pytest.mark.gpu])  # Too long for the interpreter.
def test_the_weights_gradient_is_summed_in_float32(route, dtype):
    hidden, table = jnp.ones((4096, 1), dtype), jnp.zeros((2, 1), dtype)
    options = {"reduction": "sum", "chunk_size": 2, **route}
    value, gradients = with_gradients(hidden, table, np.zeros(4096, int), **options)
    close(value, 4096 * np.log(2))
    close(gradients[1], [[-2048], [2048]])


@both_types
@pytest.mark.parametrize(
    ("top", "label"), [(200, 0), (50, 0), (35, 0), (25, 2100), (-300, 2100)], ids=str
)
@pytest.mark.slow
def test_a_label_far_below_or_above_the_rest(route, dtype, top, label):
    table = np.zeros((2111, 2), jnp.dtype(dtype))
    table[2100, 0] = top
    hidden, labels = np.eye(2, dtype=table.dtype), np.array([label, 5])
    want = oracle.linear(hidden, table, labels, reduction="sum")
    value, gradients = with_gradients(hidden, table, labels, reduction="sum", **route)
    close(value, want.loss)
    # Each entry on its own scale, down to where float32 flushes to zero.
    close(gradients[1], want.gradients[1], max(BOUNDS[dtype], 1e-4), 1e-30)


@typed_routes(dtypes=["bfloat16"])
def test_strips_of_minus_infinity(route, dtype):
    bias = f32(np.where(np.arange(2111) < 2109, -INF, np.arange(2111) - 2108))
    hidden, table = jnp.zeros((1, 2), dtype), jnp.ones((2111, 2), dtype)
    value, gradients = with_gradients(hidden, table, [2110], bias, **route)
    close(value, 0.31326169)
    # The kernel and "stored" sum the bias's gradient from the rounded one of the logits.
    bound = BOUNDS[dtype if by_kernel(route) or route.get("schedule") == "stored" else "float32"]
    close(gradients[2], np.pad([0.26894142, -0.26894142], (2109, 0)), bound)
    assert np.isfinite(f32(gradients[0])).all()


def test_a_float16_loss_scale_keeps_small_gradients(route):
    hidden, table = np.float16([[1]]), np.float16([[20], [0], [0]])
    want = oracle.linear(hidden, table, [0]).gradients
    assert not np.float16(want[1]).any()
    _, gradients = with_gradients(hidden, table, [0], scale=2.0**20, **route)
    for got, wanted in zip(gradients[:2], want, strict=False):
        close(got, wanted * 2**20, BOUNDS["float16"], 0)


@both_types
def test_a_bad_label(route, dtype):
    hidden, table = jnp.eye(2, dtype=dtype), jnp.asarray(TABLE, dtype)
    with pytest.raises(ValueError, match=r"^linear_cross_entropy: labels must lie in \[0, 3\)"):
        jaxloss.linear_cross_entropy(hidden, table, [0, 3], **route)
    (value, metrics), gradients = with_gradients(
        hidden, table, [0, 3], return_metrics=True, **route
    )
    assert np.isnan(value) and metrics.invalid == 1
    assert np.isnan(f32(gradients[0][1])).all() and np.isnan(f32(gradients[1])).all()


@pytest.mark.parametrize("labels", [[], [-100, -100]], ids=["no tokens", "all ignored"])
@one_type
def test_nothing_to_count(route, dtype, labels):
    table = f32([[1, 0], [0, 1], [NAN, 1]]) if "schedule" in route else TABLE
    value, gradients = with_gradients(
        jnp.ones((len(labels), 2), dtype), table, np.int32(labels), **route
    )
    assert value == 0 and not gradients[0].any() and not gradients[1].any()


@both_types
def test_second_derivatives(route, dtype):
    def loss(hidden):
        options = {"layout": "vh", "reduction": "sum", **route}
        return jaxloss.linear_cross_entropy(hidden, jnp.eye(3, dtype=dtype), 2, **options)

    hidden, want = jnp.array([1, 2, 3], dtype), [0.08192507, -0.02203304, -0.05989202]
    # A Hessian's entries are differences of terms that are twice as large.
    near(jax.jit(jax.hessian(loss))(hidden)[0], want, 2 * BOUNDS[dtype])
    reverse = jax.jit(jax.grad(lambda hidden: jax.grad(loss)(hidden)[0].astype(np.float32)))
    if "schedule" not in route:
        near(reverse(hidden), want, 2 * BOUNDS[dtype])
    else:
        with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
            reverse(hidden)


def test_mixed_second_derivatives(route):
    hidden, table, _, labels = head_problem((6,), 3, 5)
    options = every_option((6,), 5)
    probe = table[::-1]
    loss = functools.partial(jaxloss.linear_cross_entropy, chunk_size=4, **route, **options)
    product = jax.jit(lambda t, v: jax.jvp(lambda t: jax.grad(loss)(hidden, t, labels), (t,), (v,)))
    want = (
        oracle.linear(hidden, table + 1e-20j * probe, labels, **options).gradients[0].imag / 1e-20
    )
    near(product(table, probe)[1], want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow
def test_half_precision_tangents_at_a_zero_weight_and_an_ignored_token(dtype):
    hidden, table, labels = np.eye(3, 2, dtype=jnp.dtype(dtype)), TABLE.astype(dtype), [0, 2, -100]

    def options(weight, temperature):
        return {
            "weights": weight * f32([1, 1, 1]) + f32([1, 0, 0]),
            "temperature": temperature,
            "softcap": 9.0,
        }

    def gradient(*scalars):
        return jax.grad(jaxloss.linear_cross_entropy)(hidden, table, labels, **options(*scalars))

    first, second = jax.jit(lambda: jax.jvp(gradient, (0.0, 0.7), (20.0, 1.0)))()
    want = oracle.linear(
        hidden, table, labels, **options(np.complex128(2e-19j), 0.7 + 1e-20j)
    ).gradients[0]
    near(first, want.real, BOUNDS[dtype])
    near(second, want.imag * 1e20, 2 * BOUNDS[dtype])
    assert not gradient(0.0, 0.7)[1:].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.eye(2)}, ValueError, 'is square; pass layout="hv"'),
        ({"weight": np.eye(3)}, ValueError, r"\(3, 3\) must be \[V, H\] or \[H, V\], .* H = 2"),
        ({"layout": "hv"}, ValueError, 'it fits layout="vh"'),
        ({"layout": "vd"}, ValueError, "layout must be one of"),
        ({"bias": np.zeros(2)}, ValueError, r"bias must have shape \(3,\)"),
        ({"labels": np.eye(2, 3)}, TypeError, "labels must be integers"),
        ({"labels": None}, TypeError, "labels must be an array of numbers"),
        ({"weight": np.ones((0, 2))}, ValueError, "has no classes"),
        ({"labels": [0]}, ValueError, "never broadcast"),
        ({"chunk_size": 0}, ValueError, "chunk_size counts tokens"),
        ({"schedule": "slow"}, ValueError, "schedule must be one of"),
        ({"preferred_element_type": np.int32}, TypeError, "must be a floating type"),
        ({"vocab_axis_name": "model"}, ValueError, "not bound .* pass mesh="),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=f"^linear_cross_entropy: .*{message}"):
        jaxloss.linear_cross_entropy(
            **{"hidden": np.eye(2), "weight": TABLE, "labels": [0, 1]} | change
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_xla_sums_the_gradient_of_the_bias_before_it_rounds(dtype):
    hidden, table, bias, labels = head_problem((40,), 8, 30, dtype=jnp.dtype(dtype))
    _, gradients = with_gradients(hidden, table, labels, bias, schedule="fast")
    near(gradients[2], oracle.linear(hidden, table, labels, bias).gradients[2])
