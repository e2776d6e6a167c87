"""`jaxloss.compat.paddle` against the real Paddle, and each place where it differs on purpose."""

import importlib.util
import inspect
import itertools
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxloss.compat import paddle as ours
from tests import oracle
from tests.compat import paddle_worker
from tests.helpers import close, cpu_mesh, f32, place, problem

pytestmark = [
    pytest.mark.slow,
    pytest.mark.oldest_jax,
    pytest.mark.skipif(
        importlib.util.find_spec("paddle") is None, reason='needs pip install ".[parity]"'
    ),
]
REDUCTIONS = ("mean", "sum", "none")


def class_weights(count):
    return f32(np.random.default_rng(3).random(count) + 0.2)


def distributions(shape, axis=-1, seed=0):
    return f32(np.exp(oracle.log_softmax(problem(shape, seed=seed)[0], axis)))


def cross_entropy_calls():
    shape = (3, 5, 7, 11)
    for axis, weighted, reduction in itertools.product((-1, 1), (False, True), REDUCTIONS):
        x, y = problem(shape, axis)
        options = {"axis": axis, "reduction": reduction}
        options |= {"weight": class_weights(shape[axis])} if weighted else {}
        yield x, y, options
        yield x, np.expand_dims(y, axis), options | {"ignore_index": 2}
        if axis == -1:
            soft = distributions(shape, seed=1)
            yield x, soft, options | {"soft_label": True}
            yield x, y, options | {"label_smoothing": 0.2}
            yield x, soft, options | {"label_smoothing": 0.2}
            yield distributions(shape), y, options | {"use_softmax": False}
            yield distributions(shape), soft, options | {"use_softmax": False, "soft_label": True}
    for shape in [(41, 37), (3, 5, 7, 1), (1, 511), (5,)]:
        x, y = problem(shape)
        yield x, np.asarray(y), {"reduction": "none"}
    yield f32([[0, 200, 30]] * 3), np.arange(3), {"reduction": "none", "clip": 64}


def softmax_calls():
    shape = (3, 5, 7, 11)
    for axis in (-1, 0, 1, 2):
        x, y = problem(shape, axis)
        options = {"axis": axis, "return_softmax": True}
        yield x, np.expand_dims(y, axis), options | {"ignore_index": 1}
        yield x, distributions(shape, axis, 1), options | {"soft_label": True}
    x, y = problem((41, 37))
    yield x, y[:, None], {"numeric_stable_mode": False}
    yield x * 30, y[:, None], {"return_softmax": True, "clip": 64}


def nll_calls():
    for shape, reduction in itertools.product(
        [(10, 10), (4, 3, 6), (5, 3, 5, 5), (5, 3, 5, 5, 5)], REDUCTIONS
    ):
        x, y = problem(shape, 1)
        yield x, y, {"reduction": reduction}
        yield x, y, {"reduction": reduction, "weight": class_weights(shape[1])}
    yield *problem((10, 10)), {"ignore_index": 7, "weight": class_weights(10)}


def sequence_calls():
    for lengths in ([40, 10, 30, 30], [40, 0, 40, 30], [0, 40, 70, 0], [0, 0, 0, 110]):
        yield problem((110, 1))[0], [[0, *itertools.accumulate(lengths)]], {}
    yield problem((9,))[0], [[0, 1, 3], [0, 2, 5, 9]], {}


ALIKE = {
    f"{name}-{number}": (name, *call)
    for name, calls in {
        "cross_entropy": cross_entropy_calls,
        "softmax_with_cross_entropy": softmax_calls,
        "nll_loss": nll_calls,
        "sequence_softmax": sequence_calls,
    }.items()
    for number, call in enumerate(calls())
}

TWO_ROWS, ROW = f32([[1, 2, 3], [9, 0, 0]]), f32([[1, 2, 3]])
# The call, the right result, and whether to look at the gradient instead of the loss.
DIFFERENT = {
    "the mean leaves out ignored rows": ((TWO_ROWS, np.array([2, -100]), {}), 0.40760596, False),
    "smoothing with ignored rows": (
        (TWO_ROWS, np.array([2, -100]), {"label_smoothing": 0.1}),
        0.50760596,
        False,
    ),
    "smoothing on an inner axis": (
        (ROW[..., None], np.array([[2]]), {"label_smoothing": 0.1, "axis": 1}),
        0.50760596,
        False,
    ),
    "a smoothed mean with a void label": (
        (ROW, np.array([2]), {"label_smoothing": 0.1, "ignore_index": 255}),
        0.50760596,
        False,
    ),
    "class weights on an inner axis": (
        (
            f32([[[0, 0], [0, 4]]]),
            f32([[[1, 1], [0, 0]]]),
            {"soft_label": True, "axis": 1, "weight": f32([1, 3])},
        ),
        2.3556485,
        False,
    ),
    "a probability of zero": (
        (f32([[0, 1]]), np.array([0]), {"use_softmax": False}),
        [[0, 0]],
        True,
    ),
    "soft labels of any mass": (
        (ROW, f32([[1, 0, 1]]), {"soft_label": True}),
        [[-0.8199389, 0.4894569, 0.3304819]],
        True,
    ),
    "no clip by default": ((f32([[0, 200]]), np.array([0]), {}), 200, False),
    "a mean of no rows": ((np.zeros((0, 3), np.float32), np.zeros(0, int), {}), 0, False),
}
OTHERS = {
    "overflow": ("sequence_softmax", f32([1000, 1001]), [[0, 2]], {}),
    "soft and ignored": ("cross_entropy", ROW, ROW / 6, {"soft_label": True, "ignore_index": 0}),
    "floating indices": ("cross_entropy", ROW, f32([2]), {}),
    "sharded": (
        "softmax_with_cross_entropy",
        problem((6, 40))[0] * 20,
        np.array([[-100], [1], [9], [10], [25], [39]]),
        {"return_softmax": True},
    ),
}


