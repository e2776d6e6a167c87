"""optax's three softmax cross entropies, with its signatures, shapes, types and transforms."""

import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

import jaxloss
from jaxloss._api.label_checks import EveryRow
from jaxloss._jax.origin import INLINE
from jaxloss.compat._arguments import array, errors_as, is_floating
from jaxloss.compat._forward_mode import in_both_modes

__all__ = [
    "safe_softmax_cross_entropy",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]

_Axes: TypeAlias = tuple[int, ...]


def softmax_cross_entropy_with_integer_labels(
    logits: Any, labels: Any, axis: int | _Axes = -1, where: Any = None
) -> Array:
    """`logsumexp(logits) - logits[label]` for each row.

    Args:
        logits: Floating, of any shape.
        labels: Class indices, which broadcast against `logits` without the class axis. A negative
            one is padding, with loss 0 and gradient 0. One of `C` or more gives a NaN loss, as in
            optax, and gradient 0, so that you can mask it afterwards.
        axis: The class axis, or a tuple of axes that the labels index, flattened in that order.
        where: Booleans, false for the rows to leave out; or of the rank of `logits`, and false for
            the classes to leave out of the `logsumexp`. A row with none left has loss 0.

    Returns:
        The losses in the type of `logits`, without the class axes. They are computed in at least
        float32 and rounded once.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxloss.compat.optax import softmax_cross_entropy_with_integer_labels
        >>> logits = jnp.array([[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]])
        >>> print(softmax_cross_entropy_with_integer_labels(logits, jnp.array([2, 0])).round(2))
        [0.41 1.1 ]
    """
    with errors_as("softmax_cross_entropy_with_integer_labels", {}):
        logits, labels = _floating(logits), array(labels)
        if not jnp.issubdtype(labels.dtype, jnp.integer):
            raise TypeError(
                f"labels must be integers, got {labels.dtype}; "
                "for one-hot or soft labels, call softmax_cross_entropy"
            )
        axes = normalize_axis_tuple(axis, logits.ndim, "axis")
        logits, where = _merge(logits, axes), _merge(_mask(where, logits.shape, axes), axes)
        at = _merged_axis(axes, logits.ndim)
        if labels.ndim != logits.ndim - 1:
            raise ValueError(
                f"labels {labels.shape} must have shape {_without(logits.shape, at)}, which is "
                f"that of the logits without axis={axis}"
            )
        labels = labels.reshape(*labels.shape[:at], 1, *labels.shape[at:])
        if isinstance(labels, np.ndarray):  # JAX would wrap 64-bit labels into range.
            labels = np.clip(labels.astype(float), -1, np.iinfo(np.int32).max).astype(np.int32)
        return _of_any_integers(at, *_broadcast(logits, labels, where, at))


def softmax_cross_entropy(
    logits: Any, labels: Any, axis: int | _Axes | None = -1, where: Any = None
) -> Array:
    """`-sum(labels * log_softmax(logits))` for each row. A label of 0 adds 0, even at -inf.

    Args:
        logits: Floating, of any shape.
        labels: One-hot or soft labels of any real type, which broadcast against `logits`.
        axis: The class axis, a tuple of them, or None for all.
        where: Booleans, false for the rows to leave out; or of the rank of `logits`, and false for
            the classes to leave out of the softmax and the sum.

    Returns:
        The losses without the class axes, in the type to which `logits` and `labels` promote.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxloss.compat.optax import softmax_cross_entropy
        >>> logits, labels = jnp.array([[0.0, 0.0, 9.0]]), jnp.array([[1, 0, 0]])
        >>> print(softmax_cross_entropy(logits, labels, where=logits < 9).round(2))
        [0.69]
    """
    with errors_as("softmax_cross_entropy", {}):
        return _soft(logits, labels, axis, where)


