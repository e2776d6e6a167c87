"""Turns what a caller passed into arrays and options, or says what is wrong with it."""

import contextlib
import contextvars
import inspect
import operator
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxloss.typing import Reduction

ArrayInput: TypeAlias = Any
"""A JAX or NumPy array, a (nested) list, or an object with `__jax_array__` such as `nnx.Param`."""

Scalar: TypeAlias = Any
"""A number or a 0-d array, which may be traced."""

MASK_VALUES = {
    "mask": "a floating mask must hold only 0 and 1, since other factors are weights, not a mask",
    "class_mask": (
        "a class_mask must hold only 0 and 1; pass other factors as class_weights, and "
        "an additive mask of 0 and -inf as class_mask=(additive == 0)"
    ),
}
# `warn` skips frames of these packages. JAX's frames lie between ours in a derivative rule.
_OURS = ("jaxloss", "jax")
_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
MOST_ALONG_AXIS = 2**30  # Positions are int32, with room for padding and out-of-range markers.

IN_PLAIN_JAX = contextvars.ContextVar("in_plain_jax", default=False)


@contextlib.contextmanager
def errors_of(function: str) -> Iterator[None]:
    """Puts the public function's name in front of the argument errors raised inside."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            error.args = (f"{function}: {error}",)
        raise


@contextlib.contextmanager
def in_plain_jax() -> Iterator[None]:
    """Our losses then use no derivative rule, so that the head can run them inside a row loss."""
    token = IN_PLAIN_JAX.set(True)
    try:
        yield
    finally:
        IN_PLAIN_JAX.reset(token)


def warn(message: str) -> None:
    """Warns at the line that called jaxloss, so that Python shows it once for each such line."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    level = next(i for i, name in enumerate(modules) if name.split(".")[0] not in _OURS)
    warnings.warn(f"jaxloss: {message}", stacklevel=level + 1)


def as_array(name: str, value: ArrayInput) -> Any:
    """Converts to an array. Host data stays NumPy, because JAX would wrap its 64-bit integers."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        return as_array(name, value.__jax_array__())
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass its data, and the rows to keep as mask=")
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    return array


def is_float(array: Any) -> bool:
    return array.dtype.name in _FLOAT_TYPES


def is_integer(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def float_array(name: str, value: ArrayInput) -> Any:
    """An array of at least one dimension and of a supported floating type."""
    array = as_array(name, value)
    if isinstance(value, list | tuple) and is_integer(array):
        array = array.astype(float)
    if not is_float(array):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {array.dtype}; "
            "check the order of the arguments, or cast it"
        )
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")
    return array


def not_complex(name: str, array: Any) -> Any:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    return array


def real_array(name: str, value: ArrayInput) -> Any:
    """An array of real numbers of any type. Integers on the host become floats."""
    array = not_complex(name, as_array(name, value))
    return array.astype(float) if isinstance(array, np.ndarray) and is_integer(array) else array


def index_array(name: str, value: ArrayInput) -> Any:
    """An array of integers of any width."""
    array = as_array(name, value)
    if isinstance(value, list | tuple) and array.size == 0:
        array = array.astype(np.int32)
    if not is_integer(array):
        raise TypeError(f"{name} must be integers, got {array.dtype}; cast with .astype(int)")
    return array


def mask_array(value: ArrayInput, name: str = "mask") -> Any:
    """A mask of booleans, or of the numbers 0 and 1. In a `mask`, any nonzero integer is true.

    Numbers stay numbers only if their values are unknown. Those are checked where they are read.
    """
    array = as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be boolean or real, got {array.dtype}")
    strict = array.dtype != bool and (name == "class_mask" or not is_integer(array))
    if strict and (known := concrete(array)) is not None:
        if (bad := (known != 0) & (known != 1)).any():
            position = first_position(bad)
            raise ValueError(f"{MASK_VALUES[name]}; got {known[position]} at {position}")
        return array.astype(bool)
    return array.astype(bool) if isinstance(array, np.ndarray) else array


def saturate(indices: Any, high: int) -> Any:
    """Converts integers of any width to int32, clipped to `[-1, high]`."""
    xp = np if isinstance(indices, np.ndarray) else jnp
    high = jax.core.min_dim(high, min(jnp.iinfo(indices.dtype).max, 2**31 - 1))
    capped = xp.minimum(indices, xp.asarray(high, indices.dtype))
    return xp.where(indices < 0, np.int32(-1), capped.astype(np.int32))


def concrete(array: Any) -> np.ndarray | None:
    """The values on the host, or None if they are traced or partly on another host."""
    if isinstance(array, jax.core.Tracer):
        return None
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return None
    return np.asarray(jax.device_get(array))


def first_position(found: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(found.argmax(), found.shape))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, want) for have, want in pairs)


def static_int(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(
        f"{name} must be a Python integer, got {value!r}; under jit, make it a static argument"
    )


def check_size(what: str, size: Any) -> None:
    """Raises if an axis is too long. A symbolic size, from `jax.export`, cannot be checked."""
    if isinstance(size, int) and size > MOST_ALONG_AXIS:
        raise ValueError(f"there may be 2**30 {what}, got {size}; split the call")


def at_most(size: Any) -> int:
    """`size`, or the largest that a symbolic one may stand for."""
    return size if isinstance(size, int) else MOST_ALONG_AXIS


def one_of(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


# Each option's range, in words and as a predicate that works on concrete and on traced values.
SCALAR_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "label_smoothing": ("in [0, 1]", lambda x: (x >= 0) & (x <= 1)),
    "z_loss": ("finite and not negative", lambda x: (x >= 0) & (x < np.inf)),
    "gamma": ("finite and not negative", lambda x: (x >= 0) & (x < np.inf)),
    "temperature": ("finite and positive", lambda x: (x > 0) & (x < np.inf)),
    "softcap": ("finite and positive, or 0 for no cap", lambda x: (x >= 0) & (x < np.inf)),
    "beta": ("between 0 and 1, and neither of those", lambda x: (x > 0) & (x < 1)),
    "normalizer": ("finite", lambda x: abs(x) < np.inf),
}


def scalar(name: str, value: Scalar | None, *, off: float | None = None) -> Any:
    """A scalar option, range-checked if concrete. None if it is absent or known to equal `off`."""
    if value is None:
        return None
    array = as_array(name, value)
    if not (is_float(array) or is_integer(array)):
        raise TypeError(f"{name} must be a real number, got {array.dtype}")
    if array.ndim != 0:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}")
    known = concrete(array)
    if known is None:
        return array
    wanted, allowed = SCALAR_RANGES[name.removeprefix("teacher_")]
    if not allowed(float(known)):
        raise ValueError(f"{name} must be {wanted}, got {known}")
    return None if float(known) == off else float(known)


def normalizer_for(reduction: str, normalizer: Scalar | None) -> Any:
    """Checks both, and returns the `normalizer` as a `scalar`."""
    one_of("reduction", reduction, get_args(Reduction))
    if normalizer is not None and reduction != "mean":
        raise ValueError(f'normalizer needs reduction="mean", got reduction={reduction!r}')
    return scalar("normalizer", normalizer)


def past_the_guard(number: Any) -> Any:
    """Prepares an option for `jit`. Under a transfer guard, a float needs an explicit copy."""
    guarded = jax.transfer_guard_host_to_device.value not in (None, "allow")
    return jax.device_put(number) if guarded and isinstance(number, float) else number


MOSAIC_GPU = "mosaic_gpu"


def cannot_run(reason: str) -> ValueError:
    return ValueError(f'implementation="{MOSAIC_GPU}" {reason}; leave it at None, or pass "xla"')
