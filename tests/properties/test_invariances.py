"""Changes to a drawn call that must leave its results and gradients as they are."""

import dataclasses
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxloss
from tests.helpers import NAN, patch_head_bytes, plain_loss
from tests.programs import token_losses
from tests.properties import checks
from tests.properties.checks import Data, Split, seeds
from tests.properties.dense import dense_calls
from tests.properties.head import NAMES, head_calls, token_loss_calls

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:jaxloss.* over a single class")]
KINDS = ("logits", "log_probs", "probs")
WAYS = st.sampled_from(["shard_map", "arrays", "mesh"])


def varied(call, without=(), dtype="float32", **options):
    """By default in float32, where rounding the inputs of the changed call alters nothing."""
    traced = tuple(name for name in call.traced if name not in without)
    return dataclasses.replace(call, traced=traced, dtype=dtype, options=call.options | options)


def same(got, want, bound=2e-5):
    """Results, metrics and gradients. Those in the options are sums that may cancel."""
    losses = np.abs(np.float64(want[0][0])).max(initial=1.0)
    got, want = (jax.tree.leaves_with_path(each) for each in (got, want))
    for (path, a), (_, b) in zip(got, want, strict=True):
        a = a if a.dtype.kind != "i" else np.float32(a)
        checks.agree(a, b, str(path), bound, losses * 4 if a.ndim < 2 else 1.0)


def in_float32(call, without=(), **options):
    """`varied` for a call of the head."""
    call = varied(call, without, **options)
    return dataclasses.replace(call, weight_dtype="float32", adapter_dtype=None)


def logits_of(call, hidden, weight, bias=None, a=None, b=None):
    logits = hidden @ call.as_table(weight).T + (0 if a is None else hidden @ a @ b)
    return logits + (0 if bias is None else jax.lax.broadcast_to_rank(bias, logits.ndim))


def whole_mask(call):
    """The call with a class mask of the logits' shape, if it has one."""
    return dataclasses.replace(call, class_mask=None if call.class_mask is None else call.shape)


def with_rows(call):
    """The call with its class axis last, and at least one dimension of rows."""
    shape = (*(call.batch or (3,)), call.shape[call.axis])
    return whole_mask(dataclasses.replace(call, shape=shape, options=call.options | {"axis": -1}))


def map_rows(function, data, by_row):
    """`data` with `function` applied to each array that has an entry for each row."""
    keys = "x", "labels", "mask", "class_mask", "weights"
    floats, others, garbage = (
        {k: function(k, x) if k in keys else x for k, x in d.items()}
        for d in (data.floats, data.others, data.garbage)
    )
    cotangents = tuple(function("", c) if by_row else c for c in data.cotangents)
    return Data(floats, others, cotangents, garbage)


@given(dense_calls(), seeds)
def test_shifting_each_row(call, seed):
    call = varied(call, ["z_loss"], softcap=None)
    run, data = call.program(), call.data(seed)
    for arrays in data.floats, data.garbage:  # A finite fill is too large to shift exactly.
        arrays["x"] = np.where(arrays["x"] < -1e8, -np.inf, arrays["x"])
    data.floats["x"] = (data.floats["x"] * 64).round() / 64  # So that the shift is exact.
    want = run(data)
    shift = np.random.default_rng(seed).integers(-(2**16), 2**16, call.batch)
    data.floats["x"] += np.float32(np.expand_dims(shift, call.axis))
    same(run(data), want)


@given(dense_calls(kinds=KINDS), seeds)
def test_permuting_the_classes(call, seed):
    call = varied(whole_mask(call), return_metrics=False)  # Ties go to the lowest index.
    run, data = call.program(), call.data(seed)
    results, _, gradients = run(data)
    # A class that is ignored, or past the range of the labels' type, keeps its place.
    order = np.arange(call.shape[call.axis])
    np.random.default_rng(seed).shuffle(order[1 : min(call.classes, 127)])

    def permuted(arrays):
        axes = {"x": call.axis, "labels": call.axis, "class_mask": call.axis, "class_weights": 0}
        return {k: x.take(order, axes[k]) if k in axes else x for k, x in arrays.items()}

    others = permuted({k: x for k, x in data.others.items() if k != "labels"})
    if not call.soft:
        y = data.others["labels"]
        moved = np.argsort(order).take(y, mode="clip")
        others["labels"] = np.where((y >= 0) & (y < len(order)), moved, y).astype(y.dtype)
    results, cotangents = (
        (first, *(x.take(order, call.axis) for x in softmax))
        for first, *softmax in (results, data.cotangents)
    )
    got = run(Data(permuted(data.floats), others, cotangents, permuted(data.garbage)))
    same(got, (results, None, permuted(gradients)))


