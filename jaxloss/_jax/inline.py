"""Lets kernels call `jax.numpy` code such as `_math`, by rewriting it for Mosaic GPU to lower."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

# Replacements for primitives that Mosaic GPU cannot lower. That for `log1p` loses relative
# accuracy near 0. That is safe: XLA computes the loss from the kernel's sums, and the
# kernel uses it only for the objective's gradient, where a small absolute error is enough.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "log1p": lambda x: jnp.log(1 + x),
    "add_any": jnp.add,
    "stop_gradient": lambda x: x,
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of pytrees for use in a kernel. It is traced once for each set of types."""
    trace = jax.make_jaxpr(function, return_shape=True)

    def restated(*args: Any) -> Any:
        jaxpr, types = trace(*args)
        results = _evaluate(jaxpr, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    return restated


def _evaluate(closed: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(x) for x in equation.invars]
        if name in _CALLS:
            results = _evaluate(equation.params[_CALLS[name]], operands)
        elif name in _STAND_INS:
            results = [_STAND_INS[name](*operands)]
        elif name == "div" and isinstance(equation.invars[1], Literal):
            results = [operands[0] * (1 / operands[1])]  # As XLA does: division is slow.
        else:
            result = equation.primitive.bind(*operands, **equation.params)
            results = result if equation.primitive.multiple_results else [result]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]
