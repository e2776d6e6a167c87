"""Primitives that compile to nothing, and matter only to one of JAX's transformations."""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def identity_primitive(name: str) -> Primitive:
    """A primitive that returns its operands, under `vmap` too. The caller adds its other rules."""
    primitive = Primitive(f"jaxloss_{name}")
    primitive.multiple_results = True

    def same(*operands: Any, **params: Any) -> list[Any]:
        return list(operands)

    def mapped(axis: Any, operands: Any, dimensions: Any, **params: Any) -> tuple[list[Array], Any]:
        return primitive.bind(*operands, **params), dimensions

    primitive.def_impl(same)
    primitive.def_abstract_eval(same)
    batching.fancy_primitive_batchers[primitive] = mapped
    mlir.register_lowering(primitive, lambda context, *operands, **params: same(*operands))
    return primitive
