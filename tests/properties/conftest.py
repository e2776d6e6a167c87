from tests.head.conftest import exact_products_and_narrow_strips  # noqa: F401
