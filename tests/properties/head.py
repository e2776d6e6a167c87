"""Draws calls of the fused head."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxloss
from tests import oracle
from tests.programs.token_losses import LOCAL, TokenLoss
from tests.properties import checks
from tests.properties.checks import Data, Split, usually

_ALL = "bias adapter mask temperature"
TRACED = {
    "linear_cross_entropy": f"{_ALL} weights class_weights label_smoothing z_loss",
    "linear_log_probs": _ALL,
    "linear_distillation_loss": f"{_ALL} weights teacher_bias beta",
    "linear_token_loss": f"{_ALL} weights",
    "linear_log_probs_at": _ALL,
    "linear_top_k": _ALL,
    "linear_top_k_distillation_loss": f"{_ALL} weights beta",
    "linear_token_stats": _ALL,
    "linear_row_loss": f"{_ALL} weights",
}
_WITH_LABELS = "linear_cross_entropy linear_log_probs linear_token_loss linear_token_stats".split()  # noqa: SIM905
_WITH_LABELS.append("linear_row_loss")
NAMES = tuple(TRACED)
_WIDTHS = st.sampled_from([1100, 37, 1, 2, 128, 129, 2500]) | st.integers(1, 300)
_OF_THE_LOSS = ("softcap", "num_classes", "reduction", "ignore_index")
_OF_THE_STUDENT = ("divergence", "tail", "reduction", "ignore_index")


def token_loss(xp, factor, log_p, *others):
    """It closes over `factor`, and is not finite at the zeros that pad a chunk."""
    *entropy, advantage = others
    return -factor * xp.log(advantage) * xp.exp(log_p / 4) - sum(entropy) ** 2 / 8


def row_loss(xp, factor, at_label, log_p, total, advantage):
    """Like `token_loss`, of the label's and all log-probabilities and of the logsumexp."""
    return token_loss(xp, factor, at_label, advantage) + (xp.exp(log_p) ** 2).sum(-1) + total / 8


def on_logits(factor, logits, label, advantage):
    log_p = jax.nn.log_softmax(logits)
    return row_loss(jnp, factor, log_p[label], log_p, jax.nn.logsumexp(logits), advantage)


