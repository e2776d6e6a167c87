"""Finds the operation that computes a value, in a program that is being lowered to StableHLO."""

from typing import Any

import jax
from jax.extend.mlir import ir

ARGUMENT, UNKNOWN = "argument", "unknown"
# The `inline` of a `jit` whose operations are to be lowered as part of the caller's function. From
# JAX 0.12, True lowers them on their own first.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)
_SAME_BYTES = ("reshape", "sharding_constraint")


def origin(value: Any, calls: tuple[Any, ...] = (), *, biased: bool = False) -> str:
    """The name of that operation, such as "convert", or `ARGUMENT` for an input of the program.

    It looks through reshapes, through the `calls` of functions that have been lowered already, and
    through the addition of one bias, which the libraries for matmuls and convolutions do in
    passing. What a caller will pass to the function that is being lowered is `UNKNOWN`.
    """
    if isinstance(value.owner, ir.Block):
        function: Any = value.owner.owner.operation
        if function.name != "func.func":
            return UNKNOWN
        if calls:
            passed = calls[-1].operands[ir.BlockArgument(value).arg_number]
            return origin(passed, calls[:-1], biased=biased)
        return ARGUMENT if function.attributes["sym_name"].value == "main" else UNKNOWN

    operation = value.owner.operation
    name = operation.name.partition(".")[2]
    if name in _SAME_BYTES:
        return origin(operation.operands[0], calls, biased=biased)
    if name == "call":
        returned = _returned(operation)[ir.OpResult(value).result_number]
        return origin(returned, (*calls, operation), biased=biased)
    if name == "add" and not biased:
        terms = {origin(x, calls, biased=True) for x in operation.operands}
        for product in ("dot_general", "convolution"):
            if terms == {product, "broadcast_in_dim"}:
                return product
    return name


def _returned(call: Any) -> Any:
    module = call
    while module.parent is not None:
        module = module.parent
    function = ir.SymbolTable(module)[call.attributes["callee"].value]
    *_, last = function.regions[0].blocks[0].operations
    return last.operands
