"""`linear_top_k_distillation_loss`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.head.test_several_classes import on_logits
from tests.helpers import INF, NAN, close, f32, head_problem, near

HIDDEN, TABLE, _, _ = head_problem((6,), 4, 9)
TEACHER = head_problem((6,), 3, 9, seed=1)[:2]
LOG_P, IDS = oracle.top_k(*[oracle.log_softmax(oracle.wide(TEACHER[0]) @ TEACHER[1].T, -1)] * 2, 3)
divergences = pytest.mark.parametrize("name", ["kl", "reverse_kl", "js"])
distil = jaxloss.linear_top_k_distillation_loss


@pytest.mark.parametrize(
    ("name", "tail"),
    [("kl", "zero"), ("kl", "renormalize"), ("reverse_kl", "bucket"), ("js", "renormalize")],
)
def test_each_tail(name, tail):
    ids = np.where([[0, 1, 0], [1, 1, 1], *[[0, 0, 0]] * 4], -100, IDS)
    given = np.where(ids < 0, NAN, LOG_P + 40 * (tail != "bucket"))  # Raw logits serve as well.

    def reference(hidden):
        log_q = oracle.log_softmax(hidden @ TABLE.T, -1)
        return oracle.top_k_divergence(name, tail, LOG_P, ids, log_q, 0.2).sum() / 5

    options = {"divergence": name, "tail": tail, "beta": 0.2}
    value, (gradient, of_teacher) = jax.value_and_grad(distil, (0, 2))(
        HIDDEN, TABLE, f32(given), ids, **options
    )
    close(value, reference(oracle.wide(HIDDEN)))
    near(gradient, oracle.derivative(reference, HIDDEN))
    assert not of_teacher.any()


@divergences
@pytest.mark.slow
def test_with_every_class_it_is_the_full_divergence(name):
    got = distil(HIDDEN, TABLE, *jaxloss.linear_top_k(*TEACHER, 9), divergence=name)
    close(got, jaxloss.linear_distillation_loss(HIDDEN, TABLE, *TEACHER, divergence=name))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("gap", [23, 400])
@pytest.mark.slow
def test_the_students_other_classes_keep_their_digits(gap, dtype):
    """Their mass is 1e-10 or far below float32's range, and the teacher gives them half."""

    def loss(logits):
        return on_logits(distil, logits, np.log([[0.25, 0.25]]), [[0, 3]], dtype=jnp.dtype(dtype))

    value, gradient = jax.value_and_grad(loss)(f32([gap, 0, 0, gap]))
    close(value, gap / 2 + np.log(0.5) + np.log1p(np.exp(-gap)))
    close(gradient, [0.25, -0.25, -0.25, 0.25], rtol=2**-7)


@divergences
@pytest.mark.parametrize("excess", [0, 1e-7, 1e-2])
@pytest.mark.slow
def test_a_teachers_mass_that_rounds_to_one_or_above(name, excess):
    def loss(logits):
        return on_logits(distil, logits, np.log([[0.5, 0.5]]) + excess, [[0, 1]], divergence=name)

    value, gradient = jax.value_and_grad(loss)(jnp.zeros(4))
    assert np.isfinite(value) and (gradient[:2] < 0).all() and (gradient[2:] > 0).all()
    if name != "reverse_kl":
        close(value, oracle.divergence(name, f32([0, 0, -INF, -INF]), np.zeros(4)))


def test_classes_that_a_bias_bans():
    def loss(logits, p):
        return on_logits(distil, f32(logits), np.log([p]), [[0, 1]])

    close(loss([0, 0, -INF], [0.5, 0.4999999]), 0)
    assert loss([0, 0, -INF], [0.5, 0.4]) == loss([0, -INF, 0], [0.5, 0.4]) == INF


def test_a_teacher_as_people_store_it():
    got = distil(HIDDEN, TABLE, LOG_P.astype(np.float16), IDS.astype(np.uint16))
    close(got, distil(HIDDEN, TABLE, f32(LOG_P.astype(np.float16)), IDS))


def spoiled(array, value):
    return np.where((np.arange(6) == 2)[:, None] & (np.arange(3) == 1), value, array)


@pytest.mark.parametrize(
    ("log_p", "ids", "words"),
    [
        (LOG_P, spoiled(IDS, IDS[2, 0]), r"must differ.*token \(2,\) has"),
        (LOG_P, spoiled(IDS, 9), r"teacher_ids must lie in \[0, 9\)"),
        (spoiled(LOG_P, 0.1), IDS, 'must be log-probabilities.*tail="renormalize"'),
        (spoiled(LOG_P, NAN), IDS, None),
    ],
    ids=["repeated", "out of range", "raw logits", "NaN"],
)
@pytest.mark.slow
def test_a_bad_teacher(log_p, ids, words):
    if words:
        with pytest.raises(ValueError, match=words):
            distil(HIDDEN, TABLE, log_p, ids)
    mask = np.arange(6) != 2
    close(
        distil(HIDDEN, TABLE, log_p, ids, mask=mask), distil(HIDDEN, TABLE, LOG_P, IDS, mask=mask)
    )
    value, gradient = jax.jit(jax.value_and_grad(distil))(HIDDEN, TABLE, log_p, ids)
    assert np.isnan(value) and (np.isnan(gradient).all(1) == ~mask).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tail": "zero", "divergence": "js"}, 'takes only divergence="kl"'),
        ({"tail": "drop"}, "tail must be one of"),
        ({"beta": 1, "divergence": "js"}, "beta must be between 0 and 1"),
        ({"teacher_log_probs": LOG_P[:, :2]}, "must have one shape"),
    ],
)
def test_errors(options, words):
    with pytest.raises(ValueError, match=words):
        distil(HIDDEN, TABLE, **{"teacher_log_probs": LOG_P, "teacher_ids": IDS} | options)
