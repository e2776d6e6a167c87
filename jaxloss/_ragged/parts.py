"""Runs a computation over segments on entries that a mesh splits along axis 0."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding

from jaxloss._sharding.axes import Axes
from jaxloss._sharding.layout import (
    axes_of,
    count_shards,
    fold,
    hidden_shards,
    mesh_of,
    on_mesh,
    place,
    shown_layout,
    spec_for,
    unfold,
)

_PART = "jaxloss_part"


@dataclasses.dataclass(frozen=True)
class Part:
    """How the entries that one call of the function sees are split from the others."""

    axes: Axes  # The named axes over which the entries are split.
    hidden: bool  # The compiler may split them further, which their type does not show.


def over_parts(
    function: Callable[..., Any],
    axes: Axes,
    entries: tuple[Any, ...],
    whole: tuple[Array, ...] = (),
    *,
    tables: bool = False,
) -> Any:
    """Calls `function(part, *entries, *whole)` on each shard, with `entries` sharded as the first.

    The result has one row per entry or, with `tables`, per segment. JAX rejects most scatters and
    gathers on Explicit axes, so those become Auto inside. The shards are mapped with `vmap`,
    because a `shard_map` would break the caller's `checkify`.
    """
    mesh, layout = mesh_of((entries, whole)), shown_layout(entries[0])
    count, hidden = count_shards(mesh, layout[0]), hidden_shards(mesh) > 1
    if mesh.manual_axes and count > 1:
        # JAX cannot `psum` over a `vmap` axis a value that varies over a manual axis.
        count, hidden = 1, True

    def run(entries: Any, whole: Any) -> Any:
        if count == 1:
            return function(Part(axes, hidden), *entries, *whole)
        result = jax.vmap(
            lambda entries: function(Part((*axes, _PART), hidden), *entries, *whole),
            out_axes=None if tables else 0,
            axis_name=_PART,
        )(jax.tree.map(lambda x: fold(x, 0, count), entries))
        return result if tables else unfold(result, 0)

    with on_mesh(mesh):
        entries = jax.tree.map(lambda x: place(x, layout, mesh), entries)
        if not any(layout):
            return run(entries, whole)
        result = NamedSharding(mesh, spec_for(entries[0], ((), *layout[1:]) if tables else layout))
        explicit = axes_of(mesh, AxisType.Explicit)
        return jax.sharding.auto_axes(run, axes=explicit, out_sharding=result)(entries, whole)
