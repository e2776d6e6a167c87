"""The float32 `tanh` behind the soft-cap."""

import jax
import numpy as np

from jaxloss._math.numerics import masking_tanh
from tests.helpers import INF, NAN, close, f32


def test_tanh_and_its_derivative():
    x = f32(np.concatenate([np.linspace(-12, 12, 200001), np.geomspace(1e-30, 1e30, 2001)]))
    value, slope = jax.jit(lambda x: jax.jvp(masking_tanh, (x,), (np.ones(x.shape, x.dtype),)))(x)
    want = np.tanh(x.astype(float))
    close(value, want, 4e-7, 0)
    close(slope, 1 - want**2, 1e-6, 2e-7)


def test_tanh_of_special_values():
    close(masking_tanh(jax.numpy.asarray([-INF, 0, INF])), [-INF, 0, 1], 2e-7, 0)
    close(masking_tanh(jax.numpy.asarray(np.finfo(np.float32).min)), -1, 2e-7, 0)
    assert np.isnan(masking_tanh(jax.numpy.asarray(NAN)))
