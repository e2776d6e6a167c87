import jax
import pytest

from jaxloss._backends.hopper import common


@pytest.fixture
def pretend_gpu(monkeypatch, request):
    """Pretends that this host has one GPU, by default an H100."""
    monkeypatch.setattr(common, "gpu_generations", lambda: {getattr(request, "param", "9.0")})
    jax.clear_caches()
    yield
    jax.clear_caches()
