"""The heads follow Flax's sharding annotations, so that the weight is never gathered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

from bench.programs import collectives
from jaxloss.flax import CrossEntropyHead, LinenCrossEntropyHead
from tests import oracle
from tests.flax.heads import LinenModel, linen_head, nnx_head
from tests.helpers import AUTO, axis_types, close, compiled, cpu_mesh, head_problem, near, place

pytestmark = pytest.mark.slow

FEATURES, WIDTH, CLASSES = 16, 512, 500
HIDDEN, TABLE, BIAS, LABELS = head_problem((4, 3), FEATURES, WIDTH, CLASSES)
WANT = oracle.dense(HIDDEN @ TABLE.T, LABELS, num_classes=CLASSES)
SHARD = TABLE.size // 4
OPTIONS = {"num_classes": CLASSES, "use_bias": False}


def constant(array):
    return lambda key, shape, dtype: jnp.asarray(array)


def check(loss, parameters, mesh, tied):
    """Right values, and nothing sent that is larger than a device's share of the weight."""
    batch = place(mesh, HIDDEN, "data"), place(mesh, LABELS, "data")
    program = compiled(jax.value_and_grad(loss), parameters, *batch)
    value, gradients = program(parameters, *batch)
    (gradient,) = jax.tree.leaves(gradients)
    close(value, WANT.loss)
    near(
        gradient if tied else np.asarray(gradient).T,
        np.einsum("btv,bth->vh", WANT.gradient, HIDDEN),
    )
    assert max(c.entries for c in collectives(program)) <= SHARD
    assert gradient.addressable_shards[0].data.size == SHARD


@axis_types
@pytest.mark.parametrize("style", ["initialiser", "metadata", "logical", "tied"])
def test_nnx_annotations(kind, style):
    mesh, init, tied = cpu_mesh(kind=kind), constant(TABLE.T), style == "tied"
    options = {
        "initialiser": {"kernel_init": nnx.with_partitioning(init, (None, "model"))},
        "metadata": {"kernel_init": init, "kernel_metadata": {"out_sharding": (None, "model")}},
        "logical": {"kernel_init": nnx.with_partitioning(init, (None, "vocab"))},
        "tied": {"tied": True},
    }[style]
    with jax.set_mesh(mesh), nnx.logical_axis_rules((("vocab", "model"),)):
        head = CrossEntropyHead(FEATURES, WIDTH, rngs=nnx.Rngs(0), **OPTIONS, **options)
        table = nnx.Param(jnp.asarray(TABLE), out_sharding=("model", None)) if tied else None
        check(lambda m, *batch: m[0](*batch, embedding=m[1]), (head, table), mesh, tied)
        logits = head.logits(place(mesh, HIDDEN, "data"), embedding=table)
    close(jax.nn.softmax(np.asarray(logits)), WANT.softmax)


@axis_types
@pytest.mark.parametrize("style", ["boxed", "unboxed", "logical"])
def test_linen_annotations(kind, style):
    """No mesh is set: the arrays show it."""
    mesh, init = cpu_mesh(kind=kind), nn.with_partitioning(constant(TABLE.T), (None, "model"))
    if style == "logical":
        init = nn.with_logical_partitioning(constant(TABLE.T), ("embed", "vocab"))
    head = LinenCrossEntropyHead(WIDTH, kernel_init=init, **OPTIONS)
    variables = head.init(jax.random.key(0), HIDDEN, LABELS)
    variables = jax.tree.map(lambda x: place(mesh, x, None, "model"), variables)
    with nn.logical_axis_rules((("vocab", "model"),)):
        check(head.apply, nn.unbox(variables) if style == "unboxed" else variables, mesh, False)


def test_a_tied_linen_head_follows_its_embed_module():
    mesh, tokens = cpu_mesh(), LABELS.clip(0)
    init = nn.with_partitioning(constant(TABLE), ("model", None))
    model = LinenModel(WIDTH, FEATURES, True, OPTIONS, init)
    variables = nn.unbox(model.init(jax.random.key(0), tokens, LABELS))
    step = jax.value_and_grad(lambda v, tokens: model.apply(v, tokens, LABELS)[0])
    placed = jax.tree.map(lambda x: place(mesh, x, "model"), variables), place(mesh, tokens, "data")
    program = compiled(step, *placed)
    jax.tree.map(near, program(*placed), step(variables, tokens))
    assert max(c.entries for c in collectives(program)) <= SHARD


@pytest.mark.parametrize("make", [nnx_head, linen_head])
@pytest.mark.parametrize("given", [False, True])
def test_named_axes_need_no_annotation(make, given):
    mesh = cpu_mesh(kind=AUTO)
    names = {"vocab_axis_name": "model", "batch_axis_name": "data", "mesh": mesh if given else None}

    def loss(parameters, *batch):
        return make(parameters, FEATURES, WIDTH, **OPTIONS, **names)(*batch)

    check(loss, {"kernel": place(mesh, TABLE.T, None, "model")}, mesh, False)


@pytest.mark.parametrize(("make", "width"), [(nnx_head, WIDTH), (linen_head, WIDTH // 4)])
def test_inside_shard_map(make, width):
    def run(**names):
        @jax.jit
        @jax.shard_map(
            mesh=cpu_mesh(),
            in_specs=(P(None, "model"), P("data"), P("data")),
            out_specs=(P(), P("data", None, "model")),
        )
        def mapped(kernel, hidden, labels):
            head = make({"kernel": kernel}, FEATURES, width, **OPTIONS, **names)
            return head(hidden, labels), head.logits(hidden)

        return mapped(TABLE.T, HIDDEN, LABELS)

    loss, logits = run(vocab_axis_name="model", batch_axis_name="data")
    close(loss, WANT.loss)
    close(jax.nn.softmax(np.asarray(logits)), WANT.softmax)
    with pytest.raises(ValueError, match=r"set vocab_axis_name|num_classes must lie"):
        run(batch_axis_name="data")


def test_an_overridden_head_on_a_mesh():
    def run(kernel, hidden, labels, temperature, **options):
        head = nnx_head({"kernel": kernel}, FEATURES, WIDTH, **OPTIONS, **options)
        given = {"temperature": temperature, "mask": temperature > 0}
        own = head.token_loss(jnp.multiply, hidden, labels, temperature, **given)
        return head(hidden, labels, **given), own

    arrays = TABLE.T, HIDDEN, LABELS, np.full(LABELS.shape, 2, "float32")
    specs, want = (P(None, "model"), *[P("data")] * 3), jax.jit(run)(*arrays)
    run = functools.partial(run, dot_general=functools.partial(jax.lax.dot_general))
    inside = functools.partial(run, vocab_axis_name="model", batch_axis_name="data")
    inside = jax.shard_map(inside, mesh=cpu_mesh(), in_specs=specs, out_specs=P())
    jax.tree.map(close, jax.jit(inside)(*arrays), want)
    mesh = cpu_mesh(kind=jax.sharding.AxisType.Explicit)
    placed = (place(mesh, x, *spec) for x, spec in zip(arrays, specs, strict=True))
    jax.tree.map(close, jax.jit(run)(*placed), want)
