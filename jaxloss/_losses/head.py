"""Checks the arguments of the fused head, and runs a loss on each shard of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._core import checks
from jaxloss._core.checks import ArrayInput
from jaxloss._core.layout import (
    AnyMesh,
    check_mesh,
    count_shards,
    mesh_axes,
    mesh_of,
    on_mesh,
    place,
    shown_layout,
)
from jaxloss._core.mesh import AxisName, check_disjoint
from jaxloss._core.numerics import compute_type
from jaxloss._core.targets import Targets
from jaxloss._losses.request import Inputs, Plan, Scalars, prepare
from jaxloss._losses.stages import Columns, canonicalise, describe_columns
from jaxloss._schedules import schedules
from jaxloss._schedules.loops import Masks
from jaxloss._schedules.placement import Placement, choose_placement, on_shards
from jaxloss._schedules.tile import Extras, Operands, Tile, Work
from jaxloss._schedules.tiling import Products, choose_tiling

_LAYOUTS = {"vh": 0, "hv": 1}
_HALF_TYPES = ("bfloat16", "float16")


class Arrays(NamedTuple):
    """The student's hidden states and weight, and then any teacher's."""

    hidden: tuple[Any, ...]
    weight: tuple[Any, ...]
    bias: Any


@dataclasses.dataclass(frozen=True)
class HeadPlan:
    products: tuple[Products, ...]
    chunk_size: int | None
    lean: bool
    placement: Placement | None


class ByClass(NamedTuple):
    number: Array  # Each column's class.
    bias: Array | None
    class_weights: Array | None


def prepare_head(
    pairs: dict[str, tuple[ArrayInput, ArrayInput]],
    labels: ArrayInput | None,
    *,
    layout: str | None,
    chunk_size: int | None,
    schedule: str | None,
    precision: Any,
    preferred_element_type: Any,
    mesh: AnyMesh | None,
    vocab_axis_name: AxisName,
    batch_axis_name: AxisName,
    bias: ArrayInput | None = None,
    **options: Any,
) -> tuple[Arrays, Inputs, Plan, HeadPlan]:
    """`pairs` holds hidden states and weights, by the prefix of their names."""
    checks.one_of("layout", layout, (None, *_LAYOUTS))
    checks.one_of("schedule", schedule, (None, "fast", "lean"))
    if chunk_size is not None and (chunk_size := checks.static_int("chunk_size", chunk_size)) < 1:
        raise ValueError(f"chunk_size counts tokens and must be positive, got {chunk_size}")
    checked = [
        _check_pair(prefix, *pair, layout, precision, preferred_element_type)
        for prefix, pair in pairs.items()
    ]
    hiddens, weights, products = zip(*checked, strict=True)
    hidden, weight, axis = hiddens[0], weights[0], products[0].class_axis
    width = weight.shape[axis]
    if bias is not None and (bias := checks.float_array("bias", bias)).shape != (width,):
        raise ValueError(
            f"bias must have shape ({width},) for weight {weight.shape}, got {bias.shape}"
        )

    # A teacher takes the place of the labels.
    labels = (
        np.zeros(hidden.shape[:-1], np.int32) if len(pairs) > 1 else _check_labels(labels, hidden)
    )
    names: Any = {"vocab_axis_name": vocab_axis_name, "batch_axis_name": batch_axis_name}
    named: Any = [None, None]
    if mesh is not None:
        check_mesh(mesh, (hiddens, weights), "leave out mesh= and keep the axis names")
        named = [None if v is None else mesh_axes(name, v, mesh) for name, v in names.items()]
        check_disjoint(named[0] or (), named[1] or ())
        names = {}
    inputs, plan = prepare(
        "logits", hidden, labels, axis=-1, head=(weight, width), **names, **options
    )

    arrays = Arrays(hiddens, weights, bias)
    placement = choose_placement(
        mesh_of((arrays, inputs)) if mesh is None else mesh,
        hidden,
        shown_layout(weight)[axis],
        *named,
        asked=mesh is not None,
    )
    return arrays, inputs, plan, HeadPlan(products, chunk_size, schedule == "lean", placement)


def _check_labels(labels: ArrayInput, hidden: Any) -> Any:
    array, batch = checks.as_array("labels", labels), hidden.shape[:-1]
    if not checks.is_integer(array) and array.size:
        raise TypeError(
            f"labels must be integers, got {array.dtype}; cast class indices, take the argmax of "
            "one-hot labels, or use cross_entropy for soft ones"
        )
    if array.shape not in (batch, (*batch, 1)):
        raise ValueError(
            f"labels {array.shape} must have shape {batch}, one for each token of hidden "
            f"{hidden.shape}; labels never broadcast"
        )
    return array if array.size else np.zeros(batch, np.int32)


def _check_pair(
    prefix: str, hidden: Any, weight: Any, layout: str | None, precision: Any, logits_type: Any
) -> tuple[Any, Any, Products]:
    hidden = checks.float_array(f"{prefix}hidden", hidden)
    weight = checks.float_array(f"{prefix}weight", weight)
    features = hidden.shape[-1]
    fits = [
        n for n, at in _LAYOUTS.items() if weight.ndim == 2 and weight.shape[1 - at] == features
    ]
    if not fits or layout not in (None, *fits):
        hint = f'; it fits layout="{fits[0]}"' if fits else ""
        wanted = {
            None: "[V, H] or [H, V]",
            "vh": '[V, H] for layout="vh"',
            "hv": '[H, V] for layout="hv"',
        }
        raise ValueError(
            f"{prefix}weight {weight.shape} must be {wanted[layout]}, where {prefix}hidden "
            f"{hidden.shape} has H = {features}{hint}"
        )
    if weight.shape[_LAYOUTS[layout or fits[0]]] == 0:
        raise ValueError(f"{prefix}weight {weight.shape} has no classes")
    if layout is None and len(fits) == 2:
        raise ValueError(
            f'{prefix}weight {weight.shape} is square; pass layout="hv" for a Dense kernel or '
            'layout="vh" for an embedding table'
        )
    types = [jax.dtypes.canonicalize_dtype(x.dtype) for x in (hidden, weight)]
    dtype = types[0] if types[0].name in _HALF_TYPES else max(types, key=lambda t: t.itemsize)
    result = compute_type(dtype)
    if logits_type is not None:
        result = jax.dtypes.canonicalize_dtype(logits_type)
        if not checks.is_float(np.zeros(0, result)):
            raise TypeError(f"preferred_element_type must be a floating type, got {result}")
    precision = tuple(precision) if isinstance(precision, list) else precision
    return hidden, weight, Products(_LAYOUTS[layout or fits[0]], dtype, result, precision)


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of the head, with its tokens in one dimension."""

    operands: Operands
    real: Array | None
    plan: Plan
    head: HeadPlan

    @property
    def targets(self) -> Targets:
        return self.operands.extras.by_token

    @property
    def scalars(self) -> Scalars:
        return self.operands.extras.shared

    @property
    def sums_as_it_goes(self) -> bool:
        """Whether the forward pass can form the gradients."""
        return not self.head.lean and self.plan.reduction != "none" and not self._at_once

    @property
    def _at_once(self) -> bool:
        empty = any(x.size == 0 for x in self.operands.hidden)
        return empty or self.plan.implementation == "autodiff"

    def run(self, work: Work, *, whole_rows: bool) -> tuple[Any, Any]:
        """The outputs and notes of `work`; only their sum, if `sums_as_it_goes`."""
        masks, products = Masks(self.targets.kept, self.real), self.head.products
        if self._at_once:
            return schedules.at_once(work, products, self.operands, masks)
        tokens, features = self.operands.hidden[0].shape
        classes = self.operands.weight[0].shape[products[0].class_axis]
        tiling = choose_tiling(
            (tokens, features, classes), products, self.head.chunk_size, whole_rows
        )
        schedule = schedules.summing if self.sums_as_it_goes else schedules.recomputing
        return schedule(work, tiling, self.operands, masks)


