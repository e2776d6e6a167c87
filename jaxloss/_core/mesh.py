"""Mesh axis names, packed collectives and what an array's type says about its sharding."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

AxisName: TypeAlias = str | Sequence[str] | None
Axes: TypeAlias = tuple[str, ...]
Tree = TypeVar("Tree")


def axis_names(name: str, value: AxisName) -> Axes:
    names = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"{name} must be a mesh axis name or a tuple of names, got {value!r}")
    if len(set(names)) != len(names):
        raise ValueError(f"{name} names an axis twice: {value!r}")
    return tuple(names)


def check_disjoint(vocab_axes: Axes, batch_axes: Axes) -> None:
    if shared := set(vocab_axes) & set(batch_axes):
        raise ValueError(
            f"vocab_axis_name and batch_axis_name both name {sorted(shared)}; "
            "a mesh axis splits either the classes or the batch"
        )


def bound_size(name: str, axes: Axes) -> int:
    """The number of shards over `axes`, which an enclosing `shard_map` must bind."""
    try:
        return lax.axis_size(axes) if axes else 1
    except NameError:
        raise ValueError(
            f"{name}={axes!r} is not bound by an enclosing jax.shard_map; check the name, "
            "or call sharded_cross_entropy(..., mesh=mesh) on global arrays"
        ) from None


def packed(collective: Callable[[Array, Axes], Array], tree: Tree, axes: Axes) -> Tree:
    """One collective for all leaves of `tree`, which have one shape and type."""
    leaves, structure = jax.tree.flatten(tree)
    if not axes or not leaves:
        return tree
    return jax.tree.unflatten(structure, list(collective(jnp.stack(leaves), axes)))


def vary_alike(tree: Tree) -> Tree:
    """Marks every leaf as varying over the manual axes that any of them varies over.

    A custom derivative rule given such inputs needs no collective: JAX transposes these casts.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves(tree)))

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - _varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def split_alike(tree: Tree) -> Tree:
    """Gives leaves of one rank a common layout over Explicit axes, wherever they are not size 1.

    A custom derivative rule must return gradients laid out as its inputs are.
    """
    split = list(filter(None, map(shown_sharding, jax.tree.leaves(tree))))
    if not split:
        return tree
    common = [
        next(filter(None, entries), None) for entries in zip(*(s.spec for s in split), strict=True)
    ]

    def place(x: Array) -> Array:
        spec = (None if size == 1 else entry for size, entry in zip(x.shape, common, strict=False))
        return jax.sharding.reshard(x, NamedSharding(split[0].mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, tree)


def shown_sharding(x: Array) -> NamedSharding | None:
    """The `out_sharding` for a result laid out as `x` is; None unless Explicit axes split it."""
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def _varying(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def may_be_split(x: Array, axis: int) -> bool:
    """Whether the compiler may hold `axis` of `x` on several devices."""
    sharding = jax.typeof(x).sharding
    mesh = sharding.mesh
    kinds = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
    hidden = any(size > 1 and kind == AxisType.Auto for size, kind in kinds)
    return hidden or sharding.spec[axis] is not None
