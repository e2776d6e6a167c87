"""Losses that exist only here get the right gradient on every route, with no change to any.

Each is built as a new public function would be: a formula, and a call of the shared checks.
"""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxloss._api.dense_checks import prepare
from jaxloss._api.linear_checks import Running, check_head, prepare_head
from jaxloss._dense.one_pass import loss_on_logits
from jaxloss._head import losses
from jaxloss._head.call import run_head
from jaxloss._math.formula import Formula
from tests.helpers import KERNEL_PARAM, close, cpu_mesh, f32, gpu_formulation, near, slow

FORMULAS = {
    # Its gradient is cubic in 1 - p, so an inexact `log1p` or `expm1` ruins it on confident rows.
    "focal": Formula(lambda _, log_p: -(jnp.expm1(log_p) ** 2) * log_p),
    "entropy bonus": Formula(lambda _, log_p, entropy: -log_p * (1 + entropy) - entropy**2, True),
}
every_formula = pytest.mark.parametrize("name", FORMULAS)
ROWS, CLASSES = 16, 32
LABELS = np.where(np.arange(ROWS) == 3, -100, np.arange(ROWS) * 5 % CLASSES)
WEIGHTS = f32(np.linspace(0.5, 2, CLASSES))


def logits_for(name):
    """In bfloat16's grid. For focal loss, 1 - p goes from about 0.1 down to 1e-8."""
    x = np.random.default_rng(0).normal(size=(ROWS, CLASSES))
    if name == "focal":
        x[np.arange(ROWS), LABELS % CLASSES] = np.linspace(6, 22, ROWS)
    return f32(x.astype(jnp.bfloat16))


def reference(name):
    """The sum and its gradient in the logits, by plain autodiff in float64."""

    def total(x):
        log_p, formula = jax.nn.log_softmax(x), FORMULAS[name]
        entropy = [-(jnp.exp(log_p) * log_p).sum(1)] * formula.with_entropy
        rows = formula.function((), log_p[np.arange(ROWS), LABELS % CLASSES], *entropy)
        return (rows * WEIGHTS[LABELS % CLASSES] * (LABELS >= 0)).sum()

    with jax.enable_x64():
        return jax.device_get(jax.value_and_grad(total)(logits_for(name).astype(float)))


def check(name, got, bound):
    """Each row of the gradient is judged by its own size, however small."""
    want = reference(name)
    close(got[0], want[0], 1e-4, 0)
    for row, wanted in zip(np.asarray(got[1]), want[1], strict=True):
        near(row, wanted, bound)


def on_logits(name, logits, **options):
    options |= {"formula": FORMULAS[name], "ignore_index": -100, "class_weights": WEIGHTS}
    return loss_on_logits(prepare("logits", logits, LABELS, axis=-1, reduction="sum", **options))


def on_head(name, hidden, weight, **options):
    options |= {"formula": FORMULAS[name], "ignore_index": -100, "class_weights": WEIGHTS}
    head = check_head(
        hidden, weight, None, None, options.pop("layout"), options.pop("precision"), None
    )
    running = Running._make(options.pop(field, None) for field in Running._fields)
    request = prepare_head(head, running, labels=LABELS, reduction="sum", **options)
    return run_head(losses.cross_entropy, head, *request)[1][0]


@every_formula
@pytest.mark.parametrize("route", ["xla", "shard_map", *slow("autodiff", "sweep")])
@pytest.mark.slow
def test_on_logits(name, route):
    def loss(x):
        if route != "shard_map":
            return on_logits(name, x, implementation="autodiff" if route == "autodiff" else "xla")
        specs = {"mesh": cpu_mesh((1, 2)), "in_specs": P(None, "model"), "out_specs": P()}
        return jax.shard_map(lambda x: on_logits(name, x, vocab_axis_name="model"), **specs)(x)

    with gpu_formulation() if route == "sweep" else contextlib.nullcontext():
        check(name, jax.jit(jax.value_and_grad(loss))(logits_for(name)), 1e-4)


@pytest.mark.kernel
@every_formula
def test_the_kernel_on_logits_leaves_the_formula_to_xla(name, caplog):
    step = jax.jit(jax.value_and_grad(lambda x: on_logits(name, x, implementation="mosaic_gpu")))
    with caplog.at_level(logging.DEBUG, "jaxloss"):
        check(name, step(logits_for(name)), 1e-4)
    assert "one-pass gradient declined" in caplog.text and 'back end "mosaic_gpu"' in caplog.text


@every_formula
@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
@pytest.mark.parametrize("route", ["float32", "bfloat16", "split bfloat16", KERNEL_PARAM])
@pytest.mark.slow
def test_on_the_head(name, schedule, route):
    """The weight is the identity, so the hidden states are the logits and get their gradient."""
    dtype = jnp.float32 if route == "float32" else jnp.bfloat16
    options = {"layout": "hv", "schedule": schedule, "chunk_size": 8, "precision": "highest"}
    options |= {"implementation": route if route == "mosaic_gpu" else "xla"}
    if route.startswith("split"):
        options |= {"mesh": cpu_mesh((1, 2)), "vocab_axis_name": "model"}
    step = jax.value_and_grad(lambda x: on_head(name, x, jnp.eye(CLASSES, dtype=dtype), **options))
    got = jax.jit(step)(logits_for(name).astype(dtype))
    check(name, got, 1e-4 if route == "float32" else 2**-6)