def open_tile(tile: Tile) -> tuple[Array, Targets, Columns, Scalars]:
    """The arguments of `make_block` for the first logits of a tile."""
    targets, (number, bias, class_weights), scalars = tile.extras
    logits = tile.logits[0] if bias is None else tile.logits[0] + bias
    return logits, targets, Columns(number[0, 0], tile.real, class_weights), scalars


@functools.partial(jax.jit, static_argnames=("on_shard", "plan", "head"))
def run_head(
    on_shard: Callable[[Shard], tuple[Any, Any]],
    arrays: Arrays,
    inputs: Inputs,
    plan: Plan,
    head: HeadPlan,
) -> tuple[Any, Any]:
    """What `on_shard` returns: results for each token, which get the batch shape, and totals."""
    placement, axes = head.placement, tuple(how.class_axis for how in head.products)
    mesh = mesh_of((arrays, inputs)) if placement is None else placement.mesh
    width, dtype = arrays.weight[0].shape[axes[0]], compute_type(head.products[0].dtype)

    def local(operands: Operands, vocab_axes: tuple[str, ...], batch_axes: tuple[str, ...]) -> Any:
        by_class, real = operands.extras.by_class
        operands = operands._replace(extras=operands.extras._replace(by_class=by_class))
        here = dataclasses.replace(
            plan,
            axis=1,
            vocab_axes=plan.vocab_axes + vocab_axes,
            batch_axes=plan.batch_axes + batch_axes,
        )
        return on_shard(Shard(operands, real, here, head))

    with on_mesh(mesh):
        hidden = tuple(place(x, shown_layout(x), mesh) for x in arrays.hidden)
        # Only its shape, layout and type are used, and the products decide the last.
        leader = hidden[0].astype(dtype)
        _, targets, class_weights, scalars = canonicalise(inputs._replace(values=leader), plan)
        column = lax.broadcasted_iota(jnp.int32, (1, width), 1)
        first, real, class_weights = describe_columns(column, 1, class_weights, plan)
        if real is None and placement and width % count_shards(mesh, placement.classes):
            real = jnp.ones((1, width), bool)
        bias = None if arrays.bias is None else arrays.bias.astype(dtype)[None]
        by_class = ByClass(column + first, bias, class_weights), real
        teachers = lax.stop_gradient((hidden[1:], arrays.weight[1:]))
        weights = (_to_width(x, at, width) for x, at in zip(teachers[1], axes[1:], strict=True))
        extras = Extras(targets, by_class, scalars)
        operands = Operands((hidden[0], *teachers[0]), (arrays.weight[0], *weights), extras)
    return on_shards(local, placement, operands, axes)


def _to_width(weight: Array, axis: int, width: int) -> Array:
    """A teacher's weight, with as much padding as the student's."""
    if weight.shape[axis] == width:
        return weight
    widths = [(0, width - size if i == axis else 0, 0) for i, size in enumerate(weight.shape)]
    return lax.pad(place(weight, (), mesh_of(weight)), jnp.zeros((), weight.dtype), widths)
