"""What is particular to the fused head's kernel. `tests/head/` has its conformance tests."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from tests import oracle
from tests.head.test_cross_entropy import check, with_gradients
from tests.helpers import (
    AUTO,
    EXPLICIT,
    INF,
    NAN,
    close,
    every_option,
    f32,
    head_problem,
    near,
    on_hopper,
)
from tests.kernels.test_meshes import mesh_of

pytestmark = pytest.mark.kernel

BF16, KERNEL = jnp.bfloat16, {"implementation": "mosaic_gpu"}
schedules = pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
large = pytest.mark.gpu  # Too large for the interpreter.


@pytest.mark.parametrize("layout", ["vh", "hv"])
def test_warpgroups_that_share_their_stages(layout):
    check(head_problem((5,), 1600, 300, dtype=BF16), KERNEL, layout)


@large
@schedules
@pytest.mark.parametrize(
    ("tokens", "features", "classes", "layout", "chunk"),
    [
        (2500, 448, 9001, "vh", None),
        (2307, 200, 8999, "hv", 1000),
        (2500, 1984, 5003, "vh", None),
        (700, 1664, 40064, "hv", 256),
    ],
)
def test_many_jobs_for_each_block(schedule, tokens, features, classes, layout, chunk):
    arrays = head_problem((tokens,), features, classes, dtype=BF16)
    options = KERNEL | {"schedule": schedule, "chunk_size": chunk}
    check(arrays, options, layout)
    hidden, table, bias = jax.device_put(arrays[:3])
    weight = table if layout == "vh" else table.T
    step = jax.jit(lambda *xs: with_gradients(*xs[:2], arrays[3], xs[2], **options))
    runs = (jax.tree.leaves(step(hidden, weight, bias)) for _ in range(20))
    assert len({tuple(np.asarray(x).tobytes() for x in run) for run in runs}) == 1


@pytest.mark.parametrize(("softcap", "features", "layout"), [(None, 64, "vh"), (4.0, 7, "hv")])
def test_log_probs_and_entropy(softcap, features, layout):
    hidden, table, bias, labels = head_problem((2, 3), features, 300, 290, BF16)
    probes, kept = f32(np.arange(12).reshape(2, 2, 3) - 1), labels != -100
    options = {"temperature": 0.7, "softcap": softcap}

    def reference(hidden):
        logits = (oracle.wide(hidden) @ oracle.wide(table).T + bias)[..., :290]
        loss = oracle.dense(logits, labels, reduction="none", **options).loss
        return np.stack([-loss, kept * oracle.entropy(logits, **options)])

    def ours(hidden, weight):
        given = options | KERNEL | {"num_classes": 290, "bias": bias}
        both = jaxloss.linear_log_probs(hidden, weight, labels, return_entropy=True, **given)
        return (jnp.stack(both) * probes).sum(), both

    padded = np.where(np.arange(300)[:, None] < 290, table, NAN).astype(BF16)
    gradient, both = jax.jit(jax.grad(ours, has_aux=True))(
        np.where(kept[..., None], hidden, NAN).astype(BF16), padded if layout == "vh" else padded.T
    )
    close(both, reference(hidden))
    near(gradient, oracle.derivative(lambda h: (reference(h) * probes).sum(), hidden), 2**-7)


def test_tiny_losses_and_impossible_classes():
    def log_probs(bias):
        hidden, table = jnp.zeros((2, 2), BF16), jnp.zeros((4, 2), BF16)
        options = KERNEL | {"bias": bias, "return_entropy": True}
        return jaxloss.linear_log_probs(hidden, table, [0, -100], **options)

    tiny = 2.7775888e-11
    close(log_probs(f32([25, 0, 0, -INF])), [[-tiny, 0], [26 * tiny, 0]], atol=0)
    for bias in ([-INF] * 4, [0, INF, 0, 0], [0, 0, NAN, 0]):
        np.testing.assert_array_equal(log_probs(f32(bias)), [[NAN, 0]] * 2)


def test_a_guess_that_is_rounded_unlike_the_logits():
    """The terms cancel, so the order of their sum moves a logit by hundreds."""
    hidden = np.random.default_rng(0).normal(size=(16, 64)).astype(BF16)
    hidden[:, [0, 17]], hidden[:, [33, 63]] = 2.0**30, -(2.0**30)
    hidden[:, 1:17] *= 100
    table = np.ones((3, 64), BF16)
    value, gradients = with_gradients(hidden, table, np.zeros(16, int), **KERNEL)
    close(value, np.log(3))
    near(gradients[1], np.outer([-2 / 3, 1 / 3, 1 / 3], f32(hidden).mean(0)), 2**-7)


def test_labels_far_above_the_sample_of_a_dense_kernel():
    """Only the first tokens' labels are tried for the shift."""
    tops, labels = f32([0] * 128 + [20, 40, 60, 200]), np.repeat([0, 2], [128, 4])
    hidden, table = np.stack([tops, tops * 0], 1).astype(BF16), np.eye(3, 2, -2, dtype=BF16)
    for rows in (slice(130), slice(None)):  # Without a second attempt, and with one.
        options = {"reduction": "sum", "weights": f32(tops[rows] > 0)}
        want = oracle.linear(hidden[rows], table, labels[rows], **options)
        value, gradients = with_gradients(hidden[rows], table.T, labels[rows], **options, **KERNEL)
        close(value, want.loss, atol=0)
        close(gradients[0][128:130, 0], -2 * np.exp([-20, -40]), 2**-7, 0)


