"""The work and the memory of the fused head, counted and not timed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxloss
from jaxloss._backends.xla.head import XlaHead
from jaxloss._math.head import Matmuls
from tests.helpers import compiled, head_problem, without_a_gpu

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def on_a_cpu():
    """The sizes here suit a CPU's budget and compiler. `bench/` has the figures for a GPU."""
    with without_a_gpu():
        yield


@pytest.mark.parametrize(
    ("schedule", "wanted", "count"),
    [
        ("stored", (), 1),
        ("stored", (0, 1), 3),
        ("stored", (0,), 2),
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


def by_token(hidden, table, labels, **options):
    return (
        jaxloss.linear_cross_entropy(hidden, table, labels, reduction="none", **options) ** 2
    ).sum()


def with_entropy(*arrays, **options):
    log_p, entropy = jaxloss.linear_log_probs(*arrays, return_entropy=True, **options)
    return (log_p * entropy).sum()


def divergence(hidden, table, _, **options):
    arrays = hidden, table, hidden * 2, table
    return (jaxloss.linear_distillation_loss(*arrays, reduction="none", **options) ** 2).sum()


def own_loss(*arrays, **options):
    return jaxloss.linear_token_loss(jnp.multiply, *arrays, with_entropy=True, **options)


def sparse_divergence(hidden, table, labels, **options):
    ids = jnp.zeros_like(labels)[:, None] + jnp.arange(32)[None]
    return jaxloss.linear_top_k_distillation_loss(hidden, table, -4.0 - ids, ids, **options)


@pytest.mark.parametrize("function", [own_loss, sparse_divergence])
@pytest.mark.parametrize("schedule", ["stored", "fast"])
def test_post_training_takes_three_products_and_gathers_no_vectors(function, schedule):
    hidden, table, _, labels = head_problem((64,), 16, 256, dtype=jnp.bfloat16)
    loss = functools.partial(function, schedule=schedule, chunk_size=8)
    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(hidden, table, labels).as_text()
    assert text.count("dot_general") == 3 and "x32x16x" not in text


@pytest.mark.parametrize("schedule", [None, "fast", "lean"])
def test_an_adapter_on_a_frozen_weight_holds_nothing_of_the_weights_size(schedule):
    hidden, table, _, labels = head_problem((16,), 512, 1024)

    def loss(hidden, adapter, table):
        options = {"adapter": adapter, "schedule": schedule, "chunk_size": 8}
        return jaxloss.linear_cross_entropy(hidden, table, labels, **options)

    program = compiled(jax.grad(loss, (0, 1)), hidden, (table.T[:, :4], table.T[:4]), table)
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("function", "options", "teachers"),
    [
        (by_token, {"z_loss": 0.1}, 0),
        (by_token, {"label_smoothing": 0.1, "softcap": 9.0}, 0),
        (with_entropy, {}, 0),
        (divergence, {}, 1),
    ],
    ids=["z-loss", "smoothing and a cap", "entropy", "distillation"],
)
def test_the_default_takes_three_products_for_any_cotangent(function, options, teachers, dtype):
    hidden, table, _, labels = head_problem((64,), 16, 256, dtype=jnp.dtype(dtype))
    for wanted, count in (((0, 1), 3), (0, 2)):
        step = jax.jit(jax.value_and_grad(functools.partial(function, **options), wanted))
        assert step.lower(hidden, table, labels).as_text().count("dot_general") == count + teachers


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_the_gradients_of_ignored_tokens_are_skipped(schedule, monkeypatch):
    visits, pull_back = [], XlaHead.pull_back

    def counted(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return pull_back(*arguments)

    monkeypatch.setattr(XlaHead, "pull_back", counted)
    hidden, table, _, _ = head_problem((70,), 3, 10)
    loss = functools.partial(jaxloss.linear_cross_entropy, schedule=schedule, chunk_size=10)
    jax.jit(jax.grad(loss, (0, 1)))(hidden, table, np.where(np.arange(70) % 2, -100, 0))
    jax.effects_barrier()
    assert len(visits) == 4


@pytest.mark.parametrize(("schedule", "passes"), [("stored", 1), ("fast", 1), ("lean", 2)])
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


def temporaries(function, tokens, features=64, classes=16384, wanted=(0, 1)):
    shapes = ((tokens, features), "float32"), ((classes, features), "float32"), ((tokens,), "int32")
    both = jax.value_and_grad(function, wanted)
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


def test_a_frozen_weight_stores_nothing_and_takes_two_products():
    assert temporaries(by_token, 8192, wanted=0) < 8192 * 16384 * 4 / 3
    arrays = jnp.ones((8192, 64)), jnp.ones((16384, 64)), jnp.zeros(8192, int)
    assert jax.jit(jax.grad(by_token)).lower(*arrays).as_text().count("dot_general") == 2


@pytest.mark.parametrize(("tokens", "classes"), [(64, 16384), (512, 16384), (300, 16001)])
@pytest.mark.parametrize("function", [jaxloss.linear_cross_entropy, by_token])
def test_few_tokens_hold_no_more_than_the_unfused_loss(function, tokens, classes):
    def unfused(hidden, table, labels):
        log_p = jax.nn.log_softmax(hidden @ table.T)
        return jnp.take_along_axis(log_p, labels[:, None], 1).mean()

    sizes = tokens, 512, classes
    assert temporaries(function, *sizes) <= 1.1 * temporaries(unfused, *sizes)


def sorted_row(hidden, table, _, **options):
    return jaxloss.linear_row_loss(lambda z: jnp.sort(z).cumsum()[-9], hidden, table, **options)


def top_k(hidden, table, _, **options):
    return jaxloss.linear_top_k(hidden, table, 9, **options)[0].sum()


@pytest.mark.parametrize(
    ("function", "classes"),
    [
        (jaxloss.linear_cross_entropy, 2**14),
        (jaxloss.linear_cross_entropy, 2**19),
        (functools.partial(with_entropy, softcap=9.0), 2**14),
        (functools.partial(divergence, divergence="js"), 2**14),
        (sparse_divergence, 2**14),
        (sorted_row, 2**14),
        (top_k, 2**19),
    ],
)
def test_the_budget_is_a_bound(function, classes):
    tokens, features, budget = 2048, 4, 2**25
    held = temporaries(functools.partial(function, memory_budget=budget), tokens, features, classes)
    assert held <= budget + 8 * classes * features + 512 * tokens


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["in the loop", "in a map"])
def test_stored_logits_are_read_a_chunk_at_a_time(wrap):
    shapes = ((2047, 4), "float32"), ((8192, 4), "float32"), ((2047, 8192), "bfloat16")
    loss = functools.partial(jaxloss.linear_row_loss, wrap(jnp.dot), memory_budget=2**22)
    program = compiled(jax.grad(loss, (0, 1)), *(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert program.memory_analysis().temp_size_in_bytes < 2**22 + 2**20


@pytest.mark.parametrize("way", ["afterwards", "weights"])
def test_the_matmuls_skip_tokens_with_no_cotangent(way, monkeypatch):
    visits, dot = [], Matmuls.dot

    def counted(self, *arguments):
        jax.debug.callback(lambda: visits.append(1))
        return dot(self, *arguments)

    monkeypatch.setattr(Matmuls, "dot", counted)
    hidden, table, _, _ = head_problem((80,), 3, 11)

    def loss(hidden, table, weights):
        arrays, options = (hidden, table, np.zeros(80, int)), {"chunk_size": 10}
        if way == "weights":
            return jaxloss.linear_cross_entropy(*arrays, weights=weights, **options)
        return jaxloss.linear_log_probs(*arrays, schedule="stored", **options) @ weights

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    for every, chunks in ((1, 8), (2, 4), (8, 1)):
        visits.clear()
        step(hidden, table, np.float32(np.arange(80) % every == 0))
        jax.effects_barrier()
        assert len(visits) == 8 + 2 * chunks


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


def test_a_learned_temperature_stores_exponentials_too():
    """Logits in float16 would take one more pass."""
    hidden, table, _, labels = head_problem((64,), 16, 256, dtype=jnp.bfloat16)

    def loss(table, temperature):
        return by_token(hidden, table, labels, temperature=temperature, schedule="stored")

    text = jax.jit(jax.grad(loss, (0, 1))).lower(table, 0.7).as_text()
    assert "64x256xbf16" in text and "xf16" not in text
