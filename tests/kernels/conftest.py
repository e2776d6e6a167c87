import pytest

from tests.helpers import running_kernels


@pytest.fixture
def kernels():
    with running_kernels():
        yield