@pytest.fixture(scope="module")
def paddle(tmp_path_factory):
    """Paddle's answer to each call."""
    calls = ALIKE | OTHERS | {k: ("cross_entropy", *v[0]) for k, v in DIFFERENT.items()}
    calls = {k: (*v[:3], {n: o for n, o in v[3].items() if n != "clip"}) for k, v in calls.items()}
    folder, answers = tmp_path_factory.mktemp("paddle"), {}
    for static in (False, True):
        some = {k: v for k, v in calls.items() if (v[0] == "sequence_softmax") == static}
        (folder / "calls").write_bytes(pickle.dumps(some))
        command = [sys.executable, paddle_worker.__file__, folder / "calls", folder / "answers"]
        flags = {"FLAGS_enable_pir_api": str(int(not static))}
        run = subprocess.run(command, env=os.environ | flags, capture_output=True, timeout=200)
        assert run.returncode == 0, run.stderr.decode()
        answers |= pickle.loads((folder / "answers").read_bytes())
    return answers


def answer(name, x, label, options):
    """As the worker gives it."""

    def call(x):
        results = getattr(ours, name)(x, label, **options)
        results = results if isinstance(results, tuple) else (results,)
        return (results[0] * paddle_worker.cotangent(results[0].shape)).sum(), results

    gradient, results = jax.jit(jax.grad(call, has_aux=True))(x)
    return *results, gradient


def agree(got, want):
    assert not isinstance(want, str), want
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        close(a, b, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("key", ALIKE)
def test_values_shapes_and_gradients(paddle, key):
    agree(answer(*ALIKE[key]), paddle[key])


def test_the_sharded_operator(paddle):
    """Paddle has it only for GPUs, so its unsharded operator stands in. That clips at 64 too."""
    _, x, label, options = OTHERS["sharded"]
    options = options | {"group": "model", "clip": 64}
    got = answer(
        "c_softmax_with_cross_entropy", place(cpu_mesh(), x, None, "model"), label, options
    )
    assert got[0].max() < 65 < (x.max(1) - x[range(6), label.clip(0)[:, 0]])[1:].max()
    agree(got, paddle["sharded"])


# The differences that docs/migrating.md lists.


@pytest.mark.parametrize("key", DIFFERENT)
def test_corrected_results(paddle, key):
    call, want, of_gradient = DIFFERENT[key]
    close(answer("cross_entropy", *call)[of_gradient], want)
    assert isinstance(paddle[key], str) or not np.allclose(paddle[key][of_gradient], want, 1e-3)


def test_a_sequence_does_not_overflow(paddle):
    close(answer(*OTHERS["overflow"])[0], [0.2689414, 0.7310586])
    assert np.isnan(paddle["overflow"][0]).all()


def test_floating_class_indices_are_refused(paddle):
    assert "GradCPUKernel" in paddle["floating indices"]  # It fails only in the backward pass.
    with pytest.raises(TypeError, match="cast class indices"):
        answer(*OTHERS["floating indices"])


def test_soft_labels_take_no_class_to_ignore(paddle):
    assert not isinstance(paddle["soft and ignored"], str)
    with pytest.raises(ValueError, match="cannot apply to soft labels"):
        answer(*OTHERS["soft and ignored"])


def test_signatures():
    """Ours start with Paddle's parameters, and add only keywords."""
    script = (
        "import inspect, paddle.nn.functional as F\n"
        "for f in (F.cross_entropy, F.softmax_with_cross_entropy, F.nll_loss):\n"
        "    print([(p.name, p.default) for p in inspect.signature(f).parameters.values()])"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    for function, want in zip(
        (ours.cross_entropy, ours.softmax_with_cross_entropy, ours.nll_loss),
        run.stdout.splitlines(),
        strict=True,
    ):
        parameters = inspect.signature(function).parameters.values()
        assert str([(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]) == want
