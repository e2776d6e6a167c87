"""Checks the arguments of the fused head."""

import dataclasses
import math
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxloss import _checks as checks
from jaxloss._api.dense_checks import check_rows, check_softcap, prepare
from jaxloss._api.label_checks import known_rows, shift_hint
from jaxloss._backends.choice import head_kernel_cannot
from jaxloss._checks import ArrayInput, Scalar
from jaxloss._drivers.head.placement import Named, choose_placement
from jaxloss._drivers.head.run import Arrays, HeadPlan
from jaxloss._jax.mapped import mapping_of
from jaxloss._math.numerics import compute_type
from jaxloss._math.options import Inputs, Options
from jaxloss._math.product import Matmuls
from jaxloss._math.stats import Form, Want, is_steep
from jaxloss._sharding.axes import (
    AxisName,
    BatchAxes,
    axis_names,
    bound_size,
    is_bound,
    without_reductions,
)
from jaxloss._sharding.layout import AnyMesh, Layout, check_mesh, mesh_axes, mesh_of
from jaxloss.typing import Schedule

_LAYOUTS = {"vh": 0, "hv": 1}
_UNLABELLED = Want.TEACHER | Want.TOP_K | Want.ARGMAX  # As a caller `wants` them.
_HALF_TYPES = ("bfloat16", "float16")


def prepare_head(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput | None,
    *,
    teacher: tuple[ArrayInput, ArrayInput, ArrayInput | None] | None = None,
    layout: str | None = None,
    chunk_size: int | None = None,
    schedule: str | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
    reduce_dtype: Any = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: BatchAxes = None,
    bias: ArrayInput | None = None,
    adapter: Any = None,
    temperature: Scalar | None = None,
    wants: Want = Want(0),  # noqa: B008
    **options: Any,
) -> tuple[Arrays, Inputs, HeadPlan]:
    """`teacher` is its hidden states, weight and bias. `wants` adds to what the options imply."""
    checks.one_of("layout", layout, (None, *_LAYOUTS))
    checks.one_of("schedule", schedule, (None, *get_args(Schedule)))
    if chunk_size is not None and (chunk_size := checks.static_int("chunk_size", chunk_size)) < 1:
        raise ValueError(f"chunk_size counts tokens and must be positive, got {chunk_size}")
    heads = {"": (hidden, weight, bias)} | ({} if teacher is None else {"teacher_": teacher})
    checked = [_check_head(prefix, *arrays, layout) for prefix, arrays in heads.items()]
    hiddens, weights, biases, axes = zip(*checked, strict=True)
    hidden, weight, axis = hiddens[0], weights[0], axes[0]
    width = weight.shape[axis]
    adapter = None if adapter is None else _check_adapter(adapter, hidden.shape[-1], width)
    operands = (hidden, weight, *(adapter or ())), *zip(hiddens[1:], weights[1:], strict=True)
    matmuls = tuple(
        _matmuls(*pair, precision, preferred_element_type)
        for pair in zip(axes, operands, strict=True)
    )

    if labels is not None or not wants & _UNLABELLED:
        labels = _check_labels(labels, hidden)
    by_token = None
    if temperature is not None and checks.as_array("temperature", temperature).ndim:
        by_token, temperature = temperature, None
    names: Any = {"vocab_axis_name": vocab_axis_name, "batch_axis_name": batch_axis_name}
    mesh, named, names = _check_names(mesh, (hiddens, weights), hidden.ndim - 1, **names)
    options |= {"temperature": temperature, "wants": wants, "head": (weight, width)}
    inputs = prepare("logits", hidden, labels, axis=-1, **names, **options)
    if by_token is not None:
        by_token = _check_temperatures(by_token, inputs, hidden.shape[:-1])
        form = _with_cap(inputs.options.form, inputs.options.form.softcap, by_token)
        inputs = inputs._replace(options=inputs.options.replace(form=form))

    cannot = head_kernel_cannot(inputs.options, matmuls, precision)
    arrays = jax.tree.map(without_reductions, Arrays(hiddens, weights, biases, adapter, by_token))
    if mesh is None and (mesh := mesh_of((arrays, inputs))).empty:
        mesh = jax.sharding.get_abstract_mesh()
    placement, bound = None, inputs.options.vocab_axes + inputs.options.batch_axes
    # In a `shard_map` of ours, a sum over the named axis of a `vmap` would raise, or miss examples.
    if not mesh.empty and not (bound and not mesh.manual_axes):
        mapping = mapping_of(hidden, weight, mesh)
        placement = choose_placement(mesh, hidden, weight, axis, named, mapping)
    reduce_dtype = _float_type("reduce_dtype", reduce_dtype)
    return arrays, inputs, HeadPlan(matmuls, chunk_size, schedule, placement, cannot, reduce_dtype)


