"""Draws calls of the functions on segments."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxloss
from tests import oracle
from tests.properties import checks
from tests.properties.checks import Data, Split, usually

_NAMES = ("segment_cross_entropy", "segment_log_softmax", "segment_softmax", "sequence_softmax")


@dataclasses.dataclass(frozen=True)
class Ragged:
    name: str
    shape: tuple
    count: int
    dtype: str
    given: tuple  # How segments are described, and whether there is a mask.
    options: dict
    split: Split

    def data(self, seed):
        rng, size = np.random.default_rng(seed), self.shape[0]
        shares = rng.dirichlet(np.full(self.count + 1, rng.choice([0.1, 1])))
        lengths = np.int32(rng.multinomial(size, shares))[:-1]  # The last are padding.
        ids = np.int32(self._ids(lengths))
        if "segment_ids" in self.given and not self.options.get("indices_are_sorted"):
            ids = rng.permutation(np.where(ids < self.count, ids, rng.choice([-1, 2**31 - 1])))
        others = {
            "lengths": lengths,
            "offsets": np.int32([0, *lengths.cumsum()]),
            "segment_ids": np.int32(ids),
            "mask": rng.random(size) < 0.8,
        }
        others = {key: others[key] for key in self.given if key in others}
        absent = (ids < 0) | (ids >= self.count) | ~others.get("mask", np.True_)
        absent = absent.reshape(-1, *[1] * (len(self.shape) - 1))
        x = rng.normal(size=self.shape) * rng.choice([2, 0.01, 8]) + rng.choice([0, 200])
        floats = {"x": (x.round() if rng.random() < 0.2 else x).astype(jnp.dtype(self.dtype))}
        cotangent = np.float32(rng.integers(-2, 3, self.shape))
        if self.name == "segment_cross_entropy":
            labels = rng.random(self.shape) * (rng.random(self.shape) < 0.3)
            floats["labels"] = labels.astype(floats["x"].dtype)
            if "weights" in self.given:
                floats["weights"] = rng.uniform(0.1, 2, self.count).astype(floats["x"].dtype)
            shape = (self.count, *self.shape[1:]) * (self.options["reduction"] == "none")
            cotangent = np.float32(rng.normal(size=shape))
        garbage = {
            key: checks.junk(rng, absent, self.shape) for key in sorted({*floats} - {"weights"})
        }
        return Data(floats, others, (cotangent,), garbage)

    def _ids(self, lengths):
        return np.arange(self.count + 1).repeat([*lengths, self.shape[0] - lengths.sum()])

    def program(self):
        options = dict(self.options)
        if self.name != "sequence_softmax":
            options["num_segments"] = self.count
        if self.split.way == "shard_map":
            options["batch_axis_name"] = "data"
        return checks.program(
            lambda x, **arrays: getattr(jaxloss, self.name)(x, **arrays, **options),
            self.split,
            dict.fromkeys(("x", "labels", "segment_ids", "mask"), ("data",)),
            [() if self.name == "segment_cross_entropy" else ("data",)],
            x64=self.dtype == "float64",
        )

    def reference(
        self, x, labels=None, segment_ids=None, mask=True, lengths=None, offsets=None, weights=1.0
    ):
        ids = segment_ids
        if ids is None:
            ids = self._ids(np.diff(offsets) if lengths is None else lengths)
        if labels is not None:
            how = self.options["reduction"]
            return [
                oracle.segment_cross_entropy(x, labels, ids, self.count, mask, how, weights)
            ], None
        log_p = oracle.segment_log_softmax(x, ids, self.count, mask)
        return [log_p if "log" in self.name else np.exp(log_p)], None


@st.composite
def ragged_calls(draw, way="none", implementation=None):
    kernel, split = implementation == "mosaic_gpu", draw(checks.splits(way))
    name = "sequence_softmax" if kernel else draw(st.sampled_from(_NAMES))
    size = draw(st.sampled_from([1100, 1, 31, 32, 65, 4100]) | st.integers(1, 300)) * split.data
    if name == "sequence_softmax":
        given = (draw(st.sampled_from(["lengths", "offsets"])),)
        options = {}
    else:
        given = ("segment_ids", *draw(checks.subsets("mask")))
        options = {"indices_are_sorted": draw(usually)}
    if name == "segment_cross_entropy":
        options = {"reduction": draw(st.sampled_from(["mean", "none", "sum"]))}
        given += draw(checks.subsets("weights"))
    options["implementation"] = implementation
    shape = (size, *draw(st.sampled_from([(3,), (), (1,), (2, 2)])))
    dtype = draw(checks.dtypes.filter(lambda name: not kernel or name != "float64"))
    return Ragged(name, shape, draw(st.sampled_from([7, 1, 2, 40])), dtype, given, options, split)
