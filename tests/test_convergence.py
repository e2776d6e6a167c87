"""A model trained through each path follows the loss curve of optax in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloss
from jaxloss.demo.text import default_text, tokenise
from tests.helpers import close, cpu_mesh

pytestmark = pytest.mark.slow

STEPS, BATCH, WIDTH, CLASSES = 200, 64, 16, 250


def on_logits(function, **options):
    def loss(hidden, table, labels):
        logits = jnp.dot(hidden, table.T.astype(hidden.dtype), preferred_element_type=jnp.float32)
        return function(logits.astype(hidden.dtype), labels, **options)

    return loss


def by_optax(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@functools.cache
def batches():
    """Words of real text, each with the two before it."""
    tokens = tokenise(default_text()).train % CLASSES
    starts = np.random.default_rng(0).integers(len(tokens) - 2, size=(STEPS, BATCH, 1))
    return tokens[starts + np.arange(3)]


def curve(loss, dtype="float32"):
    """The loss at each step of Adam, on a model with tied weights."""
    rng, optimiser = np.random.default_rng(1), optax.adam(0.01)
    shapes = (CLASSES, WIDTH), (2 * WIDTH, WIDTH)
    start = [np.float32(rng.normal(size=shape) * 0.3) for shape in shapes]

    def model(weights, batch):
        table, mix = weights
        hidden = jnp.tanh(table[batch[:, :2]].reshape(BATCH, -1) @ mix)
        return loss(hidden.astype(dtype), table, batch[:, 2])

    def step(state, batch):
        value, gradients = jax.value_and_grad(model)(state[0], batch)
        updates, moments = optimiser.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    @jax.jit
    def train(weights, batches):
        return jax.lax.scan(step, (weights, optimiser.init(weights)), batches)[1]

    with jax.default_matmul_precision("highest"):
        return np.asarray(train(start, batches()))


@functools.cache
def reference():
    losses = curve(on_logits(by_optax))
    assert losses[-20:].mean() < 0.8 * losses[0]
    return losses


PATHS = {
    "dense": lambda: on_logits(jaxloss.cross_entropy),
    "sharded": lambda: on_logits(jaxloss.sharded_cross_entropy, mesh=cpu_mesh((2, 2))),
    "stored": lambda: functools.partial(jaxloss.linear_cross_entropy, schedule="stored"),
    "fast": lambda: functools.partial(jaxloss.linear_cross_entropy, chunk_size=24),
    "lean": lambda: functools.partial(jaxloss.linear_cross_entropy, chunk_size=24, schedule="lean"),
}
types = pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 2.0**-8)])


@pytest.mark.parametrize("path", PATHS)
@types
def test_each_step(path, dtype, bound):
    close(curve(PATHS[path](), dtype), reference(), bound, 0)


@pytest.mark.gpu  # Too long for the interpreter.
@pytest.mark.kernel
@types
def test_each_step_by_the_kernel(dtype, bound):
    loss = on_logits(jaxloss.cross_entropy, implementation="mosaic_gpu")
    close(curve(loss, dtype), reference(), bound, 0)


@pytest.mark.gpu  # Too long for the interpreter.
@pytest.mark.kernel
@pytest.mark.parametrize("path", ["stored", "fast", "lean"])
def test_each_step_by_the_heads_kernel(path):
    loss = functools.partial(PATHS[path](), implementation="mosaic_gpu")
    close(curve(loss, "bfloat16"), reference(), 2.0**-8, 0)
