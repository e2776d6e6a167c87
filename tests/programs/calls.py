"""Draws a call of any public function, together with its unfused formula in plain JAX.

All calls take the same arrays, so that a program can mix them. A loss on logits gets those of the
head, and a ragged one takes their rows as its entries.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxloss
from jaxloss.compat import optax, paddle
from tests.programs import token_losses
from tests.properties import checks

ROWS, FEATURES, CLASSES, SEGMENTS = 8, 5, 12, 3
LENGTHS = (3, 0, 5)
_NEXT = 5  # From a token's label to its second class.
FLOATS = ("hidden", "weight", "bias", "weights", "temperature")
# The dimension of each array that a named axis splits, by the keyword that names it.
SPLIT = {
    "vocab_axis_name": {"weight": 0, "bias": 0, "teacher_weight": 0, "fills": 0, "one_hot": 1},
    "batch_axis_name": dict.fromkeys(
        ("hidden", "weights", "labels", "ids", "teacher_hidden", "one_hot"), 0
    ),
}
# How many rows count on each of two devices. In chunks of 3, their loops would differ in length.
_COUNTS = ((4, 1), (3, 4), (0, 4), (4, 3), (2, 0))


def draw_arrays(seed):
    """`fills` is added to the logits of the calls that can ban a class."""
    rng, fill = np.random.default_rng(seed), checks.fill_for(seed, np.float32)
    labels, fills = rng.integers(CLASSES, size=ROWS, dtype=np.int32), np.zeros(CLASSES, np.float32)
    if fill is not None:
        labels = rng.choice(labels[:3], ROWS)
        unread = np.setdiff1d(np.arange(CLASSES), [labels, (labels + _NEXT) % CLASSES])
        fills[rng.permutation(unread)[1:]] = fill
    kept = [rng.permutation(ROWS // 2) < count for count in _COUNTS[seed % len(_COUNTS)]]
    labels = np.where(np.concatenate(kept), labels, np.int32(-100))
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
        "labels": labels,
        "one_hot": np.float32(labels[:, None] == np.arange(CLASSES)),
        "fills": fills,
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
    by_shard: bool = False  # `plain` takes the arrays of one shard too, as it has collectives.


def _logits(a):
    return a["hidden"] @ a["weight"].T + a["bias"][None]


def _fills(a, options):
    """Smoothing would put mass on a banned class, so such a call has none."""
    return a["fills"] if not options.get("label_smoothing") else jnp.zeros_like(a["fills"])


def _tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _picked(log_p, a):
    """Each row's negative log-likelihood, or 0 if it is ignored."""
    return -(log_p * jax.nn.one_hot(a["labels"], CLASSES)).sum(1)


def _reduced(rows, shares, reduction):
    rows = rows * shares
    return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / shares.sum()}[reduction]


def _final(logits, a, options):
    """Any fill bans its class, but a soft-cap makes a finite one its own lower bound."""
    cap, fills = options.get("softcap"), _fills(a, options)[None]
    if cap:
        logits = jnp.where(fills < 0, -cap, cap * jnp.tanh(logits / cap))
    # The exponential of -1e4 is exactly 0, and unlike -inf it can be multiplied by that.
    return jnp.where(fills == -jnp.inf if cap else fills < 0, -1e4, logits / a["temperature"])


def _log_softmax(logits, a, options):
    return jax.nn.log_softmax(_final(logits, a, options))


def _plain_loss(log_p, a, options):
    smoothing = options.get("label_smoothing", 0)
    rows = (1 - smoothing) * _picked(log_p, a) - smoothing * log_p.mean(1)
    return _reduced(rows, a["weights"] * (a["labels"] >= 0), options["reduction"])


def _dense(name, options, dtype):
    passed = {key: x for key, x in options.items() if key != "labels"}

    def ours(a):
        logits, extra = _logits(a) + _fills(a, options)[None], {"temperature": a["temperature"]}
        if name in ("nll_loss", "cross_entropy_from_probs"):
            logits, extra = _likelihoods(_logits(a)), {}
        function, labels = getattr(jaxloss, name), a[options["labels"]]
        return _tuple(function(logits, labels, weights=a["weights"], **extra, **passed))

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
        return _tuple(getattr(jaxloss, name)(_logits(a) + a["fills"][None], **given, **options))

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
    return jnp.where(labels < 0, labels, (labels + jnp.array([[0, _NEXT]])) % CLASSES)


def _teacher(a):
    return jax.nn.log_softmax(a["teacher_hidden"])[:, :2]


