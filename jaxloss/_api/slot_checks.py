"""Checks the arguments of the fused head's functions that take several ids for each token."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloss import _checks as checks
from jaxloss._api import label_checks
from jaxloss._api.linear_checks import check_hidden, prepare_head
from jaxloss._checks import ArrayInput
from jaxloss._drivers.head.run import Arrays, HeadPlan
from jaxloss._math.options import Inputs
from jaxloss._math.outcomes import EXCESS, MOST_EXCESS
from jaxloss._math.slots import EMPTY, REPEATED
from jaxloss._math.stats import Want
from jaxloss._math.targets import is_ignored
from jaxloss._sharding.axes import without_reductions


def prepare_slots(
    hidden: ArrayInput,
    weight: ArrayInput,
    ids: ArrayInput,
    *,
    name: str,
    ignore_index: int | None,
    **options: Any,
) -> tuple[Arrays, Inputs, HeadPlan]:
    """`prepare_head` for the `ids` called `name`. The labels say only which tokens have any."""
    hidden, ids = check_hidden("hidden", hidden), checks.as_array(name, ids)
    if not checks.is_integer(ids):
        raise TypeError(
            f"{name} must be integers, got {ids.dtype}; "
            "check the order of the arguments, or cast them"
        )
    if ids.ndim != hidden.ndim or ids.shape[:-1] != hidden.shape[:-1]:
        hint = "; ids that all tokens share need jnp.broadcast_to" * (ids.shape[-1:] == (ids.size,))
        hint += "; for one id a token, pass ids[..., None]" * (ids.shape == hidden.shape[:-1])
        hint += label_checks.shift_hint(ids.shape[:-1], hidden.shape[:-1])
        raise ValueError(
            f"{name} {ids.shape} must be [..., K] for hidden's tokens {hidden.shape[:-1]}{hint}"
        )
    if ids.shape[-1] == 0:
        raise ValueError(f"{name} {ids.shape} must have at least one slot for each token")
    if ignore_index is not None:
        ignore_index = checks.static_int("ignore_index", ignore_index)
    labels = _on_host_or_device(_labels, ids, ignore_index)
    arrays, inputs, head = prepare_head(
        hidden, weight, labels, ignore_index=EMPTY, wants=Want.PICKS, **options
    )
    classes, kept = inputs.options.classes, label_checks.known_rows(inputs, ids.shape[:-1])
    if kept is not None:
        label_checks.check_label_range(
            ids,
            kept[..., None],
            ids.shape,
            ignore_index,
            classes,
            label_checks.LOGITS_AS_HIDDEN,
            name,
        )
    ids = without_reductions(_on_host_or_device(label_checks.as_int32, ids, ignore_index, classes))
    return arrays._replace(ids=ids), inputs, head


def _on_host_or_device(function: Any, ids: Any, *static: Any) -> Any:
    """Ids that are known stay known under a caller's `jit`, and host integers are not wrapped."""
    if isinstance(ids, np.ndarray):
        return function(np, ids, *static)
    # `ensure_compile_time_eval` would copy constants to the device, which a transfer guard forbids.
    with contextlib.nullcontext() if isinstance(ids, jax.core.Tracer) else jax.core.eval_context():
        return jax.jit(function, static_argnums=(0, *range(2, 2 + len(static))))(jnp, ids, *static)


def _labels(xp: Any, ids: Any, ignore_index: int | None) -> Any:
    return xp.where(is_ignored(ids, ignore_index).all(-1), EMPTY, 0).astype(np.int32)


def check_teacher_log_probs(log_probs: ArrayInput, ids: Any, inputs: Inputs, tail: str) -> Any:
    """`ids` come from `prepare_slots`. `TopKDistillation` checks the same of traced values."""
    log_probs = checks.float_array("teacher_log_probs", log_probs)
    if log_probs.shape != ids.shape:
        raise ValueError(
            f"teacher_log_probs {log_probs.shape} and teacher_ids {ids.shape} must have one shape"
        )
    known, kept = checks.concrete(ids), label_checks.known_rows(inputs, ids.shape[:-1])
    if known is None or kept is None:
        return without_reductions(log_probs)
    ordered = np.sort(known, -1)
    repeats = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] != EMPTY)
    if (bad := kept & repeats.any(-1)).any():
        position = checks.first_position(bad)
        repeated = ordered[position][1:][repeats[position]][0]
        raise ValueError(f"{REPEATED}; token {position} has {repeated} twice")
    if tail == "bucket" and (values := checks.concrete(log_probs)) is not None:
        filled = (known != EMPTY) & kept[..., None]
        mass = np.exp(np.where(filled, np.minimum(values.astype(float), 99), -np.inf)).sum(-1)
        if (bad := mass > 1 + MOST_EXCESS).any():
            position = checks.first_position(bad)
            raise ValueError(f"{EXCESS} (they sum to {mass[position]:.3g} in token {position})")
    return without_reductions(log_probs)
