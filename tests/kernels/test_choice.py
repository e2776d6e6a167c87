"""Which kernel a call gets, read from the program that it lowers to for CUDA. No GPU is needed."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss._backends.hopper import common
from jaxloss.compat.optax import softmax_cross_entropy_with_integer_labels
from tests import oracle
from tests.helpers import AUTO, EXPLICIT, close, cpu_mesh, every_option, place, problem
from tests.kernels.test_dense import BF16, F32, LARGE_SHAPES, SHAPES

pytestmark = pytest.mark.slow

KERNEL = {"implementation": "mosaic_gpu"}
OPTIONS = {"label_smoothing": 0.1, "softcap": 9.0, "temperature": 2.0, "z_loss": 0.1}
LARGE = (4096, 32768)


def lowered(function, *args):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*args).mlir_module()


def kernels_in(function, shape=LARGE, dtype=BF16, sharding=None):
    """For each kernel call, whether it writes a gradient: a result of the logits' type."""
    x = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    text = lowered(function, x, jax.ShapeDtypeStruct(shape[:1] + shape[2:], jnp.int32))
    results = re.findall(r"custom_call @mosaic_gpu.*-> (.*)", text)
    return ["bf16" in types for types in results]


@pytest.mark.parametrize("name", SHAPES | LARGE_SHAPES)
def test_every_tiling_lowers(name):
    def loss(x, labels):
        return jaxloss.cross_entropy(x, labels, axis=1, return_metrics=True, **OPTIONS, **KERNEL)

    assert (
        len(kernels_in(jax.value_and_grad(loss, has_aux=True), *(SHAPES | LARGE_SHAPES)[name])) == 1
    )


@pytest.mark.parametrize("name", [name for name in SHAPES | LARGE_SHAPES if name != "one class"])
@pytest.mark.sampled
def test_every_tiling_lowers_with_soft_labels(name):
    def loss(x, soft):
        return jaxloss.cross_entropy(x, soft, axis=1, return_metrics=True, **OPTIONS, **KERNEL)

    x = jax.ShapeDtypeStruct(*(SHAPES | LARGE_SHAPES)[name])
    assert "mosaic_gpu" in lowered(jax.value_and_grad(loss, has_aux=True), x, x)


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize(("size", "calls"), [(2**25, 5), (1000, 0)])
def test_sequence_softmax_lowers(size, calls):
    both = jax.value_and_grad(lambda x, offsets: jaxloss.sequence_softmax(x, offsets)[0])
    text = lowered(both, jax.ShapeDtypeStruct((size,), F32), np.int32([0, 5, 9]))
    assert text.count("custom_call @mosaic_gpu") == calls


@pytest.mark.usefixtures("pretend_gpu")
def test_the_gradient_is_written_early_only_if_it_will_be_used():
    loss = jaxloss.cross_entropy
    assert kernels_in(jax.value_and_grad(loss)) == [True]
    assert kernels_in(jax.value_and_grad(lambda x, y: loss(x, y) + x[0, 0])) == [True]
    assert kernels_in(jax.value_and_grad(lambda x, y: loss(x, y) * 1024)) == [False]
    assert kernels_in(jax.value_and_grad(lambda x, y: loss(x, y, reduction="none").sum())) == [
        False
    ]
    assert kernels_in(loss) == [False]
    assert kernels_in(jax.value_and_grad(lambda x, y: loss(x, jax.lax.stop_gradient(x)))) == [True]


@pytest.mark.usefixtures("pretend_gpu")
def test_by_default_xla_keeps_what_the_kernel_lacks_or_loses():
    loss = jaxloss.cross_entropy
    assert not kernels_in(loss, (8, 1000))
    assert not kernels_in(functools.partial(loss, axis=1), (4096, 1000, 7, 7))
    assert not kernels_in(lambda x, y: loss(x, y, class_mask=x > 0))
    assert not kernels_in(lambda x, y: loss(x, x, class_weights=x[0]))
    assert not kernels_in(lambda x, y: loss(x, y, class_weights=x[0], label_smoothing=0.1))
    assert not kernels_in(jaxloss.nll_loss)
    assert not kernels_in(functools.partial(loss, implementation="xla"))
    assert not kernels_in(loss, jax.export.symbolic_shape("rows, 32768"))
    with jax.enable_x64():
        assert not kernels_in(loss, dtype=jnp.float64)


