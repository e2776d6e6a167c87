"""What is known only when a program is lowered: its platform, its devices and its buffers.

An array whose type has no mesh may lie on one device, or be split by the `in_shardings` of a `jit`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxloss._checks import warn
from jaxloss._jax.identity import identity_primitive
from jaxloss._jax.origin import IN_MEMORY, origin

_one_gpu = Primitive("jaxloss_one_gpu")
_in_memory = Primitive("jaxloss_in_memory")
_warning = identity_primitive("warning")


def count_devices(context: Any) -> int:
    """The devices over which the compiler will split the program, which is 1 in a `shard_map`."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def on_one_gpu() -> Array:
    """Whether the program runs on a single CUDA device. XLA gets a constant, and folds a `cond`."""
    return _one_gpu.bind()


def lies_in_memory(x: Array) -> Array:
    """Whether XLA holds `x`, which has no derivative, in a buffer anyway. Likewise a constant."""
    return _in_memory.bind(x)


def warning_if_split(x: Array, message: str) -> Array:
    """Returns `x`, which has no derivative, and warns if its program has several devices."""
    return _warning.bind(x, message=message)[0]


def _constant(value: bool, context: Any) -> Any:
    return mlir.lower_fun(lambda: jnp.asarray(value), multiple_results=False)(context)


def _warn(context: Any, x: Any, *, message: str) -> list[Any]:
    if count_devices(context) > 1:
        warn(message)
    return [x]


_one_gpu.def_impl(lambda: jnp.asarray(False))  # Only with `jit` disabled.
_one_gpu.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_one_gpu, lambda context: _constant(False, context))
mlir.register_lowering(_one_gpu, lambda c: _constant(count_devices(c) == 1, c), "cuda")
_in_memory.def_impl(lambda _: jnp.asarray(True))
_in_memory.def_abstract_eval(lambda _: jax.core.ShapedArray((), np.dtype(bool)))
batching.fancy_primitive_batchers[_in_memory] = lambda _, xs, __: (_in_memory.bind(*xs), None)
mlir.register_lowering(
    _in_memory,
    lambda c, x: _constant(origin(x) in IN_MEMORY, c.replace(avals_in=())),
    cacheable=False,  # A cached lowering would hide the origin.
)
mlir.register_lowering(_warning, _warn)
