"""The work and the memory of the fused head, counted and not timed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxloss
from jaxloss._math.product import Matmuls
from tests.helpers import compiled, head_problem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("schedule", "wanted", "count"),
    [
        ("fast", (), 1),
        ("lean", (), 1),
        ("fast", (0, 1), 3),
        ("lean", (0, 1), 4),
        ("fast", (0,), 2),
        ("lean", (0,), 3),
    ],
)
def test_the_number_of_products(schedule, wanted, count):
    hidden, table, _, labels = head_problem((64,), 16, 256, dtype=jnp.bfloat16)
    loss = functools.partial(jaxloss.linear_cross_entropy, schedule=schedule, chunk_size=8)
    function = jax.value_and_grad(loss, wanted) if wanted else loss
    assert jax.jit(function).lower(hidden, table, labels).as_text().count("dot_general") == count


@pytest.mark.parametrize(("schedule", "passes"), [("fast", 1), ("lean", 2)])
def test_ignored_tokens_are_skipped(schedule, passes, monkeypatch):
    visits, logits = [], Matmuls.logits

    def counted(self, hidden, weight):
        jax.debug.callback(lambda: visits.append(1))
        return logits(self, hidden, weight)

    monkeypatch.setattr(Matmuls, "logits", counted)
    hidden, table, _, _ = head_problem((70,), 3, 9)
    loss = functools.partial(jaxloss.linear_cross_entropy, schedule=schedule, chunk_size=10)
    both = jax.jit(jax.value_and_grad(loss, (0, 1)))
    for step, chunks in ((1, 7), (2, 4), (7, 1)):
        visits.clear()
        both(hidden, table, np.where(np.arange(70) % step, -100, 0))
        jax.effects_barrier()
        assert len(visits) == passes * chunks


def temporaries(function, tokens, features=64, classes=16384):
    shapes = ((tokens, features), "float32"), ((classes, features), "float32"), ((tokens,), "int32")
    both = jax.value_and_grad(function, (0, 1))
    program = compiled(both, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "function",
    [
        jaxloss.linear_cross_entropy,
        lambda *args: sum(jaxloss.linear_log_probs(*args, return_entropy=True)).sum(),
        lambda hidden, table, _: jaxloss.linear_distillation_loss(hidden, table, hidden, 2 * table),
    ],
    ids=["fast", "lean", "distillation"],
)
def test_memory_grows_only_as_the_hidden_states_do(function):
    few, many = temporaries(function, 8192), temporaries(function, 81920)
    assert few < 8192 * 16384 * 4 / 3
    assert many - few < 3 * (81920 - 8192) * 64 * 4


def loop_conditions(jaxpr):
    for step in jaxpr.eqns:
        if step.primitive.name == "while":
            yield step.params["cond_jaxpr"].out_avals[0].shape
        for inner in jaxprs_in_params(step.params):
            yield from loop_conditions(inner)


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_mapped_examples_share_their_loops(schedule):
    """A loop with a condition for each example copies all its state at every step."""
    hidden, table, _, labels = head_problem((2, 24), 3, 9)
    loss = functools.partial(jaxloss.linear_cross_entropy, schedule=schedule, chunk_size=8)
    mapped = jax.vmap(jax.grad(loss, (0, 1)), (0, None, 0))
    assert set(loop_conditions(jax.make_jaxpr(mapped)(hidden, table, labels).jaxpr)) == {()}
