"""What `test_every_option.py` leaves out of `adapter` and of a temperature for each token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests.helpers import close, f32, head_problem, near, typed_routes

HIDDEN, TABLE, _, LABELS = head_problem((2, 5), 4, 9)
A, B = f32(np.linspace(-1, 1, 8).reshape(4, 2)), f32(np.cos(np.arange(18)).reshape(2, 9))


@typed_routes(dtypes=["float32"], kernel=[pytest.mark.gpu])
@pytest.mark.parametrize("trained", [(0,), (1,), (0, 2)], ids=["hidden", "a", "hidden and b"])
def test_any_part_may_be_frozen(route, dtype, trained):
    arrays = [jnp.asarray(x, dtype).astype(float) for x in (HIDDEN, A, B, TABLE)]

    def ours(hidden, a, b, table):
        hidden = hidden.astype(dtype)
        return jaxloss.linear_cross_entropy(hidden, table, LABELS, adapter=(a, b), **route)

    def merged(hidden, a, b, table):
        return jaxloss.cross_entropy(hidden @ (table.T + a @ b), LABELS)

    got, want = (jax.jit(jax.value_and_grad(f, trained))(*arrays) for f in (ours, merged))
    close(got[0], want[0])
    for pair in zip(got[1], want[1], strict=True):
        near(*pair, 1e-5 if dtype == "float32" else 2**-6)


@pytest.mark.parametrize(
    ("adapter", "error"),
    [(A, TypeError), ((A,), TypeError), ((A, B.T), ValueError), ((B, A), ValueError)],
)
def test_a_bad_adapter(adapter, error):
    with pytest.raises(error, match=r"adapter must be a pair .* \(4, r\) .* \(r, 9\)"):
        jaxloss.linear_log_probs(HIDDEN, TABLE, LABELS, adapter=adapter)


def test_a_temperature_broadcasts():
    got = jaxloss.linear_log_probs(HIDDEN, TABLE, LABELS, temperature=[[1], [2]])
    for i in range(2):
        close(got[i], jaxloss.linear_log_probs(HIDDEN[i], TABLE, LABELS[i], temperature=i + 1))
    with pytest.raises(ValueError, match=r"temperature \(2,\) must broadcast"):
        jaxloss.linear_log_probs(HIDDEN, TABLE, LABELS, temperature=[1, 2])


@pytest.mark.parametrize("bad", [0, -1, np.inf, np.nan])
@pytest.mark.slow
def test_a_bad_temperature_matters_only_where_the_token_counts(bad):
    def loss(hidden, temperature):
        return jaxloss.linear_cross_entropy(hidden, TABLE, LABELS, temperature=temperature)

    close(loss(HIDDEN, np.where(LABELS < 0, bad, 2.0)), loss(HIDDEN, 2.0))
    temperature = f32([1, bad, 1, 1, 1])
    with pytest.raises(ValueError, match=r"temperature must be finite and positive.* at \(0, 1\)"):
        loss(HIDDEN, temperature)
    value, gradient = jax.jit(jax.value_and_grad(loss))(HIDDEN, temperature)
    assert np.isnan(value) and np.isnan(gradient[:, 1]).all()


def test_the_two_parts_of_a_float16_gradient_are_added_before_the_rounding(route):
    """Each part overflows float16 by itself, with opposite signs."""
    weight, adapter = f32([[1, -1]]), (f32([[1]]), f32([[-0.75, 0.75]]))

    def loss(hidden):
        options = {"layout": "hv", "adapter": adapter} | route
        return 1e5 * jaxloss.linear_cross_entropy(hidden, weight, np.array([0]), **options)

    # The head's part has float16 operands, and is four times the sum.
    near(jax.grad(loss)(jnp.zeros((1, 1), "float16")), np.array([[-25000.0]]), 4 * 2**-10)


@pytest.mark.parametrize("scale", [2.0**-26, 2.0**16])
def test_the_scale_on_a_may_leave_the_range_of_float16(scale):
    def loss(scale):
        adapter = A * scale, B / scale
        return jaxloss.linear_cross_entropy(np.float16(HIDDEN), TABLE, LABELS, adapter=adapter)

    close(loss(scale), loss(1))
