"""What is particular to meshes. The conformance tests also run on one."""

import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.helpers import close, cpu_mesh, every_option, gpu_formulation, loss_and_gradient, problem

axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def place(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def collectives(function, *args):
    """The kind and the number of elements of each collective in the compiled program."""
    text = jax.jit(function).lower(*args).compile().as_text()
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)[-(]"
    return [
        (kind, sum(np.prod([int(n) for n in dims.split(",") if n], dtype=int)
                   for dims in re.findall(r"\[([\d,]*)\]", result)))
        for result, kind in re.findall(pattern, text)
    ]  # fmt: skip


@axis_types
@pytest.mark.parametrize(
    ("shape", "classes", "soft"), [((2, 4), 12, False), ((1, 8), 5, True), ((8, 1), 7, False)]
)
def test_global_arrays(kind, soft, shape, classes):
    mesh = cpu_mesh(shape, kind)
    x, labels = problem((8, 3, classes), soft=soft)
    options = every_option((8, 3), classes)
    want = oracle.dense(x, labels, **options)
    x = place(mesh, x, "data", None, None if classes % shape[1] else "model")

    def run(x, labels):
        value, *rest = jaxloss.sharded_cross_entropy(
            x, labels, mesh=mesh, return_softmax=True, return_metrics=True, **options
        )
        return value, rest

    with jax.set_mesh(mesh) if soft else contextlib.nullcontext():
        both = jax.jit(jax.value_and_grad(run, has_aux=True))
        (value, (softmax, metrics)), gradient = both(x, place(mesh, labels, "data"))
    close(value, want.loss)
    close(gradient, want.gradient)
    close(softmax, want.softmax)
    close(metrics.correct, want.correct)


@axis_types
def test_host_arrays_and_a_vocabulary_over_two_axes(kind):
    mesh = cpu_mesh((2, 2, 2), kind, ("data", "a", "b"))
    x, labels = problem((4, 10, 3), axis=1)
    options = {"axis": 1, "class_weights": np.arange(10) + 1.0, "reduction": "none"}
    value, gradient = loss_and_gradient(
        jaxloss.sharded_cross_entropy,
        x,
        labels,
        mesh=mesh,
        vocab_axis_name=("b", "a"),
        batch_axis_name="data",
        **options,
    )
    want = oracle.dense(x, labels, **options)
    close(value, want.loss)
    close(gradient, want.gradient)


def test_on_the_default_devices():
    mesh = jax.make_mesh((jax.device_count(),), ("model",))
    x, labels = problem((4, 803))
    options = every_option((4,), 803)
    value, gradient = loss_and_gradient(
        jaxloss.sharded_cross_entropy, x, labels, mesh=mesh, **options
    )
    want = oracle.dense(x, labels, **options)
    close(value, want.loss)
    close(gradient, want.gradient)


@pytest.mark.parametrize("sweep", [False, True])
@pytest.mark.parametrize("grad_inside", [False, True])
def test_inside_the_callers_shard_map(sweep, grad_inside):
    mesh = cpu_mesh()
    x, labels = problem((4, 160), classes=110)
    labels[:2] = -100  # One data shard has no real row.
    options = every_option((4,), 160) | {"mask": True, "weights": 1.0, "num_classes": 110}
    want = oracle.dense(x, labels, **options)
    class_weights = options.pop("class_weights")

    def local(x, labels, class_weights):
        return jaxloss.softmax_with_cross_entropy(
            x,
            labels,
            class_weights=class_weights,
            reduction="mean",
            vocab_axis_name="model",
            batch_axis_name="data",
            **options,
        )

    split = P("data", "model")
    # The class weights come whole in one case and by shard in the other.
    specs = {"mesh": mesh, "in_specs": (split, P("data"), P("model") if sweep else P())}
    if grad_inside:
        both = jax.value_and_grad(local, has_aux=True)
        both = jax.shard_map(both, out_specs=((P(), split), split), **specs)
    else:
        both = jax.value_and_grad(
            jax.shard_map(local, out_specs=(P(), split), **specs), has_aux=True
        )
    with gpu_formulation() if sweep else contextlib.nullcontext():
        (value, softmax), gradient = jax.jit(both)(x, labels, class_weights)
    close(value, want.loss)
    close(softmax, want.softmax)
    close(gradient, want.gradient)


@pytest.mark.parametrize("soft", [False, True])
def test_two_small_collectives_over_the_vocabulary(soft):
    mesh = cpu_mesh((1, 8))
    x, labels = problem((4, 1024), soft=soft)
    x = place(mesh, x, None, "model")
    labels = place(mesh, labels, *([None, "model"] if soft else []))

    def run(x, labels):
        return jaxloss.sharded_cross_entropy(
            x, labels, mesh=mesh, batch_axis_name=(), label_smoothing=0.1, z_loss=0.1
        )

    found = collectives(jax.value_and_grad(run), x, labels)
    assert [kind for kind, _ in found] == ["all-reduce"] * 2
    assert max(size for _, size in found) <= 4 * 11


@axis_types
def test_plain_call_on_split_arrays_gathers_no_logits(kind):
    mesh = cpu_mesh(kind=kind)
    x, labels = problem((8, 1024))
    want = oracle.dense(x, labels)
    x, labels = place(mesh, x, "data", "model"), place(mesh, labels, "data")
    both = jax.value_and_grad(jaxloss.cross_entropy)
    with gpu_formulation():
        jax.tree.map(close, jax.jit(both)(x, labels), (want.loss, want.gradient))
        assert max(size for _, size in collectives(both, x, labels)) < 64


@pytest.mark.parametrize(
    ("kind", "soft", "split", "set_mesh"),
    [
        ("logits", False, "both", True),
        ("logits", False, "both", False),
        ("logits", False, "labels", True),
        ("logits", True, "input", True),
        ("log_probs", False, "labels", True),
        ("log_probs", False, "input", False),
    ],
)
def test_plain_call_on_an_explicitly_split_batch(kind, soft, split, set_mesh):
    mesh = cpu_mesh((2,), AxisType.Explicit, ("data",))
    x, labels = problem((16, 257), soft=soft)
    options = {"class_weights": np.arange(257.0) / 99, "mask": np.arange(16) > 2}
    options |= {"label_smoothing": 0.1} if soft else {}
    want = oracle.dense(x, labels, kind=kind, **options)
    x = place(mesh, x, None if split == "labels" else "data")
    labels = place(mesh, labels, None if split == "input" else "data")
    function = jaxloss.cross_entropy if kind == "logits" else jaxloss.nll_loss
    both = jax.value_and_grad(
        lambda x, labels: function(x, labels, return_metrics=True, **options), has_aux=True
    )
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        (value, metrics), gradient = jax.jit(both)(x, labels)
    close(value, want.loss)
    close(gradient, want.gradient)
    close(metrics.correct, want.correct)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vocab_axis_name": "tensor"}, ValueError, r"'tensor' must be among .*'data', 'model'"),
        ({"batch_axis_name": "data"}, ValueError, r"\(3,\) does not divide over the 2 shards"),
        ({"batch_axis_name": "model"}, ValueError, "both name"),
        ({"mesh": None}, TypeError, "mesh must be"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=f"^sharded_cross_entropy: .*{message}"):
        jaxloss.sharded_cross_entropy(*problem((3, 8)), **{"mesh": cpu_mesh()} | options)
