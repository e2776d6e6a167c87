"""Runs a drawn call with all its gradients, and compares it with the oracle."""

import contextlib
import dataclasses
import faulthandler
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.helpers import AUTO, EXPLICIT, cpu_mesh, on_hopper, place

# Hypothesis starts with the first of each choice, which is therefore the harder one.
usually = st.sampled_from([True, False])
dtypes = st.sampled_from(["float32", "bfloat16", "float16", "float64"])
seeds = st.integers(0, 2**32 - 1)
_SAMPLE = 16


@contextlib.contextmanager
def deadline(seconds=300):
    """Ends the process after that time, since no exception can leave a collective that waits.

    Under xdist, the test then fails and another worker takes over the rest.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def interpreted(options):
    """Whether a call runs in the kernels' interpreter, where running costs more than compiling."""
    return options.get("implementation") == "mosaic_gpu" and not on_hopper()


def fill_for(seed, dtype):
    """The logit that bans a class, or None for no ban. Four seeds in a row give all four."""
    lowest = float(jnp.finfo(dtype).min)
    return (None, -np.inf, max(-1e9, lowest), lowest)[seed % 4]


def scales_for(seed):
    """Factors for the cotangents: just below 1e-20, just above 1e10, and one in between.

    They are powers of two, so they change no rounding.
    """
    return np.float32(2.0 ** np.array([-67, 34, np.random.default_rng(seed).integers(-67, 34)]))


def uneven(rng, batch, parts):
    """A mask whose `parts` devices keep unequal numbers of rows: all, none, a few or most."""
    rates = rng.permutation([1, 0, 0.25, 0.7])[:parts].repeat(np.prod(batch) // parts)
    return rng.random(batch) < rates.reshape(batch)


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
    size: float = 1.0  # What the errors of a result are relative to, if it is smaller itself.

    def dirty(self):
        return self.floats | {
            key: np.where(junk == 0, self.floats[key], junk).astype(self.floats[key].dtype)
            for key, junk in self.garbage.items()
        }

    @property
    def weights(self):
        return sorted({"weights", "class_weights"} & set(self.floats))

    def signed(self, seed):
        """With one slightly negative weight, which hardly changes their sum."""
        key = self.weights[seed % len(self.weights)]
        weights = self.floats[key].copy()
        weights.flat[0] = -0.01
        return dataclasses.replace(self, floats=self.floats | {key: weights})


def junk(rng, where, shape):
    return np.where(where, rng.choice([np.nan, np.inf, -np.inf, 6e4], shape), 0)


def draw_options(rng, names, batch, columns, signed, parts):
    """Values for the traced options in `names`, as floats and others, for `parts` devices."""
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
    if batch and parts > 1 and rng.random() < 0.5:
        others["mask"] = uneven(rng, batch, parts)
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
            watch = deadline() if placed else contextlib.nullcontext()
            with jax.default_matmul_precision("highest"), watch:
                return jax.device_get(step(*arrays, data.cotangents))

    return run


def agree(got, want, what, bound, size=1.0):
    """Within `bound` of the largest entry or of `size`, after a half type's own rounding.

    That includes float16's range: it rounds to a multiple of its smallest number, and its infinity
    stands for any number beyond its largest.
    """
    info, narrow = jnp.finfo(got.dtype), got.dtype == np.float16
    rounding = float(info.eps) if got.dtype.itemsize < 8 else 0
    got, want = oracle.wide(got), oracle.wide(want)
    assert got.shape == want.shape, what
    error = bound * np.abs(want[np.isfinite(want)]).max(initial=size)
    if narrow:
        got = np.where(got == np.inf, np.maximum(want, float(info.max)), got)
        got = np.where(got == -np.inf, np.minimum(want, float(info.min)), got)
        error += float(info.smallest_subnormal) / 2
    np.testing.assert_allclose(got, want, rounding, error, equal_nan=False, err_msg=what)


def bound_for(dtype):
    return 1e-11 if dtype == "float64" else 2e-5


def against_the_oracle(found, reference, data, bound, product_bound=0.0):
    """`reference` gives results and metrics. Gradients in hidden states and weights may round."""
    results, metrics, gradients = found
    want, totals = reference(**data.floats, **data.others)
    for got, wanted in zip(results, want, strict=True):
        agree(got, wanted, "result", bound, data.size)
    for field in () if metrics is None else ("loss_sum", "nll_sum", "weight_sum", "correct"):
        agree(getattr(metrics, field), getattr(totals, field), field, bound)

    def slope(key, direction):
        stepped = data.floats | {key: oracle.wide(data.floats[key]) + 1e-30j * direction}
        pairs = zip(reference(**stepped, **data.others)[0], data.cotangents, strict=True)
        return sum((x.imag * (1 if c is None else c)).sum() for x, c in pairs) / 1e-30

    rng = np.random.default_rng(0)
    for key, gradient in gradients.items():
        assert gradient.dtype == data.floats[key].dtype, key
        overflows = gradient.dtype == np.float16 and np.isinf(gradient)  # `agree` judges these.
        assert (np.isfinite(oracle.wide(gradient)) | overflows).all(), key
        if key in data.garbage:
            # A finite fill in place of -inf can get the floor that `with_entries` gives a row.
            sizes = np.abs(oracle.wide(gradient))
            floor = 2.0**-64 * sizes.max(initial=0, where=np.isfinite(sizes))
            allowed = floor * (key == "bias") * (data.floats[key] == -np.inf)
            assert (sizes <= allowed)[data.garbage[key] != 0].all(), key
        if key.startswith("teacher"):
            assert not gradient.any()
            continue
        # The largest entries, and a sample of the others.
        order = np.argsort(-np.abs(oracle.wide(gradient)), axis=None)
        chosen = [*order[:_SAMPLE], *rng.permutation(order[_SAMPLE:])[:_SAMPLE]]
        flat = np.arange(gradient.size).reshape(gradient.shape)
        wanted = np.array([slope(key, flat == index) for index in chosen])
        allowance = _allowance(key, gradient, found, data, bound, product_bound)
        agree(gradient.reshape(-1)[chosen], wanted, key, *allowance)


def _allowance(key, gradient, found, data, bound, product_bound):
    """The `bound` and `size` within which a gradient must `agree`."""
    if key in ("hidden", "weight", "bias", "a", "b"):
        bound = max(bound, product_bound)
    # A gradient in an option is a sum of terms as large as the losses, and may cancel.
    losses = oracle.wide(found[0][0])
    losses = np.abs(losses[np.isfinite(losses)]).max(initial=1.0)
    size = 1.0 if gradient.ndim > 1 else losses * (1 if gradient.ndim else 4)
    return bound, size * (1 if key == "beta" else data.size)


def linear_in_the_cotangent(run, found, data, scale, bound, product_bound=0.0):
    """`scale` times the cotangents gives `scale` times the gradients in `found`."""
    if any(x.dtype == np.float16 for x in found[0]):  # The cotangent has that type too.
        scale = np.clip(scale, 2.0**-14, 2.0**14)
    scaled = run(dataclasses.replace(data, cotangents=tuple(c * scale for c in data.cotangents)))
    for key, gradient in found[2].items():
        limit, size = _allowance(key, gradient, found, data, bound, product_bound)
        if gradient.dtype == np.float16:  # It has lost what lies below its smallest number.
            size = max(size, float(jnp.finfo(np.float16).smallest_subnormal) / limit)
        want, scale = oracle.wide(gradient), float(scale)
        known = np.isfinite(want)
        agree(scaled[2][key][known], want[known] * scale, f"{key} at {scale}", limit, size * scale)
