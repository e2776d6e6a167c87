"""The `weights` of `segment_cross_entropy`."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.helpers import NAN, axis_types, close, cpu_mesh, f32, loss_and_gradient, place, problem

# Segment 2 is empty, segment 3 has no label mass, and one entry is padding.
IDS = np.array([0, 1, 0, 3, 1, -1, 3, 0])
LABELS = f32([1, 0, 2, 0, 1, 5, 0, 0])
X, _ = problem((8,))
WEIGHTS = f32([2, 0.5, 7, 3])

weighted = functools.partial(jaxloss.segment_cross_entropy, num_segments=4)


def want(x=X, weights=WEIGHTS, labels=LABELS, **options):
    return oracle.segment_cross_entropy(x, labels, IDS, 4, weights=weights, **options)


def test_the_mean_divides_by_the_weight_of_the_segments_with_label_mass():
    losses = want(weights=1.0, reduction="none")
    close(weighted(X, LABELS, IDS, weights=WEIGHTS, reduction="none"), losses * WEIGHTS)
    close(weighted(X, LABELS, IDS, weights=WEIGHTS), losses @ WEIGHTS / 2.5)
    close(weighted(X, LABELS, IDS, weights=WEIGHTS, normalizer=10), losses @ WEIGHTS / 10)
    assert weighted(X, LABELS, IDS, weights=0 * WEIGHTS) == 0


@pytest.mark.parametrize("mask", [True, IDS != 1], ids=["empty", "masked"])
def test_the_weights_of_empty_segments_are_not_read(mask):
    dirty = np.where(np.isin(np.arange(4), IDS[mask]), WEIGHTS, NAN)
    step = jax.value_and_grad(lambda x, w: weighted(x, LABELS, IDS, weights=w, mask=mask), (0, 1))
    value, (d_x, d_weights) = jax.jit(step)(X, dirty)
    close(value, want(mask=mask))
    close(d_x, oracle.derivative(lambda x: want(x, mask=mask), X))
    close(d_weights, oracle.derivative(lambda w: want(X, w, mask=mask), WEIGHTS))


@pytest.mark.parametrize("shape", [(), (4,), (1, 4), (4, 4)], ids=str)
def test_weights_align_with_the_segments_even_if_there_are_as_many_heads(shape):
    (x, labels), weights = problem((8, 4), soft=True), f32(np.random.default_rng(0).random(shape))
    close(weighted(x, labels, IDS, weights=weights), want(x, weights, labels))


def test_signed_weights_need_a_normalizer():
    weights = f32([-1, 5, 7, 3])  # The last two are not in the denominator.
    with pytest.raises(ValueError, match="normalizer"):
        weighted(X, LABELS, IDS, weights=weights)
    value, gradient = jax.jit(jax.value_and_grad(weighted))(X, LABELS, IDS, weights=weights)
    assert np.isnan(value) and np.isnan(gradient[IDS == 0]).all()
    value, gradient = loss_and_gradient(weighted, X, LABELS, IDS, weights=weights, normalizer=1)
    close(value, want(X, weights, reduction="sum"))
    close(gradient, oracle.derivative(lambda x: want(x, weights, reduction="sum"), X))


@pytest.mark.parametrize("shape", [(8,), (3,), (4, 2)], ids=str)
def test_weights_of_another_shape_raise(shape):
    with pytest.raises(ValueError, match=r"weights .* one for each segment.*scale their labels"):
        weighted(X, LABELS, IDS, weights=np.ones(shape))


@axis_types
@pytest.mark.parametrize("style", ["plain", "shard_map"])
def test_split_entries(kind, style):
    mesh = cpu_mesh(kind=kind)

    def call(x, weights, labels, ids):
        axis = "data" if style == "shard_map" else None
        return weighted(x, labels, ids, weights=weights, batch_axis_name=axis)

    if style == "shard_map":
        call = jax.shard_map(call, in_specs=(P("data"), P(), P("data"), P("data")), out_specs=P())
    x, labels, ids = (place(mesh, a, "data") for a in (X, LABELS, IDS))
    weights = place(mesh, WEIGHTS, "data" if style == "plain" else None)
    with jax.set_mesh(mesh):
        value, (d_x, d_weights) = jax.jit(jax.value_and_grad(call, (0, 1)))(x, weights, labels, ids)
    close(value, want())
    close(d_x, oracle.derivative(want, X))
    close(d_weights, oracle.derivative(lambda w: want(X, w), WEIGHTS))
