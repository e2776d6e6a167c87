"""Checks the arguments of the fused head's functions that take several ids for each token."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloss import _checks as checks
from jaxloss._api import label_checks
from jaxloss._api.linear_checks import Running, masks_of, prepare_head
from jaxloss._checks import ArrayInput
from jaxloss._head.call import Settings
from jaxloss._math.head import Head
from jaxloss._math.options import Inputs
from jaxloss._math.outcomes import EXCESS, MOST_EXCESS
from jaxloss._math.slots import EMPTY, REPEATED
from jaxloss._math.stats import Want
from jaxloss._sharding.axes import without_reductions
from jaxloss.typing import Tail


def prepare_slots(
    head: Head,
    running: Running,
    name: str,
    ids: ArrayInput,
    ignore_index: int | None,
    **keywords: Any,
) -> tuple[Inputs, Settings]:
    """`prepare_head` for the `ids` called `name`."""
    hidden, ids = head.hidden, checks.as_array(name, ids)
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
    slots = (_as_int32(ids, ignore_index),)
    inputs, settings = prepare_head(head, running, slots=slots, wants=Want.WHOLE_ROWS, **keywords)
    if (kept := label_checks.known_rows(inputs, masks_of(head, inputs))) is not None:
        classes, mistake = inputs.options.classes, label_checks.LOGITS_AS_HIDDEN
        label_checks.check_label_range(
            ids, kept[..., None], ids.shape, ignore_index, classes, mistake, name
        )
    return inputs, settings


def _as_int32(ids: Any, ignore_index: int | None) -> Any:
    """Ids that are known stay known under a caller's `jit`, and host integers are not wrapped."""
    arguments = ids, ignore_index, checks.MOST_ALONG_AXIS
    if isinstance(ids, np.ndarray):
        return label_checks.as_int32(np, *arguments)
    # `ensure_compile_time_eval` would copy constants to the device, which a transfer guard forbids.
    with contextlib.nullcontext() if isinstance(ids, jax.core.Tracer) else jax.core.eval_context():
        return jax.jit(label_checks.as_int32, static_argnums=(0, 2, 3))(jnp, *arguments)


def with_teacher(head: Head, inputs: Inputs, log_probs: ArrayInput, tail: Tail) -> Inputs:
    """Adds the teacher's log-probabilities. `TopKDistillation` checks the same of traced values."""
    (ids,) = inputs.slots
    log_probs = checks.float_array("teacher_log_probs", log_probs)
    if log_probs.shape != ids.shape:
        raise ValueError(
            f"teacher_log_probs {log_probs.shape} and teacher_ids {ids.shape} must have one shape"
        )
    inputs = inputs._replace(slots=(ids, without_reductions(log_probs)))
    known, kept = checks.concrete(ids), label_checks.known_rows(inputs, masks_of(head, inputs))
    if known is None or kept is None:
        return inputs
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
    return inputs
