"""Eight CPU devices beside any accelerator, and the routes that conformance tests run over."""

import contextlib
import functools
import importlib.util
import os
import re

import jax
import pytest

import jaxloss
from tests.helpers import cpu_mesh, gpu_formulation, kernel_loss, plain_loss, running_kernels

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
if importlib.util.find_spec("jax_plugins") is None:
    # Compiling takes most of the time. Set XLA_FLAGS, even to nothing, to test optimised code.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

SLOW_TESTS = re.compile(
    r"meshes|kernels/|test_(bench|cost|transforms)\.py|test_the_sharding_table|test_training_lowers"
    r"|_parity\.py|test_optax\.py::test_(transforms|integer_labels|soft_labels)"
    r"|test_cross_entropy\.py.*[\[-](sharded|lean)\b|[\[-](autodiff|sweep|mosaic_gpu)\b"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier keeps each loss and option, by the route that a CPU takes by default."""
    for item in items:
        if SLOW_TESTS.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", params=["xla", "autodiff", "sharded", "sweep", "mosaic_gpu"])
def loss(request):
    """`cross_entropy` by one route. It takes `return_softmax=` as the sharded form does."""
    route = request.param
    if route == "sharded":
        yield functools.partial(jaxloss.sharded_cross_entropy, mesh=cpu_mesh((2, 2)))
        return
    if route == "mosaic_gpu":
        with running_kernels():
            yield kernel_loss
        return

    implementation = "autodiff" if route == "autodiff" else "xla"
    with gpu_formulation() if route == "sweep" else contextlib.nullcontext():
        yield functools.partial(plain_loss, implementation=implementation)


@pytest.fixture(params=["xla", "mosaic_gpu"])
def sequence_softmax(request):
    """`sequence_softmax` by one implementation."""
    with running_kernels() if request.param == "mosaic_gpu" else contextlib.nullcontext():
        yield functools.partial(jaxloss.sequence_softmax, implementation=request.param)