def safe_softmax_cross_entropy(logits: Any, labels: Any) -> Array:
    """`softmax_cross_entropy` on the last axis, which here is already safe at -inf.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxloss.compat.optax import safe_softmax_cross_entropy
        >>> print(safe_softmax_cross_entropy(jnp.array([[3.0, -jnp.inf]]), jnp.array([[1.0, 0.0]])))
        [0.]
    """
    with errors_as("safe_softmax_cross_entropy", {}):
        return _soft(logits, labels, -1, None)


def _soft(logits: Any, given: Any, axis: int | _Axes | None, where: Any) -> Array:
    logits, labels = _floating(logits), array(given)
    if jnp.issubdtype(labels.dtype, jnp.complexfloating):
        raise TypeError(f"labels must be real, got {labels.dtype}")
    dtype = jnp.result_type(logits, given if np.isscalar(given) else labels)
    if dtype == np.float64:
        logits = logits.astype(dtype)
    if not is_floating(labels):
        labels = labels.astype(np.float64 if dtype == np.float64 else np.float32)

    axes = normalize_axis_tuple(range(logits.ndim) if axis is None else axis, logits.ndim, "axis")
    where, rank = _mask(where, logits.shape, axes), max(logits.ndim, labels.ndim)
    if rank > logits.ndim and (axis is None or np.max(axis, initial=-1) >= 0):
        raise ValueError(
            f"axis={axis} is ambiguous for logits {logits.shape} and labels {labels.shape}; "
            "count it from the end"
        )
    axes = tuple(sorted(each + rank - logits.ndim for each in axes))
    shapes = f"labels {labels.shape} must broadcast to logits {logits.shape} on axis={axis}"
    logits, labels, where = (_with_rank(x, rank) for x in (logits, labels, where))
    if any(labels.shape[each] not in (1, logits.shape[each]) for each in axes):
        raise ValueError(
            f"{shapes}; for class indices, call softmax_cross_entropy_with_integer_labels"
        )
    labels = _stretch(labels, {each: logits.shape[each] for each in axes})
    logits, labels, where = (_merge(x, axes) for x in (logits, labels, where))
    at = _merged_axis(axes, logits.ndim)
    logits, labels, where = _broadcast(logits, labels, where, at)
    return in_both_modes(functools.partial(_of_soft, at), logits, labels, where).astype(dtype)


def _of_soft(axis: int, logits: Any, labels: Any, where: Any) -> Array:
    if where is not None and where.shape[axis] != 1:
        logits, labels = jnp.where(where, logits, -jnp.inf), jnp.where(where, labels, 0)
        where = where.any(axis, keepdims=True)
    return jaxloss.cross_entropy(logits, EveryRow(labels), axis=axis, mask=where, reduction="none")


# Inlined, so that the choice of a kernel can see how the caller computes the logits.
@functools.partial(jax.jit, static_argnums=0, inline=INLINE)
def _of_any_integers(axis: int, logits: Array, labels: Array, where: Array | None) -> Array:
    """Labels out of range are ignored, and the loss of a large one is then made NaN."""
    last = min(max(logits.shape[axis] - 1, 0), jnp.iinfo(labels.dtype).max)
    too_large = labels > labels.dtype.type(last)
    labels = jnp.where(too_large | (labels < 0), -1, labels.astype(np.int32))
    loss = in_both_modes(functools.partial(_of_indices, axis), logits, labels, where)
    if where is not None:
        too_large = too_large & where.any(axis, keepdims=True)
    return jnp.where(too_large.squeeze(axis), jnp.nan, loss).astype(logits.dtype)