def _token_loss(name, options, dtype):
    drawn = token_losses.TokenLoss(options["steps"])
    passed = {key: x for key, x in options.items() if key != "steps"}
    rows, classes = options.get("batch_axis_name", ()), options.get("vocab_axis_name", ())

    def bind(a):
        own = a["weights"].mean() + a["weight"].mean()
        return drawn.bind(a["weights"], a["labels"], a["temperature"], own, rows or classes)

    def ours(a):
        (loss, arguments), head = bind(a), (a[key].astype(dtype) for key in ("hidden", "weight"))
        given = {"bias": a["bias"] + a["fills"], "temperature": a["temperature"]} | passed
        if name == "linear_row_loss":

            def of_row(logits, label, *others):
                return loss(jax.nn.log_softmax(logits)[label], *others)

            given["mask"] = a["labels"] >= 0
            return (jaxloss.linear_row_loss(of_row, *head, a["labels"], *arguments, **given),)
        return (jaxloss.linear_token_loss(loss, *head, a["labels"], *arguments, **given),)

    def plain(a):
        z, kept = _final(_logits(a), a, options), a["labels"] >= 0
        picked, total = lax.psum(((z * a["one_hot"]).sum(1), jnp.exp(z).sum(1)), classes)
        losses = token_losses.unfused(*bind(a), picked - jnp.log(total), kept)
        total, count = lax.psum((losses.sum(), kept.sum()), rows)
        return ({"none": losses, "sum": total, "mean": total / count}[options["reduction"]],)

    return Call(name, options, ours, plain, by_shard=True)


def _head(name, options, dtype):
    def ours(a):
        given = {key: a[key].astype(dtype) for key in ("hidden", "weight")}
        keys = {
            "linear_cross_entropy": "labels bias weights",
            "linear_log_probs": "labels bias",
            "linear_token_stats": "labels bias",
            "linear_distillation_loss": "teacher_hidden teacher_weight weights",
            "linear_top_k_distillation_loss": "bias weights",
        }.get(name, "bias")
        given |= {key: a[key] for key in keys.split()}
        given["bias"] = given.get("bias", 0) + _fills(a, options)
        given |= {"teacher_bias": a["fills"]} if "teacher_weight" in given else {}
        if options.get("implementation") != "mosaic_gpu":  # Its gradient would leave the kernel.
            given["temperature"] = a["temperature"]
        last = {"linear_log_probs_at": (_ids(a),), "linear_top_k": (2,)}.get(name, ())
        if name == "linear_top_k_distillation_loss":
            last = _teacher(a), _ids(a)
        arrays = given.pop("hidden"), given.pop("weight"), *last
        results = _tuple(getattr(jaxloss, name)(*arrays, **given, **options))
        return results[: {"linear_top_k": 1, "linear_token_stats": 2}.get(name)]

    def plain(a):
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
        if name == "linear_top_k_distillation_loss":
            p, rest = jnp.exp(_teacher(a)), (jnp.exp(log_p) * (1 - picks.sum(1))).sum(1)
            rows = (p * (_teacher(a) - at_ids)).sum(1)
            rows += (1 - p.sum(1)) * jnp.log((1 - p.sum(1)) / rest)
            return (_reduced(rows, a["weights"] * kept, options["reduction"]),)
        if name == "linear_token_stats":
            return -_picked(log_p, a), jax.nn.logsumexp(_final(_logits(a), a, options), 1) * kept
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
    "linear_token_loss": (_token_loss, f"reduction {_HEAD} softcap"),
    "linear_log_probs_at": (_head, f"{_HEAD} softcap"),
    "linear_top_k": (_head, "chunk_size softcap"),
    "linear_top_k_distillation_loss": (_head, f"reduction {_HEAD} softcap"),
    "linear_token_stats": (_head, f"{_HEAD} softcap"),
    "linear_row_loss": (_token_loss, f"reduction {_HEAD} softcap"),
    "cross_entropy": (_dense, f"{_LOSS} labels softcap"),
    "softmax_with_cross_entropy": (_dense, f"{_LOSS} labels softcap"),
    "sharded_cross_entropy": (_dense, f"{_LOSS} labels"),
    "cross_entropy_from_probs": (_dense, f"{_LOSS} labels"),
    "nll_loss": (_dense, f"{_LOSS} labels"),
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
    "labels": ["labels", "one_hot"],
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
    if FUNCTIONS[name][0] is _token_loss:  # Any steps that are given come with up to one more.
        named = "vocab_axis_name" in options or "batch_axis_name" in options
        steps = list(token_losses.STEPS if named else token_losses.LOCAL)
        if name == "linear_row_loss":
            # One shard of the classes evaluates each token, for the sum of all shards' cotangents.
            apart = "vocab_axis_name" in options
            steps = [x for x in token_losses.LOCAL if not (apart and "custom_vjp" in x)]
        first = options.get("steps") or [random.choice(steps)]
        options["steps"] = (*first, *random.choices(steps, k=random.randrange(2)))
    if name == "sharded_cross_entropy":
        options["mesh"] = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))
    return build(name, options, dtype)
