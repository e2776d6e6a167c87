"""What a CPU holds and traces. No test here asserts a speed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from jaxloss._backends.xla import cpu, dense, sweep
from jaxloss._backends.xla import gradient as on_gpu
from jaxloss._math.segments import Tuning
from jaxloss._math.stats import Want
from jaxloss._ragged import losses
from tests import oracle
from tests.helpers import (
    INF,
    NAN,
    close,
    compiled,
    cpu_slabs,
    every_option,
    gpu_formulation,
    loss_and_gradient,
    near,
    problem,
)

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
@pytest.mark.parametrize("shape", [(255, 10007), (4096, 1000), (4, 19, 128, 128)], ids=str)
def test_nor_without_a_gradient(shape):
    x, labels = jax.ShapeDtypeStruct(shape, "f4"), np.zeros(shape[:1] + shape[2:], np.int32)
    memory = compiled(functools.partial(jaxloss.cross_entropy, axis=1), x, labels).memory_analysis()
    assert memory.temp_size_in_bytes < x.size * 4 / 3


@pytest.mark.parametrize("shape", [(4, 5), (4, 301), (4, 35, 2)], ids=str)
def test_slabs_without_a_gradient(shape):
    x, labels = problem(shape, 1)
    x[0], x[1], x[2], labels[0], labels[1] = 0, NAN, NAN, 3, -100
    x[0, 3] = 40
    function = functools.partial(jaxloss.log_probs, axis=1, return_entropy=True)
    want = jax.jit(function)(x, labels)
    with cpu_slabs():
        found = jax.jit(function)(x, labels)
    for ours, theirs in zip(found, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
        assert ours[0].all() and not ours[1].any() and np.isnan(ours[2]).all()


@pytest.mark.every_jax
def test_sequences_hold_their_ids_once():
    x, offsets = jax.ShapeDtypeStruct((2**18,), "f4"), jax.ShapeDtypeStruct((2**15,), "i4")

    def both(x, cotangent, offsets):
        p, pull_back = jax.vjp(lambda x: jaxloss.sequence_softmax(x, offsets), x)
        return p, pull_back(cotangent)

    assert compiled(both, x, x, offsets).memory_analysis().temp_size_in_bytes < x.size * 4 * 4


@pytest.mark.every_jax
@pytest.mark.parametrize("loss", [jaxloss.cross_entropy_from_probs, jaxloss.nll_loss])
def test_nor_with_soft_labels_on_probabilities(loss):
    x = jax.ShapeDtypeStruct((255, 10007), jnp.float32)
    for step in (loss, jax.value_and_grad(loss)):
        assert compiled(step, x, x).memory_analysis().temp_size_in_bytes < x.size * 4 / 2


@pytest.mark.parametrize("are_sorted", [False, True])
def test_segments_agree_with_the_layout_of_other_platforms(are_sorted, monkeypatch):
    rng = np.random.default_rng(0)
    offsets = np.array([5, 8, 8, 100, 128, 192, 2500, 2990])
    ids = np.searchsorted(offsets, np.arange(3001), "right") - 1
    x, labels = rng.normal(size=3001).astype("f4"), rng.random(3001, "f4")
    x[ids < 0], x[-1] = NAN, INF

    def results(x):
        p = jaxloss.segment_softmax(x, ids, 7, indices_are_sorted=are_sorted)
        loss = jax.value_and_grad(jaxloss.segment_cross_entropy)(x, labels, ids, 7)
        return jaxloss.sequence_softmax(x, offsets), p, loss

    ids[ids == 7] = -1
    found = jax.jit(results)(x)
    monkeypatch.setattr(losses, "tuning_for", lambda _: Tuning())
    jax.clear_caches()
    jax.tree.map(close, found, jax.jit(results)(x))
    jax.clear_caches()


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


@pytest.mark.parametrize("route", [cpu_slabs, gpu_formulation])
def test_a_statistic_that_no_formulation_lists_takes_the_definition(route, monkeypatch):
    """A formulation that was written before the statistic would leave it out of the gradient."""

    def refuse(*_):
        raise NotImplementedError

    monkeypatch.setattr(dense, "_ABILITIES", dense._ABILITIES & ~Want.SMOOTHING)
    tuned = (cpu, "measure"), (cpu, "gradient"), (sweep, "sweep"), (on_gpu, "gradient")
    for module, name in tuned:
        monkeypatch.setattr(module, name, refuse)
    x, labels = problem((4, 19))
    with route():
        found = loss_and_gradient(jaxloss.cross_entropy, x, labels, label_smoothing=0.1)
        with pytest.raises(NotImplementedError):
            loss_and_gradient(jaxloss.cross_entropy, x, labels)
    want = oracle.dense(x, labels, label_smoothing=0.1)
    jax.tree.map(close, found, (want.loss, want.gradient))
