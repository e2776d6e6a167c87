"""Named axes whose shards get unequal cotangents, and types with reduced axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.helpers import AUTO, EXPLICIT, cpu_mesh, head_problem, near
from tests.programs.test_drawn import AXIS, ON_DEVICES, on_shards

pytestmark = pytest.mark.slow

HIDDEN, TABLE, BIAS, LABELS = head_problem((8,), 5, 12)
FLOATS = {
    "hidden": HIDDEN,
    "weight": TABLE,
    "weights": np.linspace(1, 2, 8, dtype=np.float32),
    "temperature": np.float32(0.7),
}
TEACHER = {"teacher_hidden": HIDDEN[::-1], "teacher_weight": TABLE / 2}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("binder", ["vmap", *ON_DEVICES, "shard_map, varying rows"])
@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_distillation_loss"])
def test_each_shard_of_the_classes_has_its_own_cotangent(name, schedule, binder):
    others = TEACHER if "distillation" in name else {"labels": LABELS}
    split = {key: 0 for key in FLOATS | others if key.endswith("weight")}

    def on_shard(arrays):
        if binder.endswith("rows"):  # As after an all_gather, whose result is typed as varying.
            arrays = arrays | {"weights": lax.pcast(arrays["weights"], AXIS, to="varying")}
        return (getattr(jaxloss, name)(**arrays, schedule=schedule, vocab_axis_name=AXIS),)

    mapped = on_shards(on_shard, binder.removesuffix(", varying rows"), split)
    got = jax.value_and_grad(lambda x: mapped(x | others)[0] @ np.float32([1.5, -0.5]))(FLOATS)
    plain = functools.partial(getattr(jaxloss, name), implementation="autodiff")
    jax.tree.map(near, got, jax.value_and_grad(lambda x: plain(**x, **others))(FLOATS))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_the_head_serialises_under_an_ambient_mesh(kind):
    step = jax.jit(jax.value_and_grad(jaxloss.linear_cross_entropy, (0, 1)))
    with jax.set_mesh(cpu_mesh((2, 2), kind)):
        arrays = jax.device_put((HIDDEN, TABLE, LABELS), (P("data"), P("model"), P("data")))
        exported = jax.export.export(step, platforms=["cpu"])(*arrays)
        got = jax.export.deserialize(exported.serialize()).call(*arrays)
        jax.tree.map(near, jax.device_get(got), jax.device_get(step(*arrays)))


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_a_rule_traced_after_its_vmap_has_returned(schedule):
    """The metrics stay unmapped too."""

    def loss(table, **options):
        return jaxloss.linear_cross_entropy(HIDDEN, table, LABELS, return_metrics=True, **options)

    on_shard = functools.partial(loss, schedule=schedule, vocab_axis_name=AXIS)
    mapped = jax.jit(jax.vmap(on_shard, out_axes=None, axis_name=AXIS))
    got = jax.value_and_grad(lambda x: mapped(x.reshape(2, 6, 5)), has_aux=True)(TABLE)
    jax.tree.map(near, got, jax.value_and_grad(loss, has_aux=True)(TABLE))


@pytest.mark.parametrize("name", ["segment_softmax", "segment_log_softmax"])
def test_a_segment_rule_traced_after_its_vmap_has_returned(name):
    def loss(x, ids, **options):
        return jnp.square(getattr(jaxloss, name)(x, ids, 3, **options)).sum()

    ids, on_shard = np.arange(8) % 3, functools.partial(loss, batch_axis_name=AXIS)
    mapped = jax.checkpoint(jax.vmap(on_shard, axis_name=AXIS))
    got = jax.grad(lambda x: mapped(x.reshape(2, 4, 5), ids.reshape(2, 4)).sum())(HIDDEN)
    near(got, jax.grad(loss)(HIDDEN, ids))


def head(arrays, **options):
    return jaxloss.linear_cross_entropy(**arrays, **options)


def dense(arrays, **options):
    arrays = dict(arrays)
    logits = arrays.pop("hidden") @ arrays.pop("weight").T
    return jaxloss.cross_entropy(logits, **arrays, **options)


@pytest.mark.parametrize("mapped", [True, False], ids=["shard_map", "global"])
@pytest.mark.parametrize("route", ["stored", "fast", "lean", "dense"])
def test_reduced_inputs_get_unreduced_gradients(route, mapped):
    function = dense if route == "dense" else functools.partial(head, schedule=route)
    floats = FLOATS | {"class_weights": BIAS**2, "normalizer": np.float32(3)}
    by_row = ("hidden", "weights", "labels")
    specs = {
        key: P("data") if key in by_row else P(reduced={"data"}) for key in [*floats, "labels"]
    }
    want = jax.value_and_grad(lambda x: function(x | {"labels": LABELS}))(floats)
    if mapped:
        local = functools.partial(function, batch_axis_name="data")
        function = jax.shard_map(local, in_specs=(specs,), out_specs=P())

    with jax.set_mesh(cpu_mesh((2, 1), EXPLICIT)):
        arrays = jax.device_put(floats | {"labels": jnp.asarray(LABELS)}, specs)
        labels = arrays.pop("labels")
        step = jax.value_and_grad(lambda x, labels: function(x | {"labels": labels}))
        got = jax.jit(step)(arrays, labels)
        assert jax.typeof(got[1]["weight"]).sharding.spec.unreduced == {"data"}
        got = jax.tree.map(lambda x: jax.reshard(x, P()), got)
    jax.tree.map(near, jax.device_get(got), jax.device_get(want))
