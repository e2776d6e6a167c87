import jax
import pytest

from tests.helpers import patch_head_bytes, slow


@pytest.fixture(scope="package", autouse=True)
def exact_products_and_narrow_strips():
    """A GPU's default products would round float32, and the usual strips are too wide to test."""
    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision("highest"):
        patch_head_bytes(patch, tile=6)
        yield


@pytest.fixture(params=["stored", "fast", *slow("lean", "autodiff")])
def route(request):
    """The keywords that pick one way to run the head. `typed_routes` adds the kernel's."""
    *kernel, name = request.param.split(" ")
    keywords = {"implementation" if name == "autodiff" else "schedule": name}
    return keywords | ({"implementation": "mosaic_gpu"} if kernel else {})
