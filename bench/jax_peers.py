"""The fused losses of Levanter and Tokamax, as means over the tokens, for an `[H, V]` weight."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness import installed
from jaxloss._backends.planner import even_size

Loss = Callable[[Array, Array, Array], Array]
_LEVANTER_LOSS = "levanter.kernels.pallas.fused_cross_entropy_loss"
_TOKENS, _CLASSES = 4096, 16384  # The most in a block. Tokamax's default is 1024 x 2048.


def _levanter() -> dict[str, Loss]:
    # The package's `__init__` imports Levanter's whole training stack, so it is left unexecuted.
    spec: Any = importlib.util.find_spec(_LEVANTER_LOSS)
    sys.modules.setdefault(_LEVANTER_LOSS, importlib.util.module_from_spec(spec))
    batched, in_forward, tuned = (
        importlib.import_module(f"{_LEVANTER_LOSS}.{name}")
        for name in ("batched_xla", "grad_in_forward", "tuned_block_sizes")
    )

    def by_default(hidden: Array, weight: Array, labels: Array) -> Array:
        types = {"dtype": jnp.float32, "x_dtype": hidden.dtype, "w_dtype": weight.dtype}
        sizes = tuned.infer_block_sizes(*hidden.shape, weight.shape[1], **types)
        return batched.linear_softmax_cross_entropy_loss_batched_xla(
            hidden, labels, weight, block_sizes=sizes, precision=None
        )[0].mean()

    def in_three_matmuls(rounds: bool, hidden: Array, weight: Array, labels: Array) -> Array:
        return in_forward.linear_softmax_cross_entropy_weighted_sum(
            hidden,
            labels,
            weight,
            jnp.full(len(labels), 1 / len(labels)),
            logsumexp_weight=None,
            token_block_size=min(len(labels), _TOKENS),
            dtype=hidden.dtype if rounds else jnp.float32,
        )

    found: list[Loss] = [partial(in_three_matmuls, rounds) for rounds in (False, True)]
    found += [by_default] if jax.default_backend() == "gpu" else []
    return dict(zip(LEVANTER, found, strict=False))


def _tokamax() -> dict[str, Loss]:
    from absl import flags
    from tokamax._src.ops.linear_softmax_cross_entropy_loss import base, chunked_xla

    flags.FLAGS.mark_as_parsed()  # It would parse our command line.

    def mean(operation: Any, hidden: Array, weight: Array, labels: Array) -> Array:
        # Its own mean is summed in the inputs' type, and fails the check.
        return operation(hidden, labels, weight, reduction="none").mean(dtype=jnp.float32)

    def chunked(hidden: Array, weight: Array, labels: Array) -> Array:
        # Its public function takes no block sizes. It pads the last block with logits of 0, which
        # count in the softmax, so these sizes leave the least padding.
        blocks = chunked_xla.Config(
            b_block_size=even_size(len(labels), _TOKENS),
            v_block_size=even_size(weight.shape[1], _CLASSES),
        )
        operation = chunked_xla.ChunkedXlaLinearSoftmaxCrossEntropyLoss(config=blocks)
        return mean(operation, hidden, weight, labels)

    found: list[Loss] = [partial(mean, base.LinearSoftmaxCrossEntropyLoss()), chunked]
    return dict(zip(TOKAMAX, found, strict=True))


# "Levanter" forms its gradients in the forward pass, from float32 logits or from rounded ones.
# "Levanter, default" is what its models get on a GPU, and runs nowhere else.
LEVANTER = ("Levanter", "Levanter, rounded", "Levanter, default")
TOKAMAX = ("Tokamax", "Tokamax, chunked")
NAMES = (*LEVANTER, *TOKAMAX)


def losses() -> dict[str, Loss]:
    """Those that are installed."""
    return (_levanter() if installed("levanter") else {}) | (
        _tokamax() if installed("tokamax") else {}
    )
