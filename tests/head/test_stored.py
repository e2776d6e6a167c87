"""Gradients that come from what the forward pass kept: a matrix, or for a frozen weight less."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.head.test_cross_entropy import BOUNDS, check, with_gradients
from tests.helpers import (
    INF,
    NAN,
    axis_types,
    close,
    cpu_mesh,
    every_option,
    f32,
    head_problem,
    near,
)

KERNEL = {"implementation": "mosaic_gpu"}
HALVES = ("bfloat16", "float16")


def routes(*dtypes):
    cases = [pytest.param({}, dtype, marks=pytest.mark.slow, id=dtype) for dtype in dtypes]
    cases += [
        pytest.param(KERNEL, dtype, marks=pytest.mark.kernel, id=f"kernel-{dtype}")
        for dtype in dtypes
        if dtype in HALVES
    ]
    return pytest.mark.parametrize(("way", "dtype"), cases)


@routes(*HALVES)
@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_smoothing_without_a_cap(way, dtype, schedule):
    arrays = head_problem((11,), 12, 300, 290, jnp.dtype(dtype))
    options = every_option((11,), 300, 290) | {"class_weights": None, "softcap": None}
    check(arrays, way | {"schedule": schedule, "chunk_size": 8}, "hv", **options)


@routes(*HALVES)
@pytest.mark.parametrize(
    ("spread", "offset", "options"),
    [
        (2**-8, 0, {}),
        (1, 300, {}),
        (2**18, 0, {"temperature": 2.0**18}),
        (2**-22, 0, {"temperature": 2.0**-22}),
        (40, 0, {"softcap": 10.0}),
    ],
    ids=["nearly uniform", "far from 0", "huge", "tiny", "saturated"],
)
def test_the_entropys_gradient_from_half_precision_logits(way, dtype, spread, offset, options):
    """The logits are the bias, so that they have all of float32's digits and range."""
    bias = f32(np.random.default_rng(0).normal(size=300) * 2 * spread + offset)
    bias[7] = -INF

    def entropy(table):
        given = {"bias": bias, "schedule": "stored", "return_entropy": True, **options, **way}
        return jaxloss.linear_log_probs(jnp.ones((1, 1), dtype), table, [3], **given)[1][0]

    want = oracle.derivative(lambda x: oracle.entropy(x, **options), np.maximum(bias, -1e30))
    got = jax.jit(jax.grad(entropy))(jnp.zeros((300, 1)))[:, 0]
    near(np.delete(got, 3), np.delete(want, 3), 2 * BOUNDS[dtype])
    # The label's entry is not stored. On every schedule it is a float32 difference of terms near 1.
    close(got[3], want[3], BOUNDS[dtype], 1e-6 / options.get("temperature", 1))


@routes("float16")
@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_float16_keeps_the_digits_of_a_confident_row(way, dtype, schedule):
    hidden, table, bias, _ = head_problem((2,), 4, 100, dtype=np.float16)
    bias[5] += 35
    want = oracle.linear(hidden, table, [5, -100], bias)
    options = way | {"schedule": schedule, "scale": 2.0**40}
    _, gradients = with_gradients(hidden, table, [5, -100], bias, **options)
    near(np.delete(gradients[1], 5, 0), np.delete(want.gradients[1], 5, 0) * 2.0**40, 2**-9)


@routes("float16")
@pytest.mark.parametrize("entropy", [0, 1])
def test_a_loss_scale_on_rows_whose_other_classes_underflow(way, dtype, entropy):
    leads = np.array([[2], [70], [82], [95], [300]], dtype)
    table = f32(np.arange(20)[:, None] == 5)

    def total(hidden, table, **options):
        found = jaxloss.linear_log_probs(hidden, table, [5] * 5, return_entropy=True, **options)
        return 2.0**15 * (found[0] + found[1] if entropy else found[0]).sum()

    got = jax.jit(jax.grad(lambda *arrays: total(*arrays, schedule="stored", **way), (0, 1)))
    want = jax.jit(jax.grad(lambda *arrays: total(*arrays, implementation="autodiff"), (0, 1)))
    for ours, theirs in zip(got(leads, table), want(leads, table), strict=True):
        near(ours, f32(theirs), 2 * BOUNDS[dtype])


