"""The segment functions on entries that a mesh splits, so that segments cross shards."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import collectives
from tests import oracle
from tests.helpers import AUTO, EXPLICIT, close, compiled, cpu_mesh, f32, in_context, place

pytestmark = pytest.mark.slow

# 1000 entries are no whole number of blocks on any shard, and the last shard holds only padding.
LENGTHS = np.array([3, 0, 122, 500, 0, 125, 1, 60])
SORTED = np.repeat(np.arange(9), [*LENGTHS, 1000 - LENGTHS.sum()])
RNG = np.random.default_rng(0)
SHUFFLED, MASK = RNG.permutation(SORTED), RNG.random(1000) < 0.9
X, PROBE = f32(RNG.normal(size=(2, 1000, 4)))
LABELS = abs(PROBE) / 100


def all_functions(x, probe, labels, ids, mask, lengths, **names):
    """Each function's value, and the gradient of its product with `probe` or of the loss."""

    def with_gradient(function, cotangent=probe):
        value, pull_back = jax.vjp(function, x)
        return value, pull_back(cotangent)[0]

    options = {"segment_ids": ids, "num_segments": 8, "mask": mask, **names}
    loss = functools.partial(jaxloss.segment_cross_entropy, labels=labels, **options)
    return (
        with_gradient(functools.partial(jaxloss.sequence_softmax, lengths=lengths, **names)),
        with_gradient(functools.partial(jaxloss.segment_softmax, **options)),
        with_gradient(functools.partial(jaxloss.segment_log_softmax, **options)),
        jax.value_and_grad(loss)(x),
    )


@functools.cache
def on_one_device():
    """The segment tests hold these to the oracle."""
    return jax.jit(all_functions)(X, PROBE, LABELS, SHUFFLED, MASK, LENGTHS)


def check(got, scale=1):
    *softmaxes, (value, gradient) = got
    want = on_one_device()
    # A log-softmax's gradient takes a sum of up to 500 cotangents, in another order here.
    jax.tree.map(functools.partial(close, atol=1e-5), tuple(softmaxes), want[:3])
    close(value, want[3][0])
    close(gradient, want[3][1] * scale)
    close(softmaxes[0][0], np.exp(oracle.segment_log_softmax(X, SORTED, 8)))


@pytest.mark.parametrize(
    ("kind", "spec", "set_mesh"),
    [
        (AUTO, (("data", "model"),), False),
        (AUTO, ("data", "model"), True),
        (EXPLICIT, (("data", "model"),), True),
        (EXPLICIT, ("data", "model"), False),
        (EXPLICIT, (None, "model"), False),
        ((EXPLICIT, AUTO), (("data", "model"),), False),
    ],
    ids=str,
)
def test_global_arrays(kind, spec, set_mesh):
    mesh = cpu_mesh((4, 2), kind)
    args = [place(mesh, a, *spec) for a in (X, PROBE, LABELS)]
    args += [place(mesh, SHUFFLED, spec[0]), place(mesh, MASK), place(mesh, LENGTHS, "data")]
    with in_context(mesh, set_mesh):
        program = compiled(all_functions, *args)
        got = program(*args)
    check(got)
    assert got[1][1].sharding.is_equivalent_to(args[0].sharding, 2)
    # One row for each segment, and under Auto axes one more for 64 entries. A row has 4 heads, and
    # the loss takes 5 sums at once.
    rows = 9 + (0 if kind == EXPLICIT else 1000 // 64)
    assert max(found.entries for found in collectives(program)) <= rows * 4 * 5


@pytest.mark.parametrize(
    ("axes", "check_vma"),
    [(("data", "model"), False), (("data", "model"), True), (("data",), True)],
)
def test_inside_shard_map(axes, check_vma):
    mesh, split = cpu_mesh(kind=EXPLICIT), P(axes)
    args = [place(mesh, a, ("data", "model")) for a in (X, PROBE, LABELS, SHUFFLED, MASK)]
    mapped = jax.shard_map(
        functools.partial(all_functions, batch_axis_name=axes),
        mesh=mesh,
        axis_names=set(axes),
        in_specs=(split,) * 5 + (P(),),
        out_specs=(split, split, split, (P(), split)),
        check_vma=check_vma,
    )
    check(jax.jit(mapped)(*args, LENGTHS), 1 if check_vma else 8)


@pytest.mark.parametrize("style", ["explicit", "checked", "unchecked"])
def test_derivatives_taken_outside(style):
    mesh = cpu_mesh((4, 2), EXPLICIT)
    arrays = [a[::25] for a in (X, PROBE, LABELS, SHUFFLED)]

    def loss(x, labels, ids, **names):
        return jaxloss.segment_cross_entropy(x, labels, ids, 8, **names)

    def derivatives(loss, x, probe, labels, ids):
        first = jax.grad(loss, (0, 1))
        return first(x, labels, ids), jax.grad(lambda x: (first(x, labels, ids)[0] * probe).sum())(
            x
        )

    split = loss
    if style != "explicit":
        local = functools.partial(loss, batch_axis_name="data")
        specs = {"in_specs": P("data"), "out_specs": P(), "check_vma": style == "checked"}
        split = jax.shard_map(local, mesh=mesh, **specs)
    run = jax.jit(derivatives, static_argnums=0)
    jax.tree.map(close, run(split, *(place(mesh, a, "data") for a in arrays)), run(loss, *arrays))


def test_bad_offsets_reach_every_shard_and_checkify():
    mesh = cpu_mesh((4, 2), EXPLICIT)
    with jax.set_mesh(mesh):
        function = jax.jit(checkify.checkify(jaxloss.sequence_softmax))
        error, p = function(place(mesh, X, "data"), np.array([0, 5, 1001]))
    assert "offsets must ascend within [0, 1000]" in error.get() and np.isnan(np.asarray(p)).all()


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_segment_of_nan_on_one_shard_reaches_every_result_and_gradient(kind):
    """The maximum over shards drops NaN, and the other shards have -inf for this segment."""
    mesh, x = cpu_mesh((4, 2), kind), X.copy()
    x[:3] = np.nan
    args = [place(mesh, a, "data") for a in (x, PROBE, LABELS, SORTED, np.ones(1000, bool))]
    *softmaxes, (loss, gradient) = jax.jit(all_functions)(*args, LENGTHS)
    assert np.isnan(loss)
    for result in map(np.asarray, (*jax.tree.leaves(softmaxes), gradient)):
        assert np.isnan(result[:3]).all() and not np.isnan(result[3:]).any()


def test_errors():
    local = functools.partial(jaxloss.sequence_softmax, offsets=[0, 9], batch_axis_name="data")
    with pytest.raises(ValueError, match=r"'data' is not bound .* on global arrays leave it out"):
        local(X)
    for spec, message in ((P(), "holds the same entries"), (P("data"), r"within \[0, 8\]")):
        with pytest.raises(ValueError, match=message):
            jax.jit(jax.shard_map(local, mesh=cpu_mesh(), in_specs=spec, out_specs=spec))(X[:8])


@pytest.mark.parametrize("spec", [("data",), ("data", "model")], ids=str)
def test_vmap_over_an_explicit_axis(spec):
    mesh = cpu_mesh(kind=EXPLICIT)
    args = [np.stack([a, a[::-1]]) for a in (X, PROBE, LABELS, SHUFFLED, MASK)]
    args = [place(mesh, a, *spec) for a in args] + [place(mesh, np.stack([LENGTHS] * 2), "data")]
    check(jax.tree.map(lambda a: np.asarray(a)[0], jax.jit(jax.vmap(all_functions))(*args)))
