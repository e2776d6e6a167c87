"""The routes by which a loss on logits can be computed. Conformance tests run over all."""

import contextlib
import functools

import pytest

import jaxloss
from tests.helpers import cpu_mesh, gpu_formulation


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
