"""`class_mask`: a row behaves as if it had only the classes that the mask keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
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
    loss_and_gradient,
    place,
    problem,
)

# Over four shards of classes, the second row lies on one shard. The last row has no class.
HAS = np.array([[int(c) for c in row] for row in ("11111111", "00001100", "10100101", "0" * 8)]) > 0
X, SOFT = problem(HAS.shape, soft=True)
LABELS = np.array([3, 5, 0, 2])
ON_MASKED = np.array([3, 6, 0, 2])
JUNK = np.resize(f32([NAN, INF, -INF, 3e38, -3e38]), HAS.shape)
DIRTY = np.where(HAS, X, JUNK)
OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.01, "temperature": 0.7}

label_kinds = pytest.mark.parametrize("labels", [LABELS, SOFT], ids=["indices", "soft"])


def check(got, x, labels, **options):
    want = oracle.dense(x, labels, **options)
    close(got[0], want.loss)
    close(got[1], want.gradient)


@label_kinds
def test_what_masked_classes_hold_changes_nothing(loss, labels):
    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def run(x, labels):
        options = {"class_mask": HAS, "return_softmax": True, "return_metrics": True, **OPTIONS}
        value, softmax, metrics = loss(x, labels, **options)
        return value + (softmax * SOFT).sum(), (softmax, metrics)

    dirty = run(DIRTY, np.where(HAS, SOFT, JUNK) if labels is SOFT else labels)
    jax.tree.map(functools.partial(close, rtol=0, atol=0), dirty, run(X, labels))
    (_, (softmax, metrics)), gradient = dirty
    want = oracle.dense(X, labels, class_mask=HAS, **OPTIONS)
    close(softmax, want.softmax)
    close(metrics.correct, want.correct)
    assert not np.asarray(gradient)[~HAS].any() and not np.asarray(softmax)[~HAS].any()


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(jaxloss.cross_entropy, label_smoothing=0.2),
        functools.partial(jaxloss.focal_loss, gamma=0.5),
        lambda *args, **options: sum(jaxloss.log_probs(*args, return_entropy=True, **options)),
    ],
    ids=["cross_entropy", "focal_loss", "log_probs"],
)
def test_a_row_is_the_row_without_its_masked_classes(function):
    options, has = {"softcap": 3.0}, HAS[2]
    value, gradient = loss_and_gradient(function, DIRTY[2], 5, class_mask=has, **options)
    want, want_gradient = loss_and_gradient(function, X[2, has], 2, **options)
    close(value, want)
    close(gradient[has], want_gradient)
    assert not gradient[~has].any()


def test_smoothing_divides_by_the_rows_own_count():
    """With equal logits, any distribution over a row's classes costs the log of their count."""
    options = {"class_mask": HAS, "label_smoothing": 0.3, "reduction": "none"}
    close(jaxloss.cross_entropy(0 * X, LABELS, **options), np.log([8, 2, 4, 1]))
    close(jaxloss.cross_entropy(0 * X, LABELS, num_classes=6, **options), np.log([6, 2, 3, 1]))


def test_soft_mass_on_masked_classes_is_dropped_and_not_renormalised():
    def total(soft):
        return jaxloss.cross_entropy(0 * X, soft, class_mask=HAS, reduction="sum")

    value, gradient = jax.value_and_grad(total)(SOFT)
    cost = HAS * np.log([[8], [2], [4], [1]])
    close(value, (SOFT * cost).sum())
    close(gradient, cost)


@label_kinds
def test_a_row_with_no_class_is_ignored(labels):
    labels = np.array([3, 5, 0, 99]) if labels is LABELS else labels
    options = {"class_mask": HAS, "weights": f32([1, 1, 1, NAN]), "return_metrics": True}
    value, metrics = jaxloss.cross_entropy(DIRTY, labels, **options)
    close(value, oracle.dense(X[:3], labels[:3], class_mask=HAS[:3]).loss)
    assert metrics.weight_sum == 3


