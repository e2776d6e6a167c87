"""Reads a constant that `jit` has wrapped in a tracer."""

import contextlib
from typing import Any

from jaxloss import _checks as checks


def is_one(x: Any) -> bool:
    """Whether `x` is known to be 1 at trace time.

    Under `jit` even a constant is a tracer, which `full_lower` unwraps. JAX plans to delete that
    method. Without it, this returns False for every tracer, which is slower but still correct.
    """
    with contextlib.suppress(AttributeError, NotImplementedError):
        x = x.full_lower()
    value = checks.concrete(x)
    return value is not None and bool(value == 1)
