"""Drawn programs give the values and gradients of their unfused formulas under plain autodiff.

A program is a few training steps that run one after another, with warm caches. Each step adds up
two or three calls, and each call freezes inputs of its own. The calls come from a pool of one or
two transformed functions, so that they meet in JAX's caches as they do in real programs.
Compiling takes most of the time, so each step runs on several sets of values.
"""

import functools
import itertools
import random

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.helpers import cpu_mesh, near
from tests.programs.calls import FLOATS, FUNCTIONS, SPLIT, draw_arrays, draw_call, takes
from tests.programs.token_losses import COLLECTIVE, LOCAL, STEPS
from tests.properties import checks

LONG = hypothesis.settings.get_current_profile_name() == "long"
AXIS, SHARDS = "shards", 2
ON_DEVICES = ("pmap", "shard_map", "shard_map, check_vma=False")
HEADS = tuple(name for name in FUNCTIONS if name.startswith("linear"))
WITH_KERNELS = (*HEADS[:2], "cross_entropy", "sequence_softmax")


def vmapped(function, key):
    """`function` on two examples, which differ in one array and share the others."""
    return lambda a: jax.vmap(lambda x: function(a | {key: x}))(jnp.stack([a[key], a[key] / 2]))


def scanned(function, key):
    return lambda a: lax.map(lambda x: function(a | {key: x}), jnp.stack([a[key], a[key] / 2]))


def transformed(function, name, key):
    over_examples = {"vmap": vmapped, "scan": scanned}
    return (
        over_examples[name](function, key)
        if name in over_examples
        else getattr(jax, name)(function)
    )


TRANSFORMS = ("jit", "checkpoint", "vmap", "scan")


def on_shards(function, binder, split):
    """`function` on each shard of a named axis, with the results of all shards stacked."""

    def run(arrays):
        parts = {key: jnp.stack(jnp.split(arrays[key], SHARDS, at)) for key, at in split.items()}
        shared = {key: x for key, x in arrays.items() if key not in split}
        return mapped(parts, shared)

    def on_shard(parts, shared):
        return function(parts | shared)

    def on_block(parts, shared):
        return tuple(x[None] for x in on_shard({key: x[0] for key, x in parts.items()}, shared))

    mesh = cpu_mesh((SHARDS,), names=(AXIS,))
    if binder == "vmap":
        mapped = jax.vmap(on_shard, (0, None), axis_name=AXIS)
    elif binder == "pmap":
        mapped = jax.pmap(on_shard, AXIS, in_axes=(0, None), devices=list(mesh.devices))
    else:
        specs = {"in_specs": (P(AXIS), P()), "out_specs": P(AXIS)}
        mapped = jax.jit(
            jax.shard_map(on_block, mesh=mesh, check_vma=binder == "shard_map", **specs)
        )
    return run


def as_shards(call, keyword):
    """The unfused formula, with each result stacked as the shards hold it."""

    def stacked(x):
        axis = {"batch_axis_name": 0, "vocab_axis_name": 1}[keyword]
        split = x.ndim > axis and not call.whole and not (axis and call.name in HEADS)
        return jnp.stack(jnp.split(x, SHARDS, axis) if split else [x] * SHARDS)

    return lambda arrays: tuple(map(stacked, call.plain(arrays)))


def draw_function(draw, name, binder, keyword, dtype, depth=2, **options):
    """A call under up to `depth` transforms, the same for its formula, and a description."""
    call = draw_call(draw, name, dtype, **options, **({keyword: AXIS} if keyword else {}))

    def exact(function):
        """The precision is set inside the differentiated function, as a model may set it."""
        return lambda arrays: jax.default_matmul_precision("highest")(function)(arrays)

    ours, plain = exact(call.ours), exact(call.plain)
    if keyword:
        mapped = functools.partial(on_shards, binder=binder, split=SPLIT[keyword])
        ours, plain = (
            mapped(ours),
            mapped(plain) if call.by_shard else exact(as_shards(call, keyword)),
        )
    transforms = [] if binder == "pmap" else draw.choices(TRANSFORMS, k=draw.randint(0, depth))
    transforms = [(name, draw.choice(FLOATS)) for name in transforms]
    for transform in transforms:
        ours, plain = transformed(ours, *transform), transformed(plain, *transform)
    return ours, plain, f"{call} under {transforms}"


def step(functions, frozen, cotangents, floats, others, scale):
    """`scale` times the sum of the calls, and their results.

    Without a `scale`, a scalar may get the constant cotangent 1.
    """
    total, results = 0, []
    for function, stopped, seed in zip(functions, frozen, cotangents, strict=True):
        given = {key: lax.stop_gradient(x) if key in stopped else x for key, x in floats.items()}
        results.append(function(given | others))
        rng = np.random.default_rng(seed)
        for x in results[-1]:
            unit = x.ndim == 0 and seed % 2
            total += x if unit else (x * np.float32(rng.normal(size=x.shape))).sum()
    return total if scale is None else total * scale, results


