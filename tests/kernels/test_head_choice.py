"""Which of its kernels the fused head gets, read from the program that it lowers to for CUDA."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss._backends.hopper import common
from jaxloss._backends.hopper import head as hopper_head
from tests import oracle
from tests.helpers import AUTO, EXPLICIT, close, head_problem, near
from tests.kernels.test_choice import BF16, F32, KERNEL, lowered

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pretend_gpu")]


def types(tokens=1024, features=64, weight=(32771, 64), dtype=BF16, sharding=None):
    shapes = ((tokens, features), dtype), (weight, dtype), ((tokens,), jnp.int32)
    return [jax.ShapeDtypeStruct(*x, sharding=sharding) for x in shapes]


def kernels_in(function, *args):
    """What each call of the kernel that forms the logits writes. It takes the labels first."""
    text = lowered(function, *args or types())
    calls = re.findall(r"custom_call @mosaic_gpu.* : \(tensor<\d+xi32>.*-> (.*)", text)
    names = {
        r"(f32 )+": "sums",
        r"(f32 )+bf16 ": "exponentials",
        r"(f32 )+b?f16 f32 ": "half logits",
        r"b?f16 ": "gradient",
    }
    dtypes = ("".join(f"{x} " for x in re.findall(r"x(b?f\d+)>", results)) for results in calls)
    return {next(v for k, v in names.items() if re.fullmatch(k, each)) for each in dtypes}


def loss(**options):
    return functools.partial(jaxloss.linear_cross_entropy, **options)


def step(**options):
    return jax.value_and_grad(loss(**options), (0, 1))


def test_the_default():
    assert kernels_in(loss(label_smoothing=0.1, precision="highest")) == {"sums"}
    assert kernels_in(step(softcap=9.0), *types(1024, 2048, (2048, 16384))) == {"exponentials"}


def test_only_the_callers_own_algorithm_rules_the_kernel_out():
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert kernels_in(loss()) == {"sums"}
    assert not kernels_in(loss(precision="BF16_BF16_F32"))


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("bfloat16", {"label_smoothing": 0.1}, ["exponentials"]),
        ("bfloat16", {"label_smoothing": 0.1, "schedule": "fast"}, ["exponentials"]),
        ("bfloat16", {"label_smoothing": 0.1, "softcap": 9.0}, ["half logits"]),
        ("bfloat16", {"schedule": "lean"}, ["sums", "gradient"]),
        ("float16", {}, ["half logits"]),
    ],
    ids=str,
)
def test_what_the_kernel_writes(dtype, options, expected):
    assert kernels_in(step(**options), *types(dtype=dtype)) == set(expected)


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_the_host_waits_only_to_check_a_guess(schedule):
    """On a GPU it waits for a `cond`, and for a loop that is not a `scan`."""
    jaxpr = jax.make_jaxpr(step(schedule=schedule, chunk_size=256, **KERNEL))(*types())
    waits = re.findall(r"\b(while|cond)\[", str(jaxpr))
    assert "jaxloss_kernel" in str(jaxpr) and waits == ["while"] * (schedule != "lean")


def test_distillation_leaves_no_matmul_to_xla():
    def divergence(hidden, weight, _):
        return jaxloss.linear_distillation_loss(hidden, weight, hidden * 2, weight.T)

    text = lowered(jax.grad(divergence, (0, 1)), *types())
    assert text.count("custom_call @mosaic_gpu") == 4 and "dot_general" not in text


def test_by_default_xla_keeps_what_the_kernel_lacks_or_loses():
    assert not kernels_in(loss(), *types(dtype=F32))
    assert not kernels_in(loss(), *types(64, weight=(2**19, 64)))
    assert not kernels_in(loss(), *types(jax.export.symbolic_shape("tokens")[0]))
    assert not kernels_in(loss(implementation="xla"))
    with jax.checking_leaks():
        assert not kernels_in(loss())


def test_the_kernel_sees_a_shard_and_reads_the_weight_in_place():
    mesh = AbstractMesh((2, 2), ("data", "model"), (AUTO, AUTO))
    arrays = types(2048, weight=(65542, 64), sharding=NamedSharding(mesh, P()))
    text = lowered(loss(mesh=mesh, vocab_axis_name="model"), *arrays)
    (operands,) = re.findall(r"custom_call @mosaic_gpu.* : \((.*?)\) ->", text)
    assert re.findall(r"\w+xbf16", operands) == ["1024x64xbf16", "32771x64xbf16"]


def test_vmap_does_not_copy_the_weight():
    hidden, weight, labels = types()
    hidden, labels = (jax.ShapeDtypeStruct((3, *x.shape), x.dtype) for x in (hidden, labels))
    text = lowered(jax.vmap(loss(chunk_size=512), (0, None, 0)), hidden, weight, labels)
    assert "mosaic_gpu" in text and "3x32771x64x" not in text


@pytest.mark.parametrize("weight", [(32768, 64), (64, 32768)], ids=str)
def test_vmap_over_an_explicit_axis(weight):
    mesh = AbstractMesh((2,), ("data",), (EXPLICIT,))
    hidden, weight, labels = types(weight=weight, sharding=NamedSharding(mesh, P()))
    split = NamedSharding(mesh, P("data"))
    hidden, labels = (
        jax.ShapeDtypeStruct((4, *x.shape), x.dtype, sharding=split) for x in (hidden, labels)
    )
    each = jax.vmap(step(chunk_size=512), (0, None, 0))
    with jax.sharding.use_abstract_mesh(mesh):
        assert kernels_in(each, hidden, weight, labels) == {"exponentials"}


def test_checks_for_nan_bring_no_product_back():
    checked = checkify.checkify(loss(**KERNEL), checkify.float_checks)
    assert "dot_general" not in lowered(lambda *xs: jax.tree.leaves(checked(*xs)), *types())


def test_arrays_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(common, "FEWEST_ENTRIES", 0)
    monkeypatch.setattr(hopper_head, "_FEWEST_TOKENS", 0)
    hidden, table, _, labels = head_problem((5,), 4, 1024, dtype=BF16)
    arrays = jax.device_put((hidden, table, labels), jax.devices("cpu")[0])
    assert "jaxloss_kernel" in str(jax.make_jaxpr(step())(*arrays))
    value, gradients = jax.jit(step())(*arrays)
    want = oracle.linear(hidden, table, labels)
    close(value, want.loss)
    near(gradients[1], want.gradients[1], 2**-7)


def test_a_kernel_asked_for_by_name_runs_or_says_why_not():
    hidden, table, _, labels = head_problem((5,), 4, 9, dtype=BF16)
    hidden = jax.device_put(hidden, jax.devices("cpu")[0])
    call = functools.partial(loss(**KERNEL), hidden=hidden, weight=table, labels=labels)
    for message, change in [
        ("runs on a CUDA GPU.* for cpu", {}),
        ("or float16 hidden states, got float32", {"hidden": hidden.astype(F32)}),
        ("keeps the logits in float32", {"preferred_element_type": BF16}),
        ("one algorithm", {"precision": "F32_F32_F32"}),
        ("but not both", {"class_weights": np.ones(9), "label_smoothing": 0.1}),
    ]:
        with pytest.raises(ValueError, match=f'implementation="mosaic_gpu" .*{message}'):
            call(**change)
    with pytest.raises(ValueError, match="or float16 hidden states, got float32"):
        jaxloss.linear_distillation_loss(hidden, table, hidden.astype(F32), table, **KERNEL)


@pytest.mark.slow
@pytest.mark.parametrize("cores", [78, 114])
def test_the_grid_fills_the_gpu_that_the_mesh_shows(cores, monkeypatch):
    from jaxloss._backends.hopper import pipeline

    grids, launch = [], pipeline.Grid.launch
    monkeypatch.setattr(
        pipeline.Grid, "launch", lambda grid, *args: grids.append(grid) or launch(grid, *args)
    )
    device = jax.sharding.AbstractDevice("NVIDIA H100 PCIe", cores, "gpu")
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (AUTO,), abstract_device=device)
    shapes = ((8192, 64), "bfloat16"), ((64, 8192), "bfloat16"), ((8192,), "int32")
    arrays = (jax.ShapeDtypeStruct(*x, sharding=jax.NamedSharding(mesh, jax.P())) for x in shapes)
    step = jax.jit(jax.grad(jaxloss.linear_cross_entropy, (0, 1)))
    with jax.sharding.use_abstract_mesh(mesh):
        step.trace(*arrays).lower(lowering_platforms=("cuda",))
    assert len(grids) >= 3 and {grid.clusters * grid.parts for grid in grids} == {cores}
