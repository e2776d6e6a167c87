"""Names the faults in traced values to `checkify`, with no effect on any other program.

`checkify.debug_check` would do, but JAX counts it as a side effect even where nothing checks it.
A step with an effect is dispatched from Python instead of C++, cannot be serialised, and breaks
Flax's `nn.scan`. So faults pass through an identity, which only `checkify` turns into a check.

Giving `checkify` that rule takes two private names, the only ones in jaxloss. With a JAX that
lacks them, `debug_check` takes over.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify

from jaxloss._jax.identity import identity_primitive
from jaxloss._jax.mapped import largest_over_examples

_fault = identity_primitive("fault")


def reported(bad: Array, message: str) -> Array:
    """`bad`, which fails under `checkify` if any entry is true. `{}` becomes their number.

    The caller must compute with the result, or JAX may drop the check as dead code.
    """
    if _HAS_RULE:
        return _fault.bind(bad, message=message)[0]
    # A check cannot be mapped over an axis that is empty or split between devices.
    _check(checkify.debug_check, largest_over_examples(bad.sum(dtype=jnp.int32)), message)
    return bad


def _check(check: Callable[..., None], count: Array, message: str) -> None:
    check(count == 0, f"jaxloss: {message}", *[count] * message.count("{}"))


def _checkify_rule(*arguments: Any, message: str) -> tuple[Any, list[Array]]:
    *context, error, enabled, bad = arguments  # JAX 0.11 added a leading argument.
    check = jax.make_jaxpr(lambda bad: _check(checkify.check, bad.sum(dtype=jnp.int32), message))
    return checkify_jaxpr(*context, check(bad), enabled, error, bad)[0], [bad]


try:
    from jax._src.checkify import checkify_jaxpr, error_checks  # noqa: TID251
except ImportError:
    _HAS_RULE = False
else:
    _HAS_RULE = True
    error_checks[_fault] = _checkify_rule
