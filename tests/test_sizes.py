"""Inputs near the limits of 32-bit positions and float32 counts, and bitwise repeatability."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests.calls import NAMES, arguments, scalar
from tests.helpers import close, plain_loss

pytestmark = pytest.mark.slow

ON_GPU = jax.default_backend() == "gpu"
large = pytest.mark.gpu  # These take up to 50 GiB.
BF16 = jnp.bfloat16


def with_gradient(function, x, *others):
    value, pull_back = jax.vjp(lambda x: function(x, *others), x)
    return value, pull_back(jnp.ones_like(value))[0]


def sharded(*args, **options):
    mesh = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))
    return jaxloss.sharded_cross_entropy(*args, mesh=mesh, **options)


DENSE = {
    "default": jaxloss.cross_entropy,
    "xla": functools.partial(jaxloss.cross_entropy, implementation="xla"),
    "softmax": lambda *args, **options: plain_loss(*args, return_softmax=True, **options)[0],
    "sharded": sharded,
    "probs": jaxloss.cross_entropy_from_probs,
    "nll": jaxloss.nll_loss,
}


@large
@pytest.mark.parametrize("name", DENSE)
def test_logits_past_32_bits(name):
    """The last rows lie past entry 2**31, and give what they do alone."""
    rows, classes = 16386, 131072
    last = jax.random.uniform(jax.random.key(0), (2, classes), BF16, 0.1, 4)
    both = functools.partial(with_gradient, functools.partial(DENSE[name], reduction="none"))

    @jax.jit
    def run(last, labels):
        x = jax.lax.optimization_barrier(jnp.ones((rows, classes), BF16).at[-2:].set(last))
        return both(x, labels)

    labels = jnp.arange(rows) * 7
    (value, gradient), want = run(last, labels), jax.jit(both)(last, labels[-2:])
    close(value[:-2], np.full(rows - 2, {"probs": 0, "nll": -1}.get(name, 11.783502)))
    close(value[-2:], want[0])
    close(gradient[-2:], want[1], 2.0**-7, 0)


@large
@pytest.mark.parametrize("classes", [2**24 + 3, 2**30])
@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"])
def test_a_row_past_24_bits(classes, implementation):
    """The label and the top class lie where float32 cannot number them."""
    x = jax.jit(lambda: jnp.zeros((2, classes), BF16).at[:, -2].set(16))()
    options = {"reduction": "sum", "return_metrics": True, "implementation": implementation}
    step = jax.value_and_grad(functools.partial(jaxloss.cross_entropy, **options), has_aux=True)
    (value, metrics), gradient = jax.jit(step)(x, np.array([classes - 2, classes - 3]))
    total = classes - 1 + np.exp(16)
    close(value, 2 * np.log(total) - 16)
    assert metrics.correct == 1
    close(gradient[:, -3:], np.exp([0, 16, 0]) / total - np.eye(3)[[1, 0]], 2.0**-8, 0)


@large
@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_a_head_past_32_bits(schedule):
    """Both the logits and the weight have more than 2**31 entries."""
    tokens, features, classes = 8320, 8192, 262272
    hidden, labels = jnp.full((tokens, features), 2.0**-13, BF16), jnp.full(tokens, classes - 1)
    table = jax.jit(lambda: jnp.zeros((classes, features), BF16).at[-1].set(10))()
    loss = functools.partial(jaxloss.linear_cross_entropy, schedule=schedule)
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, table, labels)
    p = np.exp([0, 10]) / (classes - 1 + np.exp(10))
    close(value, -np.log(p[1]), 1e-4)
    close(gradients[0][-1, -1], (p[1] - 1) * 10 / tokens, 2.0**-6, 0)
    close(gradients[1][-2:, -1], (p - [0, 1]) * 2.0**-13, 2.0**-6, 0)


SEGMENTS = {
    "offsets": lambda x, ids: jaxloss.sequence_softmax(x, [0, len(x)]),
    "offsets, xla": lambda x, ids: jaxloss.sequence_softmax(x, [0, len(x)], implementation="xla"),
    "ids": lambda x, ids: jaxloss.segment_softmax(x, ids, 1),
    "sorted ids": lambda x, ids: jaxloss.segment_softmax(x, ids, 1, indices_are_sorted=True),
    "logarithm": lambda x, ids: jnp.exp(jaxloss.segment_log_softmax(x, ids, 1)),
}


@large
@pytest.mark.parametrize("name", SEGMENTS)
def test_one_segment_past_24_bits(name):
    x, pull = np.random.default_rng(0).standard_normal((2, 2**25), np.float32)

    @jax.jit
    def run(x, ids, pull):
        value, pull_back = jax.vjp(lambda x: SEGMENTS[name](x, ids), x)
        return value, pull_back(pull)[0]

    value, gradient = run(x, np.zeros(len(x), np.int32), pull)
    p = np.exp(np.float64(x)) / np.exp(np.float64(x)).sum()
    close(value, p, atol=0)
    close(gradient / p, pull - p @ pull)


@large
def test_the_loss_of_one_segment_past_24_bits():
    x = jnp.zeros(2**25)
    value, gradient = jax.value_and_grad(jaxloss.segment_cross_entropy)(
        x, x + 0.1, x.astype(int), 1
    )
    close(value, 0.1 * 2**25 * np.log(2**25))
    assert abs(gradient).max() < 1e-6


PAST = 2**30 + 1


@pytest.mark.parametrize(
    ("function", "shapes", "what"),
    [
        (jaxloss.cross_entropy, [(1, PAST), (1,)], "classes"),
        (jaxloss.linear_cross_entropy, [(1, 2), (PAST, 2), (1,)], "classes"),
        (jaxloss.linear_log_probs, [(PAST, 2), (3, 2), (PAST,)], "tokens"),
        (jaxloss.sequence_softmax, [(PAST,), (2,)], "entries"),
        (jaxloss.sequence_softmax, [(2,), (PAST + 1,)], "sequences"),
        (lambda x, ids: jaxloss.segment_softmax(x, ids, PAST), [(2,), (2,)], "segments"),
        (
            functools.partial(jaxloss.cross_entropy, implementation="mosaic_gpu"),
            [(PAST, 2), (PAST,)],
            "rows",
        ),
    ],
    ids=range(7),
)
def test_sizes_past_the_limits_are_refused(function, shapes, what):
    types = ["float32"] * (len(shapes) - 1) + ["int32"]
    with pytest.raises(ValueError, match=rf"2\*\*30 {what}"):
        jax.eval_shape(function, *map(jax.ShapeDtypeStruct, shapes, types))


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_the_program_does_not_grow_with_the_chunks(schedule):
    def lines(tokens):
        shapes = ((tokens, 8), "float32"), ((30, 8), "float32"), ((tokens,), "int32")
        loss = functools.partial(jaxloss.linear_cross_entropy, chunk_size=4, schedule=schedule)
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
        return len(lowered.as_text().splitlines())

    assert lines(40000) == lines(40)


@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_program_repeats_its_bits(name):
    if ON_GPU and name.startswith("se"):
        pytest.skip("a GPU adds a segment's entries in any order")
    inputs = jax.device_put(arguments(name, rows=20000 if ON_GPU else 700))
    step = jax.jit(jax.value_and_grad(scalar(name)))
    runs = {
        tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(step(*inputs))) for _ in range(9)
    }
    assert len(runs) == 1
