"""Mesh axis names, and the collectives over them inside a `shard_map`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

AxisName: TypeAlias = str | Sequence[str] | None
BatchAxes: TypeAlias = AxisName | jax.sharding.PartitionSpec
Axes: TypeAlias = tuple[str, ...]
Tree = TypeVar("Tree")
Arrays: TypeAlias = Any  # A pytree of arrays, which may be empty.


@dataclasses.dataclass(frozen=True)
class Part:
    """How the entries that one call of the function sees are split from the others."""

    axes: Axes  # The named axes over which the entries are split.
    hidden: bool  # The compiler may split them further, which their type does not show.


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


def is_bound(name: str) -> bool:
    """Whether an enclosing `shard_map`, `pmap` or `vmap` binds the axis `name`."""
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def bound_axes(name: str, value: AxisName) -> Axes:
    """The axis names in `value`. Raises unless an enclosing `shard_map` binds them."""
    axes = axis_names(name, value)
    if not all(map(is_bound, axes)):
        if bound := jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                f"{name}={value!r} must be among the axes {bound} of the enclosing jax.shard_map"
            )
        raise ValueError(
            f"{name}={value!r} is not bound by an enclosing jax.shard_map; on global arrays "
            "leave it out, or pass mesh= to sharded_cross_entropy or the fused head"
        )
    return axes


def bound_size(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def shard_start(size: int, axes: Axes) -> Array:
    """The global index of this shard's first entry, where each shard holds `size`."""
    return jnp.asarray((lax.axis_index(axes) if axes else 0) * size, jnp.int32)


def check_split(name: str, axes: Axes, what: str, arrays: Any) -> None:
    """Raises if `check_vma` shows that the shards of one of `axes` hold copies of `arrays`."""
    held = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    for axis in axes:
        if bound_size((axis,)) > 1 and not _may_differ(held, axis):
            raise ValueError(
                f"{name} names {axis!r}, but every shard of it holds the same {what}, which would "
                f"count {bound_size((axis,))} times; split them in in_specs, or drop the name"
            )


def packed(collective: Callable[[Array, Axes], Array], tree: Tree, axes: Axes) -> Tree:
    """One collective for all leaves of `tree`, which have one shape and type."""
    leaves, structure = jax.tree.flatten(tree)
    if not axes or not leaves:
        return tree
    # Unstacking would transpose to a stack with zeros, which `vmap` refuses on an Explicit axis.
    results = collective(jnp.stack(leaves), axes)
    return jax.tree.unflatten(structure, [results[i] for i in range(len(leaves))])


def side_by_side(tree: Tree, axes: Axes) -> Tree:
    """Joins each leaf's shards along axis 1. Unlike `all_gather`'s, the result is invariant."""

    def placed(x: Array) -> Array:
        rows, width = x.shape
        zeros = jnp.zeros((rows, width * bound_size(axes)), x.dtype)
        return lax.dynamic_update_slice_in_dim(zeros, x, shard_start(width, axes), 1)

    return lax.psum(jax.tree.map(placed, tree), axes)


def vary_alike(tree: Tree, others: Any = None, *, but: Axes = ()) -> Tree:
    """Marks all leaves as varying over each manual axis that any leaf, or `others`, varies over.

    Axes in `but` are not taken from `others`. A custom derivative rule given such inputs needs no
    collective, because JAX transposes these casts into the `psum`.
    """
    axes = varying(tree) | (varying(others) - set(but))
    return jax.tree.map(lambda x: vary(x, axes), tree)


def without_reductions(x: Any) -> Any:
    """Removes `reduced` and `unreduced` axes from `x`'s type. Our rules handle only `varying`.

    An `unreduced` value is a partial sum, so it is summed here. A `reduced` value is replicated and
    expects its gradient as partial sums, which transposing the cast to `varying` gives.
    """
    if not isinstance(x, jax.core.Tracer):
        return x
    axes = jax.typeof(x).manual_axis_type
    if axes.unreduced:
        x = lax.psum(x, tuple(sorted(axes.unreduced)))
    if copies := tuple(sorted(axes.reduced)):
        x = lax.pcast(x, copies, to="varying")
        if x.ndim == 0:  # A `normalizer` that varied would make a global mean vary too.
            x = lax.psum(jnp.where(lax.axis_index(copies) == 0, x, 0), copies)
    return x


def _may_differ(x: Any, name: str) -> bool:
    # `axis_index` is typed as varying only if JAX tracks varying axes.
    return name in varying(x) or not varying(lax.axis_index(name))


def may_differ_over(x: Array) -> Axes:
    """The manual axes whose devices are not known to hold the same `x`."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.manual_axes if mesh.shape[name] > 1 and _may_differ(x, name))


def share_cotangent(x: Array, axes: Axes) -> Array:
    """Returns `x`, which is equal on all shards of `axes`, and averages its cotangent over them.

    If `check_vma` shows that `x` does not vary, the shards already share one cotangent. Otherwise
    (`pmap`, `vmap`, `check_vma=False`) each has its own, and the transposed `pmean` averages them.
    """
    apart = tuple(name for name in axes if _may_differ(x, name))
    return vary(lax.pmean(x, apart), varying(x)) if apart else x


def zeros_as(like: Any, shape: tuple[int, ...], *others: Array, filled: bool = True) -> Array:
    """Zeros of the dtype of the aval `like`, varying over its manual axes and those of `others`.

    Unless `filled`, the array may hold anything, which saves writing it.
    """
    axes = varying(others) | getattr(like.manual_axis_type, "varying", frozenset())
    if filled:
        return vary(jnp.zeros(shape, like.dtype), axes)
    mesh = jax.sharding.get_abstract_mesh()  # JAX 0.10 would leave the array without one.
    sharding = None if mesh.empty else jax.NamedSharding(mesh, jax.P())
    return vary(lax.empty(shape, like.dtype, out_sharding=sharding), axes)


def is_summed(x: Array, others: Any) -> bool:
    """Whether `sum_as` will sum the gradient of `x` over devices, if `x` meets `others`."""
    return not varying(others) <= varying(x)


def sum_as(gradient: Array, like: Array) -> Array:
    """Transposes `vary_alike` on `like`: sums `gradient` over the added axes, and then casts it."""
    shared = tuple(sorted(varying(gradient) - varying(like)))
    return (lax.psum(gradient, shared) if shared else gradient).astype(like.dtype)


def vary(x: Array, axes: frozenset[Any]) -> Array:
    """Marks `x` as varying over `axes` too."""
    missing = tuple(sorted(axes - varying(x)))
    return lax.pcast(x, missing, to="varying") if missing else x


def varying(tree: Any) -> frozenset[Any]:
    """The manual axes that any leaf varies over."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(t.manual_axis_type.varying for t in types))
