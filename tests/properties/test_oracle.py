"""Drawn calls give the float64 oracle's values, metrics and gradients.

Compiling takes most of the time, so each drawn call runs on several sets of values.
"""

import contextlib
import dataclasses

import numpy as np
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
NARROW = st.integers(20, 140) | st.integers(1, 20)  # The oracle's time grows with the classes.
implementations = st.sampled_from([None, "xla", "autodiff"])


def by_any(calls, *args, **options):
    return implementations.flatmap(lambda name: calls(*args, name, **options))


def on_any_mesh(**options):
    ways = st.sampled_from(["shard_map", "arrays", "none"])
    return ways.flatmap(lambda way: by_any(dense_calls, way, **options))


def banned_in_both_heads(way):
    return head_calls(way, ("linear_top_k_distillation_loss",), chained=True, widths=NARROW)


@st.composite
def wider_than_hidden(draw):
    """Half-precision hidden states, with a float32 weight or adapter that must not be rounded."""
    call, dtype = draw(head_calls(widths=NARROW)), draw(st.sampled_from(["bfloat16", "float16"]))
    return dataclasses.replace(
        call,
        dtype=dtype,
        weight_dtype=draw(st.sampled_from(["float32", *[dtype] * ("adapter" in call.traced)])),
        adapter_dtype="float32",
        options=call.options | {"precision": "highest"},
    )


@st.composite
def with_constant_options(draw):
    """With no gradient in `temperature` or `beta`, the head scales rows of stored exponentials."""
    call = draw(head_calls(names=NAMES[::-1], widths=NARROW))
    traced = tuple(name for name in call.traced if name not in ("temperature", "beta"))
    return dataclasses.replace(call, traced=traced)


CALLS = {
    **{f"logits, {way}": by_any(dense_calls, way) for way in WAYS},
    **{name: on_any_mesh(function=name) for name in ("focal_loss", "log_probs")},
    **{f"head, {way}": head_calls(way) for way in WAYS[1:]},
    **{name: head_calls(names=(name,)) for name in NAMES},
    "top k into its loss": st.sampled_from(WAYS).flatmap(banned_in_both_heads),
    "constant options": with_constant_options(),
    "highest precision": wider_than_hidden(),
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


def seeds_and_scales(call, seed):
    """Four seeds in a row give each fill, and twelve pair it with each count of classes left."""
    if checks.interpreted(call.options):
        return [(seed + 1 + i, checks.scales_for(seed)[i : i + 1]) for i in range(2)]
    count = 12 if getattr(call, "chained", False) else 4
    return [(each, checks.scales_for(each)) for each in range(seed, seed + count)]


@pytest.mark.parametrize(
    "family", [*CALLS, *(pytest.param(name, marks=pytest.mark.kernel) for name in KERNEL_CALLS)]
)
def test_drawn_calls(family):
    @given((CALLS | KERNEL_CALLS)[family], checks.seeds)
    def check(call, seed):
        run, bound = call.program(), checks.bound_for(call.dtype)
        products = getattr(call, "product_bound", 0)
        for each, scales in seeds_and_scales(call, seed):
            data = call.data(each)
            found = run(data)
            checks.against_the_oracle(found, call.reference, data, bound, products)
            if all(c is not None for c in data.cotangents):
                for scale in scales:
                    checks.linear_in_the_cotangent(run, found, data, scale, bound, products)
        divides = call.options.get("reduction") == "mean" and "normalizer" not in data.floats
        if divides and data.weights and not checks.interpreted(call.options):
            data = data.signed(seed)
            # A negative weight does no harm in a row that is ignored.
            want = call.reference(**data.floats, **data.others)[0][0]
            assert np.isnan(run(data)[0][0]) == np.isnan(want)

    formulations = {"sweep": gpu_formulation, "slabs": cpu_slabs}
    with formulations.get(family.partition(",")[0], contextlib.nullcontext)():
        check()
