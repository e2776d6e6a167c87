"""Drawn calls give the float64 oracle's values, metrics and gradients.

Compiling takes most of the time, so each drawn call runs on several sets of values.
"""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import cpu_slabs, gpu_formulation
from tests.properties import checks
from tests.properties.dense import dense_calls
from tests.properties.head import NAMES, head_calls
from tests.properties.ragged import ragged_calls

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:jaxloss.* over a single class")]
LIKELIHOODS, WAYS = ("probs", "log_probs"), ("none", "arrays", "mesh", "shard_map")
implementations = st.sampled_from([None, "xla", "autodiff"])


def by_any(calls, *args, **options):
    return implementations.flatmap(lambda name: calls(*args, name, **options))


def on_any_mesh(**options):
    ways = st.sampled_from(["shard_map", "arrays", "none"])
    return ways.flatmap(lambda way: by_any(dense_calls, way, **options))


CALLS = {
    **{f"logits, {way}": by_any(dense_calls, way) for way in WAYS},
    **{name: on_any_mesh(function=name) for name in ("focal_loss", "log_probs")},
    **{f"head, {way}": head_calls(way) for way in WAYS[1:]},
    **{name: head_calls(names=(name,)) for name in NAMES},
    **{
        f"likelihoods, {way}": by_any(dense_calls, way, kinds=LIKELIHOODS)
        for way in WAYS
        if way != "mesh"
    },
    **{f"ragged, {way}": by_any(ragged_calls, way) for way in WAYS if way != "mesh"},
    "slabs": dense_calls() | dense_calls("shard_map"),
    "slabs, others": dense_calls(function="focal_loss") | dense_calls(function="log_probs"),
    "sweep, others": on_any_mesh(function="focal_loss") | on_any_mesh(function="log_probs"),
    "sweep": st.sampled_from(WAYS).flatmap(dense_calls) | dense_calls(kinds=LIKELIHOODS),
}
KERNEL_CALLS = {
    "kernel, logits": dense_calls(implementation="mosaic_gpu"),
    "kernel, log_probs": dense_calls(implementation="mosaic_gpu", function="log_probs"),
    "kernel, ragged": ragged_calls(implementation="mosaic_gpu"),
    "kernel, head": head_calls(kernel=True),
}


@pytest.mark.parametrize(
    "family", [*CALLS, *(pytest.param(name, marks=pytest.mark.kernel) for name in KERNEL_CALLS)]
)
def test_drawn_calls(family):
    @given((CALLS | KERNEL_CALLS)[family], checks.seeds)
    def check(call, seed):
        run, bound = call.program(), checks.bound_for(call.dtype)
        for data in map(call.data, range(seed, seed + 4)):
            products = getattr(call, "product_bound", 0)
            checks.against_the_oracle(run(data), call.reference, data, bound, products)

    formulations = {"sweep": gpu_formulation, "slabs": cpu_slabs}
    with formulations.get(family.partition(",")[0], contextlib.nullcontext)():
        check()
