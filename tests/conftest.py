"""Eight CPU devices beside any accelerator, and the routes that conformance tests run over."""

import contextlib
import functools
import importlib.util
import os

import jax
import pytest

import jaxloss
from tests.helpers import cpu_mesh, gpu_formulation

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
if importlib.util.find_spec("jax_plugins") is None:
    # Compiling takes most of the time. Set XLA_FLAGS, even to nothing, to test optimised code.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

SLOW_PLACES = ("meshes", "test_bench.py", "test_transforms.py", "test_the_sharding_table")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier keeps each loss and option, by the routes that a CPU takes by default."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        other_route = {parameters.get("loss"), parameters.get("route")} & {"autodiff", "sweep"}
        if other_route or any(place in item.nodeid for place in SLOW_PLACES):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", params=["xla", "autodiff", "sharded", "sweep"])
def loss(request):
    """`cross_entropy` by one route. It takes `return_softmax=` as the sharded form does."""
    route = request.param
    if route == "sharded":
        yield functools.partial(jaxloss.sharded_cross_entropy, mesh=cpu_mesh((2, 2)))
        return

    def call(*args, return_softmax=False, reduction="mean", **options):
        function = jaxloss.softmax_with_cross_entropy if return_softmax else jaxloss.cross_entropy
        implementation = "autodiff" if route == "autodiff" else "xla"
        return function(*args, reduction=reduction, implementation=implementation, **options)

    with gpu_formulation() if route == "sweep" else contextlib.nullcontext():
        yield call
