"""`nll_loss` and `cross_entropy_from_probs`."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxloss
from tests import oracle
from tests.helpers import INF, NAN, close, cpu_slabs, every_option, f32, loss_and_gradient, problem

FUNCTIONS = {"log_probs": jaxloss.nll_loss, "probs": jaxloss.cross_entropy_from_probs}
kinds = pytest.mark.parametrize("kind", FUNCTIONS)


def unnormalised(kind, shape, soft):
    x, labels = problem(shape, 1, soft)
    return (np.exp(x / 4 - 1) if kind == "probs" else x - 3), labels


def target_options(shape):
    options = every_option(shape[:1] + shape[2:], shape[1])
    return {k: options[k] for k in ("mask", "weights", "class_weights", "label_smoothing")}


@kinds
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("shape", "reduction"), [((10, 10), "mean"), ((5, 3, 5, 5), "sum"), ((5, 3, 5, 5, 5), "none")]
)
def test_against_the_oracle(kind, soft, shape, reduction):
    x, labels = unnormalised(kind, shape, soft)
    for options in ({}, target_options(shape) | ({} if soft else {"ignore_index": 1})):
        options |= {"axis": 1, "reduction": reduction}
        want = oracle.dense(x, labels, kind=kind, **options)
        value, gradient = loss_and_gradient(FUNCTIONS[kind], x, labels, **options)
        close(value, want.loss)
        close(gradient, want.gradient)
    _, metrics = FUNCTIONS[kind](x, labels, return_metrics=True, **options)
    for field in ("loss_sum", "nll_sum", "weight_sum", "correct"):
        close(getattr(metrics, field), getattr(want, field))


@kinds
@pytest.mark.parametrize("soft", [False, True])
def test_other_gradients_and_second_derivatives(kind, soft):
    x, labels = unnormalised(kind, (4, 3), soft)
    inputs = {k: f32(v) for k, v in target_options((4, 3)).items() if k != "mask"}
    inputs |= {"normalizer": f32(3)}
    fixed = {}
    (inputs if soft else fixed)["labels"] = labels
    gradients = jax.jit(jax.grad(lambda inputs: FUNCTIONS[kind](x, **fixed, **inputs)))(inputs)
    for name, gradient in gradients.items():

        def theirs(value, name=name):
            return oracle.dense(x, kind=kind, **fixed, **inputs | {name: value}).loss

        close(gradient, oracle.derivative(theirs, inputs[name]))

    hessian = jax.jit(jax.hessian(lambda x: FUNCTIONS[kind](x, labels)))(x)
    want = oracle.derivative(lambda x: oracle.dense(x, labels, kind=kind).gradient.sum(), x)
    close(hessian.sum((0, 1)), want)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("encode", [int, lambda label: f32(np.eye(3)[label])])
def test_zero_probabilities(dtype, encode):
    p = np.array([0.5, 0, 0.5], dtype)
    value, gradient = loss_and_gradient(jaxloss.cross_entropy_from_probs, p, encode(0))
    close(value, np.log(2))
    assert (gradient.tolist(), gradient.dtype) == ([-2, 0, 0], dtype)
    value, gradient = loss_and_gradient(jaxloss.cross_entropy_from_probs, p, encode(1))
    assert (value, gradient.tolist()) == (np.float32(1e20), [0, 0, 0])


def test_negative_probability_is_nan():
    assert np.isnan(jaxloss.cross_entropy_from_probs([-0.5, 1.5], 0))


@pytest.mark.every_jax
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_odd_probabilities_in_a_large_array(reduction, dtype):
    """A CPU hands only large arrays to a library, whose maximum may drop a NaN."""

    def total(p, labels):
        return jaxloss.cross_entropy_from_probs(p, labels, reduction=reduction).sum()

    step = jax.jit(jax.value_and_grad(total))
    p, labels = np.ones((2, 256, 1000), dtype)
    p[0, 0] = 0.5
    for odd, with_label in ((NAN, NAN), (-1, NAN), (INF, -INF), (0, 1e20), (1, np.log(2))):
        p[3, 777], labels[3, 777] = odd, 1
        np.testing.assert_allclose(step(p, labels)[0], with_label, rtol=1e-6)
        labels[3, 777] = 0
        value, gradient = step(p, labels)
        close(value, np.log(2))
        assert gradient[3, 777] == 0 and gradient[0, 0] == -2 and gradient[3, 776] == -1


@kinds
@pytest.mark.parametrize("route", [contextlib.nullcontext, cpu_slabs])
def test_soft_labels_with_no_other_option(kind, route):
    """Such a loss is one sum over all entries. It must agree with the sums over rows."""
    x, labels = unnormalised(kind, (4, 19, 2), True)
    labels[1], labels[2, 3], labels[0, 5], x[1], x[2, 3] = 0, 0, 0, NAN, NAN

    def derivatives(**options):
        loss = functools.partial(FUNCTIONS[kind], axis=1, **options)
        second = jax.grad(lambda *args: jax.grad(loss)(*args)[0].sum(), (0, 1))
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(x, labels), jax.jit(second)(x, labels)

    with route():
        found, want = derivatives(), derivatives(mask=np.ones((4, 2), bool))
    jax.tree.map(close, found, want)
    (value, gradients), _ = found
    assert np.isfinite(value) and not np.any(gradients[0][1]) and not np.any(gradients[1][1])


@kinds
@pytest.mark.parametrize("route", [contextlib.nullcontext, cpu_slabs])
def test_what_has_no_label_stays_out_of_derivatives(kind, route):
    """That is an ignored row, and an invalid entry. Zero times their NaN or inf would be NaN."""
    x, labels = f32([[0.5, NAN], [0.5, 0.5], [NAN, 0]]), f32([[1, 0], [0, 0], [0, 0]])
    loss = functools.partial(FUNCTIONS[kind], labels=labels)
    with route():
        gradient = jax.jit(jax.grad(lambda x: INF * loss(x)))(x)
        tangent = f32([[1, NAN], [NAN, INF], [NAN, NAN]])
        _, slope = jax.jvp(functools.partial(loss, implementation="autodiff"), (x,), (tangent,))
    assert gradient.tolist() == [[-INF, 0], [0, 0], [0, 0]]
    assert slope == (-2 if kind == "probs" else -1)


@pytest.mark.parametrize("route", [contextlib.nullcontext, cpu_slabs])
def test_checkify_passes_a_zero_probability_with_no_label(route):
    p = f32([[0, 0.5, 0.5]] * 2)
    step = checkify.checkify(jax.value_and_grad(FUNCTIONS["probs"]), checkify.float_checks)
    with route():
        error, (value, _) = jax.jit(step)(p, p)
    assert error.get() is None
    close(value, np.log(2))


def test_zero_label_at_minus_infinity():
    value, gradient = loss_and_gradient(jaxloss.nll_loss, f32([-1, -INF]), f32([2, 0]))
    assert (value, gradient.tolist()) == (2, [-2, 0])


def test_a_negative_normalizer_keeps_its_gradient():
    x, options = f32([[-1, -2], [-3, -4]]), {"class_weights": [1, -3], "normalizer": -2}
    value, gradient = loss_and_gradient(jaxloss.nll_loss, x, [0, 1], **options)
    assert (value, gradient.tolist()) == (5.5, [[0.5, 0], [0, -1.5]])


def test_half_precision_sum():
    x = np.full((70000, 2), -1, np.float16)
    assert jaxloss.nll_loss(x, np.zeros(70000, int), reduction="sum") == 70000


@kinds
def test_ignored_and_invalid_rows(kind):
    x = f32([[0.5, 0.5], [NAN, INF], [0, 0], [0.5, 0.5]])
    labels = np.array([0, -100, 2, -1])
    with pytest.raises(ValueError, match=r"got 2 at \(2,\) \(2 of 4"):
        FUNCTIONS[kind](x, labels)

    def total(x, labels):
        rows = FUNCTIONS[kind](x, labels, reduction="none")
        return rows.sum(), rows

    (_, rows), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(x, labels)
    assert np.isfinite(rows[0]) and np.isfinite(gradient[0]).all()
    assert rows[1] == 0 and not gradient[1].any()
    assert np.isnan(rows[2:]).all() and np.isnan(gradient[2:]).all()


@kinds
def test_empty_input(kind):
    assert FUNCTIONS[kind](np.zeros((0, 3), np.float32), []) == 0
    assert FUNCTIONS[kind](np.zeros((2, 0), np.float32), np.zeros((2, 0), np.float32)) == 0
