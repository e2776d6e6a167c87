"""Draws a call of any public function, together with its unfused formula in plain JAX.

All calls take the same arrays, so that a program can mix them. A loss on logits gets those of the
head, and a ragged one takes their rows as its entries.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxloss
from jaxloss.compat import optax, paddle

ROWS, FEATURES, CLASSES, SEGMENTS = 8, 5, 12, 3
LENGTHS = (3, 0, 5)
FLOATS = ("hidden", "weight", "bias", "weights", "temperature")
# The dimension of each array that a named axis splits, by the keyword that names it.
SPLIT = {
    "vocab_axis_name": {"weight": 0, "bias": 0, "teacher_weight": 0},
    "batch_axis_name": {"hidden": 0, "weights": 0, "labels": 0, "ids": 0, "teacher_hidden": 0},
}


def draw_arrays(rng):
    labels = rng.integers(CLASSES, size=ROWS, dtype=np.int32)
    floats = {
        "hidden": rng.normal(size=(ROWS, FEATURES)),
        "weight": rng.normal(size=(CLASSES, FEATURES)),
        "teacher_hidden": rng.normal(size=(ROWS, FEATURES)),
        "teacher_weight": rng.normal(size=(CLASSES, FEATURES)),
        "bias": rng.normal(size=CLASSES),
        "weights": rng.uniform(0.5, 2, ROWS),
        "temperature": rng.uniform(0.7, 2),
    }
    # Rounded, so that a call in bfloat16 and its formula in float32 see the same values.
    return {key: np.asarray(x, jnp.bfloat16).astype(np.float32) for key, x in floats.items()} | {
        "labels": np.where(np.arange(ROWS) == rng.integers(ROWS), np.int32(-100), labels),
        "ids": rng.permutation(np.arange(ROWS, dtype=np.int32) % SEGMENTS),
    }


@dataclasses.dataclass(frozen=True)
class Call:
    """`ours` takes the arrays of one shard, and `plain` whole ones. Both return tuples."""

    name: str
    options: dict
    ours: Callable = dataclasses.field(repr=False)
    plain: Callable = dataclasses.field(repr=False)
    whole: bool = False  # A result by row is one for each segment, which every shard has.


def _logits(a):
    return a["hidden"] @ a["weight"].T + a["bias"][None]


def _tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _picked(log_p, a):
    """Each row's negative log-likelihood, or 0 if it is ignored."""
    return -(log_p * jax.nn.one_hot(a["labels"], CLASSES)).sum(1)


def _reduced(rows, shares, reduction):
    rows = rows * shares
    return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / shares.sum()}[reduction]


def _log_softmax(logits, a, options):
    cap = options.get("softcap")
    return jax.nn.log_softmax((cap * jnp.tanh(logits / cap) if cap else logits) / a["temperature"])


def _plain_loss(log_p, a, options):
    smoothing = options.get("label_smoothing", 0)
    rows = (1 - smoothing) * _picked(log_p, a) - smoothing * log_p.mean(1)
    return _reduced(rows, a["weights"] * (a["labels"] >= 0), options["reduction"])


def _dense(name, options, dtype):
    def ours(a):
        logits, extra = _logits(a), {"temperature": a["temperature"]}
        if name in ("nll_loss", "cross_entropy_from_probs"):
            logits, extra = _likelihoods(logits), {}
        function = getattr(jaxloss, name)
        return _tuple(function(logits, a["labels"], weights=a["weights"], **extra, **options))

    def _likelihoods(logits):
        return (jax.nn.log_sigmoid if name == "nll_loss" else jax.nn.sigmoid)(logits)

    def plain(a):
        if name in ("nll_loss", "cross_entropy_from_probs"):
            return (_plain_loss(jax.nn.log_sigmoid(_logits(a)), a, options),)
        log_p = _log_softmax(_logits(a), a, options)
        return _plain_loss(log_p, a, options), *[jnp.exp(log_p)] * name.startswith("softmax")

    return Call(name, options, ours, plain)


