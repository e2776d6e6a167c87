"""`linear_log_probs` and its entropy."""

import contextlib

import jax
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.helpers import INF, NAN, close, f32, gpu_formulation, head_problem, near, slow


@pytest.mark.parametrize("way", ["xla", "gpu", *slow("autodiff")])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_values_and_gradients(way, softcap):
    hidden, table, bias, labels = head_problem((2, 3), 3, 2111, 2100)
    probes, kept = f32(np.arange(12).reshape(2, 2, 3) - 1), labels != -100

    def reference(hidden, temperature):
        options = {"temperature": temperature, "softcap": softcap}
        logits = (hidden @ oracle.wide(table).T + bias)[..., :2100]
        loss = oracle.dense(logits, labels, reduction="none", **options).loss
        return np.stack([-loss, kept * oracle.entropy(logits, **options)])

    def ours(hidden, temperature):
        options = {
            "temperature": temperature,
            "softcap": softcap,
            "num_classes": 2100,
            "bias": bias,
        }
        options |= {"implementation": "autodiff" if way == "autodiff" else None, "chunk_size": 4}
        both = jaxloss.linear_log_probs(hidden, table, labels, return_entropy=True, **options)
        return (both[0] * probes[0] + both[1] * probes[1]).sum(), both

    with gpu_formulation() if way == "gpu" else contextlib.nullcontext():
        gradients, both = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(
            np.where(kept[..., None], hidden, NAN), 0.7
        )
    close(both, reference(hidden, 0.7))
    near(gradients[0], oracle.derivative(lambda h: (reference(h, 0.7) * probes).sum(), hidden))
    near(gradients[1], oracle.derivative(lambda t: (reference(hidden, t) * probes).sum(), 0.7))


def test_a_tiny_entropy_and_classes_at_minus_infinity():
    def run(bias):
        hidden, table = np.zeros((1, 2)), np.zeros((4, 2))
        both = jaxloss.linear_log_probs(hidden, table, [0], bias=bias, return_entropy=True)
        return both[1][0], both[0][0]

    (entropy, log_p), gradient = jax.value_and_grad(run, has_aux=True)(f32([25, 0, 0, -INF]))
    close(log_p, -2.7775888e-11, atol=0)
    close(entropy, 26 * 2.7775888e-11, atol=0)
    close(gradient, np.array([-25, 12.5, 12.5, 0]) * 2.7775888e-11, atol=0)


def test_a_token_with_no_possible_class_has_no_entropy():
    hidden, table, bias = np.zeros((2, 2)), np.zeros((3, 2)), f32([-INF] * 3)
    both = jaxloss.linear_log_probs(hidden, table, [0, -100], bias=bias, return_entropy=True)
    np.testing.assert_array_equal(both, [[NAN, 0]] * 2)


def test_without_the_entropy():
    hidden, table, _, labels = head_problem((7,), 3, 5)
    mask = np.arange(7) > 0
    want = oracle.linear(hidden, table, labels, mask=mask, reduction="none").loss
    close(jaxloss.linear_log_probs(hidden, table.T, labels, mask=mask), -want)