def matmul(x):
    return x @ jnp.ones((x.shape[-1], LARGE[1]), x.dtype)


PRODUCERS = {
    "a matmul": (matmul, True),
    "a bias": (lambda x: matmul(x) + jnp.ones((1, LARGE[1]), x.dtype) * x[0, 0], True),
    "a jitted model": (jax.jit(lambda x: matmul(x.reshape(2, -1, 64)).reshape(LARGE)), True),
    "a cast": (lambda x: matmul(x).astype(F32), False),
    "a cast in a jitted model": (jax.jit(lambda x: matmul(x).astype(F32)), False),
    "a shift": (lambda x: matmul(jnp.concatenate([x, x[:1]]))[:-1], False),
    "fewer classes": (lambda x: matmul(x)[:, :-128], False),
    "a cap": (lambda x: jnp.tanh(matmul(x)), False),
    "a sum of two": (lambda x: matmul(x) + matmul(x * 2), False),
}
LOSSES = {
    "mean": jaxloss.cross_entropy,
    "by row": lambda *args: jaxloss.cross_entropy(*args, reduction="none").sum(),
    "compat": lambda *args: softmax_cross_entropy_with_integer_labels(*args).sum(),
}


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.every_jax
@pytest.mark.parametrize("loss", LOSSES)
def test_the_default_takes_the_kernel_only_for_logits_that_lie_in_memory(loss):
    def has_kernel(producer, transform=jax.value_and_grad):
        function = transform(lambda x, y: LOSSES[loss](producer(x), y))
        return bool(kernels_in(function, (LARGE[0], 64)))

    assert {name: has_kernel(producer) for name, (producer, _) in PRODUCERS.items()} == {
        name: expected for name, (_, expected) in PRODUCERS.items()
    }
    assert not has_kernel(PRODUCERS["a cast"][0], lambda f: f)
    assert has_kernel(matmul, lambda f: f) or loss == "compat"  # Its `custom_jvp` hides the logits.


@pytest.mark.usefixtures("pretend_gpu")
def test_a_cast_outside_a_jitted_loss_or_before_a_named_kernel():
    def step(loss):
        return jax.value_and_grad(lambda x, y: loss(x.astype(F32), y))

    assert not kernels_in(step(jax.jit(jaxloss.cross_entropy)))
    assert kernels_in(step(functools.partial(jaxloss.cross_entropy, **KERNEL)))


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize("spec", [P("data"), P("data", "model")], ids=str)
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_kernel_only_ever_sees_a_shard(kind, spec):
    mesh = AbstractMesh((2, 2), ("data", "model"), (kind, kind))
    x = jax.ShapeDtypeStruct((8192, 32768), BF16, sharding=NamedSharding(mesh, spec))
    labels = jax.ShapeDtypeStruct((8192,), jnp.int32, sharding=NamedSharding(mesh, P("data")))
    text = lowered(jax.value_and_grad(jaxloss.cross_entropy), x, labels)
    operands = re.findall(r"custom_call @mosaic_gpu.* : \(tensor<(\w+)>", text)
    assert operands == (["4096x32768xbf16"] if len(spec) == 1 else [])
    if kind == EXPLICIT:
        text = lowered(jax.grad(functools.partial(jaxloss.cross_entropy, **KERNEL)), x, labels)
        assert f"(tensor<4096x{32768 // len(spec)}xbf16>" in re.findall("@mosaic_gpu.*", text)[0]


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.every_jax
@pytest.mark.parametrize("weight", [P(), P(None, "data"), P("data")], ids=str)
def test_auto_axes_get_the_kernel_under_data_parallelism(weight):
    mesh = AbstractMesh((2,), ("data",), (AUTO,))
    arrays = (
        ((4, 2048, 64), BF16, P("data")),
        ((64, 32768), F32, weight),
        ((4, 2048), "i", P("data")),
    )
    shapes = (jax.ShapeDtypeStruct(*x[:2], sharding=NamedSharding(mesh, x[2])) for x in arrays)
    text = lowered(jax.grad(lambda x, w, y: jaxloss.cross_entropy(x @ w.astype(BF16), y)), *shapes)
    operands = re.findall(r"custom_call @mosaic_gpu.* : \(tensor<(\w+)>", text)
    assert operands == ["4096x32768xbf16"] * (weight == P())


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.every_jax
@pytest.mark.filterwarnings("ignore:jaxloss.* show no mesh")
@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (jaxloss.cross_entropy, LARGE),
        (lambda x, y: jaxloss.linear_cross_entropy(x, x, y), (8192, 64)),
        (lambda x, y: jaxloss.sequence_softmax(x, y)[0], (2**24,)),
    ],
    ids=["logits", "head", "sequences"],
)
def test_one_gpu_of_a_host_with_several(monkeypatch, loss, shape):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    shapes = jax.ShapeDtypeStruct(shape, BF16), jax.ShapeDtypeStruct((min(shape[0], 8192),), "i")
    assert "mosaic_gpu" in lowered(jax.grad(loss), *shapes)
    rows = NamedSharding(
        jax.make_mesh((2,), ("data",), (AUTO,), devices=jax.devices("cpu")), P("data")
    )
    exported = jax.export.export(jax.jit(jax.grad(loss), in_shardings=rows), platforms=["cuda"])
    assert "mosaic_gpu" not in exported(*shapes).mlir_module()


