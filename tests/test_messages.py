"""Usual mistakes get a message that names their cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests.helpers import f32, head_problem, slow

HIDDEN, TABLE, _, LABELS = head_problem((3, 3), 4, 20)
LABELS = np.where(LABELS < 0, 19, LABELS)
LOGITS, ONE_HOT = HIDDEN @ TABLE.T, f32(LABELS[..., None] == np.arange(20))
IDS = LABELS[..., None]


@pytest.mark.parametrize("name", ["weights", "mask"])
def test_a_value_for_each_sequence_in_a_square_batch(name):
    for function, arrays in (
        (jaxloss.cross_entropy, (LOGITS,)),
        (jaxloss.linear_cross_entropy, (HIDDEN, TABLE)),
    ):
        with pytest.warns(UserWarning, match=f"{name} .*one for each sequence"):
            function(*arrays, LABELS, **{name: f32([1, 1, 0])})
        function(*arrays, LABELS, **{name: f32([[1], [1], [0]])})


def test_a_class_mask_for_each_sequence_in_a_square_batch():
    with pytest.warns(UserWarning, match="class_mask .*one for each sequence"):
        jaxloss.cross_entropy(LOGITS, LABELS, class_mask=np.ones((3, 20), bool))


@pytest.mark.parametrize("copies", [1, *slow(1000)])
@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_the_order_of_keras(as_array, copies):
    labels, logits = (as_array(np.tile(x, (copies, 1, 1))) for x in (ONE_HOT, LOGITS))
    for smoothed in (labels, 0.9 * labels + 0.005):
        with pytest.raises(ValueError, match=r"the order is \(logits, labels\)"):
            jaxloss.cross_entropy(smoothed, logits)
    with pytest.raises(ValueError, match=r"the order is \(log_probs, labels\)"):
        jaxloss.nll_loss(labels, jax.nn.log_softmax(logits))
    with pytest.warns(UserWarning, match=r"the order is \(logits, labels\)"):
        jaxloss.cross_entropy(labels, abs(logits))
    with pytest.warns(UserWarning, match=r"the order is \(probs, labels\)"):
        jaxloss.cross_entropy_from_probs(labels, jax.nn.softmax(logits))
    assert jaxloss.cross_entropy(0 * logits, -labels) < 0 < jaxloss.cross_entropy(labels, labels)


@pytest.mark.parametrize(
    ("function", "arrays", "words"),
    [
        ("cross_entropy", (HIDDEN, LABELS), "holds hidden states"),
        ("linear_cross_entropy", (LOGITS, TABLE, LABELS), "hidden holds logits"),
        ("linear_log_probs_at", (LOGITS, TABLE, IDS), "hidden holds logits"),
        ("cross_entropy", (LOGITS, LABELS[:, 1:]), "does not shift"),
        ("cross_entropy", (LOGITS[:, :-1], ONE_HOT), "does not shift"),
        ("linear_cross_entropy", (HIDDEN, TABLE, LABELS[:, 1:]), "does not shift"),
        ("linear_log_probs_at", (HIDDEN, TABLE, IDS[:, 1:]), "does not shift"),
        ("linear_cross_entropy", (HIDDEN, np.stack([TABLE] * 2), LABELS), "jax.vmap"),
    ],
)
def test_the_cause_is_named(function, arrays, words):
    with pytest.raises(ValueError, match=words):
        getattr(jaxloss, function)(*arrays)


@pytest.mark.parametrize("function", ["linear_log_probs_at", "linear_top_k_distillation_loss"])
def test_the_size_is_checked_before_the_ids_are_read(function, monkeypatch):
    """Broadcast arrays take no memory until something is computed from them."""
    monkeypatch.setattr("jaxloss._api.slot_checks._as_int32", None)
    hidden, ids = (np.broadcast_to(x, (2**30 + 1, 1)) for x in (f32(0), np.int32(0)))
    teacher = [hidden] * function.endswith("loss")
    with pytest.raises(ValueError, match=r"2\*\*30 tokens"):
        getattr(jaxloss, function)(hidden, TABLE[:, :1], *teacher, ids)
