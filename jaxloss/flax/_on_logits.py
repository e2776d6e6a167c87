"""Stand-ins for the fused head's functions, for a head whose logits come from another matmul.

The function itself has checked their arguments. So they hand on a value for each token, which
draws no second warning, and need only keep its NaN for bad values that are traced.

For the few things that only the fused functions offer, they call those on a trivial head, which
spares the head's driver a path for foreign logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxloss
from jaxloss.flax._placement import bound_vocab_axes


def wide_type(x: Array) -> Any:
    """The type of the logits that a loss sees."""
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


def own_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a head's options that still apply once its logits are formed."""
    names = ["num_classes", "softcap", "ignore_index"]
    if options["mesh"] is None:  # Global logits show their own layout.
        names += ["vocab_axis_name", "batch_axis_name"]
    if options["implementation"] != "mosaic_gpu":  # That names the head's kernel.
        names += ["implementation"]
    return {name: options[name] for name in names if name in options}


def capped(logits: Array, options: dict[str, Any]) -> Array:
    """The logits as a loss sees them: wide, soft-capped, and -inf past `num_classes`."""
    logits = logits.astype(wide_type(logits))
    if options["num_classes"] is not None:
        column = lax.broadcast_to_rank(jnp.arange(logits.shape[-1], dtype=jnp.int32), logits.ndim)
        if axes := bound_vocab_axes(options):
            column += lax.axis_index(axes) * logits.shape[-1]
        logits = jnp.where(column < options["num_classes"], logits, -jnp.inf)
    cap = options["softcap"]
    return _unless_banned(lambda x: cap * jnp.tanh(x / cap), logits) if cap else logits


def _unless_banned(function: Callable[[Array], Array], logits: Array) -> Array:
    """`function(logits)`, where -inf stays -inf and adds nothing to any gradient."""
    banned = logits == -jnp.inf
    return jnp.where(banned, -jnp.inf, function(jnp.where(banned, 0, logits)))


def _cross_entropy(logits: Array, labels: Any, **options: Any) -> Any:
    logits, labels, options = _as_dense(logits, labels, options)
    return jaxloss.cross_entropy(logits, labels, **options)


def _log_probs(logits: Array, labels: Any, **options: Any) -> Any:
    logits, labels, options = _as_dense(logits, labels, options)
    options.pop("batch_axis_name", None)
    return jaxloss.log_probs(logits, labels, **options)


def _pop_reduction(options: dict[str, Any], logits: Array) -> dict[str, Any]:
    """Takes out the options that say how the tokens' losses are reduced."""
    names = {"weights", "reduction", "normalizer", "batch_axis_name"} & set(options)
    reduce = {name: options.pop(name) for name in names}
    return reduce | {"weights": _by_row(reduce["weights"], logits)}


def _token_loss(
    token_loss: Callable[..., Any],
    logits: Array,
    labels: Any,
    *token_args: Any,
    with_entropy: bool,
    return_log_probs: bool,
    has_aux: bool,
    **options: Any,
) -> Any:
    """The log-probabilities become token arguments of a head with one class and no effect."""
    reduce = _pop_reduction(options, logits)
    found = _log_probs(logits, labels, return_entropy=with_entropy, **options)
    found = found if with_entropy else (found,)

    def of_token(zero_or_nan: Array, *given: Array) -> Any:
        log_prob, *entropy = (x + zero_or_nan for x in given[: len(found)])
        result = token_loss(log_prob, *entropy, *given[len(found) :])
        loss, aux = result if has_aux else (result, None)
        return loss * jnp.where(jnp.isnan(log_prob), log_prob, 1), aux

    head = functools.partial(
        jaxloss.linear_token_loss, of_token, return_log_probs=True, has_aux=True
    )
    arguments = (_by_row(x, logits) for x in token_args)
    loss, zero_or_nan, aux = _on_one_class(
        head, found[0], labels, options, *found, *arguments, **reduce
    )
    others = [lax.stop_gradient(found[0]) + zero_or_nan] * return_log_probs + [aux] * has_aux
    return (loss, *others) if others else loss


def _row_loss(
    row_loss: Callable[..., Any], logits: Array, *token_args: Any, has_aux: bool, **options: Any
) -> Any:
    """The tokens' losses become the token argument of a head that only reduces them."""
    reduce, batch = _pop_reduction(options, logits), logits.shape[:-1]

    def for_each_token(x: Any) -> Array:
        return jnp.broadcast_to(x := jnp.asarray(x), (*batch, *x.shape[len(batch) :]))

    def of_token(hidden: Array, weight: Array, args: Any, **given: Any) -> Any:
        return jaxloss.linear_row_loss(row_loss, hidden, weight, *args, has_aux=has_aux, **given)

    args = [None if x is None else for_each_token(x) for x in token_args]
    result = _token_by_token(of_token, logits, {"args": args}, reduction="none", **options)
    losses, aux = result if has_aux else (result, None)
    head = functools.partial(jaxloss.linear_token_loss, lambda _, loss: loss)
    options["ignore_index"] = None
    loss = _on_one_class(head, losses, np.zeros(batch, np.int32), options, losses, **reduce)
    return (loss, aux) if has_aux else loss


