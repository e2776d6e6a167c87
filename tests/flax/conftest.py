import jax
import pytest


@pytest.fixture(autouse=True)
def exact_products():
    """A GPU's default products would round float32."""
    with jax.default_matmul_precision("highest"):
        yield
