"""At DEBUG level, the `jaxloss` logger says what ran and why the faster ways declined."""

import functools
import logging

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.helpers import EXPLICIT

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
LOGITS, HEAD = [(4096, 32768)], [(4096, 64), (32768, 64)]


@pytest.fixture
def logged(caplog):
    """What is logged while a gradient is traced for a kind of GPU, whatever this host has."""

    def trace(function, shapes, kind=H100, dtype=jnp.bfloat16, **options):
        device = AbstractDevice(kind, None, "gpu")
        mesh = AbstractMesh((1,), ("data",), (EXPLICIT,), abstract_device=device)
        typed = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P()))
        arrays = [*(typed(shape, dtype) for shape in shapes), typed(shapes[0][:1], jnp.int32)]
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "jaxloss"), jax.sharding.use_abstract_mesh(mesh):
            jax.make_jaxpr(jax.grad(lambda *a: function(*a, **options).sum()))(*arrays)
        return caplog.text

    return trace


def test_logits(logged):
    loss = functools.partial(logged, jaxloss.cross_entropy)
    assert 'bfloat16[4096, 32768]: back end "mosaic_gpu", with a one-pass' in loss(LOGITS)
    text = loss(LOGITS, reduction="none")
    assert 'back end "mosaic_gpu"' in text and "needs a sum or a mean" in text
    assert (
        f"since it needs a Hopper GPU (compute capability 9.0, such as an H100), got {A100}"
        in loss(LOGITS, A100)
    )
    assert 'back end "xla"; "mosaic_gpu" declined, since it is not worth' in loss([(8, 10)])
    assert 'back end "autodiff"' in loss([(8, 10)], implementation="autodiff")


@pytest.mark.parametrize(
    "kind", ["NVIDIA H100XM-80C", "NVIDIA H100L-94C", "NVIDIA H20", "NVIDIA GH200", "NVIDIA GB200"]
)
def test_the_names_of_hopper_gpus(logged, kind):
    text = logged(jaxloss.cross_entropy, LOGITS, kind)
    assert ('back end "mosaic_gpu"' in text) == (kind != "NVIDIA GB200")


def test_the_head(logged):
    loss = functools.partial(logged, jaxloss.linear_cross_entropy, HEAD)
    assert loss().endswith('back end "mosaic_gpu", schedule "stored"\n')
    assert '"lean", since each token has a result' in loss(reduction="none", schedule="fast")
    text = loss(dtype=jnp.float32)
    assert 'back end "xla", schedule "fast"' in text and "takes bfloat16 or float16" in text


@pytest.mark.parametrize(
    ("sizes", "kind", "options", "summed", "by_token"),
    [
        ((8192, 1024, 151936), H100, {}, "stored", "stored"),
        ((81920, 1024, 151936), H100, {}, "fast", "stored"),
        ((8192, 1024, 151936), H100, {"chunk_size": 1024}, "fast", "lean"),
        # The matrix is over the budget, but smaller than the float32 gradient that "fast" holds.
        ((8192, 8192, 262144), H100, {}, "stored", "stored"),
        ((4096, 1024, 151936), A100, {}, "fast", "stored"),
        ((1024, 4096, 128256), A100, {}, "stored", "stored"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_default_schedule(logged, sizes, kind, options, summed, by_token):
    tokens, features, classes = sizes
    shapes = [(tokens, features), (classes, features)]
    for reduction, schedule in (("mean", summed), ("none", by_token)):
        text = logged(jaxloss.linear_cross_entropy, shapes, kind, reduction=reduction, **options)
        assert f'schedule "{schedule}"' in text


def test_sequences(logged):
    text = logged(jaxloss.sequence_softmax, [(2**24, 2)])
    assert 'back end "xla"' in text and "transpose several heads" in text


def test_a_cached_call_is_logged_too_and_only_at_debug_level(caplog):
    def call():
        jaxloss.linear_cross_entropy(jnp.ones((2, 3)), jnp.ones((5, 3)), [0, 1])

    with caplog.at_level(logging.INFO, "jaxloss"):
        call()
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "jaxloss"):
        call()
        call()
    assert caplog.text.count('schedule "stored"') == 2


@pytest.mark.parametrize(
    ("kind", "chunk"), [("TPU v5 lite", 2048), ("TPU v5p", 2048), ("TPU v6 lite", 4096)]
)
@pytest.mark.slow
def test_the_head_lowers_for_a_tpu_in_its_own_chunks(kind, chunk):
    mesh = AbstractMesh(
        (1,), ("data",), (EXPLICIT,), abstract_device=AbstractDevice(kind, 1, "tpu")
    )
    typed = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P()))
    arrays = (
        typed((32768, 4096), jnp.bfloat16),
        typed((65536, 4096), jnp.bfloat16),
        typed((32768,), jnp.int32),
    )

    def both(*arrays):
        return jaxloss.linear_cross_entropy(*arrays, schedule="fast"), jaxloss.linear_log_probs(
            *arrays
        ).std()

    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(jax.grad(lambda *xs: sum(both(*xs)), (0, 1))).trace(*arrays)
        assert f"tensor<{chunk}x65536xf32>" in traced.lower(lowering_platforms=("tpu",)).as_text()
