"""Checks the arguments of the fused head."""

import dataclasses
import math
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxloss import _checks as checks
from jaxloss._api import label_checks, option_checks
from jaxloss._api.label_checks import Masks
from jaxloss._backends.choice import check_named
from jaxloss._checks import ArrayInput
from jaxloss._head.call import Settings
from jaxloss._head.placement import Named, choose_placement
from jaxloss._jax.mapped import mapping_of
from jaxloss._math.head import Head, Matmuls
from jaxloss._math.numerics import compute_type
from jaxloss._math.options import Inputs
from jaxloss._math.stats import Form, may_magnify_ties
from jaxloss._sharding.axes import (
    AxisName,
    BatchAxes,
    axis_names,
    bound_size,
    is_bound,
    without_reductions,
)
from jaxloss._sharding.layout import AnyMesh, Layout, check_mesh, mesh_axes, mesh_of
from jaxloss.typing import Implementation, Schedule, WeightLayout

_LAYOUTS = {"vh": 0, "hv": 1}
_HALF_TYPES = ("bfloat16", "float16")


class Running(NamedTuple):
    """The keywords that say how the head is to run, as the caller gave them."""

    chunk_size: int | None
    memory_budget: int | None
    schedule: Schedule | None
    reduce_dtype: DTypeLike | None
    mesh: AnyMesh | None
    vocab_axis_name: AxisName
    batch_axis_name: BatchAxes
    implementation: Implementation | None


def check_head(
    hidden: ArrayInput,
    weight: ArrayInput,
    bias: ArrayInput | None,
    adapter: tuple[ArrayInput, ArrayInput] | None,
    layout: WeightLayout | None,
    precision: PrecisionLike,
    preferred_element_type: DTypeLike | None,
    prefix: str = "",
) -> Head:
    """`prefix` is that of the arguments' names."""
    checks.one_of("layout", layout, (None, *_LAYOUTS))
    hidden = checks.float_array(f"{prefix}hidden", hidden)
    checks.check_size("tokens", math.prod(hidden.shape[:-1]))
    weight = checks.float_array(f"{prefix}weight", weight)
    axis = _class_axis(prefix, hidden, weight, layout)
    width = weight.shape[axis]
    if bias is not None and (bias := checks.float_array(f"{prefix}bias", bias)).shape != (width,):
        raise ValueError(
            f"{prefix}bias must have shape ({width},) for {prefix}weight {weight.shape}, "
            f"got {bias.shape}"
        )
    pair = None if adapter is None else _check_adapter(adapter, hidden.shape[-1], width)
    matmuls = _matmuls(axis, (hidden, weight, *(pair or ())), precision, preferred_element_type)
    return jax.tree.map(without_reductions, Head(hidden, weight, bias, pair, matmuls))


def prepare_head(
    head: Head,
    running: Running,
    *,
    labels: Any = None,
    slots: tuple[Any, ...] = (),
    extras: tuple[Any, ...] = (),
    exchanges_logits: bool = False,
    teacher: Head | None = None,
    temperature: ArrayInput | None = None,
    **keywords: Any,
) -> tuple[Inputs, Settings]:
    """The other arguments of `run_head`. Any `labels` come from `check_labels`.

    The `keywords` are those of `check_arguments`. A loss that `exchanges_logits` would send
    more for split classes than they could save.
    """
    chunk_size, hidden, heads = running.chunk_size, head.hidden, (head, teacher)
    checks.one_of("schedule", running.schedule, (None, *get_args(Schedule)))
    if chunk_size is not None and (chunk_size := checks.static_int("chunk_size", chunk_size)) < 1:
        raise ValueError(f"chunk_size counts tokens and must be positive, got {chunk_size}")
    budget = _check_budget(running.memory_budget)
    operands = [(x.hidden, x.weight) for x in heads if x]
    mesh, named, bound_names = _check_names(running, operands, hidden.ndim - 1)
    by_token = temperature is not None and checks.as_array("temperature", temperature).ndim
    keywords |= bound_names | {"implementation": running.implementation}
    keywords |= {} if by_token else {"temperature": temperature}
    inputs = option_checks.check_arguments(
        "logits", hidden, hidden.ndim - 1, head.classes, **keywords
    )
    inputs, masks = inputs._replace(slots=slots, extras=extras), masks_of(head, inputs)
    if labels is not None:
        inputs = option_checks.with_indices(inputs, labels, masks, label_checks.LOGITS_AS_HIDDEN)
    inputs = option_checks.completed(inputs, masks, head.weight)
    if by_token:
        each, form = _check_temperatures(temperature, inputs, masks), inputs.options.form
        options = inputs.options.replace(form=_with_cap(form, form.softcap, each))
        inputs = inputs._replace(temperature=each, options=options)
    check_named(inputs.options, tuple(x.matmuls for x in heads if x))

    if mesh is None and (mesh := mesh_of((heads, inputs))).empty:
        mesh = jax.sharding.get_abstract_mesh()
    placement, bound = None, inputs.options.vocab_axes + inputs.options.batch_axes
    # In a `shard_map` of ours, a sum over the named axis of a `vmap` would raise, or miss examples.
    if not mesh.empty and not (bound and not mesh.manual_axes):
        named = named._replace(guesses_classes=not exchanges_logits)
        mapping = mapping_of(hidden, head.weight, mesh)
        placement = choose_placement(
            mesh, hidden, head.weight, head.matmuls.class_axis, named, mapping
        )
    reduce_dtype = _float_type("reduce_dtype", running.reduce_dtype)
    return inputs, Settings(chunk_size, budget, running.schedule, placement, reduce_dtype)


