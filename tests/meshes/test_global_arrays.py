"""Plain and sharded calls on global arrays: the values, and that the logits never move."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import collectives
from tests import oracle
from tests.helpers import (
    AUTO,
    EXPLICIT,
    INF,
    NAN,
    axis_types,
    close,
    compiled,
    cpu_mesh,
    every_option,
    f32,
    gpu_formulation,
    in_context,
    loss_and_gradient,
    place,
    plain_loss,
    problem,
)

pytestmark = pytest.mark.slow

styles = pytest.mark.parametrize("style", ["plain", "sharded"])


class Layout(NamedTuple):
    mesh: tuple
    shape: tuple
    spec: tuple
    axis: int = -1
    vocab: tuple = ("model",)


LAYOUTS = {
    "1x8": Layout((1, 8), (4, 1024), ("data", "model")),
    "2x4": Layout((2, 4), (4, 3, 1024), ("data", None, "model")),
    "4x2": Layout((4, 2), (8, 1024), ("data", "model")),
    "8x1": Layout((8, 1), (16, 257), ("data", "model")),
    "batch and sequence": Layout((2, 2, 2), (2, 6, 1024), ("data", "seq", "model")),
    "two vocabulary axes": Layout(
        (2, 2, 2), (4, 1024), ("data", ("model", "seq")), vocab=("model", "seq")
    ),
    "inner classes": Layout((2, 4), (4, 1024, 3), ("data", "model", None), axis=1),
    "50257 classes": Layout((2, 4), (4, 50257), ("data", None)),
    "5 classes": Layout((1, 8), (4, 5), ("data", None)),
}


def loss_in_style(style, mesh, vocab="model"):
    if style == "sharded":
        return functools.partial(jaxloss.sharded_cross_entropy, mesh=mesh, vocab_axis_name=vocab)
    return plain_loss


def run_in_place(function, x, *args):
    """The results of a program whose collectives carry a few numbers for each row of `x`."""
    program = compiled(function, x, *args)
    shard = x.addressable_shards[0].data
    most = max(shard.size // 16, 13 * 4)
    assert [found for found in collectives(program) if found.entries > most] == []
    return program(x, *args)


def with_every_option(loss, layout, mesh, soft):
    _, shape, spec, axis, _ = layout
    batch, width = tuple(np.delete(shape, axis)), shape[axis]
    x, labels = problem(shape, axis, soft, classes=width - 1)
    # The top class is the label's in every other row, and no row of the first shards counts.
    top = np.take(labels, range(width - 1), axis).argmax(axis) if soft else labels
    boost = f32(np.arange(top.size).reshape(batch) % 2 * 12)
    np.put_along_axis(x, np.expand_dims(top, axis), np.expand_dims(boost, axis), axis)
    options = every_option(batch, width, width - 1) | {"axis": axis}
    options["mask"] = np.arange(top.size).reshape(batch) >= top.size // 2
    want = oracle.dense(x, labels, **options)
    assert 0 < want.correct < want.weight_sum

    def run(x, labels):
        value, *rest = loss(x, labels, return_softmax=True, return_metrics=True, **options)
        return value, rest

    rows = [name for i, name in enumerate(spec) if i != axis % len(spec)]
    x, labels = place(mesh, x, *spec), place(mesh, labels, *(spec if soft else rows))
    both = jax.value_and_grad(run, has_aux=True)
    (value, (softmax, metrics)), gradient = run_in_place(both, x, labels)
    close(value, want.loss)
    close(gradient, want.gradient)
    close(softmax, want.softmax)
    for field in ("nll_sum", "weight_sum", "correct"):
        close(getattr(metrics, field), getattr(want, field))
    for result in (gradient, softmax):
        assert result.sharding.is_equivalent_to(x.sharding, x.ndim)


@axis_types
@styles
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, style, kind):
    layout = LAYOUTS[name]
    mesh = cpu_mesh(layout.mesh, kind)
    # Over the layouts, each style and axis type meets both kinds of label and of context.
    turn = list(LAYOUTS).index(name) + (style == "plain")
    with in_context(mesh, turn // 2 % 2):
        soft = (turn + (kind == AUTO)) % 2
        with_every_option(loss_in_style(style, mesh, layout.vocab), layout, mesh, soft)


@pytest.mark.parametrize(
    ("name", "style", "kind", "soft"),
    [
        ("2x4", "plain", AUTO, False),
        ("4x2", "plain", AUTO, True),
        ("8x1", "plain", AUTO, False),
        ("8x1", "plain", EXPLICIT, False),
        ("two vocabulary axes", "plain", EXPLICIT, False),
        ("batch and sequence", "sharded", AUTO, False),
        ("batch and sequence", "plain", (EXPLICIT, EXPLICIT, AUTO), False),
        ("two vocabulary axes", "plain", (AUTO, AUTO, EXPLICIT), False),
        ("two vocabulary axes", "sharded", (AUTO, EXPLICIT, EXPLICIT), False),
    ],
    ids=str,
)
def test_the_gpu_formulation_and_mixed_axis_types(name, style, kind, soft):
    layout = LAYOUTS[name]
    mesh = cpu_mesh(layout.mesh, kind)
    with gpu_formulation():
        with_every_option(loss_in_style(style, mesh, layout.vocab), layout, mesh, soft)


@axis_types
@pytest.mark.parametrize(
    ("form", "soft"), [("log_probs", False), ("probs", False), ("probs", True)]
)
def test_probabilities(form, soft, kind):
    mesh = cpu_mesh(kind=kind)
    x, labels = problem((4, 1024), soft=soft)
    x = jax.nn.softmax(x) if form == "probs" else x
    options = {"class_weights": np.arange(1024.0) / 99, "label_smoothing": 0.1 * soft}
    want = oracle.dense(x, labels, kind=form, **options)
    function = jaxloss.nll_loss if form == "log_probs" else jaxloss.cross_entropy_from_probs
    both = jax.value_and_grad(
        lambda x, labels: function(x, labels, return_metrics=True, **options), has_aux=True
    )
    spec = ("data", "model")
    with in_context(mesh, soft):
        (value, metrics), gradient = run_in_place(
            both, place(mesh, x, *spec), place(mesh, labels, *spec[: 1 + soft])
        )
    close(value, want.loss)
    close(gradient, want.gradient)
    close(metrics.correct, want.correct)


@axis_types
def test_soft_labels_on_probabilities_with_no_option(kind):
    mesh = cpu_mesh(kind=kind)
    x, labels = problem((4, 1024), soft=True)
    x = jax.nn.softmax(x)
    want = oracle.dense(x, labels, kind="probs")
    both = jax.value_and_grad(jaxloss.cross_entropy_from_probs)
    value, gradient = run_in_place(both, *(place(mesh, a, "data", "model") for a in (x, labels)))
    close(value, want.loss)
    close(gradient, want.gradient)


@axis_types
@styles
def test_other_inputs_may_lie_any_way_and_get_gradients(style, kind):
    mesh = cpu_mesh(kind=kind)
    x, soft = problem((8, 12), soft=True)
    options = every_option((8,), 12, 8)
    specs = {"weights": ["model"], "class_weights": ["data"], "temperature": []}
    inputs = {name: f32(options.pop(name)) for name in specs}
    placed = {name: place(mesh, inputs[name], *spec) for name, spec in specs.items()}
    placed["labels"], inputs["labels"] = place(mesh, soft, "model"), soft
    mask = place(mesh, options["mask"], ("model", "data"))

    def run(placed, x, mask):
        rest = {name: value for name, value in placed.items() if name != "labels"}
        return loss_in_style(style, mesh)(x, placed["labels"], **options | rest | {"mask": mask})

    gradients = jax.jit(jax.grad(run))(placed, place(mesh, x, "data", "model"), mask)
    for name, value in inputs.items():
        want = oracle.derivative(
            lambda v, name=name: oracle.dense(x, **options | inputs | {name: v}).loss, value
        )
        close(gradients[name], want)


@styles
@pytest.mark.parametrize("set_mesh", [False, True])
def test_host_logits_beside_split_labels(style, set_mesh):
    mesh = cpu_mesh(kind=EXPLICIT)
    x, labels = problem((4, 8))
    want = oracle.dense(x, labels)
    with in_context(mesh, set_mesh):
        both = jax.jit(jax.value_and_grad(loss_in_style(style, mesh)))
        got = both(x, place(mesh, labels, "data"))
    jax.tree.map(close, got, (want.loss, want.gradient))


@axis_types
def test_host_arrays_give_a_split_softmax(kind):
    x, labels = problem((4, 8))
    mesh = cpu_mesh(kind=kind)
    _, softmax = jaxloss.sharded_cross_entropy(x, labels, mesh=mesh, return_softmax=True)
    close(softmax, oracle.dense(x, labels).softmax)
    assert softmax.addressable_shards[0].data.shape[1] == 2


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


@axis_types
@styles
def test_ties_and_bad_rows_across_shards(style, kind):
    mesh = cpu_mesh((1, 4), kind)
    x = f32([[0, 7, 1, 7], [0, 7, 7, 1], [-INF, -INF, 1, 2], [0, NAN, 0, 0], [0, 0, INF, 0]])
    labels = np.array([1, 3, 3, -100, -100])
    want = oracle.dense(x[:3].clip(-1e4), labels[:3], reduction="sum")

    def run(x, labels):
        options = {"mask": np.arange(5) < 3, "return_softmax": True, "return_metrics": True}
        value, *rest = loss_in_style(style, mesh)(x, labels, reduction="sum", **options)
        return value, rest

    for y in (labels, f32(labels[:, None] == np.arange(4))):
        both = jax.jit(jax.value_and_grad(run, has_aux=True))
        (value, (softmax, metrics)), gradient = both(place(mesh, x, None, "model"), y)
        close(value, want.loss)
        close(gradient, np.pad(want.gradient, [(0, 2), (0, 0)]))
        assert metrics.correct == 2 and np.isnan(np.asarray(softmax)[3:]).all()


def test_a_soft_labels_pivot_past_2_to_the_16():
    x, labels = problem((2, 2**17 + 8), soft=True)
    x[0, -3] = x[1, 2**16] = 20
    want = oracle.dense(x, labels)
    got = loss_and_gradient(jaxloss.sharded_cross_entropy, x, labels, mesh=cpu_mesh((1, 2)))
    jax.tree.map(close, got, (want.loss, want.gradient))


@axis_types
@styles
@pytest.mark.parametrize("implementation", ["xla", "autodiff"])
def test_second_derivatives(style, kind, implementation):
    mesh = cpu_mesh(kind=kind)
    soft = (style == "plain") == (implementation == "xla")
    (x, labels), (probe, _) = problem((4, 8), soft=soft), problem((4, 8), seed=1)
    options = every_option((4,), 8)
    want = oracle.derivative(
        lambda x: (oracle.dense(x, labels, **options).gradient * probe).sum(), x
    )
    loss = functools.partial(loss_in_style(style, mesh), implementation=implementation, **options)
    gradient = jax.grad(lambda x: loss(x, labels))

    def products(x, probe):
        reverse = jax.grad(lambda x: (gradient(x) * probe).sum())(x)
        return jax.jvp(gradient, (x,), (probe,))[1], reverse

    for got in jax.jit(products)(*(place(mesh, a, "data", "model") for a in (x, probe))):
        close(got, want)


@pytest.mark.parametrize(
    ("style", "kind", "options"),
    [
        ("plain", EXPLICIT, {}),
        ("plain", (EXPLICIT, AUTO), {}),
        ("sharded", EXPLICIT, {}),
        ("sharded", AUTO, {}),
        ("sharded", AUTO, {"spmd_axis_name": "data"}),
    ],
    ids=str,
)
def test_vmap_over_a_split_axis(style, kind, options):
    mesh = cpu_mesh(kind=kind)
    x, labels = problem((2, 4, 1024))
    want = oracle.dense(x, labels, reduction="sum", temperature=2)
    loss = functools.partial(loss_in_style(style, mesh), reduction="sum", temperature=2)
    for function in (loss, lambda x, y: jax.vmap(loss)(x, y).sum()):
        values, gradient = run_in_place(
            jax.vmap(jax.value_and_grad(function), **options),
            place(mesh, x, "data", None, "model"),
            place(mesh, labels, "data"),
        )
        close(values.sum(), want.loss)
        close(gradient, want.gradient)


@axis_types
@styles
def test_checkify_names_a_bad_label(style, kind):
    mesh = cpu_mesh(kind=kind)
    x, labels = problem((4, 8))
    labels[3] = 8
    both = jax.jit(checkify.checkify(jax.value_and_grad(loss_in_style(style, mesh))))
    with jax.set_mesh(mesh):
        error, (value, gradient) = both(place(mesh, x, "data", "model"), labels)
    assert "1 labels lie outside [0, 8)" in error.get()
    assert np.isnan(value) and np.isnan(np.asarray(gradient)[3]).all()


@axis_types
@styles
def test_bfloat16_under_scan_and_checkpoint(style, kind):
    mesh = cpu_mesh((2, 2, 2), kind)
    x, labels = problem((2, 2, 4, 8))
    x = x.astype(jnp.bfloat16)
    loss = jax.checkpoint(functools.partial(loss_in_style(style, mesh), reduction="sum"))

    def total(x, labels):
        return jax.lax.map(lambda pair: loss(*pair), (x, labels)).sum()

    with in_context(mesh, kind == EXPLICIT):
        value, gradient = jax.jit(jax.value_and_grad(total))(
            place(mesh, x, None, "data", "seq", "model"), place(mesh, labels, None, "data", "seq")
        )
    want = oracle.dense(x, labels, reduction="sum")
    assert gradient.dtype == jnp.bfloat16
    close(value, want.loss)
    close(gradient, want.gradient, rtol=2**-8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vocab_axis_name": "tensor"}, ValueError, r"'tensor' must be among .*'data', 'model'"),
        ({"batch_axis_name": "data"}, ValueError, r"3 rows .* over the 2 shards .* pad them"),
        ({"batch_axis_name": "model"}, ValueError, "both name"),
        ({"mesh": None}, TypeError, "mesh must be"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=f"^sharded_cross_entropy: .*{message}"):
        jaxloss.sharded_cross_entropy(*problem((3, 8)), **{"mesh": cpu_mesh()} | options)


def test_a_mesh_that_is_not_the_arrays():
    x, labels = problem((4, 8))
    with pytest.raises(ValueError, match=r"but the arrays .* pass that mesh"):
        jaxloss.sharded_cross_entropy(place(cpu_mesh(), x), labels, mesh=cpu_mesh((4, 2)))


@pytest.mark.parametrize("vocab", ["model", ()], ids=str)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_an_unnamed_auto_axis_that_also_splits_the_classes(vocab, on_gpu):
    layout = LAYOUTS["two vocabulary axes"]
    mesh = cpu_mesh(layout.mesh)
    x, labels = problem(layout.shape, soft=not on_gpu)
    want = oracle.dense(x, labels)
    with gpu_formulation() if on_gpu else contextlib.nullcontext():
        both = jax.value_and_grad(loss_in_style("sharded", mesh, vocab))
        got = run_in_place(both, place(mesh, x, *layout.spec), labels)
    jax.tree.map(close, got, (want.loss, want.gradient))


def test_reduced_logits():
    x, labels = problem((4, 8))
    want = oracle.dense(x, labels)
    x = jax.device_put(x, NamedSharding(cpu_mesh(kind=EXPLICIT), P("data", reduced={"model"})))
    value, gradient = jax.jit(jax.value_and_grad(jaxloss.cross_entropy))(x, labels)
    close(value, want.loss)
    close(jax.sharding.reshard(gradient, x.sharding.update(spec=P())), want.gradient)
