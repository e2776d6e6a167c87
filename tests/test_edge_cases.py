"""Inputs on which released libraries go wrong, by every route.

On the sharded route the classes lie on two shards.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests.helpers import INF, NAN, close, f32, loss_and_gradient

ROW = f32([1, 2, 3])
SMOOTH = {"label_smoothing": 0.1}
TINY = 2.7775888e-11

# name: logits, labels, options, loss, gradient
CASES = {
    "zero times inf": (
        [1, -INF, 2], [0.25, 0, 0.75], {}, 0.56326169, [0.01894142, 0, -0.01894142],
    ),
    "all ignored": ([ROW, ROW], [-100, -100], {}, 0, np.zeros((2, 3))),
    "class weight zero": (ROW, 0, {"class_weights": [0, 1, 1]}, 0, [0, 0, 0]),
    "nan in an ignored row": (
        [ROW, [NAN] * 3], [2, -100], {}, 0.40760596,
        [[0.09003057, 0.24472847, -0.33475904], [0, 0, 0]],
    ),
    "uint8 that equals -100": ([0] * 200, np.uint8(156), {}, 5.2983174, None),
    "uint8 ignore_index": (
        [ROW, [0, 0, 1]], np.uint8([2, 255]), {"ignore_index": 255}, 0.40760596, None,
    ),
    "int64 ignore_index": (
        [ROW, ROW], np.int64([2, 2**40]), {"ignore_index": 2**40}, 0.40760596, None,
    ),
    "float16 sum": (np.zeros((1, 70000), np.float16), [0], {}, 11.156251, None),
    "bfloat16 sum": (np.array([20, 17, 16], jnp.bfloat16), 0, {}, 0.0658839, None),
    "offset 2**24": ([2**24] * 3, 0, {}, 1.0986123, [-2 / 3, 1 / 3, 1 / 3]),
    "offset 1e4": ([10005, 1e4, 1e4], 0, {}, 0.013385902, None),
    "offset, soft": ([10005, 1e4, 1e4], [1.0, 0, 0], {}, 0.013385902, None),
    "offset, temperature": ([10015, 1e4, 1e4], 0, {"temperature": 3}, 0.013385902, None),
    "tiny loss": ([25, 0, 0], 0, {}, TINY, [-TINY, TINY / 2, TINY / 2]),
    "tiny loss, soft": ([0, 0, 25], [0, 0, 1.0], {}, TINY, [TINY / 2, TINY / 2, -TINY]),
    "huge loss": ([0, 200], 0, {}, 200, [-1, 1]),
    "soft labels of any mass": (
        ROW, [1.0, 0, 1], {}, 2.8152119, [-0.8199389, 0.4894569, 0.3304819],
    ),
    "smoothing, ignored at -100": ([ROW, [9, 0, 0]], [2, -100], SMOOTH, 0.50760596, None),
    "smoothing, ignored at 0": (
        [ROW, [9, 0, 0]], [2, 0], SMOOTH | {"ignore_index": 0}, 0.50760596, None,
    ),
    "weighted index": ([ROW, [0, 0, 1]], [2, 0], {"class_weights": [1, 2, 4]}, 0.63637371, None),
    "weighted one-hot": (
        [ROW, [0, 0, 1]], np.eye(3)[[2, 0]], {"class_weights": [1, 2, 4]}, 0.63637371, None,
    ),
    "smoothing across shards": ([0, 1, 2, 5], 0, {"label_smoothing": 0.2}, 4.6721724, None),
    "gradient across shards": (
        [0, 1, 2, 5], 0, {}, 5.0721724, [-0.9937312, 0.01704033, 0.04632042, 0.9303705],
    ),
    "an all -inf shard": ([-INF, -INF, 1, 2], 3, {}, 0.31326169, [0, 0, 0.26894142, -0.26894142]),
    "an all -inf shard, soft": (
        [-INF, -INF, 1, 2], [0, 0, 0, 1.0], {}, 0.31326169, [0, 0, 0.26894142, -0.26894142],
    ),
    "a cap keeps -inf": (
        [0, 0] + [-INF] * 1000, 0, {"softcap": 5}, 0.69314718, [-0.5, 0.5] + [0] * 1000,
    ),
    "a cap keeps -inf, soft": (
        [-INF, -INF, 0, 0], [0, 0, 1.0, 0], {"softcap": 5, "temperature": 0.5}, 0.69314718,
        [0, 0, -1, 1],
    ),
    "a cap bounds a finite fill": ([0, -1e9], 0, {"softcap": 5}, 0.00671535, None),
    "padded vocabulary": (
        [1, 2, 3, NAN], 2, SMOOTH | {"num_classes": 3}, 0.50760596,
        [0.05669724, 0.21139514, -0.26809238, 0],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_case(loss, name):
    x, labels, options, want, want_gradient = CASES[name]
    x = x if isinstance(x, np.ndarray) else f32(x)
    value, gradient = loss_and_gradient(loss, x, labels, **options)
    close(value, want, 2e-6, 0)
    assert np.isfinite(gradient).all()
    if want_gradient is not None:
        # 0.0189 is the difference of two numbers near 0.26, and carries their rounding.
        close(gradient, want_gradient, 4e-6, 0)


def test_zero_times_inf_in_forward_mode():
    def f(x):
        return jaxloss.cross_entropy(x, f32([0.25, 0, 0.75]), implementation="autodiff")

    close(jax.jacfwd(f)(f32([1, -INF, 2])), [0.01894142, 0, -0.01894142], atol=0)


@pytest.mark.parametrize("label", [-1, 3, np.int64(2**32 + 1), np.uint64(2**63), 2**32 - 100])
def test_concrete_labels_out_of_range_raise(loss, label):
    with pytest.raises(ValueError, match=rf"labels must lie in \[0, 3\), got {label}"):
        loss(ROW, label)


@pytest.mark.parametrize("labels", [[-1, 2], [3, 2], np.uint32([2**32 - 100, 2])])
def test_traced_labels_out_of_range_give_nan(loss, labels):
    def run(x, labels):
        return loss(x, labels, return_metrics=True)

    both = jax.jit(jax.value_and_grad(run, has_aux=True))
    (value, metrics), gradient = both(f32([ROW, ROW]), jnp.asarray(labels))
    assert np.isnan(value)
    assert np.isnan(np.asarray(gradient)[0]).all()
    assert metrics.invalid == 1


def test_wide_host_labels_do_not_wrap_under_a_traced_mask(loss):
    run = jax.jit(lambda mask: loss(f32([ROW, ROW]), np.int64([2, 2**32 + 1]), mask=mask))
    assert np.isnan(run(np.array([True, True])))
    close(run(np.array([True, False])), 0.40760596)


def test_traced_narrow_label_is_not_ignored(loss):
    close(jax.jit(loss)(np.zeros(200, np.float32), np.uint8(156)), 5.2983174)


def test_microbatches_add_up(loss):
    first = loss(f32([[0, 0]]), [0], normalizer=4)
    second = loss(f32([[0, 4]] * 3), [0] * 3, normalizer=4)
    close(first + second, 3.1868992)


def test_labels_never_broadcast(loss):
    with pytest.raises(ValueError, match="never broadcast"):
        loss(np.zeros((3, 3), np.float32), [2])


def test_second_derivatives(loss):
    hessian = jax.jit(jax.hessian(lambda x: loss(x, 2)))(ROW)
    close(np.asarray(hessian)[0], [0.08192507, -0.02203304, -0.05989202])