def _top_k(logits: Array, k: int, **options: Any) -> Any:
    return _token_by_token(jaxloss.linear_top_k, logits, {}, k=k, **options)


def _at_indices(function: Any, name: str, logits: Array, indices: Any, **options: Any) -> Any:
    """For a function whose argument `name` holds classes."""
    if isinstance(indices := _as_indices(indices), np.ndarray):  # As int32, without wrapping.
        narrow = indices.astype(float).clip(-1, 2**31 - 1).astype(np.int32)
        indices = np.where(indices == options["ignore_index"], np.int32(-100), narrow)
        options["ignore_index"] = -100
    return _token_by_token(function, logits, {name: indices}, **options)


def _token_by_token(
    function: Any,
    logits: Array,
    arrays: dict[str, Any],
    *,
    mask: Any,
    temperature: Any,
    **options: Any,
) -> Any:
    """Each token's logits become the bias of a head whose weight is 0."""
    options.pop("batch_axis_name", None)
    options |= {"layout": "hv", "implementation": "autodiff"}
    arrays = arrays | {"bias": logits.astype(wide_type(logits))}
    for name, value in (("mask", mask), ("temperature", temperature)):
        arrays |= {} if value is None else {name: _by_row(value, logits)}

    def of_token(arrays: dict[str, Array]) -> Any:
        weight = jnp.zeros_like(arrays["bias"])[None]
        return function(jnp.zeros(1, weight.dtype), weight, **arrays, **options)

    mapped: Any = of_token
    for _ in logits.shape[:-1]:
        mapped = jax.vmap(mapped)
    return mapped(arrays)


def _as_dense(logits: Array, labels: Any, options: dict[str, Any]) -> Any:
    """The arguments of a loss on logits. It takes no temperature for each token."""
    labels, temperature = _as_indices(labels), options["temperature"]
    options = options | {x: _by_row(options[x], logits) for x in {"mask", "weights"} & set(options)}
    if temperature is None or not jnp.asarray(temperature).ndim:
        return logits, labels, options
    kept = _ignored(logits, labels, options) == 0
    kept &= True if options["mask"] is None else options["mask"].astype(bool)
    temperature = jnp.where(kept, _by_row(temperature, logits).astype(wide_type(logits)), 1)
    # This adds 0, or NaN where the fused head finds the temperature bad.
    head = functools.partial(jaxloss.linear_log_probs, temperature=lax.stop_gradient(temperature))
    temperature += _on_one_class(head, temperature, labels, options)
    logits = capped(jnp.where(kept[..., None], logits, 0), options)
    logits = _unless_banned(lambda x: x / temperature[..., None], logits)
    return logits, labels, options | {"temperature": None, "softcap": None}


def _on_one_class(
    function: Any, rows: Array, labels: Any, options: dict[str, Any], *args: Any, **more: Any
) -> Any:
    """Calls a function of the fused head with a single class, on tokens laid out as `rows`."""
    hidden, weight = jnp.zeros_like(rows)[..., None], jnp.zeros((1, 1), rows.dtype)
    labels = _ignored(hidden, _as_indices(labels), options)
    more |= {"mask": _by_row(options["mask"], hidden), "ignore_index": 1, "layout": "hv"}
    return function(hidden, weight, labels, *args, implementation="autodiff", **more)


def _ignored(logits: Array, labels: Any, options: dict[str, Any]) -> Array:
    """1 for each token whose label is `ignore_index`, and 0 for the others."""
    index, limits = options["ignore_index"], jnp.iinfo(labels.dtype)
    fits = index is not None and limits.min <= index <= limits.max
    return _by_row(labels == labels.dtype.type(index) if fits else False, logits).astype(jnp.int32)


def _as_indices(indices: Any) -> Any:
    """An array. Host integers stay on the host, where they cannot wrap."""
    indices = indices if isinstance(indices, np.ndarray) else jnp.asarray(indices)
    return indices if indices.size else indices.astype(np.int32)


def _by_row(x: Any, logits: Array) -> Any:
    if x is None:
        return None
    x = jnp.asarray(x)
    x = jnp.broadcast_to(x[..., 0] if x.ndim == logits.ndim else x, logits.shape[:-1])
    if not any(jax.typeof(logits).sharding.spec[:-1]):
        return x
    return x + jnp.zeros_like(logits, x.dtype).sum(-1, x.dtype)  # Sharded like the logits' rows.


STAND_INS: dict[Any, Callable[..., Any]] = {
    jaxloss.linear_cross_entropy: _cross_entropy,
    jaxloss.linear_log_probs: _log_probs,
    jaxloss.linear_token_loss: _token_loss,
    jaxloss.linear_token_stats: functools.partial(
        _at_indices, jaxloss.linear_token_stats, "labels"
    ),
    jaxloss.linear_row_loss: _row_loss,
    jaxloss.linear_log_probs_at: functools.partial(_at_indices, jaxloss.linear_log_probs_at, "ids"),
    jaxloss.linear_top_k: _top_k,
}
