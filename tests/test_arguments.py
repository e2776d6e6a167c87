"""What is accepted, and what the errors say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxloss
from tests import oracle
from tests.helpers import close, cpu_mesh, f32, problem

pytestmark = pytest.mark.every_jax

X, Y = problem((4, 3))


def sharded(x, labels):
    return jaxloss.sharded_cross_entropy(x, labels, mesh=cpu_mesh())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": Y, "labels": X}, TypeError, "logits must be float16.*order of the arguments"),
        ({"logits": 1.0}, ValueError, "at least one dimension"),
        ({"logits": "abc"}, TypeError, "logits must be an array of numbers"),
        ({"logits": [[1.0], [1.0, 2.0]]}, ValueError, "logits is not a rectangular"),
        ({"labels": None}, TypeError, "labels must be an array of numbers"),
        ({"labels": np.ma.array(Y)}, TypeError, "labels is a masked array"),
        ({"labels": f32(Y)}, TypeError, "cast them to an integer type"),
        ({"labels": Y > 0}, TypeError, "labels must be integer class indices or floating"),
        ({"labels": X[:1]}, ValueError, "never broadcast"),
        ({"labels": X, "ignore_index": 0}, ValueError, "cannot apply to soft labels"),
        ({"labels": jnp.array([0, 1, 2, 3])}, ValueError, r"\[0, 3\), got 3 at \(3,\)"),
        ({"labels": [0, 1, 2, 2], "num_classes": 2}, ValueError, r"\[0, 2\), got 2"),
        ({"labels": [0, 1, 2, -100], "ignore_index": None}, ValueError, "got -100"),
        (
            {"logits": np.zeros((8, 19, 32, 32)), "labels": np.zeros((8, 32, 32), int)},
            ValueError,
            r"labels \(8, 32, 32\) match logits \(8, 19, 32, 32\) on axis=1",
        ),
        ({"axis": 2}, ValueError, "axis=2 is out of range"),
        ({"axis": (0, 1)}, TypeError, "axis must be a Python integer"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be a Python integer"),
        ({"mask": np.ones(4, complex)}, TypeError, "mask must be boolean"),
        ({"mask": [True] * 3}, ValueError, r"mask \(3,\) must broadcast to the batch shape \(4,\)"),
        ({"weights": np.ones(3)}, ValueError, "use class_weights="),
        ({"weights": np.ones(4, complex)}, TypeError, "weights must be real"),
        ({"class_weights": np.ones(4)}, ValueError, r"must have shape \(3,\).*use weights="),
        ({"label_smoothing": 1.5}, ValueError, r"label_smoothing must be in \[0, 1\], got 1.5"),
        ({"label_smoothing": np.nan}, ValueError, "label_smoothing must be"),
        ({"temperature": 0}, ValueError, "temperature must be finite and positive"),
        ({"temperature": np.ones(4)}, ValueError, "temperature must be a scalar"),
        ({"softcap": -1.0}, ValueError, "softcap must be finite and positive"),
        ({"z_loss": -1}, ValueError, "z_loss must be finite and not negative"),
        ({"z_loss": True}, TypeError, "z_loss must be a real number"),
        ({"num_classes": 4}, ValueError, "num_classes must lie between 1 and the 3"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of 'mean', 'sum', 'none'"),
        ({"reduction": "sum", "normalizer": 4}, ValueError, "normalizer needs"),
        ({"implementation": "triton"}, ValueError, "implementation must be one of"),
        ({"vocab_axis_name": "model"}, ValueError, "not bound by an enclosing jax.shard_map"),
        ({"batch_axis_name": 0}, TypeError, "batch_axis_name must be a mesh axis name"),
    ],
)
def test_dense_errors(arguments, error, message):
    with pytest.raises(error, match=f"^cross_entropy: .*{message}"):
        jaxloss.cross_entropy(**{"logits": X, "labels": Y} | arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxloss.sequence_softmax(X), ValueError, "exactly one of offsets and lengths"),
        (lambda: jaxloss.sequence_softmax(X, [0, 4], lengths=[4]), ValueError, "exactly one"),
        (lambda: jaxloss.sequence_softmax(X, [[0, 4]]), ValueError, r"shape \[B \+ 1\]"),
        (lambda: jaxloss.sequence_softmax(X, [0.0, 4.0]), TypeError, "offsets must be integers"),
        (lambda: jaxloss.sequence_softmax(X, [0, 2**32 + 4]), ValueError, "offsets must ascend"),
        (lambda: jaxloss.segment_softmax(X, Y[:3], 3), ValueError, "one id for each entry"),
        (lambda: jaxloss.segment_softmax(X, Y, -1), ValueError, "must not be negative"),
        (lambda: jax.jit(jaxloss.segment_softmax)(X, Y, 3), TypeError, "static argument"),
        (lambda: jaxloss.segment_softmax(X, Y, 3, mask=[True] * 3), ValueError, "leading dim"),
        (lambda: jaxloss.segment_cross_entropy(X, Y, Y, 3), ValueError, "a weight for each entry"),
        (lambda: jax.jit(jaxloss.cross_entropy)(X, Y, softcap=3.0), TypeError, "cannot be traced"),
    ],
)
def test_other_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1.0}, {"label_smoothing": 2.0}, {"z_loss": -1.0}, {"normalizer": np.inf}],
)
def test_traced_options_out_of_range_give_nan(options):
    value, gradient = jax.jit(jax.value_and_grad(jaxloss.cross_entropy))(X, Y, **options)
    assert np.isnan(value) and np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (jaxloss.cross_entropy, Y, [0, 3, -1, -100], r"2 labels lie outside \[0, 3\)"),
        (jax.grad(jaxloss.cross_entropy), Y, [0, 0, 0, 3], "1 labels lie outside"),
        (jax.grad(sharded), Y, [0, 0, 0, 3], "1 labels lie outside"),
        (jaxloss.sequence_softmax, [0, 4], [0, 5], "offsets must ascend"),
    ],
)
def test_checkify_names_the_fault(function, good, bad, message):
    checked = jax.jit(checkify.checkify(function))
    assert checked(X, np.array(good))[0].get() is None
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        checked(X, np.array(bad))[0].throw()


def test_kinds_of_array():
    want = oracle.dense(X, Y, temperature=2).loss
    for logits in (X.tolist(), X.astype(float), jnp.asarray(X)):
        close(jaxloss.cross_entropy(logits, Y.tolist(), temperature=jnp.array(2.0)), want)
    for dtype in (np.int8, np.uint8, np.int16, np.uint16, np.uint32):
        close(jaxloss.cross_entropy(X, jnp.asarray(Y[:, None], dtype), temperature=2), want)
    close(jaxloss.cross_entropy([1, 2, 3], 2), 0.40760596)
    close(jax.jit(lambda a: jaxloss.cross_entropy([a, 2.0, 3.0], 2))(1.0), 0.40760596)


def test_mask_and_weights_broadcast():
    x, labels = problem((2, 5, 3), axis=1)
    mask, weights = np.array([1, 0, 2]), f32([[1], [3]])
    want = oracle.dense(x, labels, axis=1, mask=mask, weights=weights).loss
    close(jaxloss.cross_entropy(x, labels, axis=1, mask=mask, weights=weights), want)
    labels[:, 1] = 99
    close(jaxloss.cross_entropy(x, labels, axis=1, mask=mask[None, None], weights=weights), want)
