"""Contests for the language-model head: the mean loss with both its gradients, and alone."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxloss
from bench import jax_peers
from bench.calls import MASKED_SUM
from bench.harness import (
    FLOOR,
    PORTABLE,
    Contest,
    Runner,
    installed,
    jax_runner,
    to_torch,
    torch_device,
    torch_runner,
    untuned,
)
from jaxloss.check.calls import plain_mean

LEAN, HALF, TENFOLD = "jaxloss, lean", "jaxloss, half ignored", "jaxloss, 10x tokens"
STORED = "jaxloss, stored"
PADDED, LOG_PROBS, DENSE = "optax, padded", "jaxloss, log-probs", "jaxloss, [H, V]"
_ALIGNMENT, _PEER_CHUNK, _REFERENCE_CHUNK = 128, 2048, 1024


def _inputs(tokens: int, features: int, classes: int, dtype: str) -> tuple[Array, Array, Array]:
    @untuned
    def draw(keys: Array) -> tuple[Array, Array, Array]:
        hidden = jax.random.normal(keys[0], (tokens, features))
        weight = jax.random.normal(keys[1], (classes, features)) * 2 / features**0.5
        labels = jax.random.randint(keys[2], (tokens,), 0, classes)
        return hidden.astype(dtype), weight.astype(dtype), labels

    return draw(jax.random.split(jax.random.key(0), 3))


def _aligned(weight: Array) -> Array:
    return jnp.pad(weight, ((0, -weight.shape[0] % _ALIGNMENT), (0, 0)))


def _three_matmuls(hidden: Array, weight: Array) -> tuple[Array, Array]:
    logits = lax.optimization_barrier(hidden @ weight.T)
    return logits @ weight, logits.T @ hidden


def _log_probs(hidden: Array, weight: Array, labels: Array) -> Array:
    """The reference. It goes in chunks, since all its float32 logits would crowd the card."""
    wide = weight.astype(jnp.float32)

    @jax.checkpoint
    def of_token(token: tuple[Array, Array]) -> Array:
        return jax.nn.log_softmax(wide @ token[0].astype(jnp.float32))[token[1]]

    return lax.map(of_token, (hidden, labels.clip(0)), batch_size=_REFERENCE_CHUNK)


def _plain(hidden: Array, weight: Array, labels: Array) -> Array:
    return -_log_probs(hidden, weight, labels).mean(where=labels >= 0)


def _optax(padded: bool, hidden: Array, weight: Array, labels: Array) -> Array:
    import optax

    logits = (hidden @ (_aligned(weight) if padded else weight).T).astype(jnp.float32)
    if padded:
        logits = jnp.where(jnp.arange(logits.shape[1])[None] < len(weight), logits, -jnp.inf)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _by_optax(classes: int) -> dict[str, Callable[..., Array]]:
    names = ["optax", *[PADDED] * bool(classes % _ALIGNMENT)] if installed("optax") else []
    return {name: partial(_optax, name == PADDED) for name in names}


def _transposed(loss: Callable[..., Array], hidden: Array, weight: Array, labels: Array) -> Runner:
    runner = jax_runner(jax.value_and_grad(loss, (0, 1)), hidden, weight.T, labels)
    return dataclasses.replace(runner, to_jax=lambda r: (r[0], r[1][0], r[1][1].T))


def _liger(hidden: Array, weight: Array) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    # Its default chunks are far smaller than ours, and slower.
    factor = -(-_PEER_CHUNK * len(weight) // hidden.size)
    return partial(liger_fused_linear_cross_entropy, chunk_mem_const=factor)


def _liger_on_hopper(*_: Array) -> Any:
    from liger_kernel.ops.cutedsl.ops import fused_linear_cross_entropy_sm90 as sm90

    return sm90.liger_fused_linear_cross_entropy_sm90


def _quack(hidden: Array, _: Array) -> Any:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    # Its default chunk is 4096 tokens, but it refuses a chunk as long as the features.
    chunk = _PEER_CHUNK if hidden.shape[1] == 4096 else 4096
    return partial(chunked_linear_cross_entropy, chunk_size=chunk, tuned=False)


def _cce(*_: Array) -> Any:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, filter_eps=None)


def _torch_chunked(*_: Array) -> Any:
    import torch

    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=_PEER_CHUNK, chunking_method=None)
    return partial(torch.nn.functional.linear_cross_entropy, options=options)


def _torch_compiled(*_: Array) -> Any:
    import torch

    torch.compiler.reset()
    return torch.compile(
        lambda h, w, y: torch.nn.functional.cross_entropy((h @ w.T).float(), y), dynamic=False
    )


# The peers that run on torch with CUDA, and the modules that each needs.
_CUDA_PEERS: dict[str, tuple[Callable[..., Any], list[str]]] = {
    "Liger": (_liger, ["liger_kernel"]),
    "Liger, Hopper": (_liger_on_hopper, ["liger_kernel", "cutlass"]),
    "quack": (_quack, ["quack"]),
    "CCE": (_cce, ["cut_cross_entropy"]),
}
PEERS = ("optax", PADDED, MASKED_SUM, "torch", "torch.compile", *_CUDA_PEERS, *jax_peers.NAMES)


def _torch_peers() -> dict[str, Callable[..., Any]]:
    if not torch_device():
        return {}
    import torch

    peers: dict[str, Callable[..., Any]] = {"torch.compile": _torch_compiled}
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):  # From torch 2.13.
        peers["torch"] = _torch_chunked
    if torch_device() == "cuda":
        peers |= {name: f for name, (f, needs) in _CUDA_PEERS.items() if all(map(installed, needs))}
    return peers


def _in_torch(peer: Callable[..., Any], hidden: Array, weight: Array, labels: Array) -> Runner:
    function, target = peer(hidden, weight), to_torch(labels)
    return torch_runner(lambda h, w: function(h, w, target), (hidden, weight))


def contest(sizes: tuple[int, int, int], dtype: str) -> Contest:
    """`sizes` are tokens, features and classes."""
    hidden, weight, labels = inputs = _inputs(*sizes, dtype)
    halved = (hidden, weight, labels.at[::2].set(-100))
    tenfold = (jnp.tile(hidden, (10, 1)), weight, jnp.tile(labels, 10))

    def in_jax(loss: Callable[..., Array]) -> Callable[[], Runner]:
        return partial(jax_runner, jax.value_and_grad(loss, (0, 1)), *inputs)

    ours = jaxloss.linear_cross_entropy
    default = partial(jax_runner, jax.value_and_grad(ours, (0, 1)))
    builders = {
        "jaxloss": partial(default, *inputs),
        PORTABLE: in_jax(partial(ours, implementation="xla")),
    }
    builders |= {name: in_jax(loss) for name, loss in _by_optax(len(weight)).items()}
    builders[MASKED_SUM] = in_jax(plain_mean)
    builders |= {name: partial(_in_torch, peer, *inputs) for name, peer in _torch_peers().items()}
    by_columns = jax_peers.losses() | {DENSE: ours}
    builders |= {name: partial(_transposed, loss, *inputs) for name, loss in by_columns.items()}
    builders[STORED] = in_jax(partial(ours, schedule="stored"))
    builders[LEAN] = in_jax(partial(ours, schedule="lean"))

    reference = untuned(jax.value_and_grad(_plain, (0, 1)))
    value, (of_hidden, of_weight) = expected = reference(*inputs)
    entrants: Any = {FLOOR: (partial(jax_runner, _three_matmuls, hidden, _aligned(weight)), None)}
    entrants |= {name: (build, expected) for name, build in builders.items()}
    entrants[HALF] = partial(default, *halved), reference(*halved)
    entrants[TENFOLD] = (
        partial(default, *tenfold),
        (value, jnp.tile(of_hidden / 10, (10, 1)), of_weight),
    )
    # These are less accurate in a half type, and are timed all the same.
    coarse = dict.fromkeys(("CCE", *jax_peers.TOKAMAX), 0.1)
    # Only a CPU multiplies in float32 by default. A GPU rounds the operands to TF32.
    unrounded = dtype == "float32" and jax.default_backend() == "cpu"
    tolerance, lenient = (1e-4, {}) if unrounded else (1e-2, coarse)
    return Contest(hidden.nbytes, tolerance, entrants, lenient, sustained=True)


def without_gradients(sizes: tuple[int, int, int], dtype: str) -> Contest:
    hidden, weight, _ = inputs = _inputs(*sizes, dtype)
    log_p, ours = untuned(_log_probs)(*inputs), jaxloss.linear_cross_entropy

    def alone(function: Callable[..., Array], inputs: Any = inputs) -> Callable[[], Runner]:
        return partial(jax_runner, lambda *arrays: (function(*arrays),), *inputs)

    entrants: Any = {FLOOR: (alone(lambda h, w: h @ w.T, (hidden, _aligned(weight))), None)}
    entrants["jaxloss"] = alone(ours), -log_p.mean()
    entrants[LOG_PROBS] = alone(jaxloss.linear_log_probs), log_p
    others = {PORTABLE: partial(ours, implementation="xla")} | _by_optax(len(weight))
    entrants |= {name: (alone(loss), -log_p.mean()) for name, loss in others.items()}
    # optax rounds its logits to the inputs' type.
    lenient = dict.fromkeys(("optax", PADDED), 1e-2)
    return Contest(hidden.nbytes, 1e-4, entrants, lenient, sustained=True)
