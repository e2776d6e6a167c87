"""Cross entropy on logits against the oracle, by every route."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.helpers import (
    INF,
    KERNEL_PARAM,
    NAN,
    close,
    every_option,
    f32,
    loss_and_gradient,
    options_for,
    problem,
    slow,
)

label_kinds = pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
# The other routes run the maths of one of these.
each_formulation = pytest.mark.parametrize(
    "loss", ["xla", *slow("sweep"), KERNEL_PARAM], indirect=True
)


def check(loss, x, labels, **options):
    want = oracle.dense(x, labels, **options)
    value, gradient = loss_and_gradient(loss, x, labels, **options)
    close(value, want.loss)
    close(gradient, want.gradient)


@each_formulation
@label_kinds
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((41, 37), -1),
        ((3, 5, 7, 1), -1),
        ((1, 511), -1),
        ((32, 512), 1),
        ((6,), 0),
        ((16, 301), 1),
        ((2, 41, 3), 1),
    ]
    + [((3, 5, 7, 11), axis) for axis in range(4)],
)
def test_shapes_and_axes(loss, shape, axis, soft):
    one_logit = soft and shape[axis] == 1
    with pytest.warns(UserWarning, match="sigmoid") if one_logit else contextlib.nullcontext():
        check(loss, *problem(shape, axis, soft), axis=axis, reduction="none")


@pytest.mark.parametrize("width", [50257, 140001])
def test_wide_rows_with_labels_at_both_ends(loss, width):
    x, _ = problem((4, width))
    check(loss, x, np.array([0, width - 1, width - 20, width // 2]), label_smoothing=0.1)


@pytest.mark.slow
def test_paddles_largest_shape():
    check(jaxloss.cross_entropy, *problem((1023, 38512)), reduction="sum")


@each_formulation
@pytest.mark.parametrize(
    "name",
    ["mask", "weights", "class_weights", "label_smoothing", "softcap", "temperature", "z_loss"],
)
def test_each_option_alone(loss, name):
    check(loss, *problem((6, 5)), **{name: every_option((6,), 5)[name]})


@pytest.mark.parametrize(
    ("soft", "reduction", "axis"),
    [(False, "mean", 2), (False, "none", 1), (True, "mean", 2), (True, "sum", 0)],
)
def test_all_options_with_softmax_and_metrics(loss, soft, reduction, axis):
    shape = tuple(np.insert([4, 6], axis, 75))
    x, labels = problem(shape, axis, soft, classes=70)
    # Raise the label's logit in some rows, so that the accuracy is neither 0 nor 1.
    top = labels.argmax(axis) if soft else labels
    np.put_along_axis(
        x,
        np.expand_dims(top, axis),
        f32(np.arange(24).reshape(4, 6) % 2 * 9).reshape(np.insert([4, 6], axis, 1)),
        axis,
    )
    options = options_for(loss, every_option((4, 6), 75, 70)) | {
        "axis": axis,
        "reduction": reduction,
    }
    want = oracle.dense(x, labels, **options)
    assert 0 < want.correct < want.weight_sum

    check(loss, x, labels, **options)
    value, softmax, metrics = loss(x, labels, return_softmax=True, return_metrics=True, **options)
    close(value, want.loss)
    close(softmax, want.softmax)
    for field in ("loss_sum", "nll_sum", "weight_sum", "correct"):
        close(getattr(metrics, field), getattr(want, field))
    assert metrics.invalid == 0


@label_kinds
def test_gradient_of_every_floating_input(loss, soft):
    x, labels = problem((4, 5), soft=soft)
    options = options_for(loss, every_option((4,), 5))
    options["weights"][:2] = 0, 0.5
    names = ("weights", "class_weights", "label_smoothing", "temperature", "z_loss")
    inputs = {name: f32(options.pop(name)) for name in names if name in options} | {"x": x}
    (inputs if soft else options)["labels"] = labels
    probe = f32(np.random.default_rng(2).normal(size=x.shape))

    def ours(inputs):
        arguments = options | inputs
        value, softmax = loss(arguments.pop("x"), return_softmax=True, **arguments)
        return value + (softmax * probe).sum()

    def theirs(inputs):
        result = oracle.dense(**options, **inputs)
        return result.loss + (result.softmax * probe).sum()

    for name, gradient in jax.jit(jax.grad(ours))(inputs).items():
        want = oracle.derivative(lambda v, name=name: theirs(inputs | {name: v}), inputs[name])
        close(gradient, want, atol=2e-6)


@label_kinds
def test_hessian_with_all_options(loss, soft):
    x, labels = problem((2, 5), soft=soft)
    options = options_for(loss, every_option((2,), 5)) | {"mask": True}
    direction = f32(np.random.default_rng(3).normal(size=x.shape))
    want = oracle.derivative(
        lambda x: (oracle.dense(x, labels, **options).gradient * direction).sum(), x
    )
    gradient = jax.grad(lambda x: loss(x, labels, **options))
    close(jax.jit(lambda x: jax.jvp(gradient, (x,), (direction,))[1])(x), want)
    close(jax.jit(jax.grad(lambda x: (gradient(x) * direction).sum()))(x), want)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_round_only_the_result(loss, dtype):
    x, labels = problem((4, 300))
    x = x.astype(dtype)
    want = oracle.dense(x, labels, reduction="sum")
    value, gradient = loss_and_gradient(loss, x, labels, reduction="sum")
    softmax = loss(x, labels, return_softmax=True)[1]
    assert (value.dtype, gradient.dtype, softmax.dtype) == (np.float32, dtype, dtype)
    close(value, want.loss)
    info = jnp.finfo(dtype)
    rounding = {"rtol": 0.51 * float(info.eps), "atol": float(info.smallest_subnormal)}
    close(gradient, want.gradient, **rounding)
    close(softmax, want.softmax, **rounding)


@label_kinds
def test_float64(loss, soft):
    x, labels = problem((4, 40), soft=soft)
    options = every_option((4,), 40)
    want = oracle.dense(x, labels, **options)
    with jax.enable_x64():
        value, gradient = loss_and_gradient(loss, x.astype(float), labels, **options)
        assert loss(x, labels, **options).dtype == np.float32
    close(value, want.loss, 1e-13, 0)
    close(gradient, want.gradient, 1e-12, 1e-15)


@label_kinds
@pytest.mark.parametrize("return_softmax", [False, True])
def test_garbage_in_ignored_rows_and_padding_reaches_no_gradient(loss, soft, return_softmax):
    x, labels = problem((6, 40), soft=soft, classes=19)
    options = options_for(loss, every_option((6,), 40), "label_smoothing") | {
        "mask": np.arange(6) < 2,
        "num_classes": 19,
        "softcap": None,
    }
    clean = {"x": x} | {k: f32(options.pop(k)) for k in ("weights", "class_weights", "temperature")}
    dirty = jax.tree.map(np.copy, clean)
    dirty["x"][2:5] = f32([[NAN], [INF], [-INF]])
    dirty["x"][5] = np.finfo(np.float32).min
    dirty["x"][5, 1:3] = -INF
    dirty["x"][:, 19:] = dirty["class_weights"][19:] = dirty["weights"][2:] = NAN
    dirty_labels = labels.copy()
    dirty_labels[2:] = NAN if soft else 99
    if soft:
        dirty_labels[:, 19:] = NAN

    @jax.jit
    @jax.value_and_grad
    def run(inputs, labels):
        arguments = options | inputs
        result = loss(arguments.pop("x"), labels, return_softmax=return_softmax, **arguments)
        return result[0] + result[1][:2, 0].sum() if return_softmax else result

    got = run(dirty, dirty_labels)
    jax.tree.map(close, got, run(clean, labels))
    assert not np.asarray(got[1]["x"])[2:].any()
    assert not np.asarray(got[1]["x"])[:, 19:].any()


def test_ignored_rows_have_a_softmax_where_one_exists(loss):
    x = f32([[1, 2, 3, -INF], [0, 0, 0, NAN], [-INF] * 4, [INF, 0, 0, 0]])
    softmax = np.asarray(loss(x, [-100] * 4, return_softmax=True)[1])
    close(softmax[0], [0.09003057, 0.24472847, 0.66524096, 0])
    assert np.isnan(softmax[1:]).all()


@label_kinds
def test_rows_that_count_never_hide_bad_logits(loss, soft):
    x = f32([[0, 1, 2, NAN], [0, 1, 2, INF], [-INF] * 4, [0, 1, 2, 3]])
    labels = f32(np.eye(4)[[0] * 4]) if soft else [0] * 4
    value, gradient = loss_and_gradient(loss, x, labels, reduction="none")
    assert np.isnan(value).tolist() == np.isnan(gradient).any(1).tolist() == [True] * 3 + [False]
    labels = f32(np.eye(4)[[3, 3, 0, 3]]) if soft else [3, 3, 0, 3]
    assert loss(x, labels, weights=[1, 2, 4, 8], return_metrics=True)[1].correct == 8


@label_kinds
def test_label_on_an_impossible_class(loss, soft):
    labels = f32([1, 0, 0, 0]) if soft else 0
    value, gradient = loss_and_gradient(loss, f32([-INF, 0, -INF, 0]), labels)
    assert value == INF
    close(gradient, [-1, 0.5, 0, 0.5])


def test_a_row_of_minus_infinity_without_label_mass_is_zero(loss):
    x = f32([[1, 2, 3, -INF], [-INF] * 4])
    soft = loss_and_gradient(loss, x, f32([[0, 0, 1, 0], [0] * 4]), reduction="none")
    hard = loss_and_gradient(loss, x, [2, 0], class_weights=[0, 1, 1, 1], reduction="none")
    for value, gradient in (soft, hard):
        close(value, [0.40760596, 0])
        close(gradient, [[0.09003057, 0.24472847, -0.33475904, 0], [0] * 4])


@pytest.mark.parametrize("second", [-INF, -50])
def test_labels_and_class_weights_of_impossible_classes_get_no_gradient(loss, second):
    def run(labels, class_weights):
        x = f32([-INF, second, 1, 2])
        return loss(x, labels, class_weights=class_weights, temperature=0.5, reduction="sum")

    labels = f32([0, 0, 0.25, 0.75])
    costs = np.array([0, 0 if second == -INF else 104.126928, 2.126928, 0.126928])
    in_labels, in_weights = jax.jit(jax.grad(run, (0, 1)))(labels, np.ones(4, np.float32))
    close(in_labels, costs)
    close(in_weights, costs * labels)


def test_masked_classes_with_traced_options(loss):
    def run(x, temperature, smoothing):
        return loss(x, 2, temperature=temperature, label_smoothing=smoothing)

    both = jax.jit(jax.value_and_grad(run, (0, 1)))
    value, (in_x, in_temperature) = both(f32([-INF, -INF, 1, 2]), 2.0, 0.0)
    close(value, 0.97407698)
    close(in_x, [0, 0, -0.31122967, 0.31122967])
    close(in_temperature, -0.15561483)


@pytest.mark.parametrize("masked", [-1e9, np.finfo(np.float32).min, -INF])
def test_smoothing_skips_masked_classes_of_weight_zero(loss, masked):
    x, labels = problem((2, 80), classes=10)
    options = {"class_weights": f32(np.arange(80) < 10), "label_smoothing": 0.2}
    x[:, 10:] = -1e3
    want = oracle.dense(x, labels, **options)
    x[:, 10:] = masked
    value, gradient = loss_and_gradient(loss, x, labels, **options)
    close(value, want.loss)
    close(gradient, want.gradient)


@pytest.mark.parametrize("width", [4, 200])
def test_ties_go_to_the_lowest_index(loss, width):
    x = np.zeros((4, width), np.float32)
    x[:, [1, width // 2, width - 1]] = 1
    labels = np.array([1, width // 2, width - 1, 0])
    soft = f32(np.eye(width)[labels])
    soft[0, -1] = 1
    for y in (labels, soft):
        assert loss(x, y, weights=[1, 2, 4, 8], return_metrics=True)[1].correct == 1
    check(loss, x, soft, reduction="none")


def test_empty_input(loss):
    none, labels = np.zeros((0, 4), np.float32), np.zeros(0, int)
    assert loss(none, labels) == loss(none, [], reduction="sum") == loss(none, none) == 0
    assert loss(none, labels, reduction="none").shape == (0,)
    assert loss_and_gradient(loss, none, labels)[1].shape == (0, 4)

    classless = np.zeros((2, 0), np.float32)
    value, softmax, metrics = loss(
        classless, classless, reduction="none", return_softmax=True, return_metrics=True
    )
    assert (value.tolist(), softmax.shape, metrics.weight_sum) == ([0, 0], (2, 0), 0)
    with pytest.raises(ValueError, match="no classes"):
        loss(classless, [0, 0])


def test_metrics_merge_and_carry_no_gradient():
    x, labels = problem((8, 3))

    def measure(x, labels):
        return jaxloss.cross_entropy(x, labels, label_smoothing=0.1, return_metrics=True)[1]

    merged = sum([measure(x[:3], labels[:3]), measure(x[3:], labels[3:])])
    want = oracle.dense(x, labels, label_smoothing=0.1)
    close(merged.loss, want.loss)
    close(merged.accuracy, want.correct / 8)
    close(merged.perplexity, np.exp(want.nll_sum / 8))
    assert not jax.grad(lambda x: measure(x, labels).loss)(x).any()
    nothing = measure(x, np.full(8, -100))
    assert (nothing.loss, nothing.accuracy, nothing.perplexity) == (0, 0, 1)
