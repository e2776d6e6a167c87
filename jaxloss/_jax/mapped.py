"""What our loops and derivative rules need under a caller's `vmap`."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad, batching
from jax.sharding import AxisType

from jaxloss._jax.identity import identity_primitive
from jaxloss._sharding.axes import Axes, Tree
from jaxloss._sharding.layout import AnyMesh, axes_of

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


class Mapping(NamedTuple):
    """What the `vmap`s around a call do. Through a `jit`, only their Explicit axes show."""

    axes: Axes = ()  # The mesh axes that are known to split their examples.
    examples: int = 1  # How many of them each take their own gradient in an array that they share.


_probe = identity_primitive("probe")
_seen: contextvars.ContextVar["_Seen | None"] = contextvars.ContextVar("seen", default=None)


@dataclasses.dataclass
class _Seen:
    """What the transformations have reported so far, from the innermost outwards."""

    axes: Axes = ()
    examples: int = 1
    differentiated: bool = False  # In the shared array.


def mapping_of(x: Any, shared: Any, mesh: AnyMesh) -> Mapping:
    """Asks each transformation in turn, through its rule for a primitive whose result is unused."""
    seen = _Seen()
    if any(isinstance(each, jax.core.Tracer) for each in (x, shared)):
        token = _seen.set(seen)
        try:
            _probe.bind(*(each if isinstance(each, Array) else 0 for each in (x, shared)))
        finally:
            _seen.reset(token)
        if axes_of(mesh, AxisType.Explicit) and not mesh.manual_axes:
            seen.axes += _taken_explicit_axes(mesh)
    return Mapping(seen.axes, seen.examples)


def _taken_explicit_axes(mesh: AnyMesh) -> Axes:
    """JAX leaves those that split the examples of a `vmap` out of a `shard_map`."""
    manual: list[str] = []

    def record() -> None:
        manual.extend(jax.sharding.get_abstract_mesh().manual_axes)

    with contextlib.suppress(ValueError):  # From JAX 0.12, if no axis is left.
        jax.eval_shape(jax.shard_map(record, mesh=mesh, in_specs=(), out_specs=None))
    return tuple(name for name in mesh.axis_names if name not in manual)


def _record_vmap(axis: Any, operands: Any, dimensions: Any) -> Any:
    if (seen := _seen.get()) is not None:
        seen.axes += tuple(axis.spmd_name or ())
        unplaced = not (axis.spmd_name or axis.explicit_mesh_axis) and isinstance(axis.size, int)
        if unplaced and seen.differentiated and dimensions[0] is not None and dimensions[1] is None:
            seen.examples *= axis.size
    return _probe.bind(*operands), dimensions


def _record_derivative(primals: Any, tangents: Any) -> Any:
    if (seen := _seen.get()) is not None:
        seen.differentiated |= not isinstance(tangents[1], ad.Zero)
    return _probe.bind(*primals), list(tangents)


batching.fancy_primitive_batchers[_probe] = _record_vmap
ad.primitive_jvps[_probe] = _record_derivative


_taken = identity_primitive("taken")


def refusing_spmd_names(x: Array, axes: Axes) -> Array:
    """Returns `x`, and names the fix if a `vmap` that `mapping_of` missed asks for these axes."""
    return _taken.bind(x, axes=axes)[0]


def _refuse_spmd_names(axis: Any, operands: Any, dimensions: Any, *, axes: Axes) -> Any:
    if both := [name for name in axis.spmd_name or () if name in axes]:
        raise ValueError(
            f"jaxloss: a jit, scan or checkpoint hides the vmap with spmd_axis_name={both[0]!r} "
            "from the fused head, which took that axis for itself; pass batch_axis_name=(), and a "
            "vocab_axis_name without that axis"
        )
    return _taken.bind(*operands, axes=axes), dimensions


batching.fancy_primitive_batchers[_taken] = _refuse_spmd_names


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
