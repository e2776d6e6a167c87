"""Takes arguments, and reports their faults, in the words of another library."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@contextlib.contextmanager
def errors_as(function: str, words: Mapping[str, str]) -> Iterator[None]:
    """Names `function` in the argument errors raised inside, and replaces the patterns `words`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            message = re.sub(r"^\w+: ", "", str(error))
            for pattern, word in words.items():
                message = re.sub(pattern, word, message)
            error.args = (f"{function}: {message}",)
        raise


def array(value: Any) -> Any:
    """`value` with a shape and a type. Host data stays on the host, where int64 does not wrap."""
    if isinstance(value, jax.Array | np.ndarray):
        return value
    if hasattr(value, "__jax_array__") or any(map(is_traced, jax.tree.leaves(value))):
        return jnp.asarray(value)
    return np.asarray(value)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_floating(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))
