"""What a CPU holds and traces. No test here asserts a speed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from jaxloss._backends.xla import sweep
from tests import oracle
from tests.helpers import INF, NAN, close, compiled, cpu_slabs, every_option, near, problem

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU")


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1}, {"softcap": 30.0}, {"label_smoothing": 0.1, "softcap": 30.0}],
    ids=str,
)
def test_no_temporary_has_the_size_of_the_logits(options):
    x = jax.ShapeDtypeStruct((255, 10007), jnp.float32)
    step = jax.value_and_grad(functools.partial(jaxloss.cross_entropy, **options))
    memory = compiled(step, x, jax.ShapeDtypeStruct((255,), jnp.int32)).memory_analysis()
    assert memory.temp_size_in_bytes < x.size * 4 / 2


@pytest.mark.every_jax
@pytest.mark.parametrize("loss", [jaxloss.cross_entropy_from_probs, jaxloss.nll_loss])
def test_nor_with_soft_labels_on_probabilities(loss):
    x = jax.ShapeDtypeStruct((255, 10007), jnp.float32)
    for step in (loss, jax.value_and_grad(loss)):
        assert compiled(step, x, x).memory_analysis().temp_size_in_bytes < x.size * 4 / 2


def test_only_a_large_call_traces_the_formulation_for_gpus(monkeypatch):
    traced, real = [], sweep.sweep
    monkeypatch.setattr(sweep, "sweep", lambda block: traced.append(block.values) or real(block))
    for rows in (13, 2**19 + 13):
        x, labels = jax.ShapeDtypeStruct((rows, 11), "f4"), jax.ShapeDtypeStruct((rows,), "i4")
        jax.eval_shape(jax.grad(jaxloss.cross_entropy), x, labels)
    assert {x.shape[0] for x in traced} == {2**19 + 13}


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("shape", [(5, 43), (5, 19, 3)], ids=str)
@pytest.mark.slow
def test_slabs_with_ties_and_garbage(shape, softcap, soft):
    classes = shape[1] - 2
    x, labels = problem(shape, 1, soft=soft, classes=classes)
    x[0, [3, classes - 1]] = 9
    options = every_option((5, *shape[2:]), shape[1], classes) | {"softcap": softcap, "axis": 1}
    options["mask"][0], options["mask"][1:3] = True, False
    want = oracle.dense(x, labels, reduction="sum", **options)
    x[1], x[2], x[:, classes:] = NAN, INF, NAN
    loss = functools.partial(jaxloss.cross_entropy, labels=labels, reduction="sum", **options)
    with cpu_slabs():
        step = jax.value_and_grad(functools.partial(loss, return_metrics=True), has_aux=True)
        (value, metrics), gradient = jax.jit(step)(x)
        curvature = jax.jit(jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum()))(x)
    close(value, want.loss)
    close(metrics.correct, want.correct)
    near(gradient, want.gradient)
    assert np.isfinite(curvature).all() and not curvature[1:3].any() and curvature[0].any()
