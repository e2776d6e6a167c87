"""`implementation="autodiff"` gives forward mode to the functions that have a `custom_vjp`."""

import functools

import jax
import numpy as np
import pytest

import jaxloss
from tests.helpers import NAN, close, f32, near, own_error_first, problem

X, DIRECTION = (problem((6, 3), seed=seed)[0] for seed in (0, 1))
SOFT = problem((6, 3), soft=True)[1]
PROBS = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
# Every function leaves out the last row, which holds NaN.
LABELS, IDS = np.array([0, 2, 1, 1, 0, -100]), np.array([0, 2, 0, 2, 2, -1])
HAS = np.arange(3) != (LABELS[:, None] + 1) % 3
ROWS = {"labels": LABELS, "label_smoothing": 0.1, "class_weights": f32([1, 2, 3])}
SOFT_ROWS = {"labels": SOFT * (IDS[:, None] >= 0)}
SEGMENTS = {"segment_ids": IDS, "num_segments": 3}

CALLS = {
    "cross_entropy_from_probs": (PROBS, ROWS),
    "nll_loss": (np.log(PROBS), ROWS),
    "cross_entropy_from_probs, soft labels": (PROBS, SOFT_ROWS),
    "nll_loss, soft labels": (np.log(PROBS), SOFT_ROWS),
    "focal_loss": (X, {"labels": LABELS, "gamma": 0.5, "class_mask": HAS}),
    "log_probs": (X, {"labels": LABELS, "class_mask": HAS}),
    "sequence_softmax": (X, {"lengths": [2, 0, 3]}),
    "segment_softmax": (X, SEGMENTS),
    "segment_log_softmax": (X, SEGMENTS),
    "segment_cross_entropy": (X, {"labels": SOFT, "weights": f32([1, 2, 3]), **SEGMENTS}),
}


def call(name, implementation):
    x, options = CALLS[name]
    function = getattr(jaxloss, name.partition(",")[0])
    function = functools.partial(function, implementation=implementation, **options)
    return function, np.where(IDS[:, None] < 0, NAN, x)


def squared(function, x):
    result = function(x)
    return ((result[:5] if result.ndim else result) ** 2).sum()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_forward_mode_agrees_with_the_custom_rule(name):
    (forward, x), (reverse, _) = call(name, "autodiff"), call(name, None)
    value, tangent = jax.jit(lambda x: jax.jvp(forward, (x,), (DIRECTION,)))(x)
    want, jacobian = jax.jit(lambda x: (reverse(x), jax.jacrev(reverse)(x)))(x)
    close(value, want)
    near(tangent, np.tensordot(jacobian, DIRECTION))
    assert np.asarray(tangent).any()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_the_hessian_is_the_slope_of_the_gradient(name):
    function, x = call(name, "autodiff")
    total = functools.partial(squared, function)
    hessian = jax.jit(jax.hessian(total))(x)
    with jax.enable_x64():
        gradient, step = jax.jit(jax.grad(total)), 1e-7 * DIRECTION.astype(float)
        want = np.asarray(gradient(x + step) - gradient(x - step)) / 2e-7
    near(np.tensordot(hessian, DIRECTION), want)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_the_default_has_a_hessian_through_a_checkpoint(name):
    def hessian(implementation):
        function, x = call(name, implementation)
        return jax.jit(jax.hessian(jax.checkpoint(functools.partial(squared, function))))(x)

    near(hessian(None), hessian("autodiff"))


@own_error_first
@pytest.mark.parametrize("name", CALLS)
def test_the_default_refuses_forward_mode(name):
    function, x = call(name, None)
    with pytest.raises(TypeError, match=r'no forward mode.*pass implementation="autodiff"'):
        jax.jvp(function, (x,), (DIRECTION,))


@pytest.mark.parametrize("name", CALLS)
def test_an_unknown_implementation_is_told_of_autodiff(name):
    function, x = call(name, "forward")
    message = f"{function.func.__name__}: implementation must be one of .*autodiff"
    with pytest.raises(ValueError, match=message):
        function(x)


def test_a_probability_of_0_has_tangent_0():
    function = functools.partial(
        jaxloss.cross_entropy_from_probs, labels=[0, 1], reduction="none", implementation="autodiff"
    )
    _, tangent = jax.jvp(function, (f32([[0, 1], [0, 0.5]]),), (np.ones((2, 2), np.float32),))
    close(tangent, [0, -2])