def test_no_class_in_any_row_gives_zero():
    value, gradient = loss_and_gradient(jaxloss.cross_entropy, JUNK, LABELS, class_mask=False)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize(
    "function",
    [
        jaxloss.cross_entropy,
        jaxloss.softmax_with_cross_entropy,
        jaxloss.focal_loss,
        jaxloss.log_probs,
        lambda *args, **options: jaxloss.sharded_cross_entropy(*args, mesh=cpu_mesh(), **options),
    ],
)
def test_a_concrete_index_on_a_masked_class_raises(function):
    with pytest.raises(ValueError, match=r"classes that class_mask keeps, got 6 at \(1,\)"):
        function(X, ON_MASKED, class_mask=HAS)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(jaxloss.cross_entropy, reduction="none"),
        functools.partial(jaxloss.focal_loss, reduction="none"),
        jaxloss.log_probs,
    ],
    ids=["cross_entropy", "focal_loss", "log_probs"],
)
def test_a_traced_index_on_a_masked_class_makes_its_row_nan(function):
    value, gradient = loss_and_gradient(
        lambda x: function(x, ON_MASKED, class_mask=jnp.asarray(HAS) & True), X
    )
    assert np.isnan(value).tolist() == [False, True, False, False]
    assert np.isnan(gradient[1, HAS[1]]).all() and np.isfinite(gradient[[0, 2, 3]]).all()


def test_checkify_names_an_index_on_a_masked_class():
    error, _ = jax.jit(checkify.checkify(jaxloss.cross_entropy))(X, ON_MASKED, class_mask=HAS)
    assert "1 labels are classes that class_mask leaves out" in error.get()


@pytest.mark.parametrize(
    "ignoring", [{"ignore_index": 6}, {"mask": ON_MASKED != 6}], ids=["index", "mask"]
)
def test_an_ignored_row_may_point_at_a_masked_class(ignoring):
    got = loss_and_gradient(jaxloss.cross_entropy, DIRTY, ON_MASKED, class_mask=HAS, **ignoring)
    check(got, X, ON_MASKED, class_mask=HAS, **ignoring)


def test_the_softmax_of_an_ignored_row_leaves_out_its_masked_classes(loss):
    has = np.array([[0, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]], bool)
    x, labels = problem(has.shape)[0], np.array([-100, -100, -100, 2])

    def ours(x):
        x = jnp.where(has, x, INF)
        return loss(x, labels, class_mask=has, return_softmax=True, softcap=3.0)[1] ** 2

    def plain(x):
        return jax.nn.softmax(3 * jnp.tanh(x / 3), where=has) ** 2

    jax.tree.map(close, loss_and_gradient(ours, x), loss_and_gradient(plain, x))


@pytest.mark.parametrize(
    ("axis", "shape"),
    [(-1, (5,)), (-1, (3, 1, 5)), (-1, (4, 1)), (1, (4, 1)), (1, (3, 4, 5)), (0, (3, 1, 5))],
    ids=str,
)
def test_it_broadcasts_to_the_logits_on_any_class_axis(axis, shape):
    x, _ = problem((3, 4, 5))
    has = np.arange(np.prod(shape)).reshape(shape) % 3 != 1
    whole = np.broadcast_to(has, x.shape)
    labels = np.where(whole, x, INF).argmin(axis)
    options = {"class_mask": has, "axis": axis, "label_smoothing": 0.2}
    got = loss_and_gradient(jaxloss.cross_entropy, np.where(whole, x, NAN), labels, **options)
    check(got, x, labels, **options)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32, jnp.bfloat16])
def test_integers_and_floats_of_0_and_1_serve(dtype):
    function = functools.partial(jaxloss.cross_entropy, DIRTY, LABELS)
    want = oracle.dense(X, LABELS, class_mask=HAS).loss
    close(function(class_mask=HAS.astype(dtype)), want)
    close(jax.jit(function)(class_mask=HAS.astype(dtype)), want)