def _of_indices(axis: int, logits: Any, labels: Any, where: Any) -> Array:
    """Each label is a class, or -1."""
    loss = functools.partial(jaxloss.cross_entropy, axis=axis, ignore_index=-1, reduction="none")
    if where is None or where.shape[axis] == 1:
        return loss(logits, labels, mask=where)

    # optax subtracts the label's logit even if `where` leaves it out of the normaliser. Such a row
    # is the loss of its top class, plus the distance from the label up to that class.
    rows, kept = where.any(axis, keepdims=True), jnp.where(where, logits, -jnp.inf)
    marks = jnp.where(where, 0, -jnp.ones_like(logits))
    mark = jaxloss.nll_loss(marks, labels, axis=axis, ignore_index=-1, mask=rows, reduction="none")
    left_out = jnp.expand_dims(mark > 0, axis)
    top = lax.stop_gradient(kept).argmax(axis, keepdims=True)
    labels = labels.astype(top.dtype)
    column = jnp.expand_dims(jnp.arange(logits.shape[axis]), _without((*range(top.ndim),), axis))

    def at(index: Array) -> Array:
        return jnp.where(left_out & (column == index), logits, 0).sum(axis, mark.dtype)

    return loss(kept, jnp.where(left_out, top, labels), mask=rows) + (at(top) - at(labels))


def _floating(logits: Any) -> Any:
    logits = array(logits)
    if not is_floating(logits):
        raise TypeError(f"logits must be floating, got {logits.dtype}")
    return logits


def _mask(where: Any, shape: tuple[int, ...], axes: _Axes) -> Any:
    """`where` with the rank of the logits, and with all of their classes or a single one."""
    if where is None:
        return None
    given = where = array(where)
    if where.dtype != bool and not jnp.issubdtype(where.dtype, jnp.integer):
        raise TypeError(f"where must be boolean, got {where.dtype}; pass a comparison")
    where = where.astype(bool)
    if where.ndim <= len(shape) - len(axes) and where.ndim != len(shape):
        batch = iter(_with_rank(where, len(shape) - len(axes)).shape)
        where = where.reshape([1 if i in axes else next(batch) for i in range(len(shape))])
    sizes = enumerate(zip(where.shape, shape, strict=False))
    fits = (have in (1, want) or (want == 1 and i not in axes) for i, (have, want) in sizes)
    if where.ndim != len(shape) or not all(fits):
        raise ValueError(
            f"where {given.shape} must broadcast to logits {shape}, with or without the class axis"
        )
    by_class = any(where.shape[each] != 1 for each in axes)
    return _stretch(where, {each: shape[each] for each in axes}) if by_class else where


def _with_rank(x: Any, rank: int) -> Any:
    return x if x is None else x.reshape((1,) * (rank - x.ndim) + x.shape)


def _stretch(x: Any, sizes: dict[int, int]) -> Any:
    shape = tuple(sizes.get(i, size) for i, size in enumerate(x.shape))
    return (np if isinstance(x, np.ndarray) else jnp).broadcast_to(x, shape)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _merged_axis(axes: _Axes, rank: int) -> int:
    """Axes that are neighbours in order merge where they lie, which needs no transpose."""
    return axes[0] if axes and axes == tuple(range(axes[0], axes[0] + len(axes))) else rank - 1


def _merge(x: Any, axes: _Axes) -> Any:
    """`x` with one class axis in place of `axes`."""
    if x is None or len(axes) == 1:
        return x
    batch = [i for i in range(x.ndim) if i not in axes]
    at, sizes = _merged_axis(axes, len(batch) + 1), [x.shape[i] for i in batch]
    classes = math.prod(x.shape[i] for i in axes)
    return x.transpose(*batch[:at], *axes, *batch[at:]).reshape(*sizes[:at], classes, *sizes[at:])


def _broadcast(logits: Any, labels: Any, where: Any, axis: int) -> tuple[Any, Any, Any]:
    """Gives logits and labels the same rows, which jaxloss demands and optax does not."""
    shapes = _without(logits.shape, axis), _without(labels.shape, axis)
    try:
        batch = lax.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"the rows of labels {shapes[1]} do not broadcast against those of logits {shapes[0]}"
        ) from None
    sizes = {i + (i >= axis): size for i, size in enumerate(batch)}
    return _stretch(logits, sizes), _stretch(labels, sizes), where
