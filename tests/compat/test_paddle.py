"""What `jaxloss.compat.paddle` does where the real Paddle has no answer on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxloss.compat import paddle
from tests import oracle
from tests.helpers import INF, NAN, axis_types, close, cpu_mesh, f32, loss_and_gradient, problem


def on_shards(mesh, **options):
    @jax.shard_map(
        mesh=mesh,
        in_specs=(P("data", "model"), P("data")),
        out_specs=(P("data"), P("data", "model")),
    )
    def mapped(x, y):
        return paddle.c_softmax_with_cross_entropy(x, y, return_softmax=True, **options)

    return mapped


@axis_types
@pytest.mark.parametrize("label_shape", [(4, 3), (4, 3, 1)])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.slow
def test_the_sharded_operator(kind, label_shape, inside):
    mesh, (x, y) = cpu_mesh(kind=kind), problem((4, 3, 16))
    want = oracle.dense(x, y, ignore_index=y[0, 0], reduction="none")
    options = {"group": "model", "return_softmax": True, "ignore_index": y[0, 0]}
    call = functools.partial(paddle.c_softmax_with_cross_entropy, **options)
    split = P("data", None, "model")
    if inside:
        call = jax.shard_map(call, in_specs=(split, P("data")), out_specs=(P("data"), split))
    with jax.set_mesh(mesh):
        x, y = jax.device_put((x, y.reshape(label_shape)), (split, P("data")))
        close(jax.jit(call)(x, y)[1], want.softmax)
        loss, gradient = loss_and_gradient(lambda x: call(x, y)[0], x)
    close(loss, want.loss[..., None])
    close(gradient, want.gradient)


def test_the_clip_uses_the_maximum_of_all_shards_and_spares_the_gradient():
    x, y = f32([[-INF, 1, 2, 1e4], [NAN] * 4]), np.array([1, -100])
    for clip, want in [(None, 9999), (64, 64)]:
        mapped = on_shards(cpu_mesh(), group="model", clip=clip)
        loss, gradient = loss_and_gradient(lambda x, f=mapped: f(x, y)[0], x)
        close(loss, [[want], [0]])
        close(gradient, [[0, -1, 0, 1], [0] * 4])


def test_the_clips_hessian_in_a_scan():
    def loss(x):
        return paddle.softmax_with_cross_entropy(x, [1], clip=1).sum()

    hessian = jax.jit(jax.hessian(lambda x: jax.lax.map(loss, x[None]).sum()))(f32([0, -5]))
    close(hessian, 0.19661193 * np.array([[1, -1], [-1, 1]]))


def test_a_shard_map_needs_a_group():
    x, y = problem((2, 8))
    with pytest.raises(ValueError, match=r"pass group=\(\)"):
        on_shards(cpu_mesh())(x, y)
    for clip in (None, 64):
        with pytest.raises(ValueError, match=r"group.*jax\.set_mesh"):
            paddle.c_softmax_with_cross_entropy(x, y, "model", clip=clip)
    close(
        paddle.c_softmax_with_cross_entropy(x, y),
        oracle.dense(x, y, reduction="none").loss[:, None],
    )


@pytest.mark.parametrize("soft", [False, True])
def test_row_weights_on_an_inner_axis(soft):
    """With smoothing, each row weighs `q . weight`, and ignored rows nothing."""
    (x, y), weight = problem((4, 3, 5), 1, soft), f32([1, 2, 4])
    if not soft:
        y[0] = -100
    q = 0.9 * (y if soft else y[:, None] == np.arange(3)[:, None]) + 0.1 / 3
    rows = np.einsum("ncd,c->nd", q, weight)
    want = oracle.dense(x, y, axis=1, label_smoothing=0.1, weights=rows)

    def loss(x, smoothing):
        return paddle.cross_entropy(
            x, y, weight, soft_label=soft, axis=1, label_smoothing=smoothing
        )

    got, gradient = jax.jit(jax.value_and_grad(loss))(x, 0.1)
    close(got, want.loss)
    close(gradient, want.gradient)


def test_probabilities_on_an_inner_axis_come_back():
    p, q = f32([[[0.5, 0.1], [0.5, 0.9]]]), f32([[[1, 0], [0, 1]]])
    loss, softmax = paddle.softmax_with_cross_entropy(
        p, q, soft_label=True, return_softmax=True, axis=1, use_softmax=False
    )
    close(loss, -np.log([[[0.5, 0.9]]]))
    close(softmax, p)


@pytest.mark.parametrize("clip", [None, 64])
def test_half_precision_gives_a_float32_loss(clip):
    x = jnp.array([[20, 17, 16]], jnp.bfloat16)
    loss, softmax = paddle.softmax_with_cross_entropy(x, [0], return_softmax=True, clip=clip)
    close(loss, [[0.0658839]])
    assert (loss.dtype, softmax.dtype) == (jnp.float32, jnp.bfloat16)


@pytest.mark.parametrize(
    "form",
    [list, np.array, lambda x: [x], lambda x: [[0, 2], np.array(x)], lambda x: jnp.array([x])],
)
def test_forms_of_lod(form):
    close(paddle.sequence_softmax(np.zeros((3, 1)), form([0, 2, 3])), [[0.5], [0.5], [1]])


@pytest.mark.parametrize("lod", [[1, 2, 6], [0, 2, 5], [0, 4, 2, 6], [1, 2, 3]])
def test_a_lod_that_does_not_cover_the_input(lod):
    x = np.zeros(6, np.float32)
    with pytest.raises(ValueError, match="pass their running sum"):
        paddle.sequence_softmax(x, lod)
    traced = jax.jit(lambda lod: jax.vjp(lambda x: paddle.sequence_softmax(x, lod), x))
    result, pull_back = traced(np.uint8(lod))
    assert np.isnan(result).all() and np.isnan(pull_back(x)[0]).all()
    close(traced(np.uint8([0, 2, 2, 6]))[0], [0.5] * 2 + [0.25] * 4)


@pytest.mark.parametrize(
    ("name", "label", "options", "error", "message"),
    [
        ("cross_entropy", [0, 3], {}, ValueError, "such rows, set ignore_index"),
        ("cross_entropy", [0, 2**32], {}, ValueError, "must lie in"),
        ("cross_entropy", [0, 1], {"soft_label": True}, TypeError, "needs a floating label"),
        ("cross_entropy", np.eye(2, 3), {}, TypeError, "soft_label=True"),
        (
            "cross_entropy",
            [0, 1],
            {"weight": [1.0]},
            ValueError,
            r": weight must have shape \(3,\)",
        ),
        ("cross_entropy", [0, 1], {"clip": -64}, ValueError, "clip must be positive"),
        ("cross_entropy", [0, 1], {"clip": 64, "use_softmax": False}, ValueError, "needs use_"),
        ("softmax_with_cross_entropy", np.eye(2, 3), {}, TypeError, "soft_label=True"),
        ("c_softmax_with_cross_entropy", np.eye(2, 3), {}, TypeError, "integer class"),
        ("c_softmax_with_cross_entropy", [[0, 1], [1, 2]], {}, ValueError, "do not fit"),
        ("nll_loss", np.eye(2, 3), {}, TypeError, "integer class"),
        ("sequence_softmax", [0, 2], {}, ValueError, r"must be \[T\] or \[T, 1\]"),
    ],
    ids=range(12),
)
def test_bad_arguments(name, label, options, error, message):
    with pytest.raises(error, match=f"^{name}(?=: ).*{message}"):
        getattr(paddle, name)(np.zeros((2, 3), np.float32), label, **options)


def test_target_is_another_name_for_label():
    x, y = problem((4, 3))
    assert paddle.cross_entropy(input=x, target=y) == paddle.cross_entropy(x, y)
    with pytest.raises(TypeError, match="not both"):
        paddle.cross_entropy(x, y, target=y)


def test_integer_one_hot_labels_need_soft_label():
    x, y = problem((4, 3))
    one_hot = np.eye(3, dtype=int)[y]
    close(paddle.cross_entropy(x, one_hot, soft_label=True), paddle.cross_entropy(x, y))
    for function in (paddle.cross_entropy, paddle.nll_loss, paddle.c_softmax_with_cross_entropy):
        with pytest.raises(TypeError, match=r"label .*\(4, 3\)"):
            function(x, one_hot)


def test_forward_mode_points_to_a_function_that_has_it():
    x, y = problem((4, 3))
    with pytest.raises(TypeError, match=r"compat\.paddle has no such argument.* own function"):
        jax.jacfwd(paddle.cross_entropy)(x, y)
