"""Names the faults in traced values to `checkify`."""

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.experimental import checkify

from jaxloss._core.layout import shown_layout


def report(bad: Array, message: str) -> None:
    """Fails under `checkify` if any of `bad` is true. A `{}` in `message` becomes their number."""
    count = _whole(bad.sum(dtype=jnp.int32))
    checkify.debug_check(count == 0, f"jaxloss: {message}", *[count] * message.count("{}"))


@custom_vmap
def _whole(count: Array) -> Array:
    """`count`, summed over mapped axes that are empty or split: a check cannot map those."""
    return count


@_whole.def_vmap
def _whole_rule(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    if batched[0] and (size == 0 or shown_layout(count)[0]):
        return _whole(count.sum(0, dtype=count.dtype)), False
    return _whole(count), batched[0]