def _of_log_prob(name, options, dtype):
    def ours(a):
        given = {key: a[key] for key in ("labels", "temperature")}
        given |= {"weights": a["weights"]} if name == "focal_loss" else {}
        return _tuple(getattr(jaxloss, name)(_logits(a), **given, **options))

    def plain(a):
        log_p, kept = _log_softmax(_logits(a), a, options), a["labels"] >= 0
        nll, entropy = _picked(log_p, a), -(jnp.exp(log_p) * log_p).sum(1) * kept
        if name == "log_probs":
            return -nll, *[entropy] * options["return_entropy"]
        return (_reduced(jnp.expm1(-nll) ** 2 * nll, a["weights"] * kept, options["reduction"]),)

    return Call(name, options, ours, plain)


def _ids(a):
    """Two classes for each token, unless it is ignored."""
    labels = a["labels"][:, None]
    return jnp.where(labels < 0, labels, (labels + jnp.array([[0, 5]])) % CLASSES)


def _teacher(a):
    return jax.nn.log_softmax(a["teacher_hidden"])[:, :2]


def _token_loss(a, log_p, advantage):
    """It closes over an array that has a gradient."""
    return -advantage * jnp.exp(log_p / a["temperature"])


def _head(name, options, dtype):
    def ours(a):
        given = {key: a[key].astype(dtype) for key in ("hidden", "weight")}
        keys = {
            "linear_cross_entropy": "labels bias weights",
            "linear_log_probs": "labels bias",
            "linear_distillation_loss": "teacher_hidden teacher_weight weights",
            "linear_top_k_distillation_loss": "bias weights",
        }.get(name, "bias")
        given |= {key: a[key] for key in keys.split()}
        if options.get("implementation") != "mosaic_gpu":  # Its gradient would leave the kernel.
            given["temperature"] = a["temperature"]
        first, last = (), {"linear_log_probs_at": (_ids(a),), "linear_top_k": (2,)}.get(name, ())
        if name == "linear_token_loss":
            first, last = (functools.partial(_token_loss, a),), (a["labels"], a["weights"])
        elif name == "linear_top_k_distillation_loss":
            last = _teacher(a), _ids(a)
        arrays = *first, given.pop("hidden"), given.pop("weight"), *last
        results = _tuple(getattr(jaxloss, name)(*arrays, **given, **options))
        return results[:1] if name == "linear_top_k" else results

    def plain(a):
        closure = a
        a = a | {"temperature": 1} if options.get("implementation") == "mosaic_gpu" else a
        if name == "linear_distillation_loss":
            pairs = (a["teacher_hidden"], a["teacher_weight"]), (a["hidden"], a["weight"])
            log_p, log_q = (_log_softmax(x @ w.T, a, options) for x, w in pairs)
            rows = (jnp.exp(log_p) * (log_p - log_q)).sum(1)
            return (_reduced(rows, a["weights"], options["reduction"]),)
        log_p = _log_softmax(_logits(a), a, options)
        if name == "linear_cross_entropy":
            return (_plain_loss(log_p, a, options),)
        kept, picks = a["labels"] >= 0, jax.nn.one_hot(_ids(a), CLASSES)
        at_ids = (picks * log_p[:, None]).sum(2)
        if name == "linear_log_probs_at":
            return (at_ids,)
        if name == "linear_top_k":
            return (jax.lax.stop_gradient(jax.lax.top_k(log_p, 2)[0]),)
        if name == "linear_token_loss":
            rows = _token_loss(closure, -_picked(log_p, a), a["weights"])
            return (_reduced(rows, kept * 1.0, options["reduction"]),)
        if name == "linear_top_k_distillation_loss":
            p, rest = jnp.exp(_teacher(a)), (jnp.exp(log_p) * (1 - picks.sum(1))).sum(1)
            rows = (p * (_teacher(a) - at_ids)).sum(1)
            rows += (1 - p.sum(1)) * jnp.log((1 - p.sum(1)) / rest)
            return (_reduced(rows, a["weights"] * kept, options["reduction"]),)
        entropy = -(jnp.exp(log_p) * log_p).sum(1) * kept
        return -_picked(log_p, a), *[entropy] * options["return_entropy"]

    return Call(name, options, ours, plain)


