"""Forward mode for a function with a `custom_vjp`, which JAX otherwise refuses."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxloss._checks import IN_PLAIN_JAX
from jaxloss.compat._arguments import is_traced


def in_both_modes(function: Callable[..., Array], *arguments: Any) -> Array:
    """`function(*arguments)`, whose tangent is the transpose of its backward pass.

    Reverse mode transposes that again, and so compiles to the backward pass itself. That pass must
    use only linear operations on its cotangent, as the losses on logits do. Arguments that are not
    traced stay out of JAX's hands, so that `function` can check their values.
    """
    if IN_PLAIN_JAX.get():
        return function(*arguments)

    def call(traced: dict[int, Any]) -> Array:
        return function(*(traced.get(i, x) for i, x in enumerate(known)))

    def tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
        moving = {i: t for i, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        start = {i: primals[0][i] for i in moving}
        result, pull_back = jax.vjp(lambda some: call(primals[0] | some), start)
        return result, jax.linear_transpose(pull_back, result)((moving,))[0]

    known = [None if is_traced(x) else x for x in arguments]
    wrapped = jax.custom_jvp(call)
    wrapped.defjvp(tangent, symbolic_zeros=True)
    return wrapped({i: x for i, x in enumerate(arguments) if is_traced(x)})