@pytest.mark.parametrize("pretend_gpu", ["8.0"], indirect=True)
def test_other_gpus(pretend_gpu):
    assert not kernels_in(jaxloss.cross_entropy)
    with pytest.raises(ValueError, match=r"needs a Hopper GPU .* got 8\.0"):
        jaxloss.cross_entropy([[1.0, 2.0]], [0], **KERNEL)


@pytest.mark.usefixtures("pretend_gpu")
def test_arrays_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(common, "FEWEST_ENTRIES", 0)
    x, labels = jax.device_put(problem((256, 8)), jax.devices("cpu")[0])
    value, gradient = jax.jit(jax.value_and_grad(jaxloss.cross_entropy))(x, labels)
    want = oracle.dense(np.asarray(x), np.asarray(labels))
    close(value, want.loss)
    close(gradient, want.gradient)
    close(jaxloss.sequence_softmax(x[:, 0], [0, 256]), jax.nn.softmax(x[:, 0]))


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_xla_in_place_of_the_kernel(monkeypatch, reduction):
    """A cast hands the call back to XLA, on a GPU as on a CPU."""
    monkeypatch.setattr(common, "FEWEST_ENTRIES", 0)
    (x, labels), options = problem((64, 11), classes=9), every_option((64,), 11, 9)
    x, options = x.astype(BF16), options | {"class_weights": None, "reduction": reduction}

    def loss(x, temperature):
        given = options | {"temperature": temperature, "return_metrics": True}
        value, metrics = jaxloss.cross_entropy(x.astype(F32), labels, **given)
        return value.sum(), metrics.correct

    both = jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, 0))
    assert "jaxloss_kernel" in str(jax.make_jaxpr(both)(x, np.ones(2)))
    (values, correct), gradients = jax.jit(both)(x, np.float32([1.5, 0.7]))
    want = oracle.dense(x, labels, **options)
    close((values[1], correct[1]), (want.loss.sum(), want.correct))
    close(gradients[1], want.gradient, 2**-8)


