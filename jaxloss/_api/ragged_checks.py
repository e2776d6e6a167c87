"""Checks the arguments of the functions on ragged data."""

from typing import Any, get_args

import jax
import numpy as np

from jaxloss import _checks as checks
from jaxloss._api.label_checks import check_not_negative
from jaxloss._checks import ArrayInput
from jaxloss._math.numerics import leading
from jaxloss._ragged.losses import as_offsets
from jaxloss._sharding.axes import (
    Axes,
    AxisName,
    bound_axes,
    bound_size,
    check_split,
    without_reductions,
)
from jaxloss.typing import Implementation, PortableImplementation


def check_entries(name: str, value: ArrayInput, batch_axis_name: AxisName) -> tuple[Any, Axes]:
    x, axes = checks.float_array(name, value), bound_axes("batch_axis_name", batch_axis_name)
    check_split("batch_axis_name", axes, "entries", x)
    checks.check_size(f"entries along axis 0 of {name}", x.shape[0] * bound_size(axes))
    return without_reductions(x), axes


def check_segments(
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


def check_spans(name: str, table: np.ndarray, size: int) -> None:
    _, bad = as_offsets(table, size, name == "lengths")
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


def wants_autodiff(implementation: Implementation | None) -> bool:
    checks.one_of("implementation", implementation, (None, *get_args(PortableImplementation)))
    return implementation == "autodiff"


def _known_labels(labels: Any, ids: Any, mask: Any, count: int) -> np.ndarray | None:
    """The labels with 0 for padding and masked entries, or None if any of that is traced."""
    known = [checks.concrete(x) for x in (labels, ids, np.True_ if mask is None else mask)]
    if known[0] is None or known[1] is None or known[2] is None:
        return None
    values, inside = known[0], (known[1] >= 0) & (known[1] < checks.at_most(count))
    present = leading(inside, values.ndim) & leading(known[2] != 0, values.ndim)
    return np.where(present, values, np.zeros_like(values))


def check_label_signs(labels: Any, ids: Any, mask: Any, count: int) -> None:
    if (values := _known_labels(labels, ids, mask, count)) is not None and (values < 0).any():
        position = checks.first_position(values < 0)
        raise ValueError(
            f"labels must not be negative, got {values[position]} at {position}; "
            "to leave entries out, pass mask="
        )


def check_segment_weights(value: ArrayInput, losses: tuple[int, ...]) -> Any:
    """The weights, with the rank of the losses."""
    weights = checks.real_array("weights", value)
    if not checks.broadcasts_to(weights.shape, losses[: weights.ndim]):
        raise ValueError(
            f"weights {weights.shape} must match the leading dimensions of the losses {losses}, "
            "one for each segment; to weigh single entries, scale their labels"
        )
    return leading(weights, len(losses))


def check_segment_denominator(weights: Any, labels: Any, ids: Any, mask: Any, count: int) -> None:
    """Raises if a mean is known to divide by a negative weight."""
    if (weights := checks.concrete(weights)) is None or not (weights < 0).any():
        return
    if (values := _known_labels(labels, ids, mask, count)) is not None:
        entry, *others = np.nonzero(values > 0)
        counted = np.zeros((count, *values.shape[1:]), bool)
        counted[np.asarray(jax.device_get(ids))[entry], *others] = True
        check_not_negative("weights", np.broadcast_to(weights, counted.shape), counted)
