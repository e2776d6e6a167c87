"""`memory_budget` and tokens with no gradient change the work, and never the result."""

import functools
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from jaxloss._backends import choice
from jaxloss._backends.base import Device
from jaxloss._backends.planner import HARDWARE
from jaxloss._backends.xla.head import XlaHead
from tests import oracle
from tests.head import test_every_option
from tests.head.test_cross_entropy import BOUNDS
from tests.helpers import KERNEL_PARAM, NAN, close, f32, head_problem, near
from tests.properties.checks import Split

TOKENS, CLASSES = 600, 128


@pytest.fixture(params=[pytest.param(x, marks=pytest.mark.slow) for x in ("cpu", "gpu")])
def platform(request, monkeypatch):
    """XLA's plans for a platform, with chunks that suit the sizes here. Any device can run them."""
    monkeypatch.setattr(choice, "HEAD_BACKENDS", [lambda _: XlaHead(Device(request.param))])
    for name, usual in HARDWARE.items():
        monkeypatch.setitem(HARDWARE, name, usual._replace(shortest=2, usual=128, longest=0))
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def cotangents():
    """No zeros, runs of them, a few scattered tokens that count, and none."""
    rng, position = np.random.default_rng(0), np.arange(TOKENS)
    masks = position >= 0, position % 300 >= 150, rng.random(TOKENS) < 0.15, position < 0
    return [f32(rng.uniform(0.5, 2, TOKENS) * mask) for mask in masks]


def check_log_probs(dtype, cases, with_few=True, **options):
    hidden, table, bias, labels = head_problem((TOKENS,), 8, CLASSES, dtype=jnp.dtype(dtype))
    labels = np.where(np.arange(TOKENS) % 25 == 4, labels, abs(labels))  # Most tokens count.

    @jax.jit
    def step(labels, cotangent):
        def of(hidden, table, bias):
            return jaxloss.linear_log_probs(hidden, table, labels, bias=bias, **options)

        log_p, pull_back = jax.vjp(of, hidden, table, bias)
        return log_p, pull_back(-cotangent)

    few = np.where(np.arange(TOKENS) % 7, -100, labels)
    for given, cotangent in [*((labels, x) for x in cases), *[(few, cases[0])] * with_few]:
        want = oracle.linear(hidden, table, given, bias, cotangent, reduction="none")
        log_p, gradients = step(given, cotangent)
        close(-log_p, want.loss)
        jax.tree.map(functools.partial(near, bound=BOUNDS[dtype]), gradients, want.gradients)
    # A bad label stays NaN under a cotangent of 0.
    bad = np.where(np.arange(TOKENS) == TOKENS - 2, CLASSES, labels)
    assert np.isnan(f32(step(bad, 0 * cases[0])[1][0][-2])).all()


@pytest.mark.parametrize(("dtype", "budget"), [("bfloat16", 420_000), ("float16", 380_000)])
def test_a_part_is_stored_and_zeros_are_skipped(platform, dtype, budget, caplog):
    caplog.set_level(logging.DEBUG, "jaxloss")
    check_log_probs(dtype, cotangents(), memory_budget=budget if platform == "cpu" else 170_000)
    stored = int(re.search(r'"stored" for (\d+) tokens', caplog.text)[1])
    assert 128 < stored < TOKENS


@pytest.mark.kernel
def test_the_same_with_the_kernel(caplog):
    caplog.set_level(logging.DEBUG, "jaxloss")
    check_log_probs(
        "bfloat16",
        cotangents()[1:2],
        memory_budget=170_000,
        with_few=False,
        implementation="mosaic_gpu",
    )
    assert '"stored" for 512 tokens' in caplog.text


def test_weights_of_0_in_the_forward_pass(platform):
    hidden, table, _, labels = head_problem((TOKENS,), 8, CLASSES)
    loss = functools.partial(jaxloss.linear_cross_entropy, schedule="fast", return_metrics=True)
    step = jax.jit(
        jax.value_and_grad(lambda *xs, **k: loss(*xs, labels, **k), (0, 1), has_aux=True)
    )
    for weights in cotangents():
        want = oracle.linear(hidden, table, labels, weights=weights)
        (got, metrics), gradients = step(hidden, table, weights=weights)
        jax.tree.map(
            near, (got, metrics.correct, *gradients), (want.loss, want.correct, *want.gradients[:2])
        )
    hidden[-2] = NAN
    (got, _), gradients = step(hidden, table, weights=f32(np.arange(TOKENS) < 9))
    assert np.isnan(got) and np.isnan(gradients[0][-2]).all()