def check_step(draw, calls, binder, dtype, scaled, freezes=True, once=False):
    frozen = [draw.sample(FLOATS, draw.randrange(len(FLOATS)) * freezes) for _ in calls]
    cotangents, first = [draw.randrange(1000) for _ in calls], draw.randrange(1000)
    outer = draw.choice([jax.jit, jax.jit, lambda function: function])
    ours, plain, descriptions = zip(*calls, strict=True)
    print(binder, dtype, outer.__name__, *zip(descriptions, frozen, strict=True), sep="\n  ")
    steps = [
        run(jax.grad(functools.partial(step, functions, frozen, cotangents), has_aux=True))
        for functions, run in ((ours, outer), (plain, jax.jit))
    ]
    # Five seeds in a row give each fill and each count of tokens. An eager step traces every time.
    for seed in range(first, first + (1 if once or outer is not jax.jit else 5)):
        others = draw_arrays(seed)
        floats = {key: others.pop(key) for key in FLOATS}
        scale = np.float32([1, *checks.scales_for(seed), 1][(seed + first) % 5]) if scaled else None
        print("values", seed, "scale", scale)
        device = jax.devices("cpu" if binder in ON_DEVICES else None)[0]
        with jax.default_device(device), checks.deadline():
            found = [jax.device_get(run(floats, others, scale)) for run in steps]
        (gradients, results), (wanted_gradients, wanted_results) = found
        jax.tree.map(functools.partial(near, bound=2e-5), results, wanted_results)
        # Each gradient is a sum of terms that may cancel, and whose size the largest one shows.
        size = max(np.abs(x).max() for x in wanted_gradients.values())
        for key in FLOATS:
            bound = size * (2e-5 if dtype == "float32" else 2 * float(jnp.finfo(dtype).eps))
            if set(FLOATS[:2]) <= set.intersection(*map(set, frozen)):
                bound *= 10  # Only sums over all tokens may be left, and they hide that size.
            np.testing.assert_allclose(gradients[key], wanted_gradients[key], 0, bound, False, key)


def check_call(seed, name, binder, keyword, **options):
    """A program of one step with one call, which is quick enough to try each kind of call.

    Only the long profile transforms the call and freezes its inputs.
    """
    draw = random.Random(seed)
    call = draw_function(draw, name, binder, binder and keyword, "float32", 2 * LONG, **options)
    check_step(draw, [call], binder, "float32", scaled=True, freezes=LONG)


def check_program(seed, names, dtypes, binders, **options):
    draw = random.Random(seed)
    binder, dtype = binders[seed % len(binders)], draw.choice(dtypes)
    keyword = binder and draw.choice(["vocab_axis_name", "vocab_axis_name", "batch_axis_name"])
    if "implementation" in options and keyword:  # The sequence kernel takes no named axis.
        names = [name for name in names if name != "sequence_softmax"]
    names = [name for name in names if takes(name, keyword)]
    # The head has the rules that depend on what is frozen, so every program has a call of it.
    heads = [name for name in names if name in HEADS] or names
    chosen = [draw.choice(heads), *draw.choices(names, k=draw.randrange(2))]
    pool = [draw_function(draw, name, binder, keyword, dtype, **options) for name in chosen]

    for scaled in (False, True):
        calls = [pool[0], pool[-1], pool[0]][: draw.choice([2, 3])]
        check_step(draw, calls, binder, dtype, scaled, once=checks.interpreted(options))


def test_every_public_function_can_be_drawn():
    assert set(jaxloss.__all__) - {"Metrics", "TokenStats"} <= set(FUNCTIONS)


@pytest.mark.parametrize("seed", range(240 if LONG else 12))
@pytest.mark.slow
def test_a_drawn_program(seed):
    binders = (None, "vmap", *ON_DEVICES, None)
    check_program(seed, FUNCTIONS, ("float32", "float32", "bfloat16"), binders)


# Each step once, under binders that take turns. The collectives come again for the other binders.
TOKEN_CASES = [
    *zip(LOCAL, itertools.cycle([None, "shard_map", None, "vmap", "pmap"])),
    *zip([*COLLECTIVE] * 2, ["shard_map"] * 3 + [ON_DEVICES[2], "vmap", "pmap"], strict=True),
]
if LONG:
    TOKEN_CASES = [*itertools.product(STEPS, ("vmap", *ON_DEVICES)), *((x, None) for x in LOCAL)]


@pytest.mark.parametrize("seed", range(6 if LONG else 1))
@pytest.mark.parametrize(("first", "binder"), TOKEN_CASES)
@pytest.mark.slow
def test_a_drawn_token_loss(first, binder, seed):
    """The first seed takes the route that most tempts the head to run the loss in its loop."""
    options = {} if seed else {"schedule": "fast", "chunk_size": 3, "reduction": "mean"}
    keyword = "vocab_axis_name" if seed % 2 else "batch_axis_name"
    options["steps"] = (first,)
    check_call(f"{first} {binder} {seed}", "linear_token_loss", binder, keyword, **options)


@pytest.mark.parametrize(
    ("first", "binder", "keyword"),
    [
        ("custom_vjp", None, None),
        ("custom_vjp of a closure", "shard_map", "batch_axis_name"),
        ("key as an argument", "shard_map", "vocab_axis_name"),
        ("table", "pmap", "vocab_axis_name"),
        ("relu", "vmap", "vocab_axis_name"),
    ],
)
@pytest.mark.slow
def test_a_drawn_row_loss(first, binder, keyword):
    options = {"chunk_size": 3, "reduction": "mean", "steps": (first,)}
    check_call(f"{first} {binder}", "linear_row_loss", binder, keyword, **options)


@pytest.mark.parametrize("seed", range(24 if LONG else 2))
@pytest.mark.slow
def test_drawn_one_hot_labels_on_shards(seed):
    """On a shard of the classes, a row that is empty there may still count."""
    keyword, binder = list(SPLIT)[seed % 2], ("shard_map", "vmap", *ON_DEVICES[::2])[seed // 2 % 4]
    name = ("cross_entropy", "nll_loss", "cross_entropy_from_probs")[seed % 3]
    check_call(seed, name, binder, keyword, labels="one_hot", reduction="mean")


@pytest.mark.parametrize("seed", range(30 if LONG else 3))
@pytest.mark.kernel
def test_a_drawn_program_with_kernels(seed):
    binders = (None, "vmap", None)
    check_program(seed, WITH_KERNELS, ("bfloat16",), binders, implementation="mosaic_gpu")
