"""Stand-ins for the fused head's functions, for a head whose logits come from another matmul."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxloss


def wide_type(x: Array) -> Any:
    """The type of the logits that a loss sees."""
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


def _cross_entropy(logits: Array, labels: Any, **options: Any) -> Any:
    logits, options = _with_one_temperature(logits, labels, options)
    return jaxloss.cross_entropy(logits, labels, **options)


def _log_probs(logits: Array, labels: Any, *, return_entropy: bool, **options: Any) -> Any:
    logits, options = _with_one_temperature(logits, labels, options)
    options.pop("batch_axis_name", None)
    return jaxloss.log_probs(logits, labels, return_entropy=return_entropy, **options)


def _token_loss(
    token_loss: Callable[..., Any],
    logits: Array,
    labels: Any,
    *token_args: Any,
    with_entropy: bool,
    return_log_probs: bool,
    **options: Any,
) -> Any:
    """The log-probabilities become token arguments of a head with one class and no effect."""
    names = {"weights", "reduction", "normalizer", "batch_axis_name"} & set(options)
    reduce = {name: options.pop(name) for name in names}
    found = _log_probs(logits, labels, return_entropy=with_entropy, **options)
    found = found if with_entropy else (found,)
    hidden = jnp.zeros_like(found[0])[..., None]

    def of_token(_: Array, log_prob: Array, *others: Array) -> Array:
        return token_loss(log_prob, *others) * jnp.where(jnp.isnan(log_prob), log_prob, 1)

    loss = jaxloss.linear_token_loss(
        of_token,
        hidden,
        jnp.zeros((1, 1), hidden.dtype),
        jnp.zeros_like(found[0], jnp.int32),
        *found,
        *token_args,
        mask=jnp.where(jnp.isnan(found[0]), True, _kept(logits, labels, options)),
        layout="hv",
        implementation="autodiff",
        **reduce,
    )
    return (loss, jax.lax.stop_gradient(found[0])) if return_log_probs else loss


def _token_by_token(
    function: Any, logits: Array, ids_or_k: Any, *, mask: Any, temperature: Any, **options: Any
) -> Any:
    """Each token's logits become the bias of a head whose weight is 0."""
    options.pop("batch_axis_name", None)
    options |= {"layout": "hv", "implementation": "autodiff"}
    arrays = {"bias": logits.astype(wide_type(logits))}
    if function is jaxloss.linear_top_k:
        options["k"] = ids_or_k
    else:
        arrays["ids"] = jnp.asarray(ids_or_k)
    for name, value in (("mask", mask), ("temperature", temperature)):
        arrays |= {} if value is None else {name: _by_row(value, logits)}

    def of_token(arrays: dict[str, Array]) -> Any:
        weight = jnp.zeros_like(arrays["bias"])[None]
        return function(jnp.zeros(1, weight.dtype), weight, **arrays, **options)

    mapped: Any = of_token
    for _ in logits.shape[:-1]:
        mapped = jax.vmap(mapped)
    return mapped(arrays)


def _with_one_temperature(logits: Array, labels: Any, options: dict[str, Any]) -> Any:
    """Applies a temperature for each token, which the losses on logits do not take."""
    if (temperature := options["temperature"]) is None or not jnp.asarray(temperature).ndim:
        return logits, options
    temperature = jnp.where(_kept(logits, labels, options), _by_row(temperature, logits), 1)
    logits, cap = logits.astype(wide_type(logits)), options["softcap"]
    logits = cap * jnp.tanh(logits / cap) if cap else logits
    temperature *= jnp.where((temperature > 0) & (temperature < jnp.inf), 1, jnp.nan)
    return logits / temperature[..., None], options | {"temperature": None, "softcap": None}


def _kept(logits: Array, labels: Any, options: dict[str, Any]) -> Array:
    kept = _by_row(True if options["mask"] is None else options["mask"], logits) != 0
    if (ignored := options["ignore_index"]) is None:
        return kept
    return kept & (jnp.asarray(labels).astype(int).reshape(kept.shape) != ignored)


def _by_row(x: Any, logits: Array) -> Array:
    x = jnp.asarray(x)
    x = jnp.broadcast_to(x[..., 0] if x.ndim == logits.ndim else x, logits.shape[:-1])
    return x + jnp.zeros_like(logits, x.dtype).sum(-1, x.dtype)  # Sharded like the logits' rows.


STAND_INS: dict[Any, Callable[..., Any]] = {
    jaxloss.linear_cross_entropy: _cross_entropy,
    jaxloss.linear_log_probs: _log_probs,
    jaxloss.linear_token_loss: _token_loss,
    jaxloss.linear_log_probs_at: functools.partial(_token_by_token, jaxloss.linear_log_probs_at),
    jaxloss.linear_top_k: functools.partial(_token_by_token, jaxloss.linear_top_k),
}
