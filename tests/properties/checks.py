"""Runs a drawn call with all its gradients, and compares it with the oracle."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.helpers import AUTO, EXPLICIT, cpu_mesh, place

# Hypothesis starts with the first of each choice, which is therefore the harder one.
usually = st.sampled_from([True, False])
dtypes = st.sampled_from(["float32", "bfloat16", "float16", "float64"])
seeds = st.integers(0, 2**32 - 1)
_SAMPLE = 16


def subsets(*names):
    return st.tuples(*[usually] * len(names)).map(
        lambda chosen: tuple(name for name, on in zip(names, chosen, strict=True) if on)
    )


@dataclasses.dataclass(frozen=True)
class Split:
    """How a call meets a mesh of (data, model) devices."""

    way: str = "none"  # Or "arrays" that lie on it, a "mesh" argument too, or a "shard_map".
    data: int = 1
    model: int = 1
    explicit: bool = False

    @property
    def mesh(self):
        return cpu_mesh((self.data, self.model), EXPLICIT if self.explicit else AUTO)


def splits(way):
    if way == "none":
        return st.just(Split())
    shapes = st.sampled_from([(2, 2), (1, 4), (2, 3), (4, 1), (1, 1)])
    return st.builds(lambda shape, explicit: Split(way, *shape, explicit), shapes, usually)


@dataclasses.dataclass
class Data:
    """The arrays of one call. `garbage` replaces entries that must have no effect."""

    floats: dict
    others: dict
    cotangents: tuple
    garbage: dict = dataclasses.field(default_factory=dict)  # By name, 0 where an entry stays.

    def dirty(self):
        return self.floats | {
            key: np.where(junk == 0, self.floats[key], junk).astype(self.floats[key].dtype)
            for key, junk in self.garbage.items()
        }


def junk(rng, where, shape):
    return np.where(where, rng.choice([np.nan, np.inf, -np.inf, 6e4], shape), 0)


def draw_options(rng, names, batch, columns, signed):
    """Values for the traced options in `names`, as floats and others."""
    floats = {
        "weights": rng.uniform(-1 if signed else 0.1, 2, batch),
        "class_weights": rng.uniform(0.1, 2, columns) * (rng.random(columns) < 0.9),
        "label_smoothing": rng.choice([0.1, 0.37, 0, 1]),
        "temperature": rng.choice([0.5, 1, 3.3]),
        "z_loss": rng.choice([0.01, 0.2, 0]),
        "normalizer": rng.uniform(1, 9),
        "gamma": rng.choice([2, 0.5, 0, 3.7]),
    }
    others = {"mask": rng.random(batch) < rng.choice([0.7, 0.7, 0.7, 1, 0])}
    floats = {key: np.asarray(x, np.float32) for key, x in floats.items() if key in names}
    return floats, {key: np.asarray(x) for key, x in others.items() if key in names}


def program(function, split, specs, out_specs, x64):
    """From `Data` to the results of `function`, its metrics and its gradients.

    `specs` says how arguments lie, and `out_specs` how the results of a `shard_map` do.
    """

    def apart(arrays):
        results = function(**arrays)
        results = results if isinstance(results, tuple) else (results,)
        if isinstance(results[-1], jaxloss.Metrics):
            return results[:-1], results[-1]
        return results, None

    def whole(arrays):
        if split.way != "shard_map":
            return apart(arrays)
        in_specs = ({key: P(*specs.get(key, ())) for key in arrays},)
        results = tuple(P(*spec) for spec in out_specs)
        return jax.shard_map(apart, in_specs=in_specs, out_specs=(results, P()))(arrays)

    @jax.jit
    def step(floats, others, cotangents):
        def total(floats):
            results, metrics = whole(floats | others)
            # A cotangent of None is the constant 1, for which the kernel has a path of its own.
            pairs = zip(results, cotangents, strict=True)
            terms = (x if c is None else jnp.sum(x.astype(c.dtype) * c) for x, c in pairs)
            return functools.reduce(jnp.add, terms), (results, metrics)

        gradients, (results, metrics) = jax.grad(total, has_aux=True)(floats)
        return results, metrics, gradients

    def run(data):
        arrays, placed = (data.dirty(), data.others), split.way != "none"
        with jax.enable_x64(x64), jax.set_mesh(split.mesh) if placed else contextlib.nullcontext():
            if placed:
                arrays = [
                    {key: place(split.mesh, x, *specs.get(key, ())) for key, x in some.items()}
                    for some in arrays
                ]
            with jax.default_matmul_precision("highest"):
                return jax.device_get(step(*arrays, data.cotangents))

    return run


def agree(got, want, what, bound, size=1.0):
    """Within `bound` of the largest entry or of `size`, after a half type's own rounding."""
    rounding = float(jnp.finfo(got.dtype).eps) if got.dtype.itemsize < 8 else 0
    got, want = oracle.wide(got), oracle.wide(want)
    assert got.shape == want.shape, what
    size = np.abs(want[np.isfinite(want)]).max(initial=size)
    np.testing.assert_allclose(got, want, rounding, bound * size, equal_nan=False, err_msg=what)


def bound_for(dtype):
    return 1e-11 if dtype == "float64" else 2e-5


def against_the_oracle(found, reference, data, bound, product_bound=0.0):
    """`reference` gives results and metrics. Gradients in hidden states and weights may round."""
    results, metrics, gradients = found
    want, totals = reference(**data.floats, **data.others)
    for got, wanted in zip(results, want, strict=True):
        agree(got, wanted, "result", bound)
    for field in () if metrics is None else ("loss_sum", "nll_sum", "weight_sum", "correct"):
        agree(getattr(metrics, field), getattr(totals, field), field, bound)

    def slope(key, direction):
        stepped = data.floats | {key: oracle.wide(data.floats[key]) + 1e-30j * direction}
        pairs = zip(reference(**stepped, **data.others)[0], data.cotangents, strict=True)
        return sum((x.imag * (1 if c is None else c)).sum() for x, c in pairs) / 1e-30

    # A gradient in an option is a sum of terms as large as the losses, and may cancel.
    losses = np.abs(want[0][np.isfinite(want[0])]).max(initial=1.0)
    rng = np.random.default_rng(0)
    for key, gradient in gradients.items():
        assert gradient.dtype == data.floats[key].dtype and np.isfinite(oracle.wide(gradient)).all()
        if key in data.garbage:
            assert not gradient[data.garbage[key] != 0].any(), key
        if key.startswith("teacher"):
            assert not gradient.any()
            continue
        # The largest entries, and a sample of the others.
        order = np.argsort(-np.abs(oracle.wide(gradient)), axis=None)
        chosen = [*order[:_SAMPLE], *rng.permutation(order[_SAMPLE:])[:_SAMPLE]]
        flat = np.arange(gradient.size).reshape(gradient.shape)
        wanted = np.array([slope(key, flat == index) for index in chosen])
        rounded = product_bound * (key in ("hidden", "weight", "bias", "a", "b"))
        size = 1.0 if gradient.ndim > 1 else losses * (1 if gradient.ndim else 4)
        agree(gradient.reshape(-1)[chosen], wanted, key, max(bound, rounded), size)
