"""Changes to a drawn call that must leave its results and gradients as they are."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import NAN, plain_loss
from tests.properties import checks
from tests.properties.checks import Data, Split, seeds
from tests.properties.dense import dense_calls
from tests.properties.head import head_calls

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
    call = varied(call)
    data = call.data(seed)
    y, ignored = data.others["labels"].astype(int), call.options["ignore_index"]
    one_hot = np.moveaxis(y[..., None] == np.arange(call.shape[call.axis]), -1, call.axis)
    mask = (y != ignored) & data.others.get("mask", True)
    others = data.others | {"labels": np.float32(one_hot), "mask": mask}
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
    call = dataclasses.replace(varied(call), weight_dtype="float32")
    other = varied(call, chunk_size=chunk_size, schedule=schedule, implementation=None)
    same(other.program()(call.data(seed)), call.program()(call.data(seed)))


@given(head_calls(names=("linear_cross_entropy",)), seeds)
def test_fused_and_unfused(call, seed):
    call = dataclasses.replace(varied(call), weight_dtype="float32", temperatures=False)
    of_the_head = ("layout", "chunk_size", "schedule", "implementation")
    options = {key: x for key, x in call.options.items() if key not in of_the_head}

    def unfused(hidden, weight, labels, bias=None, a=None, b=None, **traced):
        logits = hidden @ call.as_table(weight).T + (0 if a is None else hidden @ a @ b)
        logits += 0 if bias is None else jax.lax.broadcast_to_rank(bias, logits.ndim)
        return plain_loss(logits, labels, **traced, **options)

    data = call.data(seed)
    clean = dataclasses.replace(data, garbage={})
    same(call.program()(data), checks.program(unfused, Split(), {}, (), x64=False)(clean))
