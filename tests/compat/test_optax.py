"""`jaxloss.compat.optax` against the real optax, and each place where it differs on purpose."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import collectives
from jaxloss.compat import optax as ours
from tests.helpers import (
    INF,
    NAN,
    axis_types,
    close,
    compiled,
    cpu_mesh,
    f32,
    gpu_formulation,
    loss_and_gradient,
    place,
    problem,
)

INTEGER, SOFT = "softmax_cross_entropy_with_integer_labels", "softmax_cross_entropy"
SAFE = "safe_softmax_cross_entropy"
integer, soft = getattr(ours, INTEGER), getattr(ours, SOFT)
SHAPE = (3, 4, 5)


def both(name):
    return getattr(ours, name), getattr(optax.losses, name)


def everything(function, x, y, **options):
    """The value, a tangent and the cotangents, in every floating argument."""
    moving = (x, y) if y.dtype.kind == "f" else (x,)

    @jax.jit
    def run(*moving):
        def loss(x, y=y):
            return function(x, y, **options)

        value, tangent = jax.jvp(loss, moving, jax.tree.map(jnp.cos, moving))
        cotangent = jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape)
        return value, tangent, *jax.vjp(loss, *moving)[1](cotangent)

    return run(*moving)


def agree(name, x, y, **options):
    for got, want in zip(*(everything(f, x, y, **options) for f in both(name)), strict=True):
        assert got.dtype == want.dtype
        close(got, want, atol=1e-5)


def random_mask(shape):
    where = np.random.default_rng(2).random(shape) < 0.6
    where[0] = False
    return where


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures(name):
    got, want = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in both(name)
    )
    assert got == want


@pytest.mark.parametrize("axis", [-1, 1, (1, 2), (2, 0), (-1, -2), (0, 1, 2), (1,)], ids=str)
@pytest.mark.parametrize("masked", [None, "rows", "classes"])
@pytest.mark.slow
def test_integer_labels(axis, masked):
    """A random `where` leaves out whole rows, and the labels' own classes too."""
    x, _ = problem(SHAPE)
    batch = tuple(np.delete(SHAPE, axis))
    y = np.random.default_rng(1).integers(x.size // np.prod(batch, dtype=int), size=batch)
    where = {"rows": random_mask(batch or 1).reshape(batch), "classes": random_mask(SHAPE)}
    agree(INTEGER, x, np.asarray(y), axis=axis, where=where.get(masked))


@pytest.mark.parametrize("axis", [-1, 0, (0, 1), (2, 0), None], ids=str)
@pytest.mark.parametrize("masked", [None, "rows", "classes"])
@pytest.mark.slow
def test_soft_labels(axis, masked):
    x, y = problem(SHAPE, soft=True)
    rows = SHAPE if axis is None else tuple(np.delete(SHAPE, axis))
    where = {"rows": random_mask(rows), "classes": random_mask(SHAPE)}.get(masked)
    got, want = (everything(f, x, y, axis=axis, where=where) for f in both(SOFT))
    # optax's derivatives in the labels are NaN at the classes that `where` leaves out.
    want = (want[0], want[2], np.nan_to_num(want[3]))
    for a, b in zip((got[0], *got[2:]), want, strict=True):
        close(a, b, atol=1e-5)
    cotangent = np.cos(np.arange(got[0].size)).reshape(got[0].shape)
    close((got[1] * cotangent).sum(), (got[2] * np.cos(x) + got[3] * np.cos(y)).sum(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "logits", "labels"),
    [
        (SAFE, (5,), (5,)),
        (SAFE, SHAPE, SHAPE),
        (SOFT, SHAPE, (5,)),
        (SOFT, SHAPE, (3, 1, 1)),
        (SOFT, SHAPE, ()),
        (SOFT, (4, 5), SHAPE),
        (SOFT, (0, 5), (0, 5)),
        (INTEGER, (5,), ()),
        (INTEGER, SHAPE, (3, 1)),
        (INTEGER, (1, 4, 5), (3, 4)),
        (INTEGER, (0, 5), (0,)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_broadcasting(name, logits, labels):
    y = np.random.default_rng(1).random(labels) * 5
    with jax.numpy_rank_promotion("allow"):
        agree(name, problem(logits)[0], np.asarray(y, np.int32 if name == INTEGER else np.float32))


def test_where_may_have_more_rows_than_the_logits():
    agree(INTEGER, problem((1, 8))[0], np.arange(4), where=np.array([True, False, True, True]))


def test_a_mask_of_classes_for_all_rows():
    x, y = problem(SHAPE)
    agree(INTEGER, x, y, where=np.array([[[True, True, False, True, False]]]))


@pytest.mark.parametrize("name", [INTEGER, SOFT])
@pytest.mark.parametrize("where", [[True, False], [[True, True, False], [False] * 3]], ids=str)
def test_nan_that_where_leaves_out_reaches_nothing(name, where):
    x = f32([[0, 0, NAN if np.ndim(where) == 2 else -1e9], [NAN] * 3])
    y = np.array([0, 0]) if name == INTEGER else f32([[1, 0, 0]] * 2)
    loss, gradient = loss_and_gradient(getattr(ours, name), x, y, where=np.array(where))
    close(loss, [np.log(2), 0])
    close(gradient, [[-0.5, 0.5, 0], [0, 0, 0]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("x64", [False, True])
def test_result_types(dtype, x64):
    with jax.enable_x64(x64):
        x = np.zeros((2, 3), jnp.dtype(dtype))
        kinds = ("bool", "uint8", "int32", "bfloat16", "float16", "float32", "float64")
        calls = [(SOFT, np.ones((2, 3), jnp.dtype(kind))) for kind in kinds]
        calls += [(SOFT, 0.5), (SAFE, x), (INTEGER, np.zeros(2, np.uint8))]
        for name, y in calls:
            got, want = (jax.eval_shape(functools.partial(f, labels=y), x) for f in both(name))
            assert (got.shape, got.dtype) == (want.shape, want.dtype), (name, y)


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "reverse twice": lambda f: jax.jacrev(jax.grad(f)),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "linearize": lambda f: lambda x, y: jax.linearize(lambda x: f(x, y), x)[1](x * x),
    "inner jit": lambda f: jax.jacfwd(jax.jit(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "per example": lambda f: jax.vmap(jax.grad(f)),
    "vmap inside": lambda f: jax.grad(lambda x, y: jax.vmap(f, (None, 0))(x[0], y).sum()),
    "hessian of a scan": lambda f: jax.hessian(
        lambda x, y: jax.lax.map(lambda a: f(*a), (x, y)).sum()
    ),
    "scan": lambda f: jax.grad(lambda x, y: jax.lax.map(lambda a: f(*a), (x, y)).sum()),
}


@pytest.mark.parametrize("name", [INTEGER, SOFT])
@pytest.mark.parametrize(
    "transform",
    [pytest.param(name, marks=[pytest.mark.every_jax] * ("scan" in name)) for name in TRANSFORMS],
)
@pytest.mark.slow
def test_transforms(name, transform):
    x, y = problem((3, 5), soft=name == SOFT)
    got, want = (
        jax.jit(TRANSFORMS[transform](lambda x, y, f=f: (f(x, y) ** 2).sum()))(x, y)
        for f in both(name)
    )
    close(got, want, atol=1e-4)


@pytest.mark.parametrize("name", [INTEGER, SOFT])
@pytest.mark.parametrize(("shape", "axis"), [((16, 1028), -1), ((2, 19, 8), 1)])
@pytest.mark.slow
def test_transforms_by_the_gpu_route(name, shape, axis):
    with gpu_formulation():
        agree(name, *problem(shape, axis, soft=name == SOFT), axis=axis)


@axis_types
@pytest.mark.parametrize("name", [INTEGER, SOFT])
@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.slow
def test_meshes(kind, name, by_class):
    mesh, (x, y) = cpu_mesh(kind=kind), problem((8, 512), soft=name == SOFT)
    where = random_mask(x.shape if by_class else 8)

    def step(x, y, where):
        def loss(x):
            return getattr(ours, name)(x, y, where=where).sum()

        return jax.jvp(loss, (x,), (jnp.cos(x),)), jax.grad(loss)(x)

    with jax.set_mesh(mesh):
        placed = [place(mesh, a, *("data", "model")[: a.ndim]) for a in (x, y, where)]
        program = compiled(step, *placed)
        got = program(*placed)
    jax.tree.map(functools.partial(close, atol=1e-4), got, jax.jit(step)(x, y, where))
    assert max(c.entries for c in collectives(program)) < 128


def test_data_parallel_shard_map():
    x, y = problem((8, 6))

    @jax.shard_map(mesh=cpu_mesh(), in_specs=P("data"), out_specs=P("data"))
    def mapped(x, y):
        return integer(x, y)

    for got, want in zip(everything(mapped, x, y), everything(integer, x, y), strict=True):
        close(got, want)


def test_the_backward_pass_is_jaxloss_own():
    """Forward mode costs reverse mode nothing: a loss scale still comes before the rounding."""
    x, y = np.float16([[0, -18, -19]]), np.array([0])

    def gradient(function):
        return jax.jit(jax.grad(lambda x: function(x, y).astype(float).sum() * 2**15))(x)

    assert gradient(integer)[0, 2] > 1e-4
    close(gradient(integer), gradient(jaxloss.cross_entropy), rtol=0, atol=0)


def test_an_eager_call_under_the_transfer_guard():
    logits, labels = jnp.zeros((2, 4)), jnp.array([-1, 3])
    with jax.transfer_guard("disallow"):
        losses = ours.softmax_cross_entropy_with_integer_labels(logits, labels)
    close(losses, [0, np.log(4)])


def test_eager_calls_compile_once(caplog):
    x, y = problem((3, 7))
    step = jax.grad(lambda x: integer(x, y).sum())
    step(x)
    with jax.log_compiles():
        step(x + 1)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: integer(x, x), TypeError, "call softmax_cross_entropy"),
        (lambda x: integer(x.astype(int), [0, 0]), TypeError, "logits must be floating"),
        (lambda x: integer(x, [[0], [0]]), ValueError, r"must have shape \(2,\)"),
        (lambda x: integer(x, [0, 0, 0]), ValueError, "do not broadcast"),
        (lambda x: integer(x, [0, 0], axis=2), ValueError, "out of bounds"),
        (lambda x: integer(x, [0, 0], where=[1.0, 0.0]), TypeError, "where must be boolean"),
        (lambda x: integer(x, [0, 0], where=[True] * 3), ValueError, r"where \(3,\)"),
        (lambda x: soft(x, [0, 1]), ValueError, "with_integer_labels"),
        (lambda x: soft(x, x[None], axis=1), ValueError, "ambiguous"),
        (lambda x: soft(x, x * 1j), TypeError, "must be real"),
    ],
    ids=range(10),
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((2, 3), np.float32))


# The differences that docs/migrating.md lists.


@pytest.mark.parametrize("label", [-1, -(2**32), 3, 2**32 + 1])
@pytest.mark.parametrize("where", [None, np.array([[True, False, True]])])
@pytest.mark.slow
def test_labels_out_of_range_do_not_wrap(label, where):
    """A negative one is padding, and a large one gives NaN. Neither has a gradient."""
    x, y = f32([[1, 2, 3]]), np.array([label])
    traced = jax.jit(lambda y: loss_and_tangents(x, y, where))(y.clip(-(2**31), 2**31 - 1))
    for value, tangent, gradient in (loss_and_tangents(x, y, where), traced):
        np.testing.assert_equal(float(value), 0 if label < 0 else np.nan)
        assert tangent == 0 and not gradient.any()
    close(integer(x, y, where=[False]), [0])


def loss_and_tangents(x, y, where):
    def loss(x):
        return integer(x, y, where=where).sum()

    return *jax.jvp(loss, (x,), (x,)), jax.grad(loss)(x)


@pytest.mark.parametrize("where", [None, np.arange(200)[None] != 7])
def test_a_label_of_minus_100_is_ignored(where):
    x, y = problem((3, 200))
    y[1] = -100
    got, theirs = (loss_and_gradient(f, x, y, where=where) for f in both(INTEGER))
    assert theirs[0][1] > 0
    for a, b in zip(got, theirs, strict=True):
        close(a[[0, 2]], b[[0, 2]])
        assert not a[1].any()


def test_a_zero_label_at_minus_infinity_adds_nothing():
    x, y = f32([1, -INF, 2]), f32([0.25, 0, 0.75])
    assert np.isnan(optax.softmax_cross_entropy(x, y))
    assert not np.isfinite(jax.grad(optax.safe_softmax_cross_entropy, 1)(x, y)).all()
    for name in (SOFT, SAFE):
        close(getattr(ours, name)(x, y), 0.56326169)
        for derivative in (jax.grad, jax.jacfwd):
            dx, dy = derivative(getattr(ours, name), (0, 1))(x, y)
            close(dx, [0.01894142, 0, -0.01894142])
            close(dy, [1.3132617, 0, 0.3132617])


def test_half_precision_is_rounded_once():
    x, y = jnp.array([20, 17, 16], jnp.bfloat16), np.int32(0)
    got, theirs = (float(f(x, y)) for f in both(INTEGER))
    assert got == float(jnp.bfloat16(0.0658839)) and abs(theirs - got) > 0.05


def test_a_tiny_loss_keeps_its_digits():
    x, y = f32([25, 0, 0]), np.int32(0)
    assert optax.softmax_cross_entropy_with_integer_labels(x, y) == 0
    close(integer(x, y), 2.7775888e-11, atol=0)
    close(jax.jacfwd(integer)(x, y)[0], -2.7775888e-11, atol=0)


def test_a_single_logit_does_not_broadcast_over_classes():
    x, y = f32([[1], [2]]), f32([[1, 0], [0, 1]])
    assert not optax.softmax_cross_entropy(x, y).any()
    with pytest.raises(ValueError, match="must broadcast to logits"):
        soft(x, y)


@pytest.mark.parametrize("padding", [np.int32(-1), np.int32(255), np.uint8(255), np.int8(-100)])
@pytest.mark.parametrize("masked", [jnp.where, lambda kept, loss, _: kept * loss], ids=["if", "*"])
@pytest.mark.slow
def test_padding_that_is_masked_afterwards(padding, masked):
    x, y = problem((4, 200))
    y = np.where([1, 0, 1, 0], y % 100, padding).astype(padding.dtype)

    def step(function, y):
        return jax.value_and_grad(lambda x: masked(y != padding, function(x, y), 0).sum())(x)

    want = step(both(INTEGER)[1], y.astype(np.int32))
    for got in (step(integer, y), jax.jit(lambda y: step(integer, y))(y)):
        np.testing.assert_allclose(got[0], want[0], 1e-6)
        close(got[1], want[1])


def test_infinite_and_float8_logits():
    got, theirs = (f(f32([INF, 0]), np.int32(1)) for f in both(INTEGER))
    assert np.isnan(got) and theirs == INF
    x = jnp.zeros(2, jnp.float8_e4m3fn)
    assert optax.softmax_cross_entropy_with_integer_labels(x, np.int32(1)).dtype == x.dtype
    with pytest.raises(TypeError, match="got float8"):
        integer(x, 1)


def test_a_short_where_masks_rows_only():
    (x, y), where = problem((3, 3, 3), 1), np.array([True, False, True])
    with jax.numpy_rank_promotion("allow"):
        got, theirs = (f(x, y, axis=1, where=where) for f in both(INTEGER))
    close(got, integer(x, y, axis=1) * where[None])
    assert not np.allclose(got, theirs, 1e-3)
