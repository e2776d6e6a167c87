"""The collectives and the memory of compiled programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import Collective, bytes_held, collectives
from tests.helpers import AUTO, EXPLICIT, axis_types, compiled, cpu_mesh, gpu_formulation

pytestmark = pytest.mark.slow

ROWS, CLASSES = 64, 4096
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9.0, "temperature": 2.0}
OPTIONS |= {"num_classes": 4000, "class_weights": np.arange(4000.0)}


def abstract(mesh, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def inputs(mesh, soft=False):
    x = abstract(mesh, (ROWS, CLASSES), jnp.float32, "data", "model")
    return x, x if soft else abstract(mesh, (ROWS,), jnp.int32, "data")


def loss_in_style(style, mesh, **options):
    def call(x, labels):
        if style == "sharded":
            return jaxloss.sharded_cross_entropy(x, labels, mesh=mesh, **options)
        if style == "plain":
            return jaxloss.cross_entropy(x, labels, **options)
        names = {"vocab_axis_name": "model", "batch_axis_name": "data"}
        local = functools.partial(jaxloss.cross_entropy, **names, **options)
        specs = P("data", "model"), P(*("data", "model")[: labels.ndim])
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P())(x, labels)

    return call


def over_the_vocabulary(program):
    """The names of the collectives, but for one sum of a few totals over the batch axis."""
    found = collectives(program)
    assert sum(c.entries < ROWS // 2 for c in found) <= 1
    assert max(c.nbytes for c in found) <= 13 * 4 * ROWS // 2
    return sorted(c.name for c in found if c.entries >= ROWS // 2)


def test_the_reader_sees_each_kind_of_collective():
    def local(x):
        reduced = jax.lax.pmin(x, "model"), jax.lax.psum(x[:1], "data")
        return *reduced, jax.lax.all_gather(x, "model")

    mesh = cpu_mesh()
    function = jax.shard_map(local, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    found = collectives(compiled(function, abstract(mesh, (3,), jnp.float32)))
    want = [("add", 1, 4), ("all-gather", 12, 48), ("minimum", 3, 12)]
    assert sorted(found) == [Collective(*fields) for fields in want]


@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
@pytest.mark.parametrize(
    ("style", "kind"),
    [("sharded", AUTO), ("sharded", EXPLICIT), ("plain", EXPLICIT), ("named", AUTO)],
    ids=str,
)
def test_one_pmax_one_psum_and_none_backward(style, kind, soft):
    mesh = cpu_mesh(kind=kind)
    loss, args = loss_in_style(style, mesh, **OPTIONS), inputs(mesh, soft)
    # Soft labels take one more, which finds their empty rows.
    usual = ["add", "maximum", *["maximum" if style == "named" else "or"] * soft]
    assert over_the_vocabulary(compiled(loss, *args)) == usual
    assert over_the_vocabulary(compiled(jax.value_and_grad(loss), *args)) == usual

    loss = loss_in_style(style, mesh, return_metrics=True)
    program = compiled(jax.value_and_grad(loss, has_aux=True), *args)
    assert over_the_vocabulary(program) == sorted([*usual, "minimum"])


def test_a_plain_call_under_auto_axes():
    mesh = cpu_mesh()
    both = jax.value_and_grad(loss_in_style("plain", mesh, **OPTIONS))
    assert over_the_vocabulary(compiled(both, *inputs(mesh))) == ["add", "maximum"]
    with gpu_formulation():
        both = jax.value_and_grad(loss_in_style("plain", mesh, return_metrics=True), has_aux=True)
        found = over_the_vocabulary(compiled(both, *inputs(mesh, soft=True)))
    assert found == ["add", "maximum", "minimum", "or"]


def test_in_shardings_on_a_host_with_several_accelerators(monkeypatch):
    """The types of such arguments have no mesh."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    args = inputs(cpu_mesh())
    both = jax.value_and_grad(jaxloss.cross_entropy)
    both = jax.jit(both, in_shardings=[x.sharding for x in args])
    with gpu_formulation():
        program = both.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args)).compile()
    assert over_the_vocabulary(program) == ["add", "maximum"]


@axis_types
def test_the_softmax_takes_no_more_and_nll_loss_one_less(kind):
    mesh = cpu_mesh(kind=kind)
    both = jax.value_and_grad(loss_in_style("sharded", mesh, return_softmax=True), has_aux=True)
    assert over_the_vocabulary(compiled(both, *inputs(mesh))) == ["add", "maximum"]
    both = jax.value_and_grad(jaxloss.nll_loss)
    assert over_the_vocabulary(compiled(both, *inputs(mesh))) == ["add"]


@axis_types
@pytest.mark.parametrize("style", ["plain", "sharded", "named"])
def test_memory_falls_with_the_shards(style, kind):
    held = []
    for count in (2, 8):
        mesh = cpu_mesh((1, count), kind)
        both = jax.value_and_grad(loss_in_style(style, mesh))
        held.append(bytes_held(compiled(both, *inputs(mesh))) * count)
    assert held[1] <= 1.02 * held[0] <= 3.1 * ROWS * CLASSES * 4


def test_logits_of_50257_classes_stay_split_from_the_head_to_its_gradient():
    mesh = cpu_mesh((1, 8))
    loss = loss_in_style("sharded", mesh)
    program = compiled(
        jax.value_and_grad(lambda hidden, weight, labels: loss(hidden @ weight, labels), (0, 1)),
        abstract(mesh, (512, 4), jnp.float32),
        abstract(mesh, (4, 50257), jnp.float32),
        abstract(mesh, (512,), jnp.int32),
    )
    assert max(found.entries for found in collectives(program)) <= 4 * 50264  # The weight's.
    assert bytes_held(program) < 3.3 * 512 * 50257 * 4 / 8


def test_sequences_split_by_an_auto_axis_are_left_in_place():
    mesh = cpu_mesh()
    x = abstract(mesh, (2, ROWS, CLASSES), jnp.float32, None, "data", "model")
    labels = abstract(mesh, (2, ROWS), jnp.int32, None, "data")
    both = jax.value_and_grad(loss_in_style("sharded", mesh, batch_axis_name=()))
    assert sorted(c.name for c in collectives(compiled(both, x, labels))) == [
        "add",
        "add",
        "maximum",
    ]
