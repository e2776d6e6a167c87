"""What a mean divides by: empty rows of soft labels do not count, and no weight may be negative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss._dense import empty_rows
from jaxloss.compat import optax, paddle
from tests.helpers import (
    INF,
    NAN,
    close,
    compiled,
    cpu_mesh,
    f32,
    head_problem,
    loss_and_gradient,
    problem,
)

LOGITS = problem((4, 6))[0]
LABELS = np.array([1, 5, -100, -100])
ONE_HOT = f32(LABELS[:, None] == np.arange(6))


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.2, "z_loss": 0.1}, {"class_weights": np.ones(6)}],
    ids=["plain", "smoothing", "class weights"],
)
def test_an_empty_row_is_ignored(loss, options):
    def step(labels):
        function = functools.partial(loss, labels=labels, return_metrics=True, **options)
        return jax.jit(jax.value_and_grad(function, has_aux=True))(logits)

    logits = np.where(LABELS[:, None] < 0, f32([NAN, 9, 0, 0, 0, 0]), LOGITS)
    jax.tree.map(close, step(ONE_HOT), step(LABELS))


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy_from_probs"])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
def test_an_empty_row_of_likelihoods(name, dtype):
    function, x = functools.partial(getattr(jaxloss, name), label_smoothing=0.1), abs(LOGITS)
    close(function(x, ONE_HOT.astype(dtype)), function(x, LABELS))


@pytest.mark.parametrize("dropping", [{"num_classes": 5}, {"class_mask": np.arange(6) < 5}])
def test_a_row_whose_labels_are_all_dropped(loss, dropping):
    close(loss(LOGITS, ONE_HOT, **dropping), jaxloss.cross_entropy(LOGITS[0, :5], 1))


def test_an_additive_class_mask_cannot_empty_every_row():
    run = jax.jit(lambda mask: jaxloss.cross_entropy(LOGITS, ONE_HOT, class_mask=mask))
    assert np.isnan(run(f32([-INF, 0, 0, 0, 0, 0])))


def test_labels_that_cancel_are_not_empty(loss):
    labels = f32([[1, -1, 0, 0, 0, 0]] * 4)
    close(loss(LOGITS, labels), (LOGITS[:, 1] - LOGITS[:, 0]).mean(), atol=1e-5)


@pytest.mark.slow
def test_a_row_whose_label_lies_on_another_shard():
    @jax.shard_map(mesh=cpu_mesh((2, 2)), in_specs=P("data", "model"), out_specs=P())
    def mean(x, y):
        return jaxloss.cross_entropy(x, y, vocab_axis_name="model", batch_axis_name="data")

    close(jax.jit(mean)(LOGITS, ONE_HOT), jaxloss.cross_entropy(LOGITS, LABELS))


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_glance_at_the_first_classes_decides_nothing_wrongly(loss, in_memory, monkeypatch):
    monkeypatch.setattr(empty_rows, "_FEWEST_ENTRIES", 0)
    logits, mask = problem((4, 80))[0], np.array([True, True, True, False])

    @jax.jit
    @jax.value_and_grad
    def step(x, y):
        return loss(x, y if in_memory else jax.nn.one_hot(y, 80), mask=mask)

    for labels in map(np.array, ([0, 1, 2, -100], [0, 79, 2, 3], [0, -100, 2, 3])):
        got = step(logits, f32(labels[:, None] == np.arange(80)) if in_memory else labels)
        jax.tree.map(
            close, got, loss_and_gradient(jaxloss.cross_entropy, logits, labels, mask=mask)
        )


def test_only_labels_in_memory_get_a_branch():
    """A branch would make XLA write computed labels to memory."""
    x, y = (jax.ShapeDtypeStruct(*each) for each in (((1024, 1024), "float32"), ((1024,), "int32")))
    loss = functools.partial(jaxloss.cross_entropy, implementation="xla")
    assert " conditional(" in compiled(loss, x, x).as_text()
    assert (
        " conditional("
        not in compiled(lambda x, y: loss(x, jax.nn.one_hot(y, 1024)), x, y).as_text()
    )


def test_compat_counts_an_empty_row():
    log_p = jax.nn.log_softmax(LOGITS)
    close(jax.grad(lambda y: optax.softmax_cross_entropy(LOGITS, y).sum())(ONE_HOT), -log_p)
    got = paddle.cross_entropy(LOGITS, ONE_HOT, soft_label=True, label_smoothing=0.3)
    close(got, -((0.7 * ONE_HOT + 0.05) * log_p).sum(1).mean())


SIGNED = {"weights": f32([9, -0.1, 1, 1]), "class_weights": f32([1, 1, -0.1, 1, 1, 1])}


@pytest.mark.parametrize("name", SIGNED)
def test_a_negative_weight_in_a_mean(loss, name):
    def run(x, signed, **options):
        return loss(x, LABELS, return_metrics=True, **{name: signed}, **options)

    with pytest.raises(ValueError, match=f"so {name} must not be negative.*normalizer="):
        run(LOGITS, SIGNED[name])
    (value, metrics), gradient = jax.jit(jax.value_and_grad(run, has_aux=True))(
        LOGITS, SIGNED[name]
    )
    assert np.isnan(value) and np.isnan(np.asarray(gradient)[1]).all()
    assert metrics.invalid > 0 and np.isnan(metrics.loss) and np.isnan(metrics.perplexity)
    close(
        run(LOGITS, SIGNED[name], normalizer=2)[0],
        run(LOGITS, SIGNED[name], reduction="sum")[0] / 2,
    )


@pytest.mark.parametrize("name", SIGNED)
def test_checkify_names_a_negative_weight(name):
    run = checkify.checkify(lambda signed: jaxloss.cross_entropy(LOGITS, LABELS, **{name: signed}))
    assert f"so {name} must not be negative" in jax.jit(run)(SIGNED[name])[0].get()


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize("labels", [np.minimum(LABELS, 4), ONE_HOT[:, ::-1]], ids=["index", "soft"])
def test_a_negative_weight_that_is_not_read(labels, transform):
    def run(weights, class_weights):
        options = {"weights": weights, "class_weights": class_weights, "num_classes": 5}
        return jaxloss.cross_entropy(LOGITS, labels, **options)

    signed = f32([1, 2, -1, -1]), f32([1, 2, 3, 4, 5, -1])
    close(transform(run)(*signed), run(*map(abs, signed)))


def test_soft_labels_whose_weighted_mass_is_negative():
    labels = ONE_HOT * f32([[2], [-1], [1], [1]])
    assert np.isnan(jaxloss.cross_entropy(LOGITS, labels, class_weights=np.ones(6)))


@pytest.mark.slow
def test_a_negative_class_weight_on_another_shard():
    specs = {"in_specs": (P(None, "model"), P("model")), "out_specs": P()}

    @jax.shard_map(mesh=cpu_mesh((1, 2)), **specs)
    def mean(x, table):
        return jaxloss.cross_entropy(x, [5] * 4, class_weights=table, vocab_axis_name="model")

    assert np.isnan(mean(LOGITS, SIGNED["class_weights"]))


HIDDEN, TABLE, _, _ = head_problem((4,), 3, 6)
MEANS = {
    "focal": lambda x, **k: jaxloss.focal_loss(x @ TABLE.T, LABELS, **k),
    "head": lambda x, **k: jaxloss.linear_cross_entropy(x, TABLE, LABELS, **k),
    "token loss": lambda x, **k: jaxloss.linear_token_loss(jnp.exp, x, TABLE, LABELS, **k),
    "distillation": lambda x, **k: jaxloss.linear_distillation_loss(x, TABLE, HIDDEN, -TABLE, **k),
    "top k": lambda x, **k: jaxloss.linear_top_k_distillation_loss(
        x, TABLE, *jaxloss.linear_top_k(HIDDEN, -TABLE, 2), **k
    ),
    "segments": lambda x, **k: jaxloss.segment_cross_entropy(
        x.ravel(), np.ones(12), np.arange(12) % 4, 4, **k
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_every_mean_refuses_a_negative_weight(name):
    with pytest.raises(ValueError, match="must not be negative"):
        MEANS[name](HIDDEN, weights=SIGNED["weights"])
    step = jax.jit(jax.value_and_grad(lambda x, weights: MEANS[name](x, weights=weights)))
    value, gradient = step(HIDDEN, SIGNED["weights"])
    assert np.isnan(value) and np.isnan(gradient).any()
