"""jaxloss under the signatures of other libraries: `compat.optax` and `compat.paddle`.

Neither needs the library that it stands in for.
"""

from jaxloss.compat import optax, paddle

__all__ = ["optax", "paddle"]
