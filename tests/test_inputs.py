"""Inputs as people hold them give the result of clean ones, and bad ones an error or NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxloss
from tests import oracle
from tests.calls import NAMES, arguments, call, scalar
from tests.helpers import INF, NAN, close, f32, head_problem, loss_and_gradient, near, problem

X, Y = problem((6, 5))
HIDDEN, TABLE, _, LABELS = head_problem((6,), 4, 5)
MASKED = [name for name in NAMES if name != "sequence_softmax"]


def have_nan(*arrays):
    return all(np.isnan(x).any() for x in arrays)


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.slow
def test_a_floating_mask(name):
    floats, others = arguments(name, rows=6)
    others["mask"] = np.array([1, 1, 0, 1, 0, 1], bool)
    if "segment_ids" in others:
        others["segment_ids"] = np.int32([0, 0, 0, 1, 1, 1])
    step = jax.jit(checkify.checkify(jax.value_and_grad(scalar(name))))
    main = next(iter(floats))

    def with_mask(mask):
        return floats, others | {"mask": mask}

    want = call(name, floats, others)
    for mask in (f32(others["mask"]), jnp.asarray(others["mask"], jnp.bfloat16)):
        jax.tree.map(np.testing.assert_array_equal, call(name, *with_mask(mask)), want)
    error, (value, _) = step(*with_mask(f32(others["mask"])))
    assert error.get() is None
    close(value, scalar(name)(floats, others))

    # The second is an additive attention mask, whose only nonzero entry has an ignored label.
    for mask in (f32([1, 1, 0, 0.5, 0, 1]), f32([0, -1e9, 0, 0, 0, 0]), f32([1, 1, 0, NAN, 0, 1])):
        with pytest.raises(ValueError, match=r"only 0 and 1.* weights"):
            call(name, *with_mask(mask))
        error, (value, gradients) = step(*with_mask(mask))
        assert "weights" in error.get() and have_nan(value)
        assert have_nan(gradients[main]) or name == "linear_top_k"  # It has no gradient.


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64])
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "cross_entropy_from_probs"])
@pytest.mark.slow
def test_one_hot_labels_of_any_type(name, axis, dtype):
    loss = functools.partial(getattr(jaxloss, name), axis=axis)
    x, one_hot = (np.moveaxis(each, -1, axis) for each in (abs(X), np.eye(5, dtype=dtype)[Y]))
    want = loss_and_gradient(loss, x, Y)
    close(loss(x, one_hot), want[0])
    jax.tree.map(close, jax.jit(jax.value_and_grad(loss))(x, one_hot), want)


def test_negative_integers_are_no_one_hot_labels():
    labels = np.eye(5, dtype=np.int32)[Y]
    labels[2] = -100
    with pytest.raises(ValueError, match=r"row \(2,\) has a negative entry"):
        jaxloss.cross_entropy(X, labels)
    assert have_nan(*jax.jit(jax.value_and_grad(jaxloss.cross_entropy))(X, labels))
    mask = np.arange(6) != 2
    close(jaxloss.cross_entropy(X, labels, mask=mask), jaxloss.cross_entropy(X, Y, mask=mask))


def test_a_bad_mask_spoils_the_entropy_too():
    both = jax.jit(functools.partial(jaxloss.linear_log_probs, return_entropy=True))
    for result in both(HIDDEN, TABLE, Y, mask=f32([1, 0.5, 1, 0, 1, 1])):
        assert np.flatnonzero(np.isnan(result)).tolist() == [1]


def test_counts_as_labels_keep_their_digits_beside_bfloat16(loss):
    x, counts = X.astype(jnp.bfloat16), np.arange(30).reshape(6, 5) * 257
    close(loss(x, counts), oracle.dense(x, f32(counts)).loss)


def test_integers_beside_one_column_stay_class_indices():
    x = X[:, :1]
    assert jaxloss.cross_entropy(x, np.zeros((6, 1), int)) == 0
    with pytest.raises(ValueError, match="labels must lie in"):
        jaxloss.cross_entropy(x, np.ones((6, 1), int))


def test_a_softcap_of_zero_is_none():
    assert jaxloss.cross_entropy(X, Y, softcap=0) == jaxloss.cross_entropy(X, Y)
    head = functools.partial(jaxloss.linear_cross_entropy, HIDDEN, TABLE, LABELS)
    assert head(softcap=0.0) == head()


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("segment")])
def test_concrete_ids_count_the_segments(name):
    function, x = getattr(jaxloss, name), X[:, 0]
    if name == "segment_cross_entropy":
        function = functools.partial(function, x, abs(x), reduction="none")
    else:
        function = functools.partial(function, x)
    ids = np.array([3, 0, -1, 3, 1, 0])
    for given, count in ((ids, 4), (jnp.asarray(ids, jnp.uint8) % 2, 2), (ids * 0 - 5, 0)):
        np.testing.assert_array_equal(function(given), function(given, count))
    with pytest.raises(ValueError, match="num_segments is needed"):
        jax.jit(function)(ids)


MEANS = {
    "logits": lambda x, **options: jaxloss.cross_entropy(x @ TABLE.T, LABELS, **options),
    "head": lambda x, **options: jaxloss.linear_cross_entropy(x, TABLE, LABELS, **options),
    "fast": lambda x, **options: MEANS["head"](x, schedule="fast", **options),
    "lean": lambda x, **options: MEANS["head"](x, schedule="lean", **options),
    "distillation": lambda x, **options: jaxloss.linear_distillation_loss(
        x, TABLE, HIDDEN, TABLE / 2, mask=LABELS >= 0, **options
    ),
}


@pytest.mark.parametrize("name", MEANS)
@pytest.mark.slow
def test_signed_weights_make_no_mean(name):
    mean = MEANS[name]
    step = jax.jit(checkify.checkify(jax.value_and_grad(lambda x, w: mean(x, weights=w))))
    # Row 4 is ignored, and its weight with it.
    for weights in ([1, -1, 2, -2, 9, 1e-6], [-1] * 6, [9, -1e-6, 0, 0, 0, 9]):
        weights = f32(weights)
        with pytest.raises(ValueError, match="normalizer"):
            mean(HIDDEN, weights=weights)
        error, (value, gradient) = step(HIDDEN, weights)
        assert "normalizer" in error.get() and have_nan(value, gradient)
        assert not gradient[4].any()
        total = mean(HIDDEN, weights=weights, reduction="sum")
        close(mean(HIDDEN, weights=weights, normalizer=5), total / 5)
    for weights in ([1, -0.0, 0, 0, -9, 3e-3], [0] * 6, [0, 0, 0, 0, -1, 0], [1, 1, 1, 1, NAN, 1]):
        error, (value, _) = step(HIDDEN, f32(weights))
        assert error.get() is None
        close(value, mean(HIDDEN, weights=f32(weights)), 1e-3)


def test_soft_labels_on_one_logit_warn():
    with pytest.warns(UserWarning, match="sigmoid") as caught:
        assert jaxloss.cross_entropy(X[:, :1], np.ones((6, 1))) == 0
    assert caught[0].filename == __file__
    jaxloss.cross_entropy_from_probs(abs(X[:, :1]), np.ones((6, 1)))  # There is no softmax.


def test_an_ignore_index_on_soft_labels_warns():
    with pytest.warns(UserWarning, match="ignore_index=255 has no effect.* mask="):
        got = jaxloss.cross_entropy(X, abs(X), ignore_index=255)
    assert got == jaxloss.cross_entropy(X, abs(X), ignore_index=None)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        *(("cross_entropy_from_probs", [bad, 0.5, 0.5]) for bad in (-1e-9, 0, NAN, INF)),
        *(("nll_loss", [bad, -0.5, -1]) for bad in (NAN, INF, -INF)),
    ],
    ids=str,
)
def test_an_index_and_its_one_hot_agree_whatever_the_other_entries_hold(name, row):
    loss = getattr(jaxloss, name)
    index, one_hot = (loss_and_gradient(loss, f32([row]), y) for y in ([1], f32([[0, 1, 0]])))
    jax.tree.map(close, one_hot, index)
    assert not np.isfinite(loss(f32([row]), f32([[1, 0, 0]]))) or row[0] == 0


@pytest.mark.parametrize("cotangent", [INF, NAN])
@pytest.mark.parametrize("name", MEANS)
@pytest.mark.slow
def test_ignored_rows_get_no_gradient_from_an_infinite_cotangent(name, cotangent):
    def mean(x, weights):
        return MEANS[name](x, weights=weights, num_classes=5)

    if name == "logits":
        gradients = jax.vjp(jaxloss.cross_entropy, X, LABELS)[1](f32(cotangent))[:1]
    else:
        gradients = jax.vjp(mean, HIDDEN, f32([1] * 6))[1](f32(cotangent))
    for gradient in gradients:
        assert not gradient[4].any() and not np.isfinite(gradient[0]).any()


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_padding_and_an_empty_batch_get_no_gradient_from_an_infinite_cotangent(schedule):
    def gradients(labels):
        def loss(table, bias):
            options = {"bias": bias, "num_classes": 3, "schedule": schedule}
            return jaxloss.linear_cross_entropy(HIDDEN, table, labels, **options)

        return jax.vjp(loss, TABLE, X[0])[1](f32(INF))

    assert not any(x[3:].any() for x in gradients(LABELS % 3))
    assert not any(x.any() for x in gradients(np.full(6, -100)))


@pytest.mark.parametrize(
    "route",
    [{}, {"schedule": "fast"}, {"schedule": "lean"}, {"implementation": "autodiff"}],
    ids=str,
)
def test_float64_logits_from_float32_operands(route):
    hidden = HIDDEN + 100  # Float32 logits would lose four digits to the offset.
    with jax.enable_x64():
        loss = functools.partial(
            jaxloss.linear_cross_entropy, preferred_element_type=float, **route
        )
        value, gradient = jax.value_and_grad(loss)(hidden, TABLE, LABELS)
    want = oracle.linear(hidden, TABLE, LABELS)
    assert (value.dtype, gradient.dtype) == (np.float64, np.float32)
    close(value, want.loss, 1e-12, 0)
    near(gradient, want.gradients[0])


@pytest.mark.parametrize("spread", [1e4, 100, 10])
def test_a_softcap_with_a_tiny_temperature(loss, spread):
    """Final logits reach 3e9. Float32 rounds them by hundreds, which must not overflow."""
    x, labels = problem((64, 200))
    x, options = x * np.float32(spread / 2), {"softcap": 30.0, "temperature": 1e-8}
    got, gradient = loss_and_gradient(loss, x, labels, reduction="none", **options)
    close(got, oracle.dense(x, labels, reduction="none", **options).loss, 0, 3e9 * 2e-6)
    assert (got >= 0).all() and np.isfinite(gradient).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
@pytest.mark.slow
def test_the_head_with_a_softcap_and_a_tiny_temperature(schedule, dtype):
    hidden, table = (jnp.asarray(x, dtype) for x in (HIDDEN * 1e4, TABLE))
    options = {"softcap": 30.0, "temperature": 1e-8}
    loss = functools.partial(jaxloss.linear_cross_entropy, schedule=schedule, **options)
    got, gradients = jax.value_and_grad(loss, (0, 1))(hidden, table, LABELS)
    close(got, oracle.linear(f32(hidden), f32(table), LABELS, **options).loss, 0, 3e9 * 2e-6)
    assert all(jnp.isfinite(x).all() for x in gradients)


def test_saturated_logits_tie_at_any_temperature(loss):
    x = f32([[400, 900, 1e4, 3e3, -1e4, 0]] * 2)
    close(loss(x, [0, 2], softcap=30.0, temperature=1e-8), np.log(4))
