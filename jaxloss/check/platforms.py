"""The shapes and the tolerances that suit each kind of device."""

from typing import NamedTuple

import jax

from jaxloss.check.machine import device_gib
from jaxloss.check.problems import Shape
from jaxloss.check.processes import from_all

# One rounding to bfloat16 can be off by 4e-3. The head rounds the gradient of the logits, and then
# its own.
_BFLOAT16 = 1e-2


class Settings(NamedTuple):
    small: Shape
    timed: Shape
    tolerances: dict[str, float]  # By the type of a result.
    sustained: bool  # See `time_in_turns`.


def settings() -> Settings:
    if jax.default_backend() == "cpu":
        tolerances = {"float32": 2e-5, "bfloat16": _BFLOAT16}
        return Settings(Shape(64, 64, 1024), Shape(512, 128, 8192), tolerances, False)
    # A GPU's matmuls truncate as they add. JAX's own tests allow a TPU 2e-4 for each exp and log.
    tolerances = {"float32": 2e-4 if jax.default_backend() == "gpu" else 2e-3}
    # The larger shape would crowd a small card, and take it seconds for each call.
    is_large = from_all(device_gib()).min() >= 24
    timed = Shape(8192, 1024, 151936) if is_large else Shape(4096, 1024, 65536)
    return Settings(Shape(256, 256, 32768), timed, tolerances | {"bfloat16": _BFLOAT16}, True)