@pytest.mark.parametrize(
    ("name", "split"),
    [("linear_distillation_loss", Split("shard_map", 1, 2)), ("linear_log_probs_at", Split())],
)
@pytest.mark.slow
def test_whole_rows_past_the_budget(name, split, platform, caplog):
    caplog.set_level(logging.DEBUG, "jaxloss")
    budget = {"cpu": 12_000, "gpu": 3_000}[platform]  # A GPU holds fewer bytes for each logit.
    options = {"chunk_size": None, "memory_budget": budget, "implementation": "xla"}
    options |= {"reduction": "none"} if "distillation" in name else {}
    sizes, frozen = ((3, 20), 5, 40), test_every_option.FROZEN
    test_every_option.check(name, "bfloat16", sizes, split, frozen, **options)
    assert '"stored" for' in caplog.text


@pytest.mark.parametrize(
    "implementation", [pytest.param("xla", marks=pytest.mark.slow), KERNEL_PARAM]
)
def test_confident_tokens(implementation):
    """The top class lies outside the sample of the guess. A third have their label elsewhere."""
    rows, rng = 200, np.random.default_rng(0)
    table = np.concatenate([np.eye(3)[np.arange(300) % 3], rng.normal(size=(300, 5))], 1)
    table[:, :3] *= (np.arange(300) >= 297)[:, None]
    hidden = np.concatenate([np.eye(3)[np.arange(rows) % 3], rng.normal(size=(rows, 5))], 1)
    hidden[:, :3] *= rng.choice([0, 33, 55, 120], (rows, 1))
    labels = np.where(
        (np.arange(rows) < 128) | (np.arange(rows) % 3 == 0), 5, 297 + np.arange(rows) % 3
    )
    hidden, table = (x.astype(jnp.bfloat16) for x in (hidden, table))
    options = {"temperature": f32(rng.uniform(0.6, 1, rows)), "reduction": "none"}

    def losses(hidden, weight):
        return jaxloss.linear_cross_entropy(
            hidden, weight.T, labels, implementation=implementation, **options
        )

    got, pull_back = jax.vjp(jax.jit(losses), hidden, table)
    want = oracle.linear(hidden, table, labels, **options)
    close(got, want.loss, atol=1e-12)
    jax.tree.map(
        functools.partial(near, bound=BOUNDS["bfloat16"]),
        pull_back(jnp.ones(rows)),
        want.gradients[:2],
    )


@pytest.mark.parametrize("budget", [0, -1, 2.5e9, "1 GiB", True, jnp.int32(9)], ids=repr)
def test_a_budget_that_is_no_positive_integer(budget):
    with pytest.raises(ValueError, match="memory_budget counts bytes and must be a positive"):
        jaxloss.linear_log_probs([[1.0]], [[0.0, 1.0]], [0], memory_budget=budget)


@pytest.mark.parametrize("k", [1, 3])
def test_the_error_names_the_least_budget(k):
    hidden, table, _, _ = head_problem((3,), 4, 300)
    top_k = functools.partial(jaxloss.linear_top_k, hidden, table, k)
    with pytest.raises(ValueError, match="memory_budget=8 is too small") as error:
        top_k(memory_budget=8)
    least = int(str(error.value).split()[-1])
    with pytest.raises(ValueError, match=f"at least {least}"):
        top_k(memory_budget=least - 1)
    np.testing.assert_array_equal(
        top_k(memory_budget=least)[1], (-hidden @ table.T).argsort()[:, :k]
    )


def test_the_log_names_the_budget_that_stores_all(caplog):
    caplog.set_level(logging.DEBUG, "jaxloss")
    shapes = ((4096, 64), "float32"), ((32768, 64), "float32"), ((4096,), "int32")

    def log(budget):
        caplog.clear()
        function = functools.partial(jaxloss.linear_log_probs, memory_budget=budget)
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(*x) for x in shapes))
        return caplog.text

    enough = int(re.search(r"memory_budget=(\d+) would store all", log(2**26))[1])
    assert "would store" in log(enough - 1) and "would store" not in log(enough)


@pytest.mark.kernel
@pytest.mark.gpu  # Too large for the interpreter.
@pytest.mark.parametrize(
    "name", ["linear_distillation_loss", "linear_row_loss", "linear_token_stats"]
)
@pytest.mark.parametrize("chunk_size", [None, 200])
def test_the_kernel_past_the_budget(name, chunk_size, caplog):
    """The kernel rounds a chunk of 200 tokens up, and must still leave the rest to its own pass."""
    caplog.set_level(logging.DEBUG, "jaxloss")
    budget = 200_000 if name == "linear_token_stats" else 600_000
    options = {"chunk_size": chunk_size, "memory_budget": budget, "implementation": "mosaic_gpu"}
    options |= {} if name == "linear_token_stats" else {"reduction": "none"}
    options |= {"divergence": "kl"} if "distillation" in name else {}
    test_every_option.check(
        name, "bfloat16", ((2, 900), 8, 128), frozen=test_every_option.FROZEN, **options
    )
    assert '"stored" for' in caplog.text
