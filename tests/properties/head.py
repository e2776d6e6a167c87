"""Draws calls of the fused head."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxloss
from tests import oracle
from tests.properties import checks
from tests.properties.checks import Data, Split, usually

_TRACED = {
    "linear_cross_entropy": "bias mask temperature weights class_weights label_smoothing z_loss",
    "linear_log_probs": "bias mask temperature",
    "linear_distillation_loss": "mask temperature weights",
}
_OF_THE_LOSS = ("softcap", "num_classes", "reduction", "ignore_index")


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

    @property
    def by_token(self):
        return self.options.get("reduction", "none") == "none"

    @property
    def product_bound(self):
        """The gradient of the logits is rounded to a half type for the products, at most twice."""
        return 2 * float(jnp.finfo(self.dtype).eps)

    def data(self, seed):
        rng, classes = np.random.default_rng(seed), self.options["num_classes"]
        mean = self.options.get("reduction") == "mean" and "normalizer" not in self.traced
        floats, others = checks.draw_options(rng, self.traced, self.batch, self.columns, not mean)
        kept, padding = others.get("mask", True), np.arange(self.columns) >= classes
        prefixes, garbage = ["", "teacher_"], {}
        if self.name != "linear_distillation_loss":
            labels, ignored = rng.integers(classes, size=self.batch), self.options["ignore_index"]
            others["labels"] = np.int32(np.where(rng.random(self.batch) < 0.25, ignored, labels))
            prefixes, kept = [""], kept & (others["labels"] != ignored)
        dropped = ~np.broadcast_to(kept, self.batch)
        for prefix in prefixes:
            hidden = rng.normal(size=(*self.batch, self.features))
            table = rng.normal(size=(self.columns, self.features)) / self.features**0.5
            table = (table * rng.choice([1.5, 1.5, 0.1, 4])).astype(jnp.dtype(self.dtype))
            pair = (
                table.astype(jnp.dtype(self.weight_dtype)),
                checks.junk(rng, padding, table.T.shape).T,
            )
            floats[f"{prefix}weight"], garbage[f"{prefix}weight"] = map(self.as_table, pair)
            floats[f"{prefix}hidden"] = hidden.astype(jnp.dtype(self.dtype))
            garbage[f"{prefix}hidden"] = checks.junk(rng, dropped[..., None], hidden.shape)
        if "bias" in self.traced:
            floats["bias"] = np.float32(rng.normal(size=self.columns) + rng.choice([0, -9]))
            garbage["bias"] = checks.junk(rng, padding, padding.shape)
        if self.dtype == "float64":
            floats = {key: value.astype(float) for key, value in floats.items()}
        count = 1 + self.options.get("return_entropy", False)
        cotangents = np.float32(rng.normal(size=(count, *self.batch * self.by_token)))
        return Data(floats, others, tuple(cotangents), garbage)

    def as_table(self, weight):
        """Turns a table into the call's layout, or back."""
        return weight if self.options["layout"] == "vh" else weight.T

    def program(self):
        split, options, rows = self.split, dict(self.options), ("data",)
        classes = None if self.columns % split.model else "model"
        weight = (classes, None) if options["layout"] == "vh" else (None, classes)
        specs = dict.fromkeys(("hidden", "teacher_hidden", "labels", "mask", "weights"), rows)
        specs |= {"weight": weight, "teacher_weight": weight, "bias": (classes,)}
        if split.way in ("mesh", "shard_map"):
            options |= {"vocab_axis_name": "model", "batch_axis_name": "data"}
        if split.way == "mesh":
            options["mesh"] = split.mesh
        results = [rows * self.by_token] * (1 + options.get("return_entropy", False))
        return checks.program(
            lambda **arrays: getattr(jaxloss, self.name)(**arrays, **options),
            split,
            specs,
            results,
            x64=self.dtype == "float64",
        )

    def reference(self, hidden, weight, bias=0.0, mask=True, labels=None, **floats):
        floats = {key: oracle.wide(x) for key, x in floats.items()}
        options = {key: self.options[key] for key in _OF_THE_LOSS if key in self.options}
        logits = oracle.wide(hidden) @ oracle.wide(self.as_table(weight)).T + oracle.wide(bias)
        classes, temperature = options["num_classes"], floats.get("temperature", 1)
        if self.name == "linear_cross_entropy":
            want = oracle.dense(logits, labels, mask=mask, **floats, **options)
            return [want.loss], want
        if self.name == "linear_log_probs":
            want = oracle.dense(logits, labels, mask=mask, reduction="none", **floats, **options)
            entropy = oracle.entropy(logits[..., :classes], temperature, options["softcap"])
            entropy = entropy * (mask & (labels != options["ignore_index"]))
            return [-want.loss, *[entropy] * self.options["return_entropy"]], None
        teacher = floats["teacher_hidden"] @ self.as_table(floats["teacher_weight"]).T
        pair = (z[..., :classes] / temperature for z in (teacher, logits))
        share = np.broadcast_to(mask * floats.get("weights", 1.0), self.batch)
        rows = share * oracle.divergence(self.options["divergence"], *pair)
        count = floats.get("normalizer", share.sum()) if options["reduction"] == "mean" else 1
        return [rows if self.by_token else rows.sum() / (count or 1)], None


@st.composite
def head_calls(draw, way="none", names=tuple(_TRACED), kernel=False):
    name, split = draw(st.sampled_from(names)), draw(checks.splits(way))
    batch = draw(st.sampled_from([(13,), (3, 4), (1,), (2, 1, 3), (40,)]))
    columns = draw(st.sampled_from([1100, 37, 1, 2, 128, 129, 2500]) | st.integers(1, 300))
    columns *= split.model if way == "shard_map" or draw(usually) else 1
    dtype = draw(st.sampled_from(["bfloat16", "float16"])) if kernel else draw(checks.dtypes)
    options = {
        "layout": draw(st.sampled_from(["vh", "hv"])),
        "chunk_size": draw(st.sampled_from([5, None, 1, 8, 1000])),
        "num_classes": columns - draw(st.sampled_from([columns // 3, 0, 0, columns - 1])),
    }
    route = draw(st.sampled_from(["stored", "fast", "lean", None, *["autodiff"] * (not kernel)]))
    options["implementation" if route == "autodiff" else "schedule"] = route
    traced = _TRACED[name].split()
    if kernel:
        options["implementation"] = "mosaic_gpu"
        spare = draw(st.sampled_from(["label_smoothing", "class_weights"]))  # It takes only one.
        traced = [key for key in traced if key != spare]
    if name == "linear_distillation_loss":
        options["divergence"] = draw(st.sampled_from(["js", "kl", "reverse_kl"]))
    else:
        options["softcap"] = draw(st.sampled_from([5.0, None, None]))
        options["ignore_index"] = draw(st.sampled_from([-100, 0]))
        options["return_entropy" if "log_probs" in name else "return_metrics"] = draw(usually)
    if name != "linear_log_probs":
        options["reduction"] = draw(st.sampled_from(["mean", "sum", "none"]))
        traced += ["normalizer"] * (options["reduction"] == "mean")
    return Head(
        name,
        (batch[0] * split.data, *batch[1:]),
        draw(st.sampled_from([5, 1, 16, 33])),
        columns,
        dtype,
        draw(st.sampled_from([dtype, "float32"])),
        draw(checks.subsets(*traced)),
        options,
        split,
    )