@dataclasses.dataclass(frozen=True)
class Head:
    name: str
    batch: tuple
    features: int
    columns: int
    dtype: str
    weight_dtype: str
    traced: tuple
    options: dict
    split: Split
    slots: int = 0  # K, for the functions with several classes for each token.
    temperatures: bool = False  # Whether each token has its own.
    adapter_dtype: str | None = None  # By default, that of the weight.
    chained: bool = False  # Whether the teacher's top classes come from `linear_top_k`.
    token_loss: TokenLoss | None = None  # In place of the one above. The oracle cannot state it.

    @property
    def by_token(self):
        return self.options.get("reduction", "none") == "none"

    @property
    def x64(self):
        return self.dtype == "float64"

    @property
    def results(self):
        """How each result lies on the mesh."""
        two = self.options.get("return_entropy", self.name == "linear_top_k")
        if self.name == "linear_token_stats":
            return [("data",)] * (3 + self.options["with_entropy"])
        return [("data",) * self.by_token] * (1 + two)

    @property
    def widened(self):
        """Whether the call asks to multiply in float32, even if its hidden states are narrower."""
        types = self.weight_dtype, self.adapter_dtype if "adapter" in self.traced else None
        return self.options.get("precision") == "highest" and "float32" in types and not self.x64

    @property
    def product_dtype(self):
        return jnp.dtype("float32" if self.widened else self.dtype)

    @property
    def teacher_softcap(self):
        cap = self.options.get("teacher_softcap")
        return self.options["softcap"] if cap is None else cap or None

    @property
    def product_bound(self):
        """The gradient of the logits is rounded to a half type for the products, at most twice."""
        return 2 * float(jnp.finfo(self.product_dtype).eps)

    def filled_biases(self, fill):
        """The biases that can hold `fill` and leave the loss finite, and whether it bans there."""
        caps = {"bias": self.options["softcap"], "teacher_bias": self.teacher_softcap}
        # A soft-cap makes a finite fill an ordinary logit.
        bans = {
            key: fill == -np.inf or cap is None for key, cap in caps.items() if key in self.traced
        }
        student, teacher = bans.get("bias", False), bans.get("teacher_bias", False)
        infinite = student and "label_smoothing" in self.traced
        if self.name == "linear_distillation_loss":
            alone = {"kl": student > teacher, "reverse_kl": teacher > student, "js": False}
            infinite = alone[self.options["divergence"]]
        return {} if fill is None or infinite else bans

    def allowed(self, rng, seed):
        """The classes that a fill leaves."""
        classes, k = self.options["num_classes"], self.slots
        counts = [max(k - 1, 1), k, 2 * k + 1] if self.chained else [k, k + 2, 2 * classes // 3]
        return rng.permutation(classes)[: max(counts[seed % 3], 1 if self.chained else k, 1)]

    def data(self, seed):
        rng, classes = np.random.default_rng(seed), self.options["num_classes"]
        mean = self.options.get("reduction") == "mean" and "normalizer" not in self.traced
        sizes, parts = (self.batch, self.columns), self.split.data
        floats, others = checks.draw_options(rng, self.traced, *sizes, not mean, parts)
        fill = checks.fill_for(seed, "float64" if self.x64 else "float32")
        filled = self.filled_biases(fill)
        allowed = self.allowed(rng, seed) if filled else np.arange(classes)
        kept, padding = others.get("mask", True), np.arange(self.columns) >= classes
        has_teacher = self.name == "linear_distillation_loss" or self.chained
        prefixes, garbage = ["", *["teacher_"] * has_teacher], {}
        if self.name in _WITH_LABELS:
            labels, ignored = rng.choice(allowed, self.batch), self.options["ignore_index"]
            counts = rng.random(self.batch) < 0.75
            if parts > 1 and "mask" not in others and rng.random() < 0.5:
                counts = checks.uneven(rng, self.batch, parts)
            others["labels"] = np.int32(np.where(counts, labels, ignored))
            kept = kept & (others["labels"] != ignored)
        elif "ignore_index" in self.options and not self.chained:
            shape = (*self.batch, self.slots)
            ids = allowed[rng.random((*self.batch, len(allowed))).argsort()[..., : self.slots]]
            if self.name == "linear_log_probs_at":
                ids = rng.choice(allowed[: rng.choice([3, classes])], shape)
            ids = np.where(
                rng.random(shape) < rng.choice([0.3, 0]), self.options["ignore_index"], ids
            )
            empty = ids == self.options["ignore_index"]
            kept = kept & ~empty.all(-1)
            others["ids" if self.name == "linear_log_probs_at" else "teacher_ids"] = np.int32(ids)
            if self.name != "linear_log_probs_at":
                p = rng.dirichlet(np.ones(self.slots + 1), self.batch)[..., :-1]
                possible = len(allowed) if filled.get("bias") else classes
                if self.slots == possible:  # There is no other class to take the rest.
                    p /= np.where(empty.any(-1), 1, p.sum(-1))[..., None]
                floats["teacher_log_probs"] = np.log(p).astype("f8" if self.x64 else "f4")
                unread = empty | ~np.broadcast_to(kept, self.batch)[..., None]
                garbage["teacher_log_probs"] = checks.junk(rng, unread, shape)
        dropped = ~np.broadcast_to(kept, self.batch)
        for prefix in prefixes:
            hidden = rng.normal(size=(*self.batch, self.features))
            table = rng.normal(size=(self.columns, self.features)) / self.features**0.5
            # The tail of a sharp teacher would drown in the rounding of its top classes.
            table *= 0.5 if prefix and self.chained else rng.choice([1.5, 1.5, 0.1, 4])
            # The oracle does not round the weights, so they must fit the type of their product.
            table = table.astype(self.product_dtype)
            pair = (
                table.astype(jnp.dtype(self.weight_dtype)),
                checks.junk(rng, padding, table.T.shape).T,
            )
            floats[f"{prefix}weight"], garbage[f"{prefix}weight"] = map(self.as_table, pair)
            floats[f"{prefix}hidden"] = hidden.astype(jnp.dtype(self.dtype))
            garbage[f"{prefix}hidden"] = checks.junk(rng, dropped[..., None], hidden.shape)
        banned = ~np.isin(np.arange(self.columns), allowed) & ~padding
        for key in sorted({"bias", "teacher_bias"} & set(self.traced)):
            bias = rng.normal(size=self.columns) / (1 + self.chained) + rng.choice([0, -9])
            garbage[key] = checks.junk(rng, padding, padding.shape)
            if key in filled:  # The oracle gets -inf for any fill that bans.
                bias[banned], garbage[key][banned] = (-np.inf, fill) if filled[key] else (fill, 0)
            floats[key] = bias if self.x64 else np.float32(bias)
        if "adapter" in self.traced:
            for key, shape in (("a", (self.features, 3)), ("b", (3, self.columns))):
                factor = (rng.normal(size=shape) / shape[0] ** 0.5).astype(self.product_dtype)
                floats[key] = factor.astype(jnp.dtype(self.adapter_dtype or self.weight_dtype))
            garbage["b"] = checks.junk(rng, padding, (3, self.columns))
        by_token = ["temperature"] * (self.temperatures and "temperature" in self.traced)
        if self.name in ("linear_token_loss", "linear_row_loss"):
            floats["factor"], by_token = np.float32(rng.normal()), [*by_token, "advantages"]
        for key in by_token:
            floats[key] = np.float32(rng.uniform(0.5, 3, self.batch))
            garbage[key] = checks.junk(rng, dropped, self.batch)
        size = 1.0
        if "beta" in self.traced:
            floats["beta"] = beta = np.float32([0.5, 1e-8, 0.1, 0.9, 1e-8, 1e-4, 1e-8][seed % 7])
            if self.options["divergence"] == "js":  # It is about `beta` times the "kl".
                # The oracle's own error is 1e-16 for any `beta`, which float64 would notice.
                size = min(max(10 * float(beta), 1e-3 * self.x64), 1)
        if self.x64:
            floats = {key: value.astype(float) for key, value in floats.items()}
        if self.name == "linear_row_loss" and "temperature" not in self.traced:
            # With no gradient beside the head's, the back end forms that of the logits.
            others |= {key: floats.pop(key) for key in ("factor", "advantages")}
            del garbage["advantages"]
        several = (self.slots,) * (self.name in ("linear_log_probs_at", "linear_top_k"))
        shape = (len(self.results), *self.batch * self.by_token, *several)
        cotangents = np.float32(rng.normal(size=shape))
        return Data(floats, others, tuple(cotangents), garbage, size)

    def as_table(self, weight):
        """Turns a table into the call's layout, or back."""
        return weight if self.options["layout"] == "vh" else weight.T

    def program(self):
        split, options, rows = self.split, dict(self.options), ("data",)
        classes = None if self.columns % split.model else "model"
        weight = (classes, None) if options["layout"] == "vh" else (None, classes)
        by_token = "hidden labels mask weights advantages ids teacher_log_probs".split()  # noqa: SIM905
        specs = dict.fromkeys([*by_token, *["temperature"] * self.temperatures], rows)
        specs |= {"weight": weight, "bias": (classes,), "b": (None, classes)}
        specs |= {f"teacher_{key}": spec for key, spec in specs.items()}
        if split.way in ("mesh", "shard_map"):
            options |= {"vocab_axis_name": "model", "batch_axis_name": "data"}
        if split.way == "mesh":
            options["mesh"] = split.mesh

        def call(**arrays):
            first = ()
            if "a" in arrays:
                arrays["adapter"] = arrays.pop("a"), arrays.pop("b")
            if self.name == "linear_token_loss":
                factor, advantages = arrays.pop("factor"), arrays.pop("advantages")
                loss, arguments = functools.partial(token_loss, jnp, factor), [advantages]
                if self.token_loss:
                    loss, arguments = self.token_loss.bind(advantages, arrays["labels"], factor)
                first = loss, *map(arrays.pop, ("hidden", "weight", "labels")), *arguments
            if self.name == "linear_row_loss":
                own, labels = dict(options), arrays.pop("labels")
                mask = arrays.pop("mask", True) & (labels != own.pop("ignore_index"))
                loss = functools.partial(on_logits, arrays.pop("factor"))
                first = *map(arrays.pop, ("hidden", "weight")), labels, arrays.pop("advantages")
                return jaxloss.linear_row_loss(loss, *first, mask=mask, **arrays, **own)
            if self.name == "linear_token_stats":
                *found, ids = jaxloss.linear_token_stats(**arrays, **options, with_argmax=True)
                return *(x for x in found if x is not None), ids.astype(found[0].dtype)
            if self.chained:
                teacher = {
                    key: arrays.pop(f"teacher_{key}") for key in ("hidden", "weight", "bias")
                }
                teacher |= {key: x for key, x in options.items() if key not in _OF_THE_STUDENT}
                top = jaxloss.linear_top_k(k=self.slots, mask=arrays.get("mask"), **teacher)
                arrays["teacher_log_probs"], arrays["teacher_ids"] = top
            results = getattr(jaxloss, self.name)(*first, **arrays, **options)
            if self.name == "linear_top_k":
                return results[0], results[1].astype(results[0].dtype)
            return results

        return checks.program(call, split, specs, self.results, x64=self.x64)

    def reference(self, hidden, weight, bias=0.0, mask=True, labels=None, **floats):
        ids = floats.pop("ids", floats.pop("teacher_ids", None))
        floats = {key: oracle.wide(x) for key, x in floats.items()}
        options = {key: self.options[key] for key in _OF_THE_LOSS if key in self.options}
        logits = oracle.wide(hidden) @ oracle.wide(self.as_table(weight)).T + oracle.wide(bias)
        if "a" in floats:
            logits = logits + oracle.wide(hidden) @ floats.pop("a") @ floats.pop("b")
        if self.name == "linear_cross_entropy":
            want = oracle.dense(logits, labels, mask=mask, **floats, **options)
            return [want.loss], want

        classes, temperature = options["num_classes"], floats.get("temperature", 1)
        logits, kept = logits[..., :classes], np.broadcast_to(mask, self.batch)
        log_q = oracle.final_log_probs(logits, temperature, options["softcap"])
        if self.name == "linear_top_k":
            log_q, ids = oracle.top_k(log_q.real, logits, self.slots)
            return [log_q * kept[..., None], np.where(kept[..., None], ids, -100)], None
        if "teacher_hidden" in floats:
            teacher = floats["teacher_hidden"] @ self.as_table(floats["teacher_weight"]).T
            teacher = (teacher + floats.get("teacher_bias", 0))[..., :classes]
            divisor = 1 if self.chained else temperature
            log_p = oracle.final_log_probs(teacher, divisor, self.teacher_softcap)
        if self.chained:
            floats["teacher_log_probs"], ids = oracle.top_k(log_p, teacher, self.slots)
        if labels is not None or ids is not None:
            ids = labels[..., None] if ids is None else ids
            ids = np.where((ids == options["ignore_index"]) | ~kept[..., None], -1, ids)
            kept, picked = (ids >= 0).any(-1), oracle.log_probs_at(log_q, ids)
        if self.name == "linear_log_probs_at":
            return [picked], None

        entropy = []
        if self.options.get("return_entropy") or self.options.get("with_entropy"):
            entropy = [oracle.entropy(logits, temperature, options["softcap"]) * kept]
        name, beta = self.options.get("divergence"), floats.get("beta", 0.5)
        if self.name == "linear_log_probs":
            return [picked[..., 0], *entropy], None
        if self.name in ("linear_token_stats", "linear_row_loss"):
            total = oracle.logsumexp(logits, temperature, options["softcap"]) * kept
        if self.name == "linear_token_stats":
            top = np.where(kept, logits.real.argmax(-1), -100)
            return [picked[..., 0], total, *entropy, top], None
        if self.name == "linear_row_loss":
            rows = row_loss(
                np, floats["factor"], picked[..., 0], log_q, total, floats["advantages"]
            )
        elif self.name == "linear_token_loss":
            rows = token_loss(np, floats["factor"], picked[..., 0], *entropy, floats["advantages"])
        elif self.name == "linear_distillation_loss":
            rows = oracle.divergence(name, log_p, log_q, beta)
        else:
            teacher = floats["teacher_log_probs"]
            rows = oracle.top_k_divergence(name, self.options["tail"], teacher, ids, log_q, beta)
        share = kept * floats.get("weights", 1.0)
        count = 1
        if options["reduction"] == "mean":
            count = floats.get("normalizer", share.sum())
            rows = rows + (0 if "normalizer" in floats else oracle.if_signed(share))
        return [share * rows if self.by_token else (share * rows).sum() / (count or 1)], None


@st.composite
def head_calls(draw, way="none", names=NAMES, kernel=False, chained=False, widths=_WIDTHS):
    name, split = draw(st.sampled_from(names)), draw(checks.splits(way))
    batch = draw(st.sampled_from([(13,), (3, 4), (1,), (2, 1, 3), (40,)]))
    columns = draw(widths)
    columns *= split.model if way == "shard_map" or draw(usually) else 1
    dtype = draw(st.sampled_from(["bfloat16", "float16"])) if kernel else draw(checks.dtypes)
    options = {
        "layout": draw(st.sampled_from(["vh", "hv"])),
        "chunk_size": draw(st.sampled_from([5, None, 1, 8, 1000])),
        "num_classes": columns - draw(st.sampled_from([columns // 3, 0, 0, columns - 1])),
    }
    route = draw(st.sampled_from(["stored", "fast", "lean", None, *["autodiff"] * (not kernel)]))
    options["implementation" if route == "autodiff" else "schedule"] = route
    traced = TRACED[name].split()
    if kernel:
        options["implementation"] = "mosaic_gpu"
        spare = draw(st.sampled_from(["label_smoothing", "class_weights"]))  # It takes only one.
        traced = [key for key in traced if key != spare]
    # A chained call is hardest for "kl" with a bucket and no cap, so it starts from the other end.
    order = slice(None, None, -1 if chained else 1)
    options["softcap"] = draw(st.sampled_from([5.0, None, None][order]))
    slots = min(draw(st.sampled_from([4, 1, 9, 40])), options["num_classes"])
    if not kernel:
        options["precision"] = draw(st.sampled_from([None, "highest"]))
    if "distillation" in name:
        options["divergence"] = draw(st.sampled_from(["js", "reverse_kl", "kl"][order]))
    if name not in ("linear_distillation_loss", "linear_top_k"):
        options["ignore_index"] = draw(st.sampled_from([-100, 0]))
    tails = [*["renormalize", "bucket"][order], *["zero"] * (options.get("divergence") == "kl")]
    key, values = {
        "linear_cross_entropy": ("return_metrics", [True, False]),
        "linear_log_probs": ("return_entropy", [True, False]),
        "linear_distillation_loss": ("teacher_softcap", [3.0, None, 0]),
        "linear_token_loss": ("with_entropy", [True, False]),
        "linear_log_probs_at": ("preferred_element_type", [None]),
        "linear_top_k": ("k", [slots]),
        "linear_top_k_distillation_loss": ("tail", tails),
        "linear_token_stats": ("with_entropy", [False, True]),
        "linear_row_loss": ("preferred_element_type", [None]),
    }[name]
    options[key] = draw(st.sampled_from(values))
    if "weights" in traced:
        options["reduction"] = draw(st.sampled_from(["mean", "sum", "none"]))
        traced += ["normalizer"] * (options["reduction"] == "mean")
    traced = draw(checks.subsets(*traced))
    if chained:  # Either no class is left for the tail, or enough to outweigh its rounding error.
        slots = max(min(slots, (options["num_classes"] - 1) // 2), 1)
        traced, options["ignore_index"] = tuple(sorted({*traced, "bias", "teacher_bias"})), -100
    types = st.sampled_from([dtype, "float32"])
    return Head(
        name,
        (batch[0] * split.data, *batch[1:]),
        draw(st.sampled_from([5, 1, 16, 33])),
        columns,
        dtype,
        draw(types),
        traced,
        options,
        split,
        slots,
        draw(usually),
        draw(types),
        chained,
    )


@st.composite
def token_loss_calls(draw, way="none"):
    call = draw(head_calls(way, ("linear_token_loss",)))
    steps = tuple(draw(st.lists(st.sampled_from(list(LOCAL)), min_size=1, max_size=3)))
    options = call.options | {"with_entropy": False}
    return dataclasses.replace(call, options=options, token_loss=TokenLoss(steps))
