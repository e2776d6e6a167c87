"""`focal_loss` and `log_probs`, the functions of the label's log-probability."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.helpers import (
    INF,
    NAN,
    axis_types,
    close,
    cpu_mesh,
    f32,
    head_problem,
    loss_and_gradient,
    near,
    place,
    problem,
)

X, LABELS = problem((6, 8))
LABELS[4] = -100
HAS = (np.arange(48).reshape(6, 8) % 3 > 0) | (np.arange(8) == LABELS[:, None])
WEIGHTS = {"weights": f32([1, 2, 0.5, 1, 3, 1]), "class_weights": f32(np.arange(8) + 1)}


def focal_oracle(x, gamma, labels=LABELS, **options):
    return oracle.dense(x, labels, gamma=gamma, **options).loss


@pytest.mark.parametrize("traced", [False, True], ids=["concrete", "traced"])
def test_gamma_0_is_cross_entropy(traced):
    def run(function, **options):
        step = jax.value_and_grad(function, has_aux=True)
        return step(X, LABELS, return_metrics=True, **WEIGHTS, **options)

    focal = functools.partial(run, jaxloss.focal_loss)
    got = (jax.jit(focal) if traced else focal)(gamma=0.0)
    jax.tree.map(close, got, run(jaxloss.cross_entropy))


def test_a_traced_gamma_has_a_gradient_and_a_bad_one_gives_nan():
    step = jax.jit(
        jax.value_and_grad(lambda x, gamma: jaxloss.focal_loss(x, LABELS, gamma=gamma), (0, 1))
    )
    for gamma in (0.0, 0.5, 2.0):
        value, (d_x, d_gamma) = step(X, gamma)
        close(value, focal_oracle(X, gamma))
        close(d_x, oracle.derivative(functools.partial(focal_oracle, gamma=gamma), X))
        close(d_gamma, oracle.derivative(functools.partial(focal_oracle, X), gamma))
    for gamma in (-1.0, NAN, INF):
        value, (d_x, _) = step(X, gamma)
        assert np.isnan(value) and np.isnan(d_x[:4]).all() and not d_x[4].any(), gamma


@pytest.mark.parametrize("implementation", ["xla", "autodiff"])
def test_confident_rows_keep_their_digits(implementation):
    """With logits `[margin, 0]`, `1 - p` and `-log(p)` have closed forms that do not cancel."""
    margin = np.array([-200, -20, 0, 5, 12, 17, 25, 40, 80, 87.5, 100, 200, 1e4])
    x, labels = f32(np.stack([margin, 0 * margin], 1)), np.zeros(len(margin), int)
    nll, miss = np.logaddexp(0, -margin), np.exp(-np.logaddexp(0, margin))
    options = {"reduction": "none", "implementation": implementation}
    for gamma in (0.01, 0.5, 1.0, 2.0):
        rows, vjp = jax.vjp(lambda x, g=gamma: jaxloss.focal_loss(x, labels, gamma=g, **options), x)
        slope = miss**gamma * (gamma * np.exp(-nll) * nll + miss)
        close(rows, miss**gamma * nll, atol=1e-37)
        close(vjp(jnp.ones_like(rows))[0], np.stack([-slope, slope], 1), atol=1e-37)


def test_the_hessian_is_finite_on_confident_rows():
    loss = functools.partial(jaxloss.focal_loss, labels=0, gamma=0.5, implementation="autodiff")
    hessian, pattern = jax.jit(jax.hessian(loss)), np.array([[1, -1], [-1, 1]])
    for margin in (20, 40, 60, 80):  # The loss is exp(-1.5 * margin) to 8 digits.
        close(hessian(f32([margin, 0])), 2.25 * np.exp(-1.5 * margin) * pattern, atol=1e-37)


def test_a_certain_row_and_an_ignored_row_of_nan_have_no_loss_or_gradient():
    x = f32([[1, -INF], [NAN, NAN]])
    value, gradient = loss_and_gradient(jaxloss.focal_loss, x, [0, -100], gamma=0.5)
    assert value == 0 and not gradient.any()


def test_the_focal_metrics_report_the_plain_likelihood():
    value, metrics = jaxloss.focal_loss(X.T, LABELS, axis=0, return_metrics=True, **WEIGHTS)
    want = oracle.dense(X, LABELS, **WEIGHTS)
    close(value, focal_oracle(X, 2.0, **WEIGHTS))
    close(metrics.loss_sum / metrics.weight_sum, value)
    close(metrics.perplexity, np.exp(want.loss))


@pytest.mark.parametrize(
    ("gamma", "error"),
    [
        (-0.5, ValueError),
        (NAN, ValueError),
        (INF, ValueError),
        (None, TypeError),
        ("2", TypeError),
        (np.ones(8), (TypeError, ValueError)),
    ],
    ids=["negative", "nan", "inf", "None", "string", "array"],
)
def test_bad_gamma(gamma, error):
    with pytest.raises(error, match="focal_loss: gamma"):
        jaxloss.focal_loss(X, LABELS, gamma=gamma)


@pytest.mark.parametrize("function", [jaxloss.focal_loss, jaxloss.log_probs])
def test_labels_must_be_class_indices(function):
    for labels in (np.eye(6, 8), np.eye(6, 8, dtype=int), f32(LABELS)):
        with pytest.raises(TypeError, match=r"integer class indices of shape \(6,\)"):
            function(X, labels)
    with pytest.raises(ValueError, match=r"labels must lie in \[0, 8\), got 8"):
        function(X, LABELS * 0 + 8)


@jax.default_matmul_precision("highest")  # A GPU would round the operands of each matmul.
def test_log_probs_is_the_twin_of_linear_log_probs():
    hidden, table, _, labels = head_problem((2, 5), 4, 12, classes=10)
    options = {"return_entropy": True, "softcap": 4.0, "num_classes": 10}
    options |= {"temperature": 0.7, "mask": np.arange(5) != 1}

    @functools.partial(jax.jit, static_argnums=0)
    def run(function):
        results, vjp = jax.vjp(function, hidden)
        return results, vjp(tuple(problem(labels.shape, seed=seed)[0] for seed in (1, 2)))

    got = run(lambda hidden: jaxloss.log_probs(hidden @ table.T, labels, **options))
    want = run(lambda hidden: jaxloss.linear_log_probs(hidden, table, labels, **options))
    jax.tree.map(near, got, want)


def test_the_entropy_skips_minus_infinity_and_ignored_rows():
    x = jnp.array([[2, -INF, 2], [NAN, NAN, NAN], [-INF, 7, -INF]], jnp.bfloat16)
    function = functools.partial(jaxloss.log_probs, labels=[0, -100, 1], return_entropy=True)
    (log_p, entropy), vjp = jax.vjp(function, x)
    assert log_p.dtype == entropy.dtype == np.float32
    close(log_p, [-np.log(2), 0, 0])
    close(entropy, [np.log(2), 0, 0])
    close(vjp((jnp.ones(3), jnp.ones(3)))[0], [[0.5, 0, -0.5], [0, 0, 0], [0, 0, 0]])


@axis_types
@pytest.mark.parametrize("style", ["plain", "shard_map"])
@pytest.mark.slow
def test_split_classes(kind, style):
    mesh, split, rows = cpu_mesh(kind=kind), P("data", "model"), P("data")

    def both(x, labels, has, vocab=None, batch=None):
        options = {"class_mask": has, "vocab_axis_name": vocab}
        focal = jaxloss.focal_loss(x, labels, gamma=0.5, batch_axis_name=batch, **options)
        return focal, *jaxloss.log_probs(x, labels, return_entropy=True, **options)

    if style == "shard_map":
        specs = {"in_specs": (split, rows, split), "out_specs": (P(), rows, rows)}
        both = jax.shard_map(functools.partial(both, vocab="model", batch="data"), **specs)

    def total(*arrays):
        focal, log_p, entropy = both(*arrays)
        return focal + (log_p + 2 * entropy).sum()

    def want(x):
        plain = oracle.dense(x, LABELS, class_mask=HAS, reduction="none")
        return focal_oracle(x, 0.5, class_mask=HAS) + (2 * plain.entropy - plain.loss).sum()

    x, has = (place(mesh, a, *split) for a in (np.where(HAS, X, NAN), HAS))
    with jax.set_mesh(mesh):
        value, gradient = jax.jit(jax.value_and_grad(total))(x, place(mesh, LABELS, "data"), has)
    close(value, want(X))
    close(gradient, oracle.derivative(want, X))
