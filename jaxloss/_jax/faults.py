"""Reports invalid traced values to `checkify`, without affecting programs that do not use it.

`checkify.debug_check` could do this, but JAX counts it as a side effect even without `checkify`. A
step with an effect is dispatched from Python instead of C++, cannot be serialised, and breaks
Flax's `nn.scan`. So error flags pass through an identity that only `checkify` turns into a check.

Registering that rule takes two private JAX names, the only ones that jaxloss imports. If JAX lacks
them, `debug_check` is the fallback.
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
    """Returns `bad`. Under `checkify`, fails with `message` if any entry is true.

    `{}` in the message becomes the number of true entries. The caller must use the result, or JAX
    may drop the check as dead code.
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
    if any(map(jnp.ndim, leaves := jax.tree.leaves(error))):
        # A `shard_map` leaves an error for each device, to which JAX cannot add a later check, ours
        # or the caller's. Checking that error afresh reduces it to one.
        again = jax.make_jaxpr(lambda error: checkify.check_error(error))(error)
        error = checkify_jaxpr(*context, again, enabled, checkify.init_error, *leaves)[0]
    check = jax.make_jaxpr(lambda bad: _check(checkify.check, bad.sum(dtype=jnp.int32), message))
    return checkify_jaxpr(*context, check(bad), enabled, error, bad)[0], [bad]


try:
    from jax._src.checkify import checkify_jaxpr, error_checks  # noqa: TID251
except ImportError:
    _HAS_RULE = False
else:
    _HAS_RULE = True
    error_checks[_fault] = _checkify_rule
