"""Axis names inside the caller's `shard_map`."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.helpers import (
    AUTO,
    EXPLICIT,
    axis_types,
    close,
    cpu_mesh,
    every_option,
    gpu_formulation,
    place,
    problem,
)

pytestmark = pytest.mark.slow

NAMES = {"vocab_axis_name": "model", "batch_axis_name": "data"}
SPLIT = P("data", "model")


@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
@pytest.mark.parametrize("grad_inside", [False, True], ids=["grad outside", "grad inside"])
@pytest.mark.parametrize("check_vma", [False, True], ids=["unchecked", "checked"])
def test_every_option(check_vma, grad_inside, soft):
    mesh = cpu_mesh(kind=EXPLICIT if grad_inside == soft else AUTO)
    x, labels = problem((4, 160), soft=soft, classes=110)
    options = every_option((4,), 160) | {"num_classes": 110}
    options["mask"] = np.array([False, False, True, True])  # One data shard has no real row.
    want = oracle.dense(x, labels, **options)
    # The class weights come whole in some cases and by shard in others.
    specs = {"mask": P("data"), "weights": P("data"), "class_weights": P("model" if soft else None)}
    arrays = {name: place(mesh, options.pop(name), *spec) for name, spec in specs.items()}

    def local(x, labels, arrays):
        value, *rest = jaxloss.softmax_with_cross_entropy(
            x, labels, reduction="mean", return_metrics=True, **NAMES, **arrays, **options
        )
        return value, rest

    in_specs, out_specs = (SPLIT, SPLIT if soft else P("data"), specs), (P(), [SPLIT, P()])
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=in_specs, check_vma=check_vma)
    if grad_inside:
        both = mapped(jax.value_and_grad(local, has_aux=True), out_specs=(out_specs, SPLIT))
    else:
        both = jax.value_and_grad(mapped(local, out_specs=out_specs), has_aux=True)
    with gpu_formulation() if check_vma and not soft else contextlib.nullcontext():
        (value, (softmax, metrics)), gradient = jax.jit(both)(
            place(mesh, x, *SPLIT), place(mesh, labels, *in_specs[1]), arrays
        )
    close(value, want.loss)
    close(softmax, want.softmax)
    close(metrics.correct, want.correct)
    # Without check_vma, JAX transposes a psum to a psum, which scales a gradient taken inside.
    close(gradient, want.gradient * (mesh.size if grad_inside and not check_vma else 1))


@pytest.mark.parametrize(("form", "soft"), [("log_probs", False), ("probs", True)])
def test_probabilities(form, soft):
    x, labels = problem((4, 12), soft=soft)
    x = np.asarray(jax.nn.softmax(x))
    function = jaxloss.nll_loss if form == "log_probs" else jaxloss.cross_entropy_from_probs
    options = {"label_smoothing": 0.1, "class_weights": np.arange(12.0)}
    local = functools.partial(function, return_metrics=True, **NAMES, **options)
    in_specs = (SPLIT, SPLIT if soft else P("data"))
    mapped = jax.shard_map(local, mesh=cpu_mesh(), in_specs=in_specs, out_specs=P())
    (value, metrics), gradient = jax.jit(jax.value_and_grad(mapped, has_aux=True))(x, labels)
    want = oracle.dense(x, labels, kind=form, **options)
    close(value, want.loss)
    close(gradient, want.gradient)
    close(metrics.correct, want.correct)


@pytest.mark.parametrize(
    ("spec", "vocab", "batch"),
    [
        (P("data", "seq", "model"), "model", ("data", "seq")),
        (P("data", None, ("model", "seq")), ("model", "seq"), "data"),
    ],
)
def test_tuples_of_names_and_second_derivatives(spec, vocab, batch):
    (x, labels), (probe, _) = problem((2, 4, 8)), problem((2, 4, 8), seed=1)
    labels[0, :3] = -100
    local = functools.partial(jaxloss.cross_entropy, vocab_axis_name=vocab, batch_axis_name=batch)
    mesh = cpu_mesh((2, 2, 2))
    loss = jax.shard_map(local, mesh=mesh, in_specs=(spec, P(*spec[:2])), out_specs=P())
    gradient = functools.partial(jax.grad(lambda x, y: loss(x, y)), y=labels)
    first, second = jax.jit(lambda x, v: jax.jvp(gradient, (x,), (v,)))(x, probe)
    close(first, oracle.dense(x, labels).gradient)
    close(second, oracle.derivative(lambda x: (oracle.dense(x, labels).gradient * probe).sum(), x))


@axis_types
@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
def test_a_shard_map_that_leaves_out_an_axis_of_the_classes(kind, soft):
    mesh = cpu_mesh((2, 2, 2), kind)
    x, labels = problem((4, 1024), soft=soft)
    specs = SPLIT, SPLIT if soft else P("data")
    local = jax.value_and_grad(functools.partial(jaxloss.cross_entropy, **NAMES))
    both = jax.shard_map(
        local, mesh=mesh, axis_names={"data", "model"}, in_specs=specs, out_specs=(P(), SPLIT)
    )
    want = oracle.dense(x, labels)
    with gpu_formulation():
        got = jax.jit(both)(
            place(mesh, x, "data", ("model", "seq")), place(mesh, labels, *specs[1])
        )
    jax.tree.map(close, got, (want.loss, want.gradient))


@pytest.mark.parametrize(
    ("spec", "function", "names", "message"),
    [
        (SPLIT, "cross_entropy", {"vocab_axis_name": "tp"}, r"'tp' must be among the axes \('data"),
        (P("data"), "cross_entropy", NAMES, "same classes, which would count 4 times; split them"),
        (P(None, "model"), "nll_loss", NAMES, "same rows, which would count 2 times"),
        (SPLIT, "sharded_cross_entropy", {"mesh": None}, r"inside a shard_map, call cross_entropy"),
    ],
)
def test_errors(spec, function, names, message):
    mesh = cpu_mesh()
    local = functools.partial(
        getattr(jaxloss, function), **({"mesh": mesh} if "mesh" in names else names)
    )
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(spec, P(spec[0])), out_specs=P())
    with pytest.raises(ValueError, match=f"^{function}: .*{message}"):
        jax.jit(mapped)(*problem((4, 8)))
