"""Attaches the derivative of a reference implementation to values computed some other way.

A `custom_jvp` could do this, but up to JAX 0.11 the gradient of a `scan` drops such rules from its
body. The values would then look constant, and second derivatives would silently be wrong.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxloss._sharding.axes import Tree

_Flat = Callable[..., list[Array]]

_borrow = Primitive("jaxloss_borrow")  # Its operands are `count` values, and then the arguments.
_borrow.multiple_results = True


def borrow_derivative(values: Tree, definition: Callable[..., Tree], *arguments: Any) -> Tree:
    """Returns `values`, which must equal `definition(*arguments)`, with the derivative of that.

    `definition` runs only when the result is differentiated.
    """
    leaves, structure = jax.tree.flatten(values)
    operands, given = jax.tree.flatten(arguments)

    def flat(*operands: Array) -> list[Array]:
        return jax.tree.leaves(definition(*jax.tree.unflatten(given, operands)))

    found = _borrow.bind(*leaves, *operands, count=len(leaves), definition=flat)
    return jax.tree.unflatten(structure, found)


def _values(*operands: Any, count: int, definition: _Flat) -> list[Any]:
    return list(operands[:count])


def _tangents(primals: Any, tangents: Any, *, count: int, definition: _Flat) -> Any:
    moving = [i for i in range(count, len(primals)) if not isinstance(tangents[i], ad.Zero)]

    def of_moving(*some: Array) -> list[Array]:
        operands = dict(enumerate(primals)) | dict(zip(moving, some, strict=True))
        return definition(*list(operands.values())[count:])

    _, found = jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])
    return _borrow.bind(*primals, count=count, definition=definition), found


def _map(axis: Any, operands: Any, dimensions: Any, *, count: int, definition: _Flat) -> Any:
    if all(at is None for at in dimensions):
        return _borrow.bind(*operands, count=count, definition=definition), [None] * count
    values = [
        batching.bdim_at_front(x, at, axis.size, axis.explicit_mesh_axis)
        for x, at in zip(operands[:count], dimensions[:count], strict=True)
    ]
    in_axes = tuple(dimensions[count:])
    mapped = jax.vmap(definition, in_axes, axis_name=axis.name, axis_size=axis.size)
    return _borrow.bind(*values, *operands[count:], count=count, definition=mapped), [0] * count


_borrow.def_impl(_values)
_borrow.def_abstract_eval(_values)
ad.primitive_jvps[_borrow] = _tangents
batching.fancy_primitive_batchers[_borrow] = _map
mlir.register_lowering(_borrow, lambda _, *operands, **params: _values(*operands, **params))
