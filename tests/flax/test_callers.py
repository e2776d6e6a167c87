"""The parts outside `jaxloss.flax` that meet Flax."""

import jax.numpy as jnp
from flax import nnx

import jaxloss
from bench import training
from bench.programs import bytes_held
from tests import oracle
from tests.helpers import close, problem


def test_parameters_serve_as_arrays_and_options():
    x, y = problem((2, 3))
    for temperature in (2.0, jnp.array(2.0)):
        got = jaxloss.cross_entropy(
            nnx.Param(jnp.asarray(x)), y, temperature=nnx.Param(temperature)
        )
        close(got, oracle.dense(x, y, temperature=2).loss)


def test_the_training_step_and_its_largest_batch(capsys):
    training.main(["--size", "tiny"])
    assert "\n| jaxloss | " in capsys.readouterr().out
    shape = {"classes": 200, "width": 16, "depth": 1, "context": 8}
    step = training.Training(lambda model, hidden, labels: hidden.sum(dtype=jnp.float32), **shape)
    assert step.largest_batch(8, bytes_held(step.compiled(12)))[0] == 12
