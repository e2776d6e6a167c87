"""Trees with None in place of each leaf whose gradient is not wanted."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxloss._jax.mapped import mapped_alike
from jaxloss._sharding.layout import mesh_of, place


def perturbed(arguments: Any) -> Any:
    """The differentiated leaves among the arguments of a forward rule with `symbolic_zeros`.

    The dtype is checked because, with `jax_remat3`, `jax.checkpoint` marks every leaf as perturbed,
    even integers.
    """

    def if_wanted(x: Any) -> Any:
        return x.value if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating) else None

    return jax.tree.map(if_wanted, arguments)


def only(wanted: Any, tree: Any) -> Any:
    """`tree`, with None wherever `wanted` has None."""
    return _by_leaf(lambda flag, x: None if flag is None else x, wanted, tree)


def filled(wanted: Any, tree: Any) -> Any:
    """`wanted`, with the leaves of `tree` wherever it has None."""
    return _by_leaf(lambda new, old: old if new is None else new, wanted, tree)


def save_wanted(wanted: Any, inputs: Any, result: Any) -> Any:
    """Packs `wanted` as `custom_vjp` residuals whose structure does not depend on what is wanted.

    A cached `jit` shares one `custom_vjp` between all its callers. JAX traces the forward rule once
    for each set of perturbed inputs, but remembers the residuals' tree and `vmap` axes only from
    the latest trace. A backward pass could then read its residuals with another call's structure.
    So every leaf of `inputs` gets an array, and all are batched whenever the rule's `result` is.

    An unwanted leaf gets a boolean scalar. An empty array would not do, because returning one from
    a `shard_map` can crash the compiler of JAX 0.11.2.
    """

    def placeholder(x: Any) -> Any:
        # A traced constant has no mesh, which a `vmap` over an Explicit axis needs to batch it.
        zero = jnp.zeros((), bool)
        return place(zero, (), mesh_of(x)) if isinstance(zero, jax.core.Tracer) else zero

    absent = jax.tree.map(placeholder, inputs)
    return mapped_alike(filled(wanted, absent), result)


def save_flags(wanted: Any, inputs: Any) -> Any:
    """Like `save_wanted`, but saves only which leaves are wanted, not their values."""
    return save_wanted(jax.tree.map(lambda _: jnp.zeros(()), wanted), inputs, None)


def load_wanted(saved: Any) -> Any:
    """The inverse of `save_wanted`."""
    return jax.tree.map(lambda x: None if x.dtype == bool else x, saved)


def _by_leaf(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    return jax.tree.map(function, first, second, is_leaf=lambda x: x is None)
