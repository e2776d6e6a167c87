"""`linear_log_probs_at` and `linear_top_k`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from jaxloss._math import selection
from tests import oracle
from tests.helpers import INF, KERNEL_PARAM, NAN, close, cpu_mesh, f32, head_problem, near

HIDDEN, TABLE, _, _ = head_problem((3,), 4, 9)
LOG_Q = oracle.log_softmax(oracle.wide(HIDDEN) @ TABLE.T, -1)


def on_logits(function, logits, *args, dtype=np.float32, **options):
    """The logits are the bias, so they are exact in any type of matmul."""
    weight = np.zeros((1, len(logits)), dtype)
    return function(np.zeros((1, 1), dtype), weight, *args, bias=logits, layout="hv", **options)


@pytest.mark.parametrize("dtype", [np.int64, np.int8])
def test_ids_may_repeat_and_slots_be_empty(route, dtype):
    ids, cotangent = np.array([[8, 2, 8, 8], [-100] * 4, [0, -100, 3, -100]]), np.arange(12) - 3.0

    def total(table):
        log_q = jaxloss.linear_log_probs_at(HIDDEN, table, ids.astype(dtype), **route)
        return log_q.ravel() @ cotangent, log_q

    def reference(table):
        log_q = oracle.log_softmax(oracle.wide(HIDDEN) @ table.T, -1)
        return oracle.log_probs_at(log_q, ids).ravel() @ cotangent

    gradient, log_q = jax.grad(total, has_aux=True)(TABLE)
    close(log_q, oracle.log_probs_at(LOG_Q, ids))
    near(gradient, oracle.derivative(reference, TABLE))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_confident_and_hopeless_classes_keep_their_digits(dtype):
    def log_q(logits):
        ids = [[1, 0, 3]]
        return on_logits(jaxloss.linear_log_probs_at, logits, ids, dtype=jnp.dtype(dtype))[0]

    logits, tiny = f32([-500, 30, 0, -INF]), np.exp(-30)
    close(log_q(logits), [-tiny, -530, -INF], atol=0)
    close(jax.grad(lambda x: log_q(x)[0])(logits), [0, tiny, -tiny, 0], rtol=2**-7, atol=0)


def test_an_id_out_of_range():
    ids = np.array([[1, 9], [2, 3], [-1, 0]])
    with pytest.raises(ValueError, match=r"ids must lie in \[0, 9\), got 9 at \(0, 1\)"):
        jaxloss.linear_log_probs_at(HIDDEN, TABLE, ids)
    with pytest.raises(ValueError, match="got 4294967297"):
        jaxloss.linear_log_probs_at(HIDDEN, TABLE, np.full((3, 1), 2**32 + 1))
    masked = jaxloss.linear_log_probs_at(HIDDEN, TABLE, ids, mask=[0, 1, 0])
    close(masked, [[0, 0], LOG_Q[1, 2:4], [0, 0]])

    log_q, pull_back = jax.vjp(
        lambda x: jax.jit(jaxloss.linear_log_probs_at)(x, TABLE, ids), HIDDEN
    )
    assert (np.isnan(log_q) == ((ids < 0) | (ids > 8))).all()
    assert list(np.isnan(pull_back(jnp.ones((3, 2)))[0]).all(1)) == [True, False, True]


@pytest.mark.parametrize(
    ("ids", "error", "words"),
    [
        ([1, 2, 3], ValueError, r"must be \[..., K\]"),
        ([[1, 2]], ValueError, "broadcast_to"),
        (np.zeros((3, 0), int), ValueError, "at least one slot"),
        (np.zeros((3, 2)), TypeError, "ids must be integers"),
    ],
)
def test_ids_of_the_wrong_kind(ids, error, words):
    with pytest.raises(error, match=words):
        jaxloss.linear_log_probs_at(HIDDEN, TABLE, ids)


@pytest.mark.parametrize(("length", "k"), [(5, 5), (70, 2), (3001, 5), (40000, 64)])
def test_the_selection_is_exact_with_ties(length, k):
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=length), np.arange(length), np.full(length, -INF)]
    rows += [rng.integers(n, size=length) for n in (2, length // 3)]
    x = f32([*rows, rng.choice([0.0, -0.0], length)])
    values, ids = jax.jit(selection.top_k, static_argnums=1)(x, k)
    np.testing.assert_array_equal(ids, np.argsort(-x, 1, kind="stable")[:, :k])
    np.testing.assert_array_equal(values, np.take_along_axis(x, np.asarray(ids), 1))


@pytest.mark.parametrize("k", [1, 2, 300])
@pytest.mark.parametrize("way", ["xla", "autodiff", "mesh", KERNEL_PARAM])
@pytest.mark.slow
def test_ties_and_banned_classes_go_to_the_lowest_id(way, k):
    logits = np.full(300, -INF, np.float32)
    logits[[299, 140, 7, 8]] = 2, 2, 1, 1
    options = {"implementation": way, "dtype": jnp.bfloat16}
    if way == "mesh":  # Each shard is padded for its matmul.
        options = {"mesh": cpu_mesh((1, 2)), "vocab_axis_name": "model"}
    log_q, ids = on_logits(jaxloss.linear_top_k, logits, k, **options)
    want = oracle.top_k(oracle.log_softmax(oracle.wide(logits), -1), logits, k)
    assert ids.dtype == np.int32 and list(ids[0]) == list(want[1])
    close(log_q[0], want[0])


@pytest.mark.parametrize("k", [1, 3])
def test_masked_and_undefined_tokens(k):
    hidden = HIDDEN * f32([[1], [NAN], [NAN]])
    log_q, ids = jaxloss.linear_top_k(hidden, TABLE, k, mask=[True, False, True])
    close(log_q[:2], [oracle.top_k(LOG_Q, LOG_Q, k)[0][0], np.zeros(k)])
    assert np.isnan(log_q[2]).all() and ids[1:].tolist() == [[-100] * k, [-1] * k]
    assert np.isnan(on_logits(jaxloss.linear_top_k, f32([-INF] * 4), k)[0]).all()


def test_top_k_has_no_derivative():
    def total(hidden):
        return jaxloss.linear_top_k(hidden, TABLE, 2)[0].sum()

    assert not jax.grad(total)(HIDDEN).any() and jax.jvp(total, (HIDDEN,), (HIDDEN,))[1] == 0


@pytest.mark.parametrize(("k", "options"), [(0, {}), (10, {}), (8, {"num_classes": 7})])
def test_k_out_of_range(k, options):
    with pytest.raises(ValueError, match="k must lie between 1 and"):
        jaxloss.linear_top_k(HIDDEN, TABLE, k, **options)


def test_no_tokens():
    log_q, ids = jaxloss.linear_top_k(HIDDEN[:0], TABLE, 2)
    assert log_q.shape == jaxloss.linear_log_probs_at(HIDDEN[:0], TABLE, ids).shape == (0, 2)
    assert jaxloss.linear_top_k_distillation_loss(HIDDEN[:0], TABLE, log_q, ids) == 0