@pytest.mark.usefixtures("pretend_gpu")
def test_the_default_keeps_what_xla_allows():
    loss, softmax = jaxloss.cross_entropy, jaxloss.sequence_softmax
    x, labels = jax.ShapeDtypeStruct(LARGE, BF16), jax.ShapeDtypeStruct(LARGE[:1], jnp.int32)

    def mapped(size, *types, sharding=None):
        return (jax.ShapeDtypeStruct((size, *a.shape), a.dtype, sharding=sharding) for a in types)

    with jax.numpy_dtype_promotion("strict"):
        weighted = jax.grad(functools.partial(loss, class_weights=np.ones(LARGE[1], np.float32)))
        assert kernels_in(weighted) == [True]
    with jax.checking_leaks():
        assert not kernels_in(loss)
    everywhere = jax.export.export(jax.jit(jax.grad(loss)), platforms=["cpu", "cuda", "tpu"])
    assert "mosaic_gpu" in everywhere(x, labels).mlir_module()
    (symbolic,) = jax.export.symbolic_shape("b")
    assert "mosaic_gpu" in lowered(jax.vmap(jax.grad(loss)), *mapped(symbolic, x, labels))
    named_axis = jax.vmap(functools.partial(loss, batch_axis_name="i"), axis_name="i")
    assert "mosaic_gpu" in lowered(jax.grad(lambda *xy: named_axis(*xy)[0]), *mapped(2, x, labels))

    entries = jax.ShapeDtypeStruct((2**24,), F32), jax.ShapeDtypeStruct((4,), jnp.int32)
    each = jax.vmap(jax.grad(lambda x, offsets: softmax(x, offsets)[0]))
    split = NamedSharding(AbstractMesh((2,), ("data",), (EXPLICIT,)), P("data"))
    assert "mosaic_gpu" in lowered(each, *mapped(2, *entries, sharding=split))
    assert "mosaic_gpu" not in lowered(each, *mapped(0, *entries))


def test_a_kernel_asked_for_by_name_runs_or_says_why_not():
    x, labels = jax.device_put(problem((4, 6)), jax.devices("cpu")[0])
    loss = functools.partial(jaxloss.cross_entropy, **KERNEL)
    softmax = functools.partial(jaxloss.sequence_softmax, lengths=[4], **KERNEL)
    both = {"class_weights": np.ones(6), "label_smoothing": 0.1}
    calls = [
        ("runs on a CUDA GPU.* for cpu", lambda: loss(x, labels)),
        ("runs on a CUDA GPU.* for cpu", lambda: jax.jit(jax.grad(loss))(x, labels)),
        ("runs on a CUDA GPU.* for cpu", lambda: softmax(x)),
        ("class_mask", lambda: loss(x, labels, class_mask=np.ones(6, bool))),
        ("but not both", lambda: loss(x, labels, **both)),
        ("would gather", lambda: loss(place(cpu_mesh(), x, "data"), np.asarray(labels))),
        ("no mesh axis splits", lambda: softmax(place(cpu_mesh(kind=EXPLICIT), x, "data"))),
    ]
    for message, call in calls:
        with pytest.raises(ValueError, match=f'implementation="mosaic_gpu" .*{message}'):
            call()
    with jax.enable_x64(), pytest.raises(ValueError, match="got float64"):
        loss(np.ones((2, 3)), [0, 1])


@pytest.mark.gpu
@pytest.mark.kernel
def test_a_real_gpu_is_recognised():
    assert common.gpu_generations() == {"9.0"}


@pytest.mark.parametrize("name", ["cross_entropy", "sequence_softmax"])
@pytest.mark.every_jax
def test_second_derivatives_trace_through_nested_scans(name):
    """Also where no interpreter can run the kernel."""

    def loss(x):
        given = {"lengths": [100, 924]} if name == "sequence_softmax" else {"labels": 3}
        return (getattr(jaxloss, name)(x, **given, implementation="mosaic_gpu") ** 2).sum()

    gradient = jax.grad(lambda x: jax.lax.map(loss, x[None]).sum())
    x = jax.ShapeDtypeStruct((1024,), "float32")
    assert jax.eval_shape(lambda x: jax.jvp(gradient, (x,), (x,))[1], x).shape == x.shape


def test_a_cpu_loads_no_kernel():
    program = """
import sys, jax, jaxloss
jax.config.update("jax_platforms", "cpu")
x = jax.ShapeDtypeStruct((2**15, 2**15), "float32")
jax.jit(jax.grad(lambda x: jaxloss.cross_entropy(x, x[:, 0].astype(int)))).lower(x)
jax.jit(lambda x: jaxloss.sequence_softmax(x.ravel(), [0, 9])).lower(x)
print([name for name in sys.modules if name.endswith(("experimental.pallas", "_jax.deferred"))])
"""
    result = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True)
    assert result.stdout.strip() == b"[]", result
