"""Draws calls of the losses over a dense class axis."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxloss
from tests import oracle
from tests.helpers import plain_loss
from tests.properties import checks
from tests.properties.checks import Data, Split, usually

_FUNCTIONS = {"probs": jaxloss.cross_entropy_from_probs, "log_probs": jaxloss.nll_loss}


@dataclasses.dataclass(frozen=True)
class Dense:
    kind: str
    shape: tuple
    dtype: str
    labels: str  # Their type.
    traced: tuple
    options: dict
    split: Split
    function: str = "cross_entropy"
    class_mask: tuple | None = None  # Its shape.
    unit: bool = True  # Whether the cotangent of a sum or a mean is the constant 1.

    @property
    def axis(self):
        return self.options["axis"] % len(self.shape)

    @property
    def batch(self):
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]

    @property
    def classes(self):
        return self.options.get("num_classes", self.shape[self.axis])

    @property
    def entropy(self):
        return self.options.get("return_entropy", False)

    @property
    def soft(self):
        return "float" in self.labels

    @property
    def reduction(self):
        return self.options.get("reduction", "none")

    def data(self, seed):
        rng, shape, axis = np.random.default_rng(seed), self.shape, self.axis
        column = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
        mean = self.reduction == "mean" and "normalizer" not in self.traced
        sizes = self.batch, shape[axis]
        floats, others = checks.draw_options(rng, self.traced, *sizes, not mean, self.split.data)
        kept = others.get("mask", np.ones(self.batch, bool))

        x = rng.normal(size=shape) * rng.choice([2, 2, 0.01, 8]) + rng.choice([0, 0, -9])
        x = x.round() if rng.random() < 0.2 else x  # Ties.
        if self.kind == "probs":
            x = 0.01 + 1 / (1 + x * x)
        has = np.broadcast_to(column < self.classes, shape)
        if self.class_mask is not None:
            others["class_mask"] = np.asarray(rng.random(self.class_mask) < rng.choice([0.7, 0.1]))
            has = has & np.broadcast_to(others["class_mask"], shape)
        if self.soft:
            y = rng.random(shape) * (rng.random(shape) < 0.6) * 3 / self.classes
            if seed % 2:  # One-hot, with rows of zeros for the padding.
                y = column == np.expand_dims(rng.integers(shape[axis], size=self.batch), axis)
                y = y & np.expand_dims(rng.random(self.batch) < 0.7, axis)
            floats["labels"] = y.astype(jnp.dtype(self.labels))
            labelled = floats["labels"] != 0
            masked, kept = ~kept, kept & (labelled & has).any(axis)
        else:
            y = (has * (rng.random(shape) + (column < np.iinfo(self.labels).max))).argmax(axis)
            if self.class_mask is not None and np.any(y > np.iinfo(self.labels).max):
                others["class_mask"][...], has, y = False, has & False, y * 0
            ignored = self.options["ignore_index"]
            if ignored is not None and np.iinfo(self.labels).min <= ignored:
                y = np.where(rng.random(self.batch) < 0.25, ignored, y)
            others["labels"], kept = np.asarray(y, self.labels), kept & (y != ignored)
            labelled = column == np.expand_dims(y, axis)

        fill, capped = checks.fill_for(seed, self.dtype), self.options.get("softcap") is not None
        if self.soft and fill not in (None, -np.inf) and not capped:
            fill = max(fill, -1e9)  # A label's gradient is the fill, and must not overflow.
        bans = fill == -np.inf or not capped  # A soft-cap makes a finite fill an ordinary logit.
        smooths = "label_smoothing" in self.traced  # It would put mass on a banned class.
        if fill is not None and self.kind == "logits" and not (bans and smooths):
            filled = ~labelled & np.expand_dims(kept, axis) & (rng.random(shape) < 0.4)
            # The oracle gets -inf for any fill that bans, unless soft labels can tell them apart.
            x = np.where(filled, -np.inf if bans and not self.soft else fill, x)
        else:
            filled, fill = False, 0
        floats["x"] = x.astype(jnp.dtype(self.dtype))

        softmax = self.options.get("return_softmax", False)
        unused = ~has | np.expand_dims(~kept & (not softmax), axis)
        garbage = {"x": np.where(filled & bans, fill, checks.junk(rng, unused, shape))}
        if self.soft:  # An empty row has to stay empty, unless it is masked too.
            garbage["labels"] = checks.junk(rng, ~has | np.expand_dims(masked, axis), shape)
        if "weights" in floats:
            garbage["weights"] = checks.junk(rng, ~kept, self.batch)
        by_row = self.reduction == "none"
        cotangent = np.float32(rng.normal(size=self.batch * by_row))
        cotangents = [None if self.unit and not by_row else cotangent]
        cotangents += [np.float32(rng.normal(size=self.batch))] * self.entropy
        cotangents += [np.float32(rng.integers(-2, 3, shape))] * softmax
        if self.dtype == "float64":
            floats = {key: value.astype(float) for key, value in floats.items()}
        return Data(floats, others, tuple(cotangents), garbage)

    def program(self):
        split, options = self.split, dict(self.options)
        rows = ("data",) if self.batch else ()
        whole = [*rows, *[None] * len(self.batch[1:])]
        whole.insert(self.axis, None if self.shape[self.axis] % split.model else "model")
        specs = {"x": whole, "labels": whole if self.soft else rows, "mask": rows, "weights": rows}
        if self.class_mask is not None:
            pairs = zip(whole[len(whole) - len(self.class_mask) :], self.class_mask, strict=True)
            specs["class_mask"] = [name if size > 1 else None for name, size in pairs]
        function = _FUNCTIONS.get(self.kind, plain_loss)
        if self.function != "cross_entropy":
            function = getattr(jaxloss, self.function)
        elif split.way == "mesh":
            function = functools.partial(jaxloss.sharded_cross_entropy, mesh=split.mesh)
        if split.way == "shard_map":
            options |= {"vocab_axis_name": "model"}
            options |= {} if self.function == "log_probs" else {"batch_axis_name": rows}
        results = [rows if self.reduction == "none" else (), *[rows] * self.entropy]
        results += [whole] * options.get("return_softmax", False)
        return checks.program(
            lambda x, labels, **traced: function(x, labels, **traced, **options),
            split,
            specs,
            results,
            x64=self.dtype == "float64" or self.labels == "int64",
        )

    def reference(self, x, labels, **traced):
        options = {k: v for k, v in self.options.items() if not k.startswith(("return", "impl"))}
        traced = {key: x if "mask" in key else oracle.wide(x) for key, x in traced.items()}
        want = oracle.dense(
            x, labels, kind=self.kind, **traced, **options | {"reduction": self.reduction}
        )
        if self.function == "log_probs":
            return [-want.loss, *[want.entropy] * self.entropy], want
        return [want.loss, *[want.softmax] * self.options.get("return_softmax", False)], want


@st.composite
def dense_calls(
    draw,
    way="none",
    implementation=None,
    kinds=("logits",),
    indices=usually,
    function="cross_entropy",
):
    kind, split = draw(st.sampled_from(kinds)), draw(checks.splits(way))
    kernel = implementation == "mosaic_gpu"
    batch = draw(st.sampled_from([(5,), (3, 2), (1,), (2, 1, 3), (17,), ()]))
    batch = (batch[0] * split.data, *batch[1:]) if batch else ()
    columns = draw(st.sampled_from([37, 1, 2, 3, 32, 33, 64, 130, 257, 1028]) | st.integers(1, 300))
    columns *= split.model if way == "shard_map" or draw(usually) else 1
    axis = len(batch) - draw(st.integers(0, len(batch)))
    shape = (*batch[:axis], columns, *batch[axis:])

    dtype = draw(checks.dtypes.filter(lambda name: not kernel or name != "float64"))
    options = {
        "axis": axis - len(shape) * draw(usually),
        "reduction": draw(st.sampled_from(["mean", "none", "sum"])),
        "return_metrics": draw(usually),
    }
    if function == "cross_entropy" and not draw(indices):
        labels = draw(st.sampled_from(["float32", dtype]))
    else:
        labels = draw(st.sampled_from(["int32", "uint8", "int8", "int64"]))
        options["ignore_index"] = draw(st.sampled_from([-100, 0, 127, None]))
    names = ["mask", "weights", "class_weights", "label_smoothing"]
    names += ["normalizer"] * (options["reduction"] == "mean")
    if kind == "logits":
        names += ["temperature", "z_loss"]
        options["softcap"] = draw(st.sampled_from([5.0, None, None, 30.0]))
        options["num_classes"] = columns - draw(st.sampled_from([columns // 3, 0, 0, columns - 1]))
        options |= {"return_softmax": not draw(usually)}
    options["implementation"] = implementation
    traced, class_mask = draw(checks.subsets(*names)), None
    if kernel and ("label_smoothing" in traced or "float" in labels):
        traced = tuple(name for name in traced if name != "class_weights")
    if kind == "logits" and not kernel and draw(usually):
        class_mask = tuple(size if draw(usually) else 1 for size in shape)
        shorter = class_mask[draw(st.integers(0, len(shape))) :]
        # A vector that fits both the classes and another last axis is refused as ambiguous.
        fits = shorter in ((columns,), (columns // split.model,)) and axis != len(batch)
        class_mask = class_mask if fits else shorter
    if function == "focal_loss":
        traced = ("gamma", *(name for name in traced if name not in ("label_smoothing", "z_loss")))
        del options["return_softmax"]
    if function == "log_probs":
        traced = tuple(name for name in traced if name in ("mask", "temperature"))
        options = {k: v for k, v in options.items() if not k.startswith(("return", "reduction"))}
        options["return_entropy"] = draw(usually)
    unit = draw(usually)
    return Dense(kind, shape, dtype, labels, traced, options, split, function, class_mask, unit)