@given(dense_calls(kinds=KINDS, indices=st.just(True)), seeds)
def test_an_index_and_its_one_hot(call, seed):
    """An ignored index becomes a row of zeros."""
    call = varied(call)
    data = call.data(seed)
    y, ignored = data.others["labels"].astype(int), call.options["ignore_index"]
    one_hot = (y[..., None] == np.arange(call.shape[call.axis])) & (y != ignored)[..., None]
    others = data.others | {"labels": np.float32(np.moveaxis(one_hot, -1, call.axis))}
    soft = dataclasses.replace(varied(call, ignore_index=None), labels="float32")
    same(soft.program()(dataclasses.replace(data, others=others)), call.program()(data))


@given(dense_calls(kinds=KINDS), seeds, st.integers(0, 5))
def test_microbatches_add_up(call, seed, cut):
    call = varied(with_rows(call), ["normalizer"], reduction="mean", return_metrics=True)
    call = varied(call, return_softmax=False) if call.kind == "logits" else call
    run, data = call.program(), call.data(seed)
    want = run(data)
    data.floats["normalizer"] = want[1].weight_sum
    parts = [run(map_rows(lambda _, x, s=s: x[s], data, False)) for s in np.s_[:cut, cut:]]
    gradients = {
        key: (np.concatenate if key in ("x", "labels", "weights") else sum)(
            [p[2][key] for p in parts]
        )
        for key in want[2]
    }
    # The whole batch's denominator depends on these, and a normalizer does not.
    for key in {"weights", "class_weights", "labels"} & set(gradients):
        del gradients[key], want[2][key]
    same((*jax.tree.map(np.add, *(part[:2] for part in parts)), gradients), want)


@given(dense_calls(kinds=KINDS), seeds)
def test_appending_ignored_rows_full_of_nan(call, seed):
    call = varied(with_rows(call))
    call = varied(call, return_softmax=False) if call.kind == "logits" else call
    call = dataclasses.replace(call, traced=(*call.traced, "mask"))
    run, data, rows = call.program(), call.data(seed), call.shape[0]

    def longer(key, x):
        fill = {"mask": False, "": 1}.get(key, 99 if x.dtype.kind in "iu" else NAN)
        return np.concatenate([x, np.full((3, *x.shape[1:]), fill, x.dtype)])

    by_row = call.options["reduction"] == "none"
    (loss,), metrics, gradients = run(map_rows(longer, data, by_row))
    for key in {"x", "labels", "weights"} & set(gradients):
        assert not gradients[key][rows:].any()
        gradients[key] = gradients[key][:rows]
    assert not (by_row and loss[rows:].any())
    same(((loss[:rows] if by_row else loss,), metrics, gradients), run(data))


@given(WAYS.flatmap(dense_calls), seeds)
def test_shards(call, seed):
    call = varied(call)
    data = call.data(seed)
    same(call.program()(data), dataclasses.replace(call, split=Split()).program()(data))


@given(head_calls(), seeds, st.integers(1, 9), st.sampled_from(["stored", "lean", "fast"]))
def test_chunks_and_schedules(call, seed, chunk_size, schedule):
    call = in_float32(call)
    other = varied(call, chunk_size=chunk_size, schedule=schedule, implementation=None)
    same(other.program()(call.data(seed)), call.program()(call.data(seed)))


