"""Sequence and segment softmax, and the segment cross entropy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.helpers import INF, NAN, close, f32, loss_and_gradient


def normal(shape, seed=0):
    return f32(np.random.default_rng(seed).normal(size=shape) * 2)


@functools.partial(jax.jit, static_argnums=0)
def with_vjp(function, x, cotangent, *traced):
    value, pull_back = jax.vjp(lambda x: function(x, *traced), x)
    return value, pull_back(cotangent)[0]


@pytest.mark.parametrize("tail", [(1,), (2, 3)])
@pytest.mark.parametrize(
    "lengths",
    [[40, 10, 30, 30], [40, 0, 40, 30], [0, 40, 70, 0], [0, 0, 0, 110], [31, 1, 32, 1]],
    ids=str,
)
@pytest.mark.slow
def test_sequence_softmax(sequence_softmax, lengths, tail):
    x, cotangent = normal((110, *tail)), normal((110, *tail), 1)
    ids = np.repeat(np.arange(5), [*lengths, 110 - sum(lengths)])
    want = oracle.segment_softmax_vjp(x, ids, 4, cotangent)
    offsets = np.cumsum([0, *lengths])
    jax.tree.map(close, with_vjp(sequence_softmax, x, cotangent, offsets), want)
    close(sequence_softmax(x, lengths=np.uint8(lengths)), want[0])


def test_sequences_of_every_scale(sequence_softmax):
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.concatenate([rng.integers(4, size=300), [33, 1024, 1025, 40000]]))
    ids = np.concatenate([[-1] * 5, np.repeat(np.arange(304), lengths), [-1] * 40])
    x, cotangent = normal(ids.shape), normal(ids.shape, 1)
    want = oracle.segment_softmax_vjp(x, ids, 304, cotangent)
    x[ids < 0] = cotangent[ids < 0] = NAN
    got = with_vjp(sequence_softmax, x, cotangent, np.cumsum([5, *lengths]))
    close(got[0], want[0], atol=0)
    close(got[1], want[1])


@pytest.mark.parametrize("promise", [False, True])
@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_segment_softmax_on_a_power_law(order, promise):
    rng = np.random.default_rng(0)
    ids = order((rng.random(3001) ** 6 * 210).astype(int) - (rng.random(3001) < 0.05))
    mask = rng.random(3001) < 0.9
    x, cotangent = normal((3001, 4)), normal((3001, 4), 1)
    want = oracle.segment_softmax_vjp(x, ids, 200, cotangent, mask)
    want_log = oracle.segment_log_softmax(x, ids, 200, mask)
    absent = ~mask | (ids < 0) | (ids >= 200)
    x[absent], cotangent[absent] = NAN, INF
    options = {"num_segments": 200, "mask": mask, "indices_are_sorted": promise}
    function = functools.partial(jaxloss.segment_softmax, **options)
    jax.tree.map(close, with_vjp(function, x, cotangent, ids), want)
    close(jaxloss.segment_log_softmax(x, ids, **options), want_log)


@pytest.mark.parametrize("layout", ["offsets", "one id", "alternating", "period 16"])
def test_long_segments_do_not_drift(layout):
    size = 2**21
    period = {"alternating": 2, "period 16": 16}.get(layout, 1)
    x = np.full(size, np.log(0.1), np.float32)
    x[:period] = 0
    if layout == "offsets":
        p = jaxloss.sequence_softmax(x, [0, size])
    else:
        p = jaxloss.segment_softmax(x, np.arange(size) % period, period)
    relative = np.exp(x.astype(float))
    close(p, relative / relative[::period].sum(), 2e-6, 0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tail", [(), (2,)])
def test_segment_cross_entropy(reduction, tail):
    rng = np.random.default_rng(0)
    ids, mask = rng.integers(-1, 7, size=80), rng.random(80) < 0.8
    x, labels = normal((80, *tail)), f32(rng.random((80, *tail)) * 0.2)
    labels[ids == 2] = 0

    def ours(x, labels):
        loss = jaxloss.segment_cross_entropy(x, labels, ids, 9, mask=mask, reduction=reduction)
        return loss.sum(), loss

    def theirs(x, labels):
        return oracle.segment_cross_entropy(x, labels, ids, 9, mask, reduction)

    absent = (~mask | (ids < 0)).reshape(-1, *[1] * len(tail))
    both = jax.jit(jax.value_and_grad(ours, (0, 1), has_aux=True))
    (_, loss), gradients = both(np.where(absent, NAN, x), np.where(absent, NAN, labels))
    close(loss, theirs(x, labels))
    close(gradients[0], oracle.derivative(lambda x: theirs(x, labels).sum(), x))
    close(gradients[1], oracle.derivative(lambda y: theirs(x, y).sum(), labels))


def test_segment_cross_entropy_edges():
    def run(x, labels):
        return loss_and_gradient(jaxloss.segment_cross_entropy, f32(x), labels, [0, 0, 0], 2)

    value, gradient = run([25, 0, 0], [1, 0, 0])
    close(value, 2.7775888e-11, atol=0)
    close(gradient, np.array([-1, 0.5, 0.5]) * 2.7775888e-11, atol=0)
    value, gradient = run([1, -INF, 2], [0.25, 0, 0.75])
    close(value, 0.56326169)
    close(gradient, [0.01894142, 0, -0.01894142])
    value, gradient = run([1, 2, 3], [False] * 3)
    assert value == 0 and not gradient.any()

    with pytest.raises(ValueError, match=r"must not be negative, got -1.0 at \(1,\)"):
        run([1, 2, 3], [1, -1, 0])
    both = jax.jit(jax.value_and_grad(jaxloss.segment_cross_entropy), static_argnums=3)
    value, gradient = both(f32([1, 2, 3]), f32([1, -1, 0]), np.zeros(3, int), 1)
    assert np.isnan(value) and np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("x", "ids", "want"),
    [
        ([0, 1, 200, 200], [0, 0, 2, 2], [0.2689414, 0.7310586, 0.5, 0.5]),
        ([0, 1, 5], [0, 0, -1], [0.2689414, 0.7310586, 0]),
        ([0, 1, 5], np.int64([0, 0, 2**32]), [0.2689414, 0.7310586, 0]),
        ([0, 1, 5], jnp.uint32([0, 0, 2**32 - 1]), [0.2689414, 0.7310586, 0]),
        ([1000, 1001], [1, 1], [0.2689414, 0.7310586]),
        ([-INF, -INF, 3], [0, 0, 1], [0, 0, 1]),
    ],
)
def test_known_values(x, ids, want):
    absent = np.asarray(want) == 0
    for function, undo in ((jaxloss.segment_softmax, f32), (jaxloss.segment_log_softmax, np.exp)):
        function = functools.partial(function, segment_ids=ids, num_segments=3)
        value, gradient = with_vjp(function, f32(x), normal(len(x)))
        close(undo(value), want, atol=0)
        assert np.isfinite(gradient).all() and not gradient[absent].any()


def test_nan_stays_in_its_segment():
    p = jaxloss.segment_softmax([NAN, 0, 0, 0, INF, 0, 0], [0, 0, 1, 1, 2, 2, 3], 3)
    assert np.isnan(p[:2]).all() and np.isnan(p[4])
    assert p[2:4].tolist() == [0.5, 0.5] and p[6] == 0


def test_types(sequence_softmax):
    p = sequence_softmax(jnp.zeros(2000, jnp.bfloat16), [0, 2000])
    assert p.dtype == jnp.bfloat16
    close(np.asarray(p, float).sum(), 1, 2**-8)
    assert jaxloss.segment_cross_entropy(p, p, np.zeros(2000, int), 1).dtype == np.float32
    with jax.enable_x64():
        x = np.tile([-1e300, -1e300, 0, 1], 25)
        want = np.tile([0.5, 0.5, 1 / (1 + np.e), 1 / (1 + 1 / np.e)], 25)
        close(jaxloss.sequence_softmax(x, lengths=[2] * 50), want, 1e-14, 0)
        close(jaxloss.segment_softmax(x, np.arange(100) // 2, 50), want, 1e-14, 0)


@pytest.mark.parametrize("log", [False, True])
def test_second_derivatives(log):
    x, probe, ids = f32([3, 0, 1, 1, 5]), normal(5), np.array([0, 0, 1, 1, 2])
    function = jaxloss.segment_log_softmax if log else jaxloss.segment_softmax

    def gradient(x):
        if not log:
            return oracle.segment_softmax_vjp(x, ids, 3, probe)[1]
        return probe - np.exp(oracle.segment_log_softmax(x, ids, 3)) * np.bincount(ids, probe)[ids]

    want = [oracle.derivative(lambda x, i=i: gradient(x)[i], x) for i in range(5)]
    for outer in (jax.jacfwd, jax.jacrev):
        close(jax.jit(outer(jax.grad(lambda x: (function(x, ids, 3) * probe).sum())))(x), want)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("offsets", [0, 3, 2]),
        ("offsets", [0, 2, 5]),
        ("offsets", [-1, 2, 4]),
        ("lengths", [3, -1, 1]),
        ("lengths", [3, 2]),
        ("lengths", [2**31 - 1, 2**31 - 1, 4]),
    ],
)
def test_bad_spans(sequence_softmax, name, table):
    with pytest.raises(ValueError, match=f"^sequence_softmax: {name} must"):
        sequence_softmax(normal(4), **{name: table})
    value, gradient = with_vjp(
        lambda x, table: sequence_softmax(x, **{name: table}),
        normal(4),
        normal(4),
        np.array(table),
    )
    assert np.isnan(value).all() and np.isnan(gradient).all()


def test_empty_input(sequence_softmax):
    nothing = np.zeros((0, 2), np.float32)
    assert sequence_softmax(nothing, [0, 0]).shape == (0, 2)
    assert jaxloss.segment_softmax(nothing, [], 3).shape == (0, 2)
    assert jaxloss.segment_cross_entropy(nothing, nothing, [], 3) == 0
    assert sequence_softmax([1.0, 2.0], lengths=[]).tolist() == [0, 0]
    assert loss_and_gradient(jaxloss.segment_cross_entropy, f32([1]), [1], [0], 0) == (0, [0])
    assert jaxloss.segment_log_softmax([1.0], [0], 0).tolist() == [-INF]
    assert jaxloss.segment_softmax(np.zeros((70, 0)), np.zeros(70, int), 1).shape == (70, 0)
