"""From a head's options and Flax's sharding annotations to the fused head's mesh arguments."""

from typing import Any, TypeAlias

import jax
from jax import Array
from jax.sharding import AxisType, PartitionSpec

AxisName: TypeAlias = str | tuple[str, ...] | None
BatchAxes: TypeAlias = AxisName | PartitionSpec


def names(axis_name: Any) -> tuple[str, ...]:
    if isinstance(axis_name, PartitionSpec):
        return sum(map(names, axis_name), ())
    if isinstance(axis_name, tuple | list):
        return tuple(axis_name)
    return () if axis_name is None else (axis_name,)


def bound_vocab_axes(options: dict[str, Any]) -> tuple[str, ...]:
    """The axes of the caller's `shard_map` that split the classes."""
    return names(options.get("vocab_axis_name")) if options.get("mesh") is None else ()


def placement(
    mesh: Any,
    vocab_axis_name: AxisName,
    batch_axis_name: BatchAxes,
    annotated: AxisName,
    arrays: tuple[Array, ...],
) -> dict[str, Any]:
    """`annotated` is what the weight's annotation says of its classes."""
    given = {"mesh": mesh, "vocab_axis_name": vocab_axis_name, "batch_axis_name": batch_axis_name}
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return given | {"mesh": None}
    if mesh is None:
        shown = (context, *(jax.typeof(x).sharding.mesh for x in arrays))
        mesh = next((each for each in shown if not each.empty), context)
    if vocab_axis_name is None:
        # A type shows Explicit axes, but only the annotation tells of Auto ones.
        kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
        axes = tuple(n for n in names(annotated) if n in kinds)
        if any(kinds[name] == AxisType.Auto for name in axes):
            given["vocab_axis_name"] = axes
    named = names(given["vocab_axis_name"]) + names(batch_axis_name)
    # Names that the mesh lacks may belong to a `vmap`.
    return given | {"mesh": mesh} if set(named) & set(mesh.axis_names) else given
