"""What our loops and derivative rules need under a caller's `vmap`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad, batching

from jaxloss._jax.identity import identity_primitive
from jaxloss._sharding.axes import Axes, Tree

AxisSizes: TypeAlias = tuple[tuple[str, int], ...]

_alike = identity_primitive("mapped_alike")


def mapped_alike(results: Tree, inputs: Any, axes: Axes = ()) -> Tree:
    """Returns `results`, batched on axis 0 if a `vmap` maps any argument or is named in `axes`.

    JAX batches a `custom_vjp` function and its forward rule separately, and assumes without
    checking that their results are batched in the same way. The two may depend on different inputs,
    so both pass their results through here.
    """
    leaves, structure = jax.tree.flatten(results)
    operands = _alike.bind(*leaves, *jax.tree.leaves(inputs), count=len(leaves), axes=axes)
    return jax.tree.unflatten(structure, operands[: len(leaves)])


def _map_all(axis: Any, operands: Any, dimensions: Any, *, count: int, axes: Axes) -> Any:
    if axis.name in axes or any(at is not None for at in dimensions):
        results = [
            batching.bdim_at_front(x, at, axis.size, axis.explicit_mesh_axis)
            for x, at in zip(operands[:count], dimensions[:count], strict=True)
        ]
        operands, dimensions = [*results, *operands[count:]], [*[0] * count, *dimensions[count:]]
    return _alike.bind(*operands, count=count, axes=axes), dimensions


batching.fancy_primitive_batchers[_alike] = _map_all
ad.primitive_jvps[_alike] = lambda primals, tangents, **_: (list(primals), list(tangents))


def vmap_axis_sizes(axes: Axes) -> AxisSizes:
    """The sizes of those `axes` that a `vmap` binds, and no `shard_map`."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple((name, lax.axis_size(name)) for name in axes if name not in manual)


def with_axes_bound(function: Callable[..., Tree], sizes: AxisSizes) -> Callable[..., Tree]:
    """Wraps a derivative rule that has collectives, to keep `vmap` axis names bound.

    Under `grad` of `vmap` the rule is batched too, but it may be traced after the `vmap` has
    returned and its axis name is unbound. So it is traced here, with the name, into one `jit` call.
    """

    def bound(*args: Any) -> Tree:
        jaxpr, types = jax.make_jaxpr(jax.jit(function), axis_env=sizes, return_shape=True)(*args)
        results = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    return bound if sizes else function


@custom_vmap
def largest_over_examples(count: Array) -> Array:
    """`count`, or under `vmap` its maximum over all examples, which is not mapped."""
    return count


@largest_over_examples.def_vmap
def _largest_rule(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return largest_over_examples(count.max(0, initial=0) if batched[0] else count), False