@given(head_calls(names=("linear_cross_entropy",)), seeds)
def test_fused_and_unfused(call, seed):
    call = dataclasses.replace(in_float32(call), temperatures=False)
    of_the_head = ("layout", "chunk_size", "schedule", "implementation", "precision")
    options = {key: x for key, x in call.options.items() if key not in of_the_head}

    def unfused(hidden, weight, labels, bias=None, a=None, b=None, **traced):
        return plain_loss(logits_of(call, hidden, weight, bias, a, b), labels, **traced, **options)

    data = call.data(seed)
    clean = dataclasses.replace(data, garbage={})
    same(call.program()(data), checks.program(unfused, Split(), {}, (), x64=False)(clean))


@given((WAYS | st.just("none")).flatmap(token_loss_calls), seeds)
def test_a_token_loss_fused_and_unfused(call, seed):
    call = dataclasses.replace(in_float32(call), temperatures=False)
    of_the_rows = {key: call.options[key] for key in ("ignore_index", "softcap", "num_classes")}

    def unfused(labels, advantages, factor, weights=1.0, normalizer=None, mask=True, **arrays):
        given = {"temperature": arrays.pop("temperature", None), "implementation": "autodiff"}
        log_probs = jaxloss.log_probs(logits_of(call, **arrays), labels, **given, **of_the_rows)
        kept = (labels != call.options["ignore_index"]) & mask
        loss, arguments = call.token_loss.bind(advantages, labels, factor)
        rows = weights * token_losses.unfused(loss, arguments, log_probs, kept)
        count = (weights * kept).sum() if normalizer is None else normalizer
        mean = rows.sum() / jnp.where(count == 0, 1, count)
        return {"none": rows, "sum": rows.sum(), "mean": mean}[call.options["reduction"]]

    fused, plain = call.program(), checks.program(unfused, Split(), {}, (), x64=False)
    for data in map(call.data, range(seed, seed + 4)):
        same(fused(data), plain(dataclasses.replace(data, garbage={})))


@pytest.mark.parametrize("family", ["summed", "by token", "token loss"])
def test_the_schedule_that_the_default_chooses(family, caplog):
    """With room it is "stored". With less it stores a part, or is "fast", and at last "lean"."""
    caplog.set_level(logging.DEBUG, "jaxloss")
    names = [name for name in NAMES if name != "linear_top_k"]  # That has a single schedule.
    names = [name for name in names if family == "by token" or "log_probs" not in name]

    def calls(way):
        return token_loss_calls(way) if family == "token loss" else head_calls(way, names)

    def run(call, data, budget, tile):
        with pytest.MonkeyPatch.context() as patch:
            patch_head_bytes(patch, budget=budget, tile=tile)
            jax.clear_caches()
            caplog.clear()
            found = list(map(call.program(), data))
        (schedule,) = set(re.findall(r'schedule "(\w+)"( for)?', caplog.text))
        return "".join(schedule), found

    @settings(max_examples=settings().max_examples // 2)  # Each one compiles with cold caches.
    @given((st.just("none") | WAYS).flatmap(calls), seeds, st.sampled_from([2**15, 2**12, 2**18]))
    def check(call, seed, budget):
        options = {"schedule": None, "chunk_size": None, "implementation": None}
        if family == "by token" and "reduction" in call.options:
            call = varied(call, ["normalizer"], reduction="none")
        elif family != "by token" and call.by_token:
            options["reduction"] = "mean"
        if call.options.get("tail") == "bucket":
            # Among so many tokens some teacher's tail is tiny, and its logarithm mostly rounding.
            options["divergence"] = "kl"
        # The default makes one chunk of up to 256 tokens, and then has no reason not to store it.
        call = dataclasses.replace(in_float32(call, **options), batch=(2 * call.split.data, 300))
        data = [call.data(seed), call.data(seed + 1)]
        (roomy, want), (tight, got) = run(call, data, 2**40, 2**40), run(call, data, budget, 6)
        assume(tight != "stored")  # A shard of a few classes may fit in any case.
        assert roomy == "stored" and (tight != "fast" or family != "by token")
        for pair in zip(got, want, strict=True):
            same(*pair)

    try:
        check()
    finally:
        jax.clear_caches()