def _check_names(
    mesh: AnyMesh | None, arrays: Any, rank: int, vocab_axis_name: AxisName, batch_axis_name: Any
) -> tuple[AnyMesh | None, Named, dict[str, AxisName]]:
    """The mesh and what the names say of it, or the names if a `shard_map` or `vmap` binds them."""
    layout: Layout = ()
    if isinstance(batch_axis_name, PartitionSpec):
        layout = tuple(axis_names("batch_axis_name", axes) for axes in batch_axis_name)
        if any(layout[rank:]):
            raise ValueError(
                f"batch_axis_name={batch_axis_name} splits more than {rank} dimensions"
            )
        batch_axis_name = sum(layout, ())
    names = {"vocab_axis_name": vocab_axis_name, "batch_axis_name": batch_axis_name}
    if mesh is None:
        context = jax.sharding.get_abstract_mesh()
        mesh = mesh_of(arrays) if context.empty else context
        every = [name for key, value in names.items() for name in axis_names(key, value)]
        unnamed = vocab_axis_name is None and batch_axis_name is None
        if mesh.empty or mesh.manual_axes or unnamed or any(map(is_bound, every)):
            return None, Named(), names
    check_mesh(mesh, arrays, "leave out mesh= and keep the axis names")
    vocab, batch = (None if v is None else mesh_axes(name, v, mesh) for name, v in names.items())
    return mesh, Named(vocab, batch, layout), {}


def _float_type(name: str, given: Any) -> np.dtype | None:
    if given is None:
        return None
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(given))
    if not checks.is_float(np.zeros(0, dtype)):
        raise TypeError(f"{name} must be a floating type, got {dtype}")
    return dtype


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
            f"{hidden.shape}; labels never broadcast{shift_hint(array.shape, batch)}"
        )
    return array if array.size else np.zeros(batch, np.int32)


def check_by_token(name: str, value: ArrayInput, batch: tuple[int, ...]) -> Any:
    """An array that broadcasts to the tokens."""
    array = checks.as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    return without_reductions(check_rows(name, array, batch, len(batch)))


def _check_temperatures(temperature: ArrayInput, inputs: Inputs, batch: tuple[int, ...]) -> Any:
    array = check_by_token("temperature", temperature, batch)
    if array.dtype == bool:
        raise TypeError("temperature must be a real number, got bool")
    known, kept = checks.concrete(array), known_rows(inputs, batch)
    wanted, allowed = checks.SCALAR_RANGES["temperature"]
    if (
        known is not None
        and kept is not None
        and (bad := kept & ~allowed(known.astype(float))).any()
    ):
        position = checks.first_position(bad)
        found = np.broadcast_to(known, batch)[position]
        raise ValueError(f"temperature must be {wanted}, got {found} at {position}")
    return array


def _with_cap(form: Form, softcap: float | None, temperature: Any) -> Form:
    return dataclasses.replace(form, softcap=softcap, steep=is_steep(softcap, temperature))


