"""The parts outside `jaxloss.flax` that meet Flax."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import jaxloss
from bench import training
from bench.programs import bytes_held
from jaxloss.flax import LinenCrossEntropyHead
from tests import oracle
from tests.helpers import close, problem


def test_parameters_serve_as_arrays_and_options():
    x, y = problem((2, 3))
    for temperature in (2.0, jnp.array(2.0)):
        got = jaxloss.cross_entropy(
            nnx.Param(jnp.asarray(x)), y, temperature=nnx.Param(temperature)
        )
        close(got, oracle.dense(x, y, temperature=2).loss)


@pytest.mark.oldest_jax
@pytest.mark.slow
def test_the_training_step_and_its_largest_batch(capsys):
    training.main(["--size", "tiny"])
    assert "\n| jaxloss | " in capsys.readouterr().out
    shape = {"classes": 200, "width": 16, "depth": 1, "context": 8}
    step = training.Training(lambda model, hidden, labels: hidden.sum(dtype=jnp.float32), **shape)
    assert step.largest_batch(8, bytes_held(step.compiled(12)))[0] == 12


@pytest.mark.slow
def test_a_loss_inside_a_linen_scan_that_broadcasts_its_parameters():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, total, x, labels):
            dense = jaxloss.cross_entropy(nn.Dense(5)(x), labels)
            return total + dense + LinenCrossEntropyHead(5)(x, labels), None

    x, labels = problem((3, 4, 5))
    scanned = nn.scan(Step, variable_broadcast="params", split_rngs={"params": False})()
    variables = scanned.init(jax.random.key(0), 0.0, x, labels)
    got = jax.value_and_grad(lambda v: scanned.apply(v, 0.0, x, labels)[0])(variables)
    want = jax.value_and_grad(lambda v: 3 * Step().apply(v, 0.0, x, labels)[0])(variables)
    jax.tree.map(close, got, want)
