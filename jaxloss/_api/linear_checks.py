"""Checks the arguments of the fused head."""

import math
from typing import Any, get_args

import jax
import numpy as np

from jaxloss import _checks as checks
from jaxloss._api.dense_checks import prepare
from jaxloss._backends.choice import head_kernel_cannot
from jaxloss._checks import ArrayInput
from jaxloss._drivers.head.placement import choose_placement
from jaxloss._drivers.head.run import Arrays, HeadPlan
from jaxloss._math.numerics import compute_type
from jaxloss._math.options import Inputs, Options
from jaxloss._math.product import Matmuls
from jaxloss._sharding.axes import AxisName, bound_size, check_disjoint, without_reductions
from jaxloss._sharding.layout import AnyMesh, check_mesh, mesh_axes, mesh_of, shown_layout
from jaxloss.typing import Schedule

_LAYOUTS = {"vh": 0, "hv": 1}
_HALF_TYPES = ("bfloat16", "float16")


def prepare_head(
    pairs: dict[str, tuple[ArrayInput, ArrayInput]],
    labels: ArrayInput | None,
    *,
    layout: str | None = None,
    chunk_size: int | None = None,
    schedule: str | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    bias: ArrayInput | None = None,
    **options: Any,
) -> tuple[Arrays, Inputs, HeadPlan]:
    """`pairs` holds hidden states and weights, by the prefix of their names."""
    checks.one_of("layout", layout, (None, *_LAYOUTS))
    checks.one_of("schedule", schedule, (None, *get_args(Schedule)))
    if chunk_size is not None and (chunk_size := checks.static_int("chunk_size", chunk_size)) < 1:
        raise ValueError(f"chunk_size counts tokens and must be positive, got {chunk_size}")
    checked = [
        _check_pair(prefix, *pair, layout, precision, preferred_element_type)
        for prefix, pair in pairs.items()
    ]
    hiddens, weights, matmuls = zip(*checked, strict=True)
    hidden, weight, axis = hiddens[0], weights[0], matmuls[0].class_axis
    width = weight.shape[axis]
    if bias is not None and (bias := checks.float_array("bias", bias)).shape != (width,):
        raise ValueError(
            f"bias must have shape ({width},) for weight {weight.shape}, got {bias.shape}"
        )

    checks.check_size("tokens", math.prod(hidden.shape[:-1]))
    if len(pairs) == 1:
        labels = _check_labels(labels, hidden)
    names: Any = {"vocab_axis_name": vocab_axis_name, "batch_axis_name": batch_axis_name}
    named: Any = [None, None]
    if mesh is not None:
        check_mesh(mesh, (hiddens, weights), "leave out mesh= and keep the axis names")
        named = [None if v is None else mesh_axes(name, v, mesh) for name, v in names.items()]
        check_disjoint(named[0] or (), named[1] or ())
        names = {}
    inputs = prepare("logits", hidden, labels, axis=-1, head=(weight, width), **names, **options)

    cannot = head_kernel_cannot(inputs.options, matmuls, precision)
    arrays = jax.tree.map(without_reductions, Arrays(hiddens, weights, bias))
    placement = choose_placement(
        mesh_of((arrays, inputs)) if mesh is None else mesh,
        hidden,
        shown_layout(weight)[axis],
        *named,
        asked=mesh is not None,
    )
    return arrays, inputs, HeadPlan(matmuls, chunk_size, schedule, placement, cannot)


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
) -> tuple[Any, Any, Matmuls]:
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
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    precision = tuple(precision) if isinstance(precision, list) else precision
    return hidden, weight, Matmuls(_LAYOUTS[layout or fits[0]], dtype, result, precision)


def check_teacher(
    arrays: Arrays, options: Options, head: HeadPlan, num_classes: int | None
) -> None:
    student, teacher = arrays.hidden
    if student.shape[:-1] != teacher.shape[:-1]:
        raise ValueError(
            f"teacher_hidden {teacher.shape} and hidden {student.shape} must hold the same "
            "tokens: only their last dimensions may differ"
        )
    ours, theirs = (
        w.shape[matmul.class_axis] for w, matmul in zip(arrays.weight, head.matmuls, strict=True)
    )
    padded_apart = num_classes is not None and bound_size(options.vocab_axes) == 1
    if theirs != ours and not (padded_apart and theirs >= options.classes):
        raise ValueError(
            f"teacher_weight has {theirs} classes and weight has {ours}; if they differ only in "
            "padding, pass the real count as num_classes (outside a shard_map)"
        )
