"""The table of the calls that are checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss.check import problems


class Call(NamedTuple):
    function: str  # Its name in `jaxloss`.
    draw: Callable[[problems.Shape, str, bool], problems.Problem]
    dtype: str
    options: dict[str, Any]
    plain: Callable[..., Array] | None = None  # With one, the call gets the timed shape.
    on_mesh: bool = True

    @property
    def is_mean(self) -> bool:
        return self.options.get("reduction", "mean") == "mean"

    @property
    def needs_hopper(self) -> bool:
        return self.options.get("implementation") == "mosaic_gpu"


def by_masked_sum(logits: Array, labels: Array) -> Array:
    """Cross entropy in plain JAX, which finds the label's logit in a way that any mesh allows.

    With a gather in its place, as in optax, an H100 is slower and holds half as much again.
    """
    is_label = lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim) == labels[..., None]
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)


def plain_losses(hidden: Array, table: Array, labels: Array) -> Array:
    """A linear layer and a loss in float32."""
    losses = by_masked_sum((hidden @ table.T).astype(jnp.float32), labels)
    return jnp.where(labels >= 0, losses, 0)


def plain_mean(hidden: Array, table: Array, labels: Array) -> Array:
    return plain_losses(hidden, table, labels).sum() / (labels >= 0).sum()


_EACH = {"reduction": "none"}
# The calls that are not timed are too small to get a kernel by default, so they ask for it by name.
_KERNEL = {"implementation": "mosaic_gpu"}
# By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
_EXACT = {"precision": "highest"}

CALLS = [
    Call("cross_entropy", problems.logits, "float32", _EACH),
    Call("cross_entropy", problems.logits, "bfloat16", {}),
    Call("cross_entropy", problems.logits, "float32", _EACH | _KERNEL),
    Call("cross_entropy", problems.logits, "bfloat16", _KERNEL),
    Call("sharded_cross_entropy", problems.logits, "float32", {}),
    Call("sharded_cross_entropy", problems.logits, "bfloat16", _KERNEL),
    Call("cross_entropy_from_probs", problems.probs, "float32", _EACH),
    Call("nll_loss", problems.log_probs, "float32", {}),
    Call("sequence_softmax", problems.sequences, "float32", {}),
    Call("sequence_softmax", problems.sequences, "float32", _KERNEL, on_mesh=False),
    Call("linear_cross_entropy", problems.head, "float32", _EXACT | {"schedule": "fast"}),
    Call("linear_cross_entropy", problems.head_by_class, "float32", _EXACT | {"chunk_size": 64}),
    Call("linear_cross_entropy", problems.head, "bfloat16", _EACH | {"schedule": "lean"}),
    Call("linear_cross_entropy", problems.head, "bfloat16", {}, plain_mean),
    Call("linear_cross_entropy", problems.head, "bfloat16", _EACH, plain_losses),
]