def test_a_second_attempt_leaves_the_other_bands_alone():
    hidden, table, _, labels = head_problem((700,), 4, 9, dtype=BF16)
    hidden[:, 0], table[:, 0], labels[labels == 8] = 0, 0, 0
    hidden[[330, 699], 0], table[8, 0], labels[699] = 1, 90, 1
    check((hidden, table, np.zeros(9, np.float32), labels), KERNEL)


@large
@pytest.mark.parametrize("layout", ["vh", "hv"])
@pytest.mark.parametrize(("features", "counted"), [(1152, 1), (896, 700), (4352, 2500)])
def test_skipped_rows_hold_anything(layout, features, counted):
    """Memory that the kernels skip is filled with NaN first."""
    hidden, table, bias, labels = head_problem((2560,), features, 8192, dtype=BF16)
    labels[: 2560 - counted], labels[-1] = -100, 7
    for options in ({}, {"label_smoothing": 0.1}, {"label_smoothing": 0.1, "softcap": 9.0}):
        jax.block_until_ready([jnp.full(2**size, NAN, BF16) for size in range(20, 29)])
        check((hidden, table, bias, labels), KERNEL, layout, **options)


@pytest.mark.skipif(on_hopper(), reason="concerns the interpreter")
def test_the_interpreter_refuses_too_few_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with pytest.raises(Exception, match="needs 8 cores or jax_num_cpu_devices=8"):
        jaxloss.linear_cross_entropy(
            jnp.ones((1, 3), BF16), jnp.ones((2, 3), BF16), [0], **KERNEL
        ).item()


@pytest.mark.skipif(on_hopper(), reason="concerns the interpreter")
def test_the_interpreter_counts_cores_where_there_is_no_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    arrays = jnp.ones((1, 3), BF16), jnp.ones((5, 3), BF16)
    close(jaxloss.linear_cross_entropy(*arrays, [0], **KERNEL), np.log(5))


def test_filling_rows_beside_a_large_bias():
    hidden, table, bias, labels = head_problem((5,), 4, 9, dtype=BF16)
    want = oracle.linear(hidden, table, labels, bias + 200)
    value, gradients = with_gradients(hidden, table, labels, bias + 200, **KERNEL)
    close(value, want.loss)
    near(gradients[1], want.gradients[1], 2**-7)


@pytest.mark.parametrize("mapped", [(0, None, 0), (None, 0, None)], ids=["tokens", "weight"])
def test_vmap(mapped):
    examples = [head_problem((3,), 4, 9, dtype=BF16, seed=seed) for seed in (0, 1)]
    examples[1][3][1:] = -100  # One chunk fewer.
    examples = [
        [(x if at == 0 else examples[0])[i] for i, at in zip((0, 1, 3), mapped, strict=True)]
        for x in examples
    ]
    arrays = [np.stack(xs) if at == 0 else xs[0] for *xs, at in zip(*examples, mapped, strict=True)]
    both = jax.value_and_grad(
        functools.partial(jaxloss.linear_cross_entropy, chunk_size=2, **KERNEL), 1
    )
    values, gradients = jax.jit(jax.vmap(both, mapped))(*arrays)
    for value, gradient, example in zip(values, gradients, examples, strict=True):
        want = oracle.linear(*example)
        close(value, want.loss)
        near(gradient, want.gradients[1], 2**-7)


@schedules
def test_second_derivatives_through_a_scan_and_a_checkpoint(schedule):
    hidden, table, _, labels = head_problem((6,), 64, 5, dtype=BF16)
    options = KERNEL | {"schedule": schedule, "chunk_size": 4}

    def gradient(hidden):
        loss = jax.checkpoint(lambda h: jaxloss.linear_cross_entropy(h, table, labels, **options))
        return jax.grad(lambda h: jax.lax.map(loss, h[None]).sum())(hidden)

    probe = hidden[::-1]
    _, got = jax.jit(lambda h, v: jax.jvp(gradient, (h,), (v,)))(hidden, probe)
    moved = oracle.wide(hidden) + 1e-20j * oracle.wide(probe)
    near(got, oracle.linear(moved, table, labels).gradients[0].imag * 1e20, 2**-6)


@pytest.mark.parametrize(
    ("kind", "schedule"), [(AUTO, "fast"), (AUTO, "stored"), (EXPLICIT, "lean")], ids=str
)
def test_a_mesh(kind, schedule):
    hidden, table, bias, labels = head_problem((6,), 4, 21, 19, BF16)
    bias[15] = 90  # Far above the labels and the first classes of the other shard.
    options = every_option((6,), 21, 19) | {"label_smoothing": 0, "softcap": None}
    want = oracle.linear(hidden, table, labels, bias, **options)
    options |= KERNEL | {"mesh": mesh_of(kind), "vocab_axis_name": "model", "schedule": schedule}
    (value, metrics), gradients = with_gradients(
        hidden, table, labels, bias, return_metrics=True, **options
    )
    close(value, want.loss)
    close(metrics.correct, want.correct)
    for pair in zip(gradients, want.gradients, strict=True):
        near(*pair, 2**-7)


def test_inside_shard_map():
    hidden, table, _, labels = head_problem((6,), 4, 20, dtype=BF16)
    names = {"vocab_axis_name": "model", "batch_axis_name": "data"}
    local = functools.partial(jaxloss.linear_cross_entropy, **names, **KERNEL)
    specs = P("data"), P("model"), P("data")
    mapped = jax.shard_map(local, mesh=mesh_of(AUTO), in_specs=specs, out_specs=P())
    value, gradients = jax.jit(jax.value_and_grad(mapped, (0, 1)))(hidden, table, labels)
    want = oracle.linear(hidden, table, labels)
    close(value, want.loss)
    for pair in zip(gradients, want.gradients, strict=False):
        near(*pair, 2**-7)
