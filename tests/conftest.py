"""Eight CPU devices beside any accelerator, and the routes that conformance tests run over."""

import contextlib
import functools
import gc
import importlib.util
import os

import hypothesis
import jax
import pytest

import jaxloss
from tests.helpers import (
    KERNEL_PARAM,
    cpu_mesh,
    gpu_formulation,
    kernel_loss,
    plain_loss,
    running_kernels,
    slow,
)

pytest_plugins = ["tests.sharing"]

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
# Each worker's oracle would otherwise spin a thread on every core, and starve the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if importlib.util.find_spec("jax_plugins") is None:
    # Compiling takes most of the time. Set XLA_FLAGS, even to nothing, to test optimised code.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):  # Its older code generator takes a third of the time.
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
gc.set_threshold(50_000)  # Each full collection walks all of JAX's caches.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

# `--hypothesis-profile=long` draws new calls on each run. Shrinking would compile for hours.
_common = {
    "deadline": None,
    "database": None,
    "phases": [hypothesis.Phase.generate],
    "suppress_health_check": [hypothesis.HealthCheck.too_slow],
}
hypothesis.settings.register_profile("quick", max_examples=3, derandomize=True, **_common)
hypothesis.settings.register_profile("long", max_examples=40, derandomize=False, **_common)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    no_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
    for item in items:
        if item.get_closest_marker("kernel"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu"):
            item.add_marker(no_gpu)


@pytest.fixture(autouse=True)
def kernels_where_marked(request):
    marked = request.node.get_closest_marker("kernel")
    with running_kernels() if marked else contextlib.nullcontext():
        yield


@pytest.fixture(scope="module", params=["xla", *slow("autodiff", "sharded", "sweep"), KERNEL_PARAM])
def loss(request):
    """`cross_entropy` by one route. It takes `return_softmax=` as the sharded form does."""
    route = request.param
    if route == "sharded":
        yield functools.partial(jaxloss.sharded_cross_entropy, mesh=cpu_mesh((2, 2)))
    elif route == "mosaic_gpu":
        yield kernel_loss
    else:
        implementation = "autodiff" if route == "autodiff" else "xla"
        with gpu_formulation() if route == "sweep" else contextlib.nullcontext():
            yield functools.partial(plain_loss, implementation=implementation)


@pytest.fixture(params=["xla", KERNEL_PARAM])
def sequence_softmax(request):
    """`sequence_softmax` by one implementation."""
    return functools.partial(jaxloss.sequence_softmax, implementation=request.param)
