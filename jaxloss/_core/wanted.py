"""Trees with None in place of each leaf whose gradient is not wanted."""

from collections.abc import Callable
from typing import Any

import jax


def perturbed(arguments: Any) -> Any:
    """The wanted leaves among the arguments of a forward rule with `symbolic_zeros`."""
    return jax.tree.map(lambda x: x.value if x.perturbed else None, arguments)


def only(wanted: Any, tree: Any) -> Any:
    """`tree`, with None wherever `wanted` has None."""
    return _by_leaf(lambda flag, x: None if flag is None else x, wanted, tree)


def filled(wanted: Any, tree: Any) -> Any:
    """`wanted`, with the leaves of `tree` wherever it has None."""
    return _by_leaf(lambda new, old: old if new is None else new, wanted, tree)


def _by_leaf(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    return jax.tree.map(function, first, second, is_leaf=lambda x: x is None)
