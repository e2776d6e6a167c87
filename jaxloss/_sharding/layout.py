"""The sharding of global arrays. An array's type shows its Explicit axes and hides Auto ones."""

import contextlib
import dataclasses
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxloss._sharding.axes import Axes, AxisName, axis_names

AnyMesh: TypeAlias = Mesh | AbstractMesh
Layout: TypeAlias = tuple[Axes, ...]
"""For each dimension of an array, the mesh axes that split it."""

Parts: TypeAlias = int | None
"""How many equal ranges to cut an axis into so that each lies in one shard; None if impossible.

A slice or a gather that crossed ranges would move data between devices.
"""


def check_mesh(mesh: Any, arrays: Any, inside_shard_map: str) -> None:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}")
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(f"inside a shard_map, {inside_shard_map}")
    others = [mesh_of(x) for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    for other in (jax.sharding.get_abstract_mesh(), *others):
        if not other.empty and (other.shape_tuple, other.axis_types) != (
            mesh.shape_tuple,
            mesh.axis_types,
        ):
            raise ValueError(
                f"mesh is {mesh}, but the arrays or jax.set_mesh have {other}; "
                "pass that mesh, or move the arrays with jax.device_put"
            )


def mesh_axes(name: str, value: AxisName, mesh: AnyMesh) -> Axes:
    axes = axis_names(name, value)
    if not set(axes) <= set(mesh.axis_names):
        raise ValueError(
            f"{name}={value!r} must be among the mesh's axes {mesh.axis_names}; "
            "pass one of those, a tuple of them, or () for none"
        )
    return axes


def axes_of(mesh: AnyMesh, kind: AxisType) -> Axes:
    return tuple(n for n, k in zip(mesh.axis_names, mesh.axis_types, strict=True) if k == kind)


def count_shards(mesh: AnyMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh of the first leaf that has one, or an empty mesh."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def on_mesh(mesh: AnyMesh) -> Any:
    """A context in which new arrays lie on `mesh`, as they would under `jax.set_mesh`.

    Without it, the zeros that JAX creates for a derivative have no mesh and clash with other
    arrays.
    """
    if mesh.empty or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def explicit_spec(x: Any) -> Layout:
    if not isinstance(x, jax.Array):
        return ((),) * x.ndim
    return tuple(axis_names("sharding", entry) for entry in jax.typeof(x).sharding.spec.partitions)


def explicit_sharding(x: Array) -> NamedSharding | None:
    """The `out_sharding` for a result laid out as `x` is; None without Explicit axes.

    It is needed even if no dimension of `x` is split, because an axis hidden by `vmap` may be.
    """
    return jax.typeof(x).sharding if axes_of(mesh_of(x), AxisType.Explicit) else None


def spec_for(x: Array, layout: Layout) -> PartitionSpec:
    """`layout` as a `PartitionSpec` for `x`. Dimensions of size 1 broadcast, so are not split."""
    pairs = zip(x.shape, layout, strict=False)
    return PartitionSpec(*(axes if axes and size != 1 else None for size, axes in pairs))


def place(x: Array, layout: Layout, mesh: AnyMesh) -> Array:
    """Puts `x` on `mesh`, with the Explicit part of `layout`."""
    explicit = axes_of(mesh, AxisType.Explicit)
    if not explicit:
        return constrain(x, {}, mesh) if mesh_of(x).empty else x
    layout = tuple(tuple(name for name in axes if name in explicit) for axes in layout)
    return jax.sharding.reshard(x, NamedSharding(mesh, spec_for(x, layout)))


def constrain(x: Array, dimensions: dict[int, Axes], mesh: AnyMesh) -> Array:
    """Fixes the Auto axes of some dimensions, and leaves the others to the compiler."""
    if not axes_of(mesh, AxisType.Auto):
        return x
    spec = (dimensions.get(i, PartitionSpec.UNCONSTRAINED) for i in range(x.ndim))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))


def whole(x: Array, mesh: AnyMesh) -> Array:
    """`x`, replicated on every device."""
    return constrain(place(x, (), mesh), dict.fromkeys(range(x.ndim), ()), mesh)


def follow(x: Array, leader: Array) -> Array:
    """`x`, sharded like the leading dimensions of `leader`.

    JAX refuses to combine arrays whose Explicit shardings disagree. Other arrays follow the logits,
    because resharding the logits would mean resharding their gradient too.
    """
    return place(x, explicit_spec(leader), mesh_of((leader, x)))


def pad_to(x: Array, axis: int, multiple: int) -> Array:
    """`x`, with zeros appended along `axis` up to a multiple of `multiple`."""
    missing = -x.shape[axis] % multiple
    return jnp.pad(x, [(0, missing if i == axis else 0) for i in range(x.ndim)]) if missing else x


def fold(x: Array, axis: int, parts: int) -> Array:
    """Reshapes `axis` to `(parts, size // parts)`. Only the first of the two is sharded."""
    size, layout = x.shape[axis], explicit_spec(x)
    shape = (*x.shape[:axis], parts, size // parts, *x.shape[axis + 1 :])
    return _reshape(x, shape, (*layout[: axis + 1], (), *layout[axis + 1 :]))


def unfold(x: Array, axis: int) -> Array:
    layout = explicit_spec(x)
    shape = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return _reshape(x, shape, layout[: axis + 1] + layout[axis + 2 :])


def _reshape(x: Array, shape: tuple[int, ...], layout: Layout) -> Array:
    spec = PartitionSpec(*(axes or None for axes in layout))
    return jnp.reshape(
        x, shape, out_sharding=NamedSharding(mesh_of(x), spec) if any(layout) else None
    )


@dataclasses.dataclass(frozen=True)
class Shards:
    """How to shard a block. Rows keep their sharding over the Auto axes that `layout` omits."""

    mesh: AnyMesh
    layout: Layout