def check_frozen(way, dtype, layout, **changes):
    hidden, table, bias, labels = head_problem((2, 6), 5, 300, 290, jnp.dtype(dtype))
    options = (
        every_option((2, 6), 300, 290) | {"reduction": "none", "class_weights": None} | changes
    )
    cotangent = f32(np.arange(12).reshape(2, 6) - 3)
    padded = np.where(np.arange(300)[:, None] < 290, table, NAN).astype(dtype)

    def reference(temperature):
        given = options | {"temperature": temperature}
        return oracle.linear(hidden, table, labels, bias, cotangent, **given)

    def ours(hidden, temperature):
        given = options | way | {"temperature": temperature, "bias": bias, "chunk_size": 4}
        weight = padded if layout == "vh" else padded.T
        losses = jaxloss.linear_cross_entropy(hidden, weight, labels, **given)
        return (losses * cotangent).sum(), losses

    spoiled = np.where(labels[..., None] < 0, NAN, hidden).astype(dtype)
    gradients, losses = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(spoiled, 0.7)
    close(losses, reference(0.7).loss)
    near(gradients[0], reference(0.7).gradients[0], BOUNDS[dtype])
    near(gradients[1], oracle.derivative(lambda t: (reference(t).loss * cotangent).sum(), 0.7))


@routes("float32", *HALVES)
@pytest.mark.parametrize(
    ("layout", "without"), [("vh", {"softcap": None}), ("hv", {"label_smoothing": 0})]
)
def test_a_frozen_weight(way, dtype, layout, without):
    check_frozen(way, dtype, layout, **without)


@axis_types
@pytest.mark.slow
def test_a_frozen_weight_on_a_mesh(kind):
    mesh = {"mesh": cpu_mesh((2, 2), kind), "vocab_axis_name": "model"}
    check_frozen(mesh, "bfloat16", "vh", softcap=None)


@routes("float32", "bfloat16")
def test_distilling_into_a_frozen_weight(way, dtype):
    hidden, table, _, _ = head_problem((5,), 3, 8, dtype=jnp.dtype(dtype))
    teacher, teacher_table, _, _ = head_problem((5,), 6, 8, dtype=jnp.dtype(dtype), seed=1)
    logits, cotangent = oracle.wide(teacher) @ oracle.wide(teacher_table).T, f32([1, -2, 0, 3, 1])

    def ours(hidden):
        arrays, options = (hidden, table, teacher, teacher_table), {"chunk_size": 2, **way}
        return jaxloss.linear_distillation_loss(*arrays, reduction="none", **options) @ cotangent

    def reference(hidden):
        return oracle.divergence("kl", logits, hidden @ oracle.wide(table).T) @ cotangent

    near(jax.jit(jax.grad(ours))(hidden), oracle.derivative(reference, hidden), BOUNDS[dtype])


@routes("bfloat16")
def test_one_forward_pass_serves_several_cotangents(way, dtype):
    hidden, table, _, labels = head_problem((3,), 4, 9, dtype=jnp.dtype(dtype))

    def log_probs(table):
        return jaxloss.linear_log_probs(hidden, table, labels, schedule="stored", **way)

    _, pull_back = jax.vjp(log_probs, table)
    for row, cotangent in zip(jax.jit(jax.jacrev(log_probs))(table), np.eye(3), strict=True):
        want = oracle.linear(hidden, table, labels, 0.0, -cotangent, reduction="none").gradients[1]
        near(row, want, BOUNDS[dtype])
        near(pull_back(f32(cotangent))[0], want, BOUNDS[dtype])
