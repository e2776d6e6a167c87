"""Softmax and cross entropy on ragged data, normalised along axis 0."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._core import checks, segments
from jaxloss._core import segment_softmax as core
from jaxloss._core.checks import ArrayInput, errors_of
from jaxloss._core.faults import reported
from jaxloss._core.layout import mesh_of, on_mesh, whole
from jaxloss._core.mesh import (
    Axes,
    AxisName,
    bound_axes,
    bound_size,
    check_split,
    vary_alike,
    without_reductions,
)
from jaxloss._core.numerics import compute_type, poison, times
from jaxloss._core.parts import Part, over_parts
from jaxloss._core.reduction import REDUCTIONS, Rows, reduce_rows
from jaxloss._core.segments import Segments, leading
from jaxloss._core.targets import read_mask
from jaxloss._kernels import stretches
from jaxloss._kernels.choice import MOSAIC_GPU, on_cuda


def sequence_softmax(
    x: ArrayInput,
    offsets: ArrayInput | None = None,
    *,
    lengths: ArrayInput | None = None,
    batch_axis_name: AxisName = None,
    implementation: str | None = None,
) -> Array:
    """The softmax within each of several sequences that lie end to end along axis 0.

        result[start:end] = softmax(x[start:end], axis=0)    for each sequence

    Args:
        x: `[T]`, `[T, 1]` or `[T, heads, ...]`. Trailing positions are normalised separately.
        offsets: `B + 1` ascending integers; sequence `i` is `x[offsets[i]:offsets[i + 1]]`.
        lengths: `B` integers, in place of `offsets`. Either may be traced.
        batch_axis_name: Inside a `shard_map`, the mesh axes that split axis 0, so that a
            sequence may cross shards. Every shard then takes the same global offsets or lengths.
        implementation: `"xla"` is portable. `"mosaic_gpu"` is a kernel for Hopper GPUs, and
            raises where it cannot run. None picks the faster.

    Returns:
        Probabilities with the shape and type of `x`. Positions outside all sequences, and
        sequences that are all -inf, get probability 0 and gradient 0.

    Raises:
        ValueError: If concrete offsets decrease or leave `[0, T]`. Traced ones make the whole
            result and its gradient NaN.

    Examples:
        >>> import jaxloss
        >>> print(jaxloss.sequence_softmax([3.0, 3.0, 7.0, 9.0], lengths=[2, 0, 1]))
        [0.5 0.5 1.  0. ]
    """
    with errors_of("sequence_softmax"):
        checks.one_of("implementation", implementation, (None, "xla", MOSAIC_GPU))
        x, axes = _entries("x", x, batch_axis_name)
        if (offsets is None) == (lengths is None):
            raise ValueError("pass exactly one of offsets and lengths")
        name = "lengths" if offsets is None else "offsets"
        table = checks.index_array(name, lengths if offsets is None else offsets)
        if table.ndim != 1 or (name == "offsets" and table.shape[0] == 0):
            wanted = "B + 1" if name == "offsets" else "B"
            raise ValueError(f"{name} must have shape [{wanted}], got {table.shape}")
        checks.check_size("sequences", table.shape[0] - (name == "offsets"))
        if (known := checks.concrete(table)) is not None:
            _check_spans(name, known, checks.at_most(x.shape[0] * bound_size(axes)))
    return _sequence_softmax(x, table, axes, offsets is None, implementation)


def segment_softmax(
    x: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int | None = None,
    *,
    mask: ArrayInput | None = None,
    indices_are_sorted: bool = False,
    batch_axis_name: AxisName = None,
) -> Array:
    """The softmax over the entries along axis 0 that share a segment id.

        result[i] = exp(x[i]) / sum(exp(x[segment_ids == segment_ids[i]]), axis=0)

    Args:
        x: `[T]`, `[T, 1]` or `[T, heads, ...]`. Trailing positions are normalised separately.
        segment_ids: `[T]` integers in any order. Ids outside `[0, num_segments)` are padding.
        num_segments: A static count. Segments may be empty. None takes the largest id plus 1,
            which needs concrete ids.
        mask: False or 0 for entries to leave out: `[T]`, or more leading dimensions of `x`.
        indices_are_sorted: Promises ascending ids, which saves some work. A broken promise
            costs speed and rounding accuracy on long segments, and nothing else.
        batch_axis_name: Inside a `shard_map`, the mesh axes that split axis 0, so that a
            segment may cross shards. Ids and `num_segments` are then global.

    Returns:
        Probabilities with the shape and type of `x`. Padding, masked entries and segments
        that are all -inf get probability 0 and gradient 0, whatever they hold.

    Examples:
        >>> import jaxloss
        >>> print(jaxloss.segment_softmax([1.0, 200.0, 1.0, 5.0], [0, 2, 0, -1], 3))
        [0.5 1.  0.5 0. ]
    """
    with errors_of("segment_softmax"):
        x, axes = _entries("x", x, batch_axis_name)
        ids, count, mask = _prepare("x", x, segment_ids, num_segments, mask)
    return _normalise(x, ids, mask, count, axes, bool(indices_are_sorted), log=False)


def segment_log_softmax(
    x: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int | None = None,
    *,
    mask: ArrayInput | None = None,
    indices_are_sorted: bool = False,
    batch_axis_name: AxisName = None,
) -> Array:
    """The logarithm of `segment_softmax`, accurate near 0 and far below it.

        result[i] = x[i] - logsumexp(x[segment_ids == segment_ids[i]], axis=0)

    The arguments are those of `segment_softmax`.

    Returns:
        Log-probabilities with the shape and type of `x`. What has probability 0 there gets -inf
        here, and gradient 0.

    Examples:
        >>> import jaxloss
        >>> print(jaxloss.segment_log_softmax([0.0, 200.0, 5.0], [0, 0, -1], 1))
        [-200.    0.  -inf]
    """
    with errors_of("segment_log_softmax"):
        x, axes = _entries("x", x, batch_axis_name)
        ids, count, mask = _prepare("x", x, segment_ids, num_segments, mask)
    return _normalise(x, ids, mask, count, axes, bool(indices_are_sorted), log=True)


def segment_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int | None = None,
    *,
    mask: ArrayInput | None = None,
    reduction: str = "mean",
    batch_axis_name: AxisName = None,
) -> Array:
    """One loss for each segment: `-sum(labels * segment_log_softmax(logits))` over its entries.

    Args:
        logits: `[T]` or `[T, heads, ...]`.
        labels: A non-negative weight for each entry, shaped like `logits`; not class indices.
        segment_ids: As for `segment_softmax`.
        num_segments: As for `segment_softmax`.
        mask: As for `segment_softmax`. The labels of masked entries and of padding are dropped.
        reduction: `"none"` gives `[num_segments, heads, ...]`. `"mean"` divides the `"sum"` by
            the number of those losses that have any label mass.
        batch_axis_name: As for `segment_softmax`. Every shard gets the whole result.

    Returns:
        The loss in float32, or in float64 for float64 logits.

    Raises:
        ValueError: For a concrete negative label. A traced one makes its segment's loss and
            gradient NaN.

    Examples:
        >>> import jaxloss
        >>> loss = jaxloss.segment_cross_entropy([0.0, 0.0, 4.0], [1, 0, 0], [0, 0, 1], 2)
        >>> print(f"{loss:.4f}")
        0.6931
    """
    with errors_of("segment_cross_entropy"):
        checks.one_of("reduction", reduction, REDUCTIONS)
        logits, axes = _entries("logits", logits, batch_axis_name)
        ids, count, mask = _prepare("logits", logits, segment_ids, num_segments, mask)
        labels = without_reductions(checks.real_array("labels", labels))
        if labels.shape != logits.shape:
            raise ValueError(
                f"labels {labels.shape} must have the shape of logits {logits.shape}: "
                "a weight for each entry, such as 1 at the right one and 0 elsewhere"
            )
        _check_label_signs(labels, ids, mask, count)
    return _cross_entropy(logits, labels, ids, mask, count, axes, reduction)


def _entries(name: str, value: ArrayInput, batch_axis_name: AxisName) -> tuple[Any, Axes]:
    x, axes = checks.float_array(name, value), bound_axes("batch_axis_name", batch_axis_name)
    check_split("batch_axis_name", axes, "entries", x)
    checks.check_size(f"entries along axis 0 of {name}", x.shape[0] * bound_size(axes))
    return without_reductions(x), axes


def _prepare(
    name: str, x: Any, segment_ids: ArrayInput, num_segments: int | None, mask: ArrayInput | None
) -> tuple[Any, int, Any]:
    ids = checks.index_array("segment_ids", segment_ids)
    count: Any = _count_segments(ids) if num_segments is None else num_segments
    if not jax.export.is_symbolic_dim(count):
        count = checks.static_int("num_segments", count)
    if count < 0:
        raise ValueError(f"num_segments must not be negative, got {count}")
    checks.check_size("segments", count)
    if ids.shape != x.shape[:1]:
        raise ValueError(
            f"segment_ids {ids.shape} must have shape {x.shape[:1]}, "
            f"one id for each entry along axis 0 of {name} {x.shape}"
        )
    if isinstance(ids, np.ndarray):
        ids = checks.saturate(ids, checks.at_most(count))
    if mask is not None:
        mask = checks.mask_array(mask)
        if not checks.broadcasts_to(mask.shape, x.shape[: mask.ndim]):
            raise ValueError(
                f"mask {mask.shape} must match the leading dimensions of {name} {x.shape}"
            )
    return ids, count, mask


def _count_segments(ids: Any) -> int:
    if (known := checks.concrete(ids)) is None:
        raise ValueError(
            "num_segments is needed when segment_ids are traced or lie on several hosts; "
            "pass the number of segments as a static integer"
        )
    return max(int(known.max()) + 1, 0) if known.size else 0


def _offsets(table: Any, size: int, are_lengths: bool) -> tuple[Any, Any]:
    """The int32 offsets, and which of them are out of order or out of range."""
    xp = np if isinstance(table, np.ndarray) else jnp
    offsets = checks.saturate(table, size + 1)
    if are_lengths:
        offsets = xp.pad(xp.cumsum(offsets, dtype=np.int32), (1, 0))
    return offsets, (offsets < xp.pad(offsets[:-1], (1, 0))) | (offsets > size)


def _check_spans(name: str, table: np.ndarray, size: int) -> None:
    _, bad = _offsets(table, size, name == "lengths")
    if not bad.any():
        return
    (at,) = checks.first_position(bad)
    if name == "lengths":
        raise ValueError(
            f"lengths must not be negative or add up to more than the {size} entries of x; "
            f"they fail at lengths[{at - 1}] = {table[at - 1]}"
        )
    raise ValueError(
        f"offsets must ascend within [0, {size}], the entries of x; they fail at "
        f"offsets[{at}] = {table[at]}. If these are lengths, pass lengths="
    )


def _check_label_signs(labels: Any, ids: Any, mask: Any, count: int) -> None:
    known = [checks.concrete(x) for x in (labels, ids, np.True_ if mask is None else mask)]
    if known[0] is None or known[1] is None or known[2] is None:
        return
    values, inside = known[0], (known[1] >= 0) & (known[1] < checks.at_most(count))
    bad = (values < 0) & leading(inside, values.ndim) & leading(known[2] != 0, values.ndim)
    if bad.any():
        position = checks.first_position(bad)
        raise ValueError(
            f"labels must not be negative, got {values[position]} at {position}; "
            "to leave entries out, pass mask="
        )


def _for_each_entry(mask: Array | None, x: Array) -> Array | None:
    if mask is None:
        return None
    mask = leading(mask, x.ndim)
    return jnp.broadcast_to(mask, x.shape[:1] + mask.shape[1:])


def _apply(x: Array, groups: Segments, mask: Array | None, log: bool) -> tuple[Array, Array]:
    """The softmax or its logarithm, and which entries take part in it."""
    x, present = x.astype(compute_type(x.dtype)), leading(groups.inside(), x.ndim)
    if mask is not None:
        kept, bad = read_mask(mask)
        x, present = x if bad is None else poison(x, bad), present & kept
    x, groups = vary_alike((jnp.where(present, x, -jnp.inf), groups))
    if log:
        # The select keeps the cotangents of absent entries out of their segment's sum.
        return jnp.where(present, core.log_softmax(x, groups), -jnp.inf), present
    return core.softmax(x, groups), present


@functools.partial(jax.jit, static_argnames=("axes", "are_lengths", "implementation"))
def _sequence_softmax(
    x: Array, table: Array, axes: Axes, are_lengths: bool, implementation: str | None
) -> Array:
    size, mesh = x.shape[0] * bound_size(axes), mesh_of((x, table))

    def on_part(part: Part, x: Array, offsets: Array) -> Array:
        groups = segments.from_offsets(offsets, x.shape[0], part)
        return _apply(x, groups, None, log=False)[0].astype(x.dtype)

    with on_mesh(mesh):
        offsets, bad = _offsets(whole(jnp.asarray(table), mesh), size, are_lengths)
        bad = reported(bad.any(), f"offsets must ascend within [0, {size}]")
        # Bad offsets become one sequence of NaN. The repeated offset is for a table with no span.
        everything = jnp.minimum(jnp.arange(offsets.shape[0] + 1, dtype=jnp.int32), 1) * size
        offsets = jnp.where(bad, everything, jnp.append(offsets, offsets[-1]))

        def portable() -> Array:
            return over_parts(on_part, axes, (poison(x, bad),), (offsets,))

        if not stretches.takes(implementation, x, axes):
            return portable()
        return on_cuda(
            implementation, lambda: stretches.softmax(implementation, x, offsets, bad), portable
        )


@functools.partial(jax.jit, static_argnames=("count", "axes", "are_sorted", "log"))
def _normalise(
    x: Array, ids: Array, mask: Array | None, count: int, axes: Axes, are_sorted: bool, log: bool
) -> Array:
    def on_part(part: Part, x: Array, ids: Array, mask: Array | None) -> Array:
        groups = segments.from_ids(checks.saturate(ids, count), count, part, are_sorted=are_sorted)
        return _apply(x, groups, mask, log)[0].astype(x.dtype)

    return over_parts(on_part, axes, (x, ids, _for_each_entry(mask, x)))


@functools.partial(jax.jit, static_argnames=("count", "axes", "reduction"))
def _cross_entropy(
    logits: Array,
    labels: Array,
    ids: Array,
    mask: Array | None,
    count: int,
    axes: Axes,
    reduction: str,
) -> Array:
    def on_part(part: Part, x: Array, labels: Array, ids: Array, mask: Array | None) -> Any:
        groups = segments.from_ids(checks.saturate(ids, count), count, part, are_sorted=False)
        log_p, present = _apply(x, groups, mask, log=True)
        labels = jnp.where(present, labels.astype(log_p.dtype), 0)
        negative = reported(labels < 0, "segment labels must not be negative")
        loss = groups.sum(poison(times(labels, -log_p), negative))
        counted = groups.sum((labels > 0).astype(loss.dtype)) > 0
        return Rows(loss, counted.astype(loss.dtype))

    entries = (logits, labels, ids, _for_each_entry(mask, logits))
    return reduce_rows(over_parts(on_part, axes, entries, tables=True), reduction)[0]