@pytest.mark.parametrize(
    "additive",
    [f32(np.where(HAS, 0, -INF)), f32(np.where(HAS, 0, -1e9)), np.where(HAS, 0, -10000)],
    ids=["-inf", "-1e9", "integer"],
)
def test_an_additive_mask_is_refused(additive):
    """It is 0 for the classes to keep, so reading it as a boolean would invert it."""
    function = functools.partial(jaxloss.cross_entropy, X, SOFT)
    with pytest.raises(ValueError, match=r"class_mask.*additive"):
        function(class_mask=additive)
    assert np.isnan(jax.jit(function)(class_mask=additive))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"class_mask": HAS[:, 0]}, ValueError, r"\(4,\) must broadcast.*mask= ignores whole rows"),
        ({"class_mask": HAS[None]}, ValueError, r"\(1, 4, 8\) must broadcast to logits \(4, 8\)"),
        ({"class_mask": HAS[:, 0], "axis": 0}, ValueError, r"all rows has shape \(4, 1\)"),
        ({"class_mask": HAS / 2}, ValueError, "class_mask.*0 and 1"),
        ({"class_mask": "legal"}, TypeError, "class_mask"),
        ({"mask": HAS}, ValueError, "class_mask="),
    ],
    ids=["rows", "rank", "axis", "fractions", "string", "as mask"],
)
def test_bad_masks(options, error, message):
    with pytest.raises(error, match=message):
        jaxloss.cross_entropy(X, SOFT, **options)


def test_a_vector_that_would_miss_the_class_axis_is_refused():
    x, labels = X[:, :4], np.zeros(4, int)
    has = np.array([True, True, False, True])
    with pytest.raises(ValueError, match=r"along the last axis.*shape \(4, 1\)"):
        jaxloss.cross_entropy(x, labels, axis=0, class_mask=has)
    got = jaxloss.cross_entropy(x, labels, axis=0, class_mask=has[:, None])
    close(got, jaxloss.cross_entropy(x.T, labels, class_mask=has))


def test_vmap_over_the_masks_alone():
    masks = np.stack([HAS, ~HAS])
    got = jax.vmap(lambda has: jaxloss.cross_entropy(X, SOFT, class_mask=has))(masks)
    close(got, [oracle.dense(X, SOFT, class_mask=has).loss for has in masks])


@axis_types
@pytest.mark.parametrize("style", ["plain", "sharded", "shard_map"])
@pytest.mark.slow
def test_split_classes(kind, style):
    mesh, split = cpu_mesh(kind=kind), P("data", "model")

    def call(x, labels, has):
        if style == "sharded":
            return jaxloss.sharded_cross_entropy(x, labels, mesh=mesh, class_mask=has, **OPTIONS)
        names = {"vocab_axis_name": "model", "batch_axis_name": "data"} if style != "plain" else {}
        return jaxloss.cross_entropy(x, labels, class_mask=has, **names, **OPTIONS)

    if style == "shard_map":
        call = jax.shard_map(call, mesh=mesh, in_specs=(split, P("data"), split), out_specs=P())
    run, x, has = jax.jit(jax.value_and_grad(call)), *(place(mesh, a, *split) for a in (DIRTY, HAS))
    with jax.set_mesh(mesh):
        check(run(x, place(mesh, LABELS, "data"), has), X, LABELS, class_mask=HAS, **OPTIONS)
        assert np.isnan(run(x, place(mesh, ON_MASKED, "data"), has)[0])


@axis_types
@pytest.mark.parametrize("has", [HAS[:, :7], HAS[2, :7], HAS[:, :1]], ids=["all", "class", "row"])
@pytest.mark.slow
def test_a_host_mask_on_classes_that_do_not_divide(kind, has):
    x, soft, options = X[:, :7], SOFT[:, :7], {"class_mask": has, **OPTIONS}
    sharded = functools.partial(jaxloss.sharded_cross_entropy, mesh=cpu_mesh(kind=kind))
    check(loss_and_gradient(sharded, np.where(has, x, NAN), soft, **options), x, soft, **options)
