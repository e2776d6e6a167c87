"""Eight CPU devices beside any accelerator, and the routes that conformance tests run over."""

import collections
import contextlib
import functools
import hashlib
import importlib.util
import os
import re

import hypothesis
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

SLOW_TESTS = re.compile(
    r"meshes|properties/|kernels/|test_(bench|convergence|cost|sizes|transforms)\.py"
    r"|test_the_sharding_table|test_training_lowers|test_grad_of_vmap|test_typing\.py"
    r"|test_checkify_names_a_fault_through|test_formulas\.py::test_on_the_head"
    r"|_parity\.py|test_optax\.py::test_(transforms|integer_labels|soft_labels)"
    r"|test_cross_entropy\.py.*[\[-](sharded|lean)\b|[\[-](autodiff|sweep|mosaic_gpu)\b"
)
# These need what only one environment has, or are cheap, or have differed between versions of JAX.
NEVER_SHARED = re.compile(
    r"test_each_row_and_the_gradient|_parity\.py|test_notebook|nested_scans|hessian of a scan"
    r"|test_formulas\.py.*mosaic_gpu|test_a_drawn_program_with_kernels"
    r"|test_(arguments|docs|imports|signatures)\.py|test_edge_cases\.py.*\[(xla|mosaic_gpu)"
)
# The longest, which only half 0 takes.
FIRST_HALF = re.compile(
    r"test_a_whole_run|test_the_(scaling_report|training_step|sharding_table)|test_training_lowers"
    r"|test_drawn_calls\[mosaic_gpu"
)
# The interpreter needs a quarter of an hour for the head's kernel, so the halves take a sample.
NEITHER_HALF = re.compile(r"head/.*mosaic_gpu|kernels/test_head\.py|mosaic_gpu, head")
SAMPLE = re.compile(
    r"but_smoothing\[mosaic_gpu fast|any_size\[batch4.*gpu lean|rest\[50-0-mosaic_gpu fast"
    r"|share_their_stages\[hv|test_log_probs_and_entropy\[None|test_a_mesh\[.*Auto"
)


def pytest_addoption(parser):
    parser.addoption(
        "--half",
        type=int,
        choices=(0, 1),
        help="run this half of each test's parameters, so that two versions of JAX share the suite",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The quick tier keeps each loss and option, by the route that a CPU takes by default."""
    for item in items:
        if SLOW_TESTS.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
    if config.option.half is not None:
        others = _other_half(items, config.option.half)
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


def _other_half(items, half):
    """In the order of a hash, since that of a grid would tie one parameter to the half."""
    cases, first = collections.defaultdict(list), {i for i in items if FIRST_HALF.search(i.nodeid)}
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        if item not in first and not NEVER_SHARED.search(item.nodeid):
            cases[item.nodeid.partition("[")[0]].append(item)
    others = {item for some in cases.values() if len(some) > 1 for item in some[1 - half :: 2]}
    dear = {item for item in items if NEITHER_HALF.search(item.nodeid)}
    sample = {item for item in dear if SAMPLE.search(item.nodeid)}
    return ((others | first if half else others) | dear) - sample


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
