"""Runs a computation over segments on entries that a mesh splits along axis 0."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding

from jaxloss._backends.base import max_auto_shards
from jaxloss._sharding.axes import Axes, Part
from jaxloss._sharding.layout import (
    axes_of,
    count_shards,
    explicit_spec,
    fold,
    mesh_of,
    on_mesh,
    place,
    spec_for,
    unfold,
)

_PART = "jaxloss_part"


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
    mesh, layout = mesh_of((entries, whole)), explicit_spec(entries[0])
    count, hidden = count_shards(mesh, layout[0]), max_auto_shards(mesh) > 1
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