def _check_adapter(adapter: Any, features: int, width: int) -> tuple[Any, Any] | None:
    wanted = f"a pair (a, b), with a of shape ({features}, r) and b of shape (r, {width})"
    if not isinstance(adapter, tuple | list) or len(adapter) != 2:
        raise TypeError(f"adapter must be {wanted}, got {type(adapter).__name__}")
    a, b = (checks.float_array(f"adapter[{i}]", x) for i, x in enumerate(adapter))
    if a.shape != (features, rank := a.shape[-1]) or b.shape != (rank, width):
        raise ValueError(
            f"adapter must be {wanted}, whatever the weight's layout; got {a.shape} and {b.shape}"
        )
    return (a, b) if rank else None


def check_hidden(name: str, value: ArrayInput) -> Any:
    """Call it before any work on an array that has a value for each token."""
    hidden = checks.float_array(name, value)
    checks.check_size("tokens", math.prod(hidden.shape[:-1]))
    return hidden


def _check_head(
    prefix: str, hidden: Any, weight: Any, bias: Any, layout: str | None
) -> tuple[Any, Any, Any, int]:
    """The three arrays, and the weight's class axis."""
    hidden = check_hidden(f"{prefix}hidden", hidden)
    weight = checks.float_array(f"{prefix}weight", weight)
    features = hidden.shape[-1]
    fits = [
        n for n, at in _LAYOUTS.items() if weight.ndim == 2 and weight.shape[1 - at] == features
    ]
    if not fits or layout not in (None, *fits):
        hint = f'; it fits layout="{fits[0]}"' if fits else ""
        if weight.ndim > 2:
            hint = "; for several heads, such as codebooks, use jax.vmap over the weight and labels"
        wanted = {
            None: "[V, H] or [H, V]",
            "vh": '[V, H] for layout="vh"',
            "hv": '[H, V] for layout="hv"',
        }
        raise ValueError(
            f"{prefix}weight {weight.shape} must be {wanted[layout]}, where {prefix}hidden "
            f"{hidden.shape} has H = {features}{hint}"
        )
    if (width := weight.shape[_LAYOUTS[layout or fits[0]]]) == 0:
        raise ValueError(f"{prefix}weight {weight.shape} has no classes")
    if layout is None and len(fits) == 2:
        raise ValueError(
            f'{prefix}weight {weight.shape} is square; pass layout="hv" for a Dense kernel or '
            'layout="vh" for an embedding table'
        )
    if bias is not None and (bias := checks.float_array(f"{prefix}bias", bias)).shape != (width,):
        raise ValueError(
            f"{prefix}bias must have shape ({width},) for {prefix}weight {weight.shape}, "
            f"got {bias.shape}"
        )
    return hidden, weight, bias, _LAYOUTS[layout or fits[0]]


def _matmuls(axis: int, operands: tuple[Any, ...], precision: Any, logits_type: Any) -> Matmuls:
    """`operands` are the hidden states, the weight, and the two factors of any adapter."""
    types = [jax.dtypes.canonicalize_dtype(x.dtype) for x in operands]
    if not _is_above_default(precision):
        types = types[:1] if types[0].name in _HALF_TYPES else types[:2]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*types)
    result = _float_type("preferred_element_type", logits_type)
    result = compute_type(dtype) if result is None else result
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    precision = tuple(precision) if isinstance(precision, list) else precision
    return Matmuls(axis, dtype, result, precision)


def _is_above_default(precision: Any) -> bool:
    """Whether the caller asked for accuracy, which rounding an operand to 16 bits would undo."""
    try:
        each = precision if isinstance(precision, tuple | list) else [precision]
        return any(lax.Precision(x) != lax.Precision.DEFAULT for x in each)
    except ValueError:  # A dot algorithm, which rounds the operands as it needs to.
        return precision not in ("DEFAULT", lax.DotAlgorithmPreset.DEFAULT)


def check_teacher(
    arrays: Arrays, options: Options, head: HeadPlan, num_classes: int | None, softcap: Any
) -> Form:
    """Returns the form of the teacher's logits, whose `softcap` is the student's if it is None."""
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
    if softcap is None:
        return options.form
    temperature = options.temperature if arrays.temperature is None else arrays.temperature
    return _with_cap(options.form, check_softcap("teacher_softcap", softcap), temperature)
