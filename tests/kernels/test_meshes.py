"""The kernels on the shards of a mesh."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.helpers import AUTO, EXPLICIT, close, every_option, place, problem

pytestmark = pytest.mark.kernel

KERNEL = {"implementation": "mosaic_gpu"}
X, LABELS = problem((4, 160), classes=70)
OPTIONS = every_option((4,), 160) | {"num_classes": 70, "class_weights": None}
ROWS = {name: OPTIONS.pop(name) for name in ("mask", "weights")}
WANT = oracle.dense(X, LABELS, **OPTIONS, **ROWS)


def mesh_of(kind):
    """2 x 2, or 1 x 1 on a single GPU."""
    side = 2 if jax.device_count() >= 4 else 1
    return jax.make_mesh((side, side), ("data", "model"), (kind, kind))


@pytest.mark.parametrize("vocab", [None, "model"])
@pytest.mark.parametrize("grad_inside", [False, True], ids=["grad outside", "grad inside"])
def test_shard_map(grad_inside, vocab):
    mesh, split = mesh_of(AUTO), P("data", vocab)

    def local(x, labels, rows):
        names = {"vocab_axis_name": vocab, "batch_axis_name": "data"}
        return jaxloss.cross_entropy(
            x, labels, return_metrics=True, **names, **rows, **OPTIONS, **KERNEL
        )

    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=(split, P("data"), P("data")))
    if grad_inside:
        both = mapped(jax.value_and_grad(local, has_aux=True), out_specs=(P(), split))
    else:
        both = jax.value_and_grad(mapped(local, out_specs=P()), has_aux=True)
    (value, metrics), gradient = jax.jit(both)(X, LABELS, ROWS)
    close(value, WANT.loss)
    close(metrics.correct, WANT.correct)
    close(gradient, WANT.gradient)


def test_logits_that_the_shards_share_get_the_sum_of_their_gradients():
    mesh = mesh_of(AUTO)
    labels = np.stack([LABELS, LABELS[::-1]])[: mesh.shape["data"]]
    local = jax.grad(lambda x, y: jaxloss.cross_entropy(x, y[0], batch_axis_name="data", **KERNEL))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    close(jax.jit(mapped)(X, labels), np.mean([oracle.dense(X, y).gradient for y in labels], 0))


@pytest.mark.parametrize("spec", [(), ("data",), ("data", "model")], ids=str)
def test_explicit_axes(spec):
    x = place(mesh_of(EXPLICIT), X, *spec)
    both = jax.value_and_grad(
        lambda x: jaxloss.cross_entropy(x, LABELS, **ROWS, **OPTIONS, **KERNEL)
    )
    value, gradient = jax.jit(both)(x)
    close(value, WANT.loss)
    close(gradient, WANT.gradient)
    assert gradient.sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_sharded_cross_entropy(kind):
    options = OPTIONS | ROWS | KERNEL | {"mesh": mesh_of(kind)}
    both = jax.value_and_grad(lambda x: jaxloss.sharded_cross_entropy(x, LABELS, **options))
    value, gradient = jax.jit(both)(X)
    close(value, WANT.loss)
    close(gradient, WANT.gradient)


def test_vmap_over_a_split_axis():
    mesh = mesh_of(EXPLICIT)
    x, labels = place(mesh, X, "data"), place(mesh, LABELS, "data")
    by_row = jax.vmap(jax.grad(functools.partial(jaxloss.cross_entropy, **KERNEL)))
    close(jax.jit(by_row)(x, labels), oracle.dense(X, LABELS, reduction="sum").gradient)


def test_sequences_on_each_shard():
    def run(implementation):
        def local(x):
            softmax = functools.partial(jaxloss.sequence_softmax, implementation=implementation)
            return jax.grad(lambda x: (softmax(x, lengths=[100, 70]) ** 2).sum())(x)

        mapped = jax.shard_map(local, mesh=mesh_of(AUTO), in_specs=P("data"), out_specs=P("data"))
        return jax.jit(mapped)(X.ravel())

    close(run("mosaic_gpu"), run("xla"))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_an_eager_forward_pass_with_no_mesh_in_force(kind):
    x, labels = problem((4, 256))
    mesh = mesh_of(kind) if kind == EXPLICIT else jax.make_mesh((1,), ("data",), (kind,))
    placed = place(mesh, x, "data")
    loss = functools.partial(jaxloss.cross_entropy, labels=labels, implementation="mosaic_gpu")
    close(jax.vjp(loss, placed)[0], oracle.dense(x, labels).loss)