def _check_budget(budget: Any) -> int | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not isinstance(budget, int | np.integer) or budget < 1:
        raise ValueError(
            "memory_budget counts bytes and must be a positive Python integer, such as 4 * 2**30 "
            f"for 4 GiB; got {budget!r}"
        )
    return int(budget)


def masks_of(head: Head, inputs: Inputs) -> Masks:
    return option_checks.masks_of(inputs, (*head.hidden.shape[:-1], head.classes))


def _check_names(
    running: Running, arrays: Any, rank: int
) -> tuple[AnyMesh | None, Named, dict[str, AxisName]]:
    """The mesh and what the names say of it, or the names if a `shard_map` or `vmap` binds them."""
    mesh, vocab_axis_name = running.mesh, running.vocab_axis_name
    layout: Layout = ()
    batch_axis_name: Any = running.batch_axis_name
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


def check_labels(labels: ArrayInput, hidden: Any) -> Any:
    array, batch = checks.as_array("labels", labels), hidden.shape[:-1]
    if not checks.is_integer(array) and array.size:
        raise TypeError(
            f"labels must be integers, got {array.dtype}; cast class indices, take the argmax of "
            "one-hot labels, or use cross_entropy for soft ones"
        )
    if array.shape not in (batch, (*batch, 1)):
        raise ValueError(
            f"labels {array.shape} must have shape {batch}, one for each token of hidden "
            f"{hidden.shape}; labels never broadcast{label_checks.shift_hint(array.shape, batch)}"
        )
    return array if array.size else np.zeros(batch, np.int32)


def check_by_token(name: str, value: ArrayInput, batch: tuple[int, ...]) -> Any:
    """An array that broadcasts to the tokens."""
    array = checks.not_complex(name, checks.as_array(name, value))
    return without_reductions(option_checks.check_rows(name, array, batch, len(batch)))


def _check_temperatures(temperature: ArrayInput, inputs: Inputs, masks: Masks) -> Any:
    array = check_by_token("temperature", temperature, batch := masks.batch)
    if array.dtype == bool:
        raise TypeError("temperature must be a real number, got bool")
    known, kept = checks.concrete(array), label_checks.known_rows(inputs, masks)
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
    return dataclasses.replace(
        form, softcap=softcap, needs_tanh_tie_fix=may_magnify_ties(softcap, temperature)
    )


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


def _class_axis(prefix: str, hidden: Any, weight: Any, layout: WeightLayout | None) -> int:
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
    if weight.shape[_LAYOUTS[layout or fits[0]]] == 0:
        raise ValueError(f"{prefix}weight {weight.shape} has no classes")
    if layout is None and len(fits) == 2:
        raise ValueError(
            f'{prefix}weight {weight.shape} is square; pass layout="hv" for a Dense kernel or '
            'layout="vh" for an embedding table'
        )
    return _LAYOUTS[layout or fits[0]]


def _matmuls(axis: int, operands: tuple[Any, ...], precision: Any, logits_type: Any) -> Matmuls:
    """`operands` are the hidden states, the weight, and the two factors of any adapter."""
    types = [jax.dtypes.canonicalize_dtype(x.dtype) for x in operands]
    if not _is_above_default(precision):
        types = types[:1] if types[0].name in _HALF_TYPES else types[:2]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*types)
    result = _float_type("preferred_element_type", logits_type)
    result = compute_type(dtype) if result is None else result
    if ambient := precision is None:
        precision = jax.default_matmul_precision.value or "default"
    precision = tuple(precision) if isinstance(precision, list) else precision
    return Matmuls(
        axis,
        dtype,
        result,
        np.promote_types(compute_type(dtype), compute_type(result)),
        precision,
        ambient,
    )


def _is_above_default(precision: Any) -> bool:
    """Whether the caller asked for accuracy, which rounding an operand to 16 bits would undo."""
    try:
        each = precision if isinstance(precision, tuple | list) else [precision]
        return any(lax.Precision(x) != lax.Precision.DEFAULT for x in each)
    except ValueError:  # A dot algorithm, which rounds the operands as it needs to.
        return precision not in ("DEFAULT", lax.DotAlgorithmPreset.DEFAULT)


def check_teacher(
    head: Head, teacher: Head, inputs: Inputs, num_classes: int | None, softcap: float | None
) -> Form:
    """Returns the form of the teacher's logits, whose `softcap` is the student's if it is None."""
    if head.hidden.shape[:-1] != teacher.hidden.shape[:-1]:
        raise ValueError(
            f"teacher_hidden {teacher.hidden.shape} and hidden {head.hidden.shape} must hold the "
            "same tokens: only their last dimensions may differ"
        )
    options = inputs.options
    padded_apart = num_classes is not None and bound_size(options.vocab_axes) == 1
    if teacher.classes != head.classes and not (
        padded_apart and teacher.classes >= options.classes
    ):
        raise ValueError(
            f"teacher_weight has {teacher.classes} classes and weight has {head.classes}; if they "
            "differ only in padding, pass the real count as num_classes (outside a shard_map)"
        )
    if softcap is None:
        return options.form
    temperature = options.temperature if inputs.temperature is None else inputs.temperature
    return _with_cap(
        options.form, option_checks.check_softcap("teacher_softcap", softcap), temperature
    )
