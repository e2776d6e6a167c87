"""Each kernel compiles to an H100's machine code. That takes JAX's CUDA plug-in, but no GPU.

Lowering stops before Mosaic's passes and `ptxas`, which have their own ways to fail.
"""

import importlib.util
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from bench import cluster
from tests.kernels.test_choice import KERNEL, OPTIONS
from tests.kernels.test_dense import BF16, F16, F32, SHAPES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.every_jax,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the plug-in"),
]


@pytest.fixture
def kernels_of(monkeypatch, capfd):
    """The names of the kernels that `ptxas` compiles for a function of such shapes and types."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    h100 = NamedSharding(Mesh(cluster.devices(cluster.CARDS["H100"], 1), ("x",)), P())

    def compiled(function, *arrays):
        jax.jit(function).lower(
            *(jax.ShapeDtypeStruct(*x, sharding=h100) for x in arrays)
        ).compile()
        log = "".join(capfd.readouterr())
        return set(re.findall(r"entry function '(\w+?)_mosaic_gpu_kernel' for 'sm_90a'", log))

    return compiled


def head(loss, **options):
    return partial(loss, **options, **KERNEL)


def trained(loss, **options):
    return jax.value_and_grad(lambda *args: head(loss, **options)(*args).sum(), (0, 1))


def distilled(hidden, weight, _, **options):
    return jaxloss.linear_distillation_loss(hidden, weight, hidden * 2, weight, **options)


def at_ids(hidden, weight, labels, **options):
    return jaxloss.linear_log_probs_at(hidden, weight, labels[:, None], **options)


HEADS = {
    "sums": (head(jaxloss.linear_token_stats, with_entropy=True, with_argmax=True), BF16, "hv"),
    "exponentials": (trained(jaxloss.linear_cross_entropy), BF16, "hv"),
    "half_logits": (trained(jaxloss.linear_cross_entropy, softcap=9.0), F16, "vh"),
    "gradient": (trained(jaxloss.linear_cross_entropy, schedule="lean"), BF16, "vh"),
    "logits": (head(distilled), BF16, "hv"),
    "only_logits": (head(at_ids), BF16, "vh"),
}


@pytest.mark.parametrize("writes", HEADS)
def test_the_head(kernels_of, writes):
    function, dtype, layout = HEADS[writes]
    # A process compiles each kernel once, so every case has a size of its own.
    features = 128 * (1 + list(HEADS).index(writes))
    weight = (features, 2051) if layout == "hv" else (2051, features)
    found = kernels_of(function, ((520, features), dtype), (weight, dtype), ((520,), jnp.int32))
    assert f"head_{writes}" in found
    if writes == "exponentials":
        assert {"head_hidden_gradient", "head_weight_gradient"} <= found


@pytest.mark.parametrize(
    ("name", "soft"),
    [
        ("short rows", False),
        ("eight lanes, copied", True),
        ("two blocks, skewed", False),
        ("inner axis", False),
    ],
)
def test_logits(kernels_of, name, soft):
    (rows, *others), dtype = SHAPES[name]
    logits = ((rows + 1, *others), dtype)  # Not the kernel that another test has compiled.
    labels = logits if soft else ((rows + 1, *others[1:]), jnp.int32)
    loss = partial(jaxloss.cross_entropy, axis=1, return_metrics=True, **OPTIONS, **KERNEL)
    assert len(kernels_of(jax.value_and_grad(loss, has_aux=True), logits, labels)) == 1


def test_sequences(kernels_of):
    step = jax.value_and_grad(lambda *args: jaxloss.sequence_softmax(*args, **KERNEL)[0])
    assert kernels_of(step, ((40003,), F32), ((9,), jnp.int32))
