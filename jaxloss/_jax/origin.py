"""Finds where a value comes from, in a program that is being lowered to StableHLO."""

import re
from typing import Any

import jax
from jax.extend.mlir import ir

from jaxloss._sharding.layout import AnyMesh, Layout, count_shards

ARGUMENT, UNKNOWN = "argument", "unknown"
SPLIT = "split"  # In place of an origin, for a value that devices may share in an unknown way.
# The origins of values that lie in memory, whatever reads them.
IN_MEMORY = (ARGUMENT, "dot_general", "convolution", "custom_call", "optimization_barrier")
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


def split_by_rows(logits: Any, class_axis: int, mesh: AnyMesh) -> Layout:
    """How the Auto axes of `mesh` will split `logits`, if they surely leave the classes whole.

    That is so for an argument of the program that is split that way. And under data parallelism it
    is so for a product with a weight that is an argument, and whole on every device. All axes then
    split the product's leading dimension. Otherwise this returns `()`.
    """
    shape = logits.type.shape
    if (given := _given(logits, (), ())) is not None:
        return given if len(given) == len(shape) and not given[class_axis] else ()
    found = _given(logits, (), ("dot_general", "add", "convert", "transpose"))
    axes = tuple(name for name in mesh.axis_names if mesh.shape[name] > 1)
    by_rows = class_axis == -1 and len(shape) > 1 and shape[0] % count_shards(mesh, axes) == 0
    if found is None or any(found) or not by_rows or origin(logits) != "dot_general":
        return ()
    return (axes, *[()] * (len(shape) - 1))


def _given(value: Any, calls: tuple[Any, ...], through: tuple[str, ...]) -> Layout | None:
    """The sharding of the program's argument that `value` comes from, `through` those operations.

    It follows the right operand of a matmul, and the left one of anything else.
    """
    if isinstance(value.owner, ir.Block):
        function: Any = value.owner.owner.operation
        number = ir.BlockArgument(value).arg_number
        if calls:
            return _given(calls[-1].operands[number], calls[:-1], through)
        if origin(value) != ARGUMENT or "arg_attrs" not in function.attributes:
            return None
        attributes = str(function.attributes["arg_attrs"][number])
        text = re.search(r"#sdy.sharding<.*?, \[(\{.*?\})\]", attributes)
        if text is None or "?" in text[1] or ":" in text[1]:  # Open, or on part of an axis.
            return None
        return tuple(tuple(re.findall('"(.*?)"', x)) for x in re.findall("{(.*?)}", text[1]))
    operation = value.owner.operation
    name = operation.name.partition(".")[2]
    if name == "call":
        returned = _returned(operation)[ir.OpResult(value).result_number]
        return _given(returned, (*calls, operation), through)
    if name not in through:
        return None
    return _given(operation.operands[int(name == "dot_general")], calls, through)


def _returned(call: Any) -> Any:
    module = call
    while module.parent is not None:
        module = module.parent
    function = ir.SymbolTable(module)[call.attributes["callee"].value]
    *_, last = function.regions[0].blocks[0].operations
    return last.operands
