"""Every public function exports for a mesh of GPUs or TPUs, with its gradient, and serialises."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.calls import NAMES
from tests.helpers import AUTO, EXPLICIT

pytestmark = pytest.mark.slow

OPTIONS = {"label_smoothing": 0.1, "softcap": 9.0, "temperature": 2.0, "z_loss": 0.1}
# Each takes floats and an integer for each row.
CALLS = {
    "cross_entropy": lambda x, y: jaxloss.cross_entropy(x, y, return_metrics=True, **OPTIONS)[0],
    "softmax_with_cross_entropy": lambda x, y: jaxloss.softmax_with_cross_entropy(x, y)[1],
    "cross_entropy_from_probs": lambda x, y: jaxloss.cross_entropy_from_probs(x * x + 0.1, y),
    "nll_loss": jaxloss.nll_loss,
    "focal_loss": jaxloss.focal_loss,
    "log_probs": lambda x, y: sum(jaxloss.log_probs(x, y, class_mask=x > -1, return_entropy=True)),
    "segment_softmax": lambda x, y: jaxloss.segment_softmax(x, y, 40),
    "segment_log_softmax": lambda x, y: jaxloss.segment_log_softmax(x, y, 40) / 8,
    "segment_cross_entropy": lambda x, y: jaxloss.segment_cross_entropy(x, abs(x), y, 40) / 8,
}
DENSE = ("cross_entropy", "softmax_with_cross_entropy", "cross_entropy_from_probs", "nll_loss")
DENSE += ("focal_loss",)


def fused(name, x, y, **options):
    """The hidden states and the weight are both made from `x`."""
    hidden, weight = x.sum(1, keepdims=True), x.sum(0, keepdims=True)
    if "mesh" not in options:
        hidden, weight = jax.lax.psum(hidden, "model"), jax.lax.psum(weight, "data")
    ids = jnp.stack([y, y + 1], 1)
    rest = {
        "linear_distillation_loss": (hidden * 2, weight),
        "linear_log_probs_at": (ids,),
        "linear_top_k": (2,),
        "linear_top_k_distillation_loss": (-1.0 - ids, ids),
    }.get(name, (y,))
    first = {"linear_token_loss": [jnp.exp], "linear_row_loss": [jnp.take]}.get(name, ())
    result = getattr(jaxloss, name)(*first, hidden, weight, *rest, **options)
    return result[0] if isinstance(result, tuple) else result


def lower(function, kind):
    mesh = AbstractMesh((2, 4), ("data", "model"), (kind, kind))
    x = jax.ShapeDtypeStruct(
        (80, 1024), jnp.bfloat16, sharding=NamedSharding(mesh, P("data", "model"))
    )
    y = jax.ShapeDtypeStruct((80,), jnp.int32, sharding=NamedSharding(mesh, P("data")))
    both = jax.value_and_grad(lambda x, y: jnp.sum(function(x, y, mesh) ** 2))
    exported = jax.export.export(jax.jit(both), platforms=["cuda", "tpu"])(x, y)
    assert exported.nr_devices == 8 and exported.out_avals[1].dtype == jnp.bfloat16
    return jax.export.deserialize(exported.serialize()).mlir_module()


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_global_arrays(name, kind):
    def call(x, y, mesh):
        if name == "sharded_cross_entropy":
            return jaxloss.sharded_cross_entropy(x, y, mesh=mesh, **OPTIONS)
        if name.startswith("linear"):
            return fused(name, x, y, mesh=mesh, vocab_axis_name="model")
        if name == "sequence_softmax":
            return jaxloss.sequence_softmax(x, lengths=y)
        return CALLS[name](x, y)

    text = lower(call, kind)
    assert "all_gather" not in text
    assert name != "sharded_cross_entropy" or text.count("stablehlo.all_reduce") == 2


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"sharded_cross_entropy"}))
def test_axis_names(name):
    def local(x, y):
        function, names = getattr(jaxloss, name), {"batch_axis_name": "data"}
        if name in DENSE:
            result = function(x, y, vocab_axis_name="model", **names)
        elif name == "log_probs":
            result = function(x, y, vocab_axis_name="model")
        elif name.startswith("linear"):
            result = fused(name, x, y, vocab_axis_name="model", **names)
        elif name == "sequence_softmax":
            result = function(x, [0, 50, 80], **names)
        else:
            result = function(x, *[abs(x)] * (name == "segment_cross_entropy"), y, 9, **names)
        return sum(part.sum() for part in jax.tree.leaves(result)).reshape(1, 1)

    def call(x, y, mesh):
        split = P("data", "model")
        return jax.shard_map(local, mesh=mesh, in_specs=(split, P("data")), out_specs=split)(x, y)

    assert "stablehlo.all_reduce" in lower(call, EXPLICIT)