def _ragged(name, options, dtype):
    def ours(a):
        x = _logits(a)
        if name == "sequence_softmax":
            return (jaxloss.sequence_softmax(x, lengths=LENGTHS, **options),)
        labels = [jnp.broadcast_to(a["weights"][:, None], x.shape)] * name.endswith("entropy")
        return (getattr(jaxloss, name)(x, *labels, a["ids"], SEGMENTS, **options),)

    def plain(a):
        x = _logits(a)
        ids = np.arange(SEGMENTS).repeat(LENGTHS) if name == "sequence_softmax" else a["ids"]
        log_p = x - jnp.log(jax.ops.segment_sum(jnp.exp(x), ids, SEGMENTS))[ids]
        if name != "segment_cross_entropy":
            return (log_p if "log" in name else jnp.exp(log_p),)
        losses = jax.ops.segment_sum(-a["weights"][:, None] * log_p, ids, SEGMENTS)
        return (_reduced(losses, jnp.ones_like(losses), options["reduction"]),)

    return Call(name, options, ours, plain, whole=name == "segment_cross_entropy")


def _compat(name, options, dtype):
    def ours(a):
        if name == "optax":
            return (optax.softmax_cross_entropy_with_integer_labels(_logits(a), a["labels"]),)
        return (paddle.cross_entropy(_logits(a), a["labels"], reduction="none"),)

    return Call(name, options, ours, lambda a: (_picked(jax.nn.log_softmax(_logits(a)), a),))


_LOSS, _HEAD = "reduction label_smoothing", "schedule chunk_size"
# Each function's builder, and the options that are drawn for it.
FUNCTIONS = {
    "linear_cross_entropy": (_head, f"{_LOSS} {_HEAD} softcap"),
    "linear_log_probs": (_head, "chunk_size softcap return_entropy"),
    "linear_distillation_loss": (_head, f"reduction {_HEAD}"),
    "linear_token_loss": (_head, f"reduction {_HEAD} softcap"),
    "linear_log_probs_at": (_head, f"{_HEAD} softcap"),
    "linear_top_k": (_head, "chunk_size softcap"),
    "linear_top_k_distillation_loss": (_head, f"reduction {_HEAD} softcap"),
    "cross_entropy": (_dense, f"{_LOSS} softcap"),
    "softmax_with_cross_entropy": (_dense, f"{_LOSS} softcap"),
    "sharded_cross_entropy": (_dense, _LOSS),
    "cross_entropy_from_probs": (_dense, _LOSS),
    "nll_loss": (_dense, _LOSS),
    "focal_loss": (_of_log_prob, "reduction softcap"),
    "log_probs": (_of_log_prob, "softcap return_entropy"),
    "sequence_softmax": (_ragged, ""),
    "segment_softmax": (_ragged, ""),
    "segment_log_softmax": (_ragged, ""),
    "segment_cross_entropy": (_ragged, "reduction"),
    "optax": (_compat, ""),
    "paddle": (_compat, ""),
}
_CHOICES = {
    "reduction": ["mean", "mean", "sum", "none"],
    "label_smoothing": [0.0, 0.0, 0.1],
    "softcap": [None, None, 4.0],
    "schedule": [None, "stored", "fast", "lean"],
    "chunk_size": [None, 3],
    "return_entropy": [False, True],
}


def takes(name, keyword):
    """Whether a function can run on a shard of the named axis that `keyword` stands for."""
    if keyword is None:
        return True
    if name in ("sharded_cross_entropy", "optax", "paddle"):
        return False
    if name == "log_probs":  # It sums nothing over the batch.
        return keyword == "vocab_axis_name"
    return keyword == "batch_axis_name" or FUNCTIONS[name][0] is not _ragged


def draw_call(random, name, dtype, **given):
    build, drawn = FUNCTIONS[name]
    options = {key: random.choice(_CHOICES[key]) for key in drawn.split()} | given
    if name == "sharded_cross_entropy":
        options["mesh"] = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))
    return build(name, options, dtype)
