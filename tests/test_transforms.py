"""Every public function under JAX's transformations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.helpers import close, cpu_mesh, problem

OPTIONS = {"label_smoothing": 0.1, "softcap": 9.0, "temperature": 2.0, "z_loss": 0.1}


def sharded(x, y):
    mesh = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))
    return jaxloss.sharded_cross_entropy(x, y, mesh=mesh, **OPTIONS)


def as_head(x):
    return x / 2, jnp.sin(jnp.arange(41.0 * x.shape[1])).reshape(41, -1) * (x * x).mean() / 8


HEAD = {"chunk_size": 32, "precision": "highest"}
# Each takes [70, 40] floats and [70] integers below 40.
CALLS = {
    "cross_entropy": lambda x, y: jaxloss.cross_entropy(x, y, return_metrics=True, **OPTIONS)[0],
    "softmax_with_cross_entropy": lambda x, y: jaxloss.softmax_with_cross_entropy(x, y)[1],
    "cross_entropy_from_probs": lambda x, y: jaxloss.cross_entropy_from_probs(x * x + 0.1, y),
    "nll_loss": jaxloss.nll_loss,
    "sharded_cross_entropy": sharded,
    "linear_cross_entropy": lambda x, y: jaxloss.linear_cross_entropy(*as_head(x), y, **HEAD),
    "linear_log_probs": lambda x, y: sum(
        jaxloss.linear_log_probs(*as_head(x), y, return_entropy=True, **HEAD)
    ),
    "linear_distillation_loss": lambda x, y: jaxloss.linear_distillation_loss(
        *as_head(x), *as_head(x * x / 4), **HEAD
    ),
    "sequence_softmax": lambda x, y: jaxloss.sequence_softmax(x, lengths=y[:3] // 2),
    "segment_softmax": lambda x, y: jaxloss.segment_softmax(x, y, 40),
    "segment_log_softmax": lambda x, y: jaxloss.segment_log_softmax(x, y, 40) / 8,
    "segment_cross_entropy": lambda x, y: jaxloss.segment_cross_entropy(x, abs(x), y, 40) / 8,
}
X, Y = problem((2, 70, 40))


def test_every_public_function_is_covered():
    assert set(CALLS) == set(jaxloss.__all__) - {"Metrics"}


def scalar(name):
    return lambda x, y: jnp.mean(CALLS[name](x, y) ** 2)


@pytest.mark.parametrize("name", CALLS)
def test_transforms_agree_with_eager_calls(name):
    both = jax.value_and_grad(scalar(name))
    with jax.numpy_dtype_promotion("strict"):
        want = jax.tree.map(lambda *xs: np.stack(xs), *map(both, X, Y))
    assert np.abs(want[1]).max() > 0

    def check(function):
        for got, wanted in zip(jax.jit(function)(X, Y), want, strict=True):
            # A softmax's gradient is a difference of terms up to 8 times its largest entry, and
            # their last 3 units vary with the back end and with the order of a GPU's atomics.
            close(got, wanted, atol=8 * 3 * 2.0**-23 * np.abs(wanted).max())

    check(jax.vmap(both))
    check(lambda *xy: lax.map(lambda p: jax.value_and_grad(jax.checkpoint(scalar(name)))(*p), xy))
    if name != "sharded_cross_entropy":
        check(
            jax.shard_map(
                jax.vmap(both), mesh=cpu_mesh((2, 1)), in_specs=P("data"), out_specs=P("data")
            )
        )


@pytest.mark.parametrize("name", CALLS)
def test_lowers_for_gpu_and_tpu_with_a_custom_vjp(name):
    assert "custom_vjp" in str(jax.make_jaxpr(scalar(name))(X[0], Y[0]))
    both = jax.jit(jax.value_and_grad(scalar(name)))
    exported = jax.export.export(both, platforms=["cuda", "tpu"])(X[0], Y[0])
    assert exported.out_avals[1].shape == X[0].shape


def test_vmap_over_nothing():
    value, gradient = jax.vmap(jax.value_and_grad(jaxloss.cross_entropy))(X[:0], Y[:0])
    assert (value.shape, gradient.shape) == ((0,), X[:0].shape)


def test_with_jit_disabled():
    x, lengths = X[0, :3, :2], [1, 2]

    def both():
        dense = jaxloss.cross_entropy(x, [0, 1, 1], **OPTIONS)
        return dense, jaxloss.sequence_softmax(x, lengths=lengths)

    want = both()
    with jax.disable_jit():
        jax.tree.map(close, both(), want)


def test_gpu_reducers_hold_no_call():
    """XLA's GPU compiler crashes on such a reduction when its result is unused."""

    def loss(x, y):
        return jaxloss.cross_entropy(x, y, return_metrics=True, **OPTIONS)

    text = jax.export.export(jax.jit(loss), platforms=["cuda"])(X[0], Y[0]).mlir_module()
    reducers = re.findall(r"reducer\(.*?stablehlo.return", text, re.DOTALL)
    assert len(reducers) >= 2
    assert not any("call @" in body for body in reducers)


def test_forward_mode_needs_autodiff():
    def loss(x, implementation):
        return jaxloss.cross_entropy(x, Y[0], implementation=implementation, **OPTIONS)

    _, tangent = jax.jvp(lambda x: loss(x, "autodiff"), (X[0],), (X[1],))
    close(tangent, (jax.grad(loss)(X[0], "xla") * X[1]).sum())
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(lambda x: loss(x, "xla"), (X[0],), (X[1],))


def test_changing_an_option_does_not_recompile(caplog):
    def call(value):
        options = dict.fromkeys(("label_smoothing", "temperature", "z_loss", "normalizer"), value)
        return jaxloss.cross_entropy(X[0, :3], Y[0, :3], **options)

    with jax.log_compiles():
        call(0.25)
        assert "Compiling" in caplog.text
        caplog.clear()
        call(0.5)
    assert "Compiling" not in caplog.text


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="a property of XLA's GPU fusion")
@pytest.mark.parametrize("options", [{}, OPTIONS | {"return_metrics": True}], ids=["plain", "all"])
def test_no_temporary_of_the_logits_size(options):
    def loss(x, y):
        result = jaxloss.cross_entropy(x, y, **options)
        return result if options else (result, None)

    x, y = jax.ShapeDtypeStruct((2048, 50257), jnp.bfloat16), jax.ShapeDtypeStruct((2048,), "int32")
    compiled = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(x, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * 2 / 20
