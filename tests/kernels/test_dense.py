"""The dense kernel in each of its tilings, at sizes that leave every kind of edge."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxloss
from tests import oracle
from tests.helpers import INF, NAN, close, every_option, f32, near, problem

pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("ignore:jaxloss.* a single class")]
hopper_only = pytest.mark.gpu  # Too large for the interpreter.

loss = functools.partial(jaxloss.cross_entropy, axis=1, implementation="mosaic_gpu")
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32

SHAPES = {
    "one class": ((5, 1), F32),
    "short rows": ((131, 19), BF16),
    "short rows, four steps": ((130, 102), F32),
    "one lane": ((129, 8), BF16),
    "four lanes, copied": ((35, 40), F16),
    "a warp, no vectors": ((5, 1001), BF16),
    "eight lanes, copied": ((19, 1000), BF16),
    "short vectors": ((9, 300), BF16),
    "a block": ((2, 8192), BF16),
    "a block, skewed": ((5, 4099), F32),
    "two blocks, skewed": ((3, 50257), BF16),
    "four blocks": ((2, 40008), F32),
    "inner axis": ((2, 19, 7, 19), BF16),
    "inner axis, three steps": ((2, 45, 1026), F32),
    "short inner axis": ((3, 70, 5), BF16),
}
LARGE_SHAPES = {
    "odd rows and classes": ((511, 50257), BF16),
    "eight blocks, skewed": ((67, 262147), F16),
    "eight large blocks": ((33, 262144), F32),
    "no stash": ((3, 500001), F32),
    "no stash, aligned": ((3, 1000000), BF16),
    "inner axis, no stash": ((2, 1001, 130), F32),
    "a warp, widest": ((9, 4095), F32),
}
every_shape = pytest.mark.parametrize(
    ("shape", "dtype"),
    [pytest.param(*case, id=name) for name, case in SHAPES.items()]
    + [pytest.param(*case, id=name, marks=hopper_only) for name, case in LARGE_SHAPES.items()],
)


def with_labels_at_the_edges(shape, dtype):
    x, labels = problem(shape, 1)
    labels.flat[:3] = [0, shape[1] - 1, shape[1] // 2][: labels.size]
    return x.astype(dtype), labels


@every_shape
def test_each_row_and_the_gradient(shape, dtype):
    x, labels = with_labels_at_the_edges(shape, dtype)
    want = oracle.dense(x, labels, axis=1, reduction="none")
    close(loss(x, labels, reduction="none"), want.loss)
    gradient = jax.jit(jax.grad(lambda x: loss(x, labels, reduction="sum")))(x)
    info = jnp.finfo(dtype)
    close(gradient, want.gradient, 0.51 * float(info.eps) + 1e-5, float(info.smallest_subnormal))


@every_shape
def test_options_and_garbage(shape, dtype):
    classes = max(shape[1] - 3, 1)
    x, labels = with_labels_at_the_edges(shape, dtype)
    labels = np.minimum(labels, classes - 1)
    # Each label is one of two equal peaks, and counts as correct if it is the first.
    peaks = np.expand_dims(labels, 1)
    np.put_along_axis(x, peaks, 12, 1)
    np.put_along_axis(x, (peaks * 7 + 5) % classes, 12, 1)
    options = every_option(labels.shape, shape[1], classes) | {"class_weights": None}
    options["mask"].flat[:2] = True, False
    dirty = np.where(np.expand_dims(options["mask"], 1), x, NAN).astype(dtype)
    dirty[:, classes:] = INF

    want = oracle.dense(x, labels, axis=1, reduction="sum", **options)
    both = functools.partial(loss, reduction="sum", return_metrics=True, **options)
    (value, metrics), gradient = jax.jit(jax.value_and_grad(both, has_aux=True))(dirty, labels)
    close(value, want.loss)
    close(metrics.correct, want.correct)
    info = jnp.finfo(dtype)
    # With smoothing an entry is a difference of terms of about 1 / classes.
    floor = 1e-6 / classes + float(info.smallest_subnormal)
    close(gradient, want.gradient, 0.51 * float(info.eps) + 2e-5, floor)


@every_shape
def test_soft_labels_on_confident_rows(shape, dtype):
    """Row 0 is one-hot on a peak at the last class, so its gradient is tiny."""
    x, soft = problem(shape, 1, soft=True)
    x[0, -1], soft[0], soft[0, -1] = 30, 0, 1
    x, soft = x.astype(dtype), soft.astype(dtype)
    want = oracle.dense(x, soft, axis=1, reduction="none")
    close(loss(x, soft, reduction="none"), want.loss, 3e-5, 1e-15)
    gradient = jax.jit(jax.grad(functools.partial(loss, reduction="sum")))(x, soft)
    info = jnp.finfo(dtype)
    rounding, floor = 0.51 * float(info.eps) + 3e-5, float(info.smallest_subnormal)
    close(gradient[0], want.gradient[0], rounding, max(floor, 1e-15))
    close(gradient, want.gradient, rounding, floor + 1e-5 / shape[1])


@every_shape
def test_soft_labels_of_another_type_with_ties_options_and_garbage(shape, dtype):
    classes, batch = max(shape[1] - 3, 1), (shape[0], *shape[2:])
    x, soft = problem(shape, 1, soft=True)
    x[0, [0, classes // 2, classes - 1]], soft[0, [0, classes - 1]] = 12, 4
    x, soft = x.astype(dtype), soft.astype(BF16 if dtype == F32 else F32)
    options = every_option(batch, shape[1], classes) | {"class_weights": None}
    options["mask"][0], options["mask"][1] = True, False
    want = oracle.dense(x, soft, axis=1, reduction="sum", **options)
    for array in (x, soft):
        array[1], array[:, classes:] = NAN, INF

    both = functools.partial(loss, reduction="sum", return_metrics=True, **options)
    (value, metrics), gradient = jax.jit(jax.value_and_grad(both, has_aux=True))(x, soft)
    close(value, want.loss)
    close(metrics.correct, want.correct)
    info = jnp.finfo(dtype)
    floor = 1e-5 / classes + float(info.smallest_subnormal)
    close(gradient, want.gradient, 0.51 * float(info.eps) + 2e-5, floor)


@every_shape
def test_the_entropy(shape, dtype):
    x, labels = with_labels_at_the_edges(shape, dtype)
    options = {"axis": 1, "temperature": 0.7, "implementation": "mosaic_gpu"}
    _, entropy = jaxloss.log_probs(x, labels, return_entropy=True, **options)
    close(entropy, oracle.entropy(np.moveaxis(oracle.wide(x), 1, -1), 0.7), 2e-5)


@pytest.mark.parametrize("shape", [(3, 7), (3, 300), (3, 20001)], ids=str)
def test_bad_rows_get_a_nan_gradient_and_spare_the_others(shape):
    x, labels = problem(shape)
    want = oracle.dense(x, labels, reduction="sum").gradient
    labels[0], x[1, (labels[1] + 1) % shape[1]] = shape[1], NAN
    value, gradient = jax.jit(jax.value_and_grad(functools.partial(loss, reduction="sum")))(
        x, labels
    )
    assert np.isnan(value) and np.isnan(gradient[:2]).all()
    close(gradient[2], want[2])


def test_gradients_in_the_other_inputs_beside_the_early_one():
    x, labels = problem((5, 70))
    options = every_option((5,), 70) | {"label_smoothing": 0.0}
    inputs = {name: f32(options.pop(name)) for name in ("weights", "class_weights", "temperature")}

    def gradients(implementation):
        def call(x, inputs):
            return loss(x, labels, **options, **inputs, implementation=implementation)

        return jax.jit(jax.grad(call, (0, 1)))(x, inputs)

    jax.tree.map(near, gradients("mosaic_gpu"), gradients("autodiff"))


@pytest.mark.parametrize("scale", [1.0, -3.0, 2.0**15])
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_loss_scale_comes_before_the_rounding(jit, scale):
    x, labels = problem((4, 300))
    x = x.astype(F16)
    want = oracle.dense(x, labels, normalizer=2.0**15).gradient * scale
    gradient = jit(jax.grad(lambda x: loss(x, labels, normalizer=2.0**15) * scale))(x)
    close(gradient, want, 0.51 * 2.0**-10, 2.0**-24)


def test_a_cotangent_for_each_row():
    x, labels = problem((5, 70))
    cotangent = f32([1, 0, -2, 1e-3, 7])
    _, pull_back = jax.vjp(lambda x: loss(x, labels, reduction="none"), x)
    want = oracle.dense(x, labels, weights=cotangent, reduction="sum")
    close(pull_back(cotangent)[0], want.gradient)


@pytest.mark.parametrize(
    "mapped", [(0, 0, None), (None, 0, None), (None, None, 0), (1, 0, 0)], ids=str
)
def test_vmap_over_any_argument(mapped):
    x, labels = problem((3, 3, 70))
    args = [
        a[0] if at is None else a
        for a, at in zip((x, labels, f32([0.5, 2, 3])), mapped, strict=True)
    ]

    def run(implementation):
        def call(x, labels, temperature):
            return loss(x, labels, temperature=temperature, implementation=implementation)

        inner = jax.vmap(jax.value_and_grad(call), mapped)
        return jax.jit(jax.vmap(lambda t: inner(*args[:2], args[2] * t)))(f32([1, 0.5]))

    jax.tree.map(near, run("mosaic_gpu"), run("autodiff"))


def test_checkpoint_and_scan():
    x, labels = problem((2, 3, 70))
    want = oracle.dense(x, labels, reduction="sum")

    def total(x):
        step = jax.checkpoint(lambda pair: loss(*pair, reduction="sum"))
        return lax.map(step, (x, labels)).sum()

    inside = jax.value_and_grad(functools.partial(loss, reduction="sum"))
    close(jax.jit(jax.grad(total))(x), want.gradient)
    close(jax.jit(lambda *xy: lax.map(lambda p: inside(*p), xy))(x, labels)[1], want.gradient)


def test_with_64_bit_types_and_strict_promotion():
    x, labels = problem((2, 4099))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        value, gradient = jax.value_and_grad(loss)(x, jnp.asarray(labels))
    want = oracle.dense(x, labels)
    close(value, want.loss)
    close(gradient, want.gradient)


@hopper_only
@pytest.mark.parametrize("classes", [50257, 262144])
def test_a_busy_gpu_repeats_its_results(classes):
    """A race between the blocks of a cluster once in 10**5 rows would show here."""
    x = jax.random.normal(jax.random.key(0), (2048, classes), BF16)
    labels = jnp.arange(2048) * 23
    both = jax.jit(lambda x: (loss(x, labels, reduction="none"), jax.grad(loss)(x, labels)))
    first = both(x)
    close(first[0], loss(x, labels, reduction="none", implementation="xla"))
    for _ in range(200):
        assert all(map(jnp.array_equal, both(x), first))


@hopper_only
@pytest.mark.parametrize(
    "shape",
    [(42801, 50257), (16385, 131072), (2**21 + 70001, 1000), (2**26 + 5, 33), (65, 33, 2**20)],
    ids=str,
)
def test_offsets_past_32_bits(shape):
    assert np.prod(shape) > 2**31
    x, labels = problem((2, *shape[1:]), 1)
    x = x.astype(BF16)

    @jax.jit
    def last_rows(x, labels):
        x, labels = (
            jnp.zeros((shape[0], *a.shape[1:]), a.dtype).at[-2:].set(a) for a in (x, labels)
        )
        gradient = jax.grad(functools.partial(loss, reduction="sum"))(x, labels)
        return loss(x, labels, reduction="none")[-2:], gradient[-2:]

    value, gradient = last_rows(x, labels)
    want = jax.grad(functools.partial(loss, reduction="sum", implementation="xla"))(f32(x), labels)
    close(value, loss(x, labels, reduction="none", implementation="xla"))
    close(gradient, want, 2.0**-8 + 1e-5, 0)
