"""A small call of each public function, with every array argument and every option in use."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxloss
from tests.helpers import f32

NAMES = sorted(set(jaxloss.__all__) - {"Metrics", "TokenStats"})
_COLUMNS, _CLASSES, _FEATURES, _SEGMENTS = 40, 37, 3, 5

_TARGET = "labels mask weights class_weights label_smoothing normalizer"
_LOGITS = f"logits {_TARGET} temperature z_loss"
_ARRAYS = {
    "cross_entropy": _LOGITS,
    "softmax_with_cross_entropy": "logits soft mask class_mask class_weights temperature",
    "focal_loss": "logits labels mask weights class_weights normalizer temperature gamma",
    "log_probs": "logits labels mask class_mask temperature",
    "sharded_cross_entropy": _LOGITS,
    "cross_entropy_from_probs": "probs soft mask weights label_smoothing",
    "nll_loss": f"log_probs {_TARGET}",
    "linear_cross_entropy": f"hidden weight bias {_TARGET} temperature z_loss",
    "linear_log_probs": "hidden weight bias labels mask temperature",
    "linear_distillation_loss": (
        "hidden weight teacher_hidden teacher_weight bias mask weights temperature normalizer beta"
    ),
    "linear_token_loss": "hidden weight a b labels mask weights temperatures advantages factor",
    "linear_token_stats": "hidden weight bias labels mask temperatures",
    "linear_row_loss": "hidden weight bias mask weights temperature teacher_hidden factor",
    "linear_log_probs_at": "hidden weight bias ids mask temperatures",
    "linear_top_k": "hidden weight bias mask temperature",
    "linear_top_k_distillation_loss": (
        "hidden weight a b teacher_log_probs teacher_ids mask weights normalizer"
    ),
    "sequence_softmax": "x lengths",
    "segment_softmax": "x segment_ids mask",
    "segment_log_softmax": "x segment_ids mask",
    "segment_cross_entropy": "logits soft segment_ids mask segment_weights",
}
BY_ROW = set(["logits", "probs", "log_probs", "x", "hidden", "teacher_hidden"])
BY_ROW |= {"labels", "mask", "weights", "segment_ids", "temperatures", "advantages"}
BY_ROW |= {"ids", "teacher_ids", "teacher_log_probs", "class_mask"}


def arguments(name, rows=70, seed=0, dtype=np.float32):
    """The floating arguments, and the others."""
    rng = np.random.default_rng(seed)
    wide, kept = rng.normal(size=(rows, _COLUMNS)) * 2, rng.random(rows) < 0.8
    soft = rng.random(wide.shape) * (rng.random(wide.shape) < 0.7) / 8
    main = {
        **dict.fromkeys(("logits", "x"), wide),
        "log_probs": -abs(wide),
        "probs": 1 / (1 + wide**2),
        "soft": soft,
        **{key: rng.normal(size=(rows, _FEATURES)) for key in ("hidden", "teacher_hidden")},
        **{key: rng.normal(size=(_COLUMNS, _FEATURES)) for key in ("weight", "teacher_weight")},
    }
    floats = {key: x.astype(dtype) for key, x in main.items()} | {
        "bias": f32(rng.normal(size=_COLUMNS)),
        "weights": f32(rng.random(rows) + 0.1),
        "class_weights": f32(rng.random(_COLUMNS) + 0.1),
        **{key: f32(rng.uniform(0.1, 0.3)) for key in ("label_smoothing", "z_loss")},
        **{key: f32(rng.uniform(1.5, 3)) for key in ("temperature", "normalizer")},
        **{key: f32(rng.uniform(0.2, 0.8)) for key in ("beta", "factor")},
        **{key: f32(rng.uniform(0.5, 2, rows)) for key in ("temperatures", "advantages")},
        "a": f32(rng.normal(size=(_FEATURES, 2)) / 2),
        "b": f32(rng.normal(size=(2, _COLUMNS)) / 2),
        "teacher_log_probs": f32(np.log(rng.dirichlet(np.ones(4), rows)[:, :3])),
        "gamma": f32(rng.uniform(0.5, 3)),
        "segment_weights": f32(rng.random(_SEGMENTS) + 0.1),
    }
    ids = rng.random((rows, _CLASSES)).argsort()[:, :3].astype(np.int32)
    ids[1:2] = ids[2:3, 1] = -100
    others = {
        "labels": np.int32(np.where(np.arange(rows) == 1, -100, rng.integers(_CLASSES, size=rows))),
        "mask": kept,
        **dict.fromkeys(("ids", "teacher_ids"), ids),
        "segment_ids": rng.integers(-1, _SEGMENTS - 1, size=rows, dtype=np.int32),
        "lengths": np.int32([rows // (2 + seed), 0, rows // 3]),
    }
    others["class_mask"] = (np.arange(_COLUMNS)[None] % 2 == 0) | (rng.random(wide.shape) < 0.5)
    if "class_mask" in _ARRAYS[name]:
        others["labels"] &= ~1  # The masks of all seeds keep the even classes.
    return tuple(
        {key.replace("soft", "labels"): some[key] for key in _ARRAYS[name].split() if key in some}
        for some in (floats, others)
    )


def _options(name):
    logit, metrics = {"softcap": 9.0, "num_classes": _CLASSES}, {"return_metrics": True}
    head = {"chunk_size": 32, "precision": "highest"}
    if name == "sharded_cross_entropy":
        mesh = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))
        return logit | metrics | {"mesh": mesh}
    return {
        "cross_entropy": logit | metrics,
        "softmax_with_cross_entropy": logit,
        "focal_loss": logit | metrics,
        "log_probs": logit | {"return_entropy": True},
        "nll_loss": metrics,
        "linear_cross_entropy": logit | metrics | head,
        "linear_log_probs": logit | head | {"return_entropy": True},
        "linear_distillation_loss": head | {"num_classes": _CLASSES, "divergence": "js"},
        "linear_token_loss": logit | head | {"with_entropy": True},
        "linear_token_stats": logit | head | {"with_argmax": True},
        "linear_row_loss": logit | head,
        "linear_log_probs_at": logit | head,
        "linear_top_k": logit | head | {"k": 3},
        "linear_top_k_distillation_loss": logit | head,
    }.get(name, {"num_segments": _SEGMENTS} if name.startswith("segment") else {})


def call(name, floats, others, **options):
    given, first = floats | others, ()
    if "a" in given:
        given["adapter"] = given.pop("a"), given.pop("b")
    if "segment_weights" in given:
        given["weights"] = given.pop("segment_weights")
    if "temperatures" in given:
        given["temperature"] = given.pop("temperatures")
    if name == "linear_token_loss":
        factor = given.pop("factor")
        first = (
            lambda log_p, entropy, advantage: -advantage * jnp.exp(log_p) - factor * entropy,
            *map(given.pop, ("hidden", "weight", "labels", "advantages")),
        )
    if name == "linear_row_loss":
        factor = given.pop("factor")
        first = (
            lambda logits, x: (
                factor * jax.nn.logsumexp(logits)
                - jnp.tanh(logits[: len(x)] * x.astype(logits.dtype)).sum()
            ),
            *map(given.pop, ("hidden", "weight", "teacher_hidden")),
        )
    return getattr(jaxloss, name)(*first, **given, **_options(name) | options)


def scalar(name, **options):
    """A function of `arguments(name)` that is not linear in any result."""

    def total(floats, others):
        results = call(name, floats, others, **options)
        results = results if isinstance(results, tuple) else (results,)
        arrays = (x for x in results if not isinstance(x, jaxloss.Metrics | None))
        wide = (x.astype(float) for x in arrays)
        return sum(jnp.square(jnp.where(x == -jnp.inf, 0, x)).sum() for x in wide)

    return total
