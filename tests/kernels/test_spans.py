"""The sequence softmax kernel, on spans that start and end all around its own boundaries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from jaxloss._backends.hopper.sequence_types import RUN, STRETCH
from tests import oracle
from tests.helpers import INF, NAN, close, f32, near
from tests.test_segment import normal, with_vjp

pytestmark = pytest.mark.kernel

softmax = functools.partial(jaxloss.sequence_softmax, implementation="mosaic_gpu")
SPANS = 12


def offsets_of(size):
    around = [-1, 0, 1]
    yield [0, size]
    yield [STRETCH + step for step in around] + [2 * STRETCH + step for step in around]
    yield [0, *(n * RUN + step for n in (1, 64, 127) for step in around), size - 1, size]
    yield [STRETCH, 2 * STRETCH]
    yield [7, 2 * STRETCH - 513, 2 * STRETCH + 512, size - 3]
    yield [size, size]
    yield sorted(np.random.default_rng(0).integers(size, size=SPANS))


@pytest.mark.parametrize("size", [3 * STRETCH, 3 * STRETCH - 1001])
def test_spans_around_runs_and_stretches(size):
    for offsets in offsets_of(size):
        offsets = np.pad(offsets, (0, SPANS + 1 - len(offsets)), "edge")
        ids = np.searchsorted(offsets, np.arange(size), "right") - 1
        x, cotangent = normal(size) + f32(ids * 100), normal(size, 1)
        x[::17] = -INF
        want = oracle.segment_softmax_vjp(x, ids, SPANS, cotangent)
        x[(ids < 0) | (ids >= SPANS)], cotangent[want[0] == 0] = NAN, INF
        got = with_vjp(softmax, x, cotangent, offsets)
        close(got[0], want[0], atol=0)
        close(got[1], want[1])


def test_a_nan_stays_in_its_span():
    lengths = [5, STRETCH, 40, 3, STRETCH - 48]
    ids = np.repeat(np.arange(5), lengths)
    x = normal(ids.shape)
    x[[STRETCH + 2, STRETCH + 46]] = NAN
    assert (np.isnan(softmax(x, lengths=lengths)) == (ids % 2 == 1)).all()


def test_half_types_round_only_the_result():
    x, cotangent = normal((2, 5000)).astype(jnp.bfloat16)
    want = oracle.segment_softmax_vjp(x, np.arange(5000) // 2500, 2, f32(cotangent))
    for got, wanted in zip(
        with_vjp(softmax, x, cotangent, np.int32([0, 2500, 5000])), want, strict=True
    ):
        assert got.dtype == jnp.bfloat16
        close(got, wanted, 2.0**-8, 1e-9)


def test_vmap_checkpoint_and_second_derivatives():
    x, lengths = normal((2, 50)), np.int32([[10, 0, 30], [1, 45, 4]])

    def run(implementation):
        def energy(x, lengths):
            return (softmax(x, lengths=lengths, implementation=implementation) ** 2).sum()

        def scanned(*args):
            return jax.lax.map(lambda args: energy(*args), [x[None] for x in args]).sum()

        gradient = jax.grad(jax.checkpoint(scanned))
        curvature = jax.grad(lambda x, lengths: (gradient(x, lengths) * x).sum())
        return jax.jit(jax.vmap(lambda *args: (gradient(*args), curvature(*args))))(x, lengths)

    jax.tree.map(near, run("mosaic_gpu"), run("xla"))
