"""The fused head on meshes: the values, the collectives and each device's share of the work."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import bytes_held, bytes_sent, collectives
from tests import oracle
from tests.helpers import (
    AUTO,
    EXPLICIT,
    axis_types,
    close,
    compiled,
    cpu_mesh,
    every_option,
    head_problem,
    in_context,
    near,
    place,
)

pytestmark = pytest.mark.slow

BATCH, FEATURES, CLASSES, CHUNK = (8, 12), 16, 512, 4
NAMES = {"vocab_axis_name": "model", "batch_axis_name": "data"}
# The mesh, the layouts of the hidden states and of the table, and the names to pass with mesh=.
LAYOUTS = {
    "data": ((8, 1), ("data",), (), {}),
    "vocabulary": ((1, 8), (), ("model",), {"vocab_axis_name": "model"}),
    "both": ((2, 4), ("data",), ("model",), NAMES),
    "fsdp by feature": ((2, 4), ("data",), ("model", "data"), NAMES),
}


def check_program(program, shards):
    """No loop moves more than numbers for a chunk's rows, and `shards` share the logits."""
    text = program.as_text()
    assert [c for c in collectives(program) if c.nested and c.entries > 8 * CHUNK] == []
    whole = math.prod(BATCH) * FEATURES
    assert not [c for c in collectives(program) if c.name == "all-gather" and c.entries == whole]
    # The table of each device's tokens by chunk, and the width of its logits.
    (steps,) = set(re.findall(rf"= s32\[(\d+),{CHUNK}\]", text)) - {"1"}
    width = max(map(int, re.findall(rf"= f32\[{CHUNK},(\d+)\]\S* dot\(", text)))
    assert (
        int(steps) * CHUNK * max(width, 128)
        <= math.prod(BATCH) * max(CLASSES // shards[1], 128) // shards[0]
    )


def check_values(got, want, bound=1e-5):
    (value, metrics), gradients = got
    close(value, want.loss)
    close(metrics.correct, want.correct)
    for pair in zip(gradients, want.gradients, strict=True):
        near(*pair, bound)


def make_case(dtype=np.float32, width=CLASSES, batch=BATCH, **changes):
    hidden, table, bias, labels = head_problem(batch, FEATURES, width, width - 3, dtype)
    labels[0] = -100  # A data shard may have no real token.
    options = every_option(batch, width, width - 3) | changes
    want = oracle.linear(hidden, table, labels, bias, **options)
    return (
        (hidden, table, bias, labels),
        options | {"return_metrics": True, "chunk_size": CHUNK},
        want,
    )


def with_gradients(**options):
    def loss(hidden, table, bias, labels):
        return jaxloss.linear_cross_entropy(hidden, table, labels, bias=bias, **options)

    return jax.value_and_grad(loss, (0, 1, 2), has_aux=True)


@axis_types
@pytest.mark.parametrize("style", ["plain", "mesh"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_global_arrays(name, style, kind):
    shape, rows, columns, names = LAYOUTS[name]
    mesh, turn = cpu_mesh(shape, kind), list(LAYOUTS).index(name) + (style == "plain")
    arrays, options, want = make_case()
    options |= {"mesh": mesh, **names} if style == "mesh" else {}
    options["schedule"] = ("stored", "fast", "lean")[(turn + (kind == AUTO)) % 2]
    specs = (rows, columns, columns[:1], rows)
    arrays = [place(mesh, x, *spec) for x, spec in zip(arrays, specs, strict=True)]
    with in_context(mesh, turn // 2 % 2):
        program = compiled(with_gradients(**options), *arrays)
    check_values(program(*arrays), want)
    # A plain call cannot see Auto axes, so it gives them all to the tokens.
    hidden_layout = style == "plain" and kind == AUTO
    check_program(program, (8, 1) if hidden_layout else shape)


@pytest.mark.parametrize("grad_inside", [False, True], ids=["grad outside", "grad inside"])
@pytest.mark.parametrize("check_vma", [False, True], ids=["unchecked", "checked"])
@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_inside_shard_map(schedule, check_vma, grad_inside):
    arrays, options, want = make_case(mask=True, weights=1.0)
    options |= NAMES | {"schedule": schedule}
    specs = P("data"), P("model"), P("model"), P("data")
    mapped = functools.partial(jax.shard_map, mesh=cpu_mesh(), in_specs=specs, check_vma=check_vma)

    def local(hidden, table, bias, labels):
        return jaxloss.linear_cross_entropy(hidden, table, labels, bias=bias, **options)

    def inside(*arrays):
        result, gradients = with_gradients(**options)(*arrays)
        if not check_vma:  # Then JAX sums no shared input's gradient, and scales each by the mesh.
            shared = ("model", "data", "data")
            gradients = tuple(
                jax.lax.psum(g, n) / 8 for g, n in zip(gradients, shared, strict=True)
            )
        return result, gradients

    if grad_inside:
        both = mapped(inside, out_specs=(P(), specs[:3]))
    else:
        both = jax.value_and_grad(mapped(local, out_specs=P()), (0, 1, 2), has_aux=True)
    program = compiled(both, *arrays)
    check_values(program(*arrays), want)
    check_program(program, (2, 4))


@axis_types
@pytest.mark.parametrize(("width", "batch"), [(301, (3, 5)), (5, (2, 3))])
def test_bfloat16_at_sizes_that_do_not_divide(kind, width, batch):
    arrays, options, want = make_case(jnp.bfloat16, width, batch, label_smoothing=0)
    options |= {"mesh": cpu_mesh(kind=kind), "vocab_axis_name": "model", "return_metrics": False}

    def loss(hidden, table, bias, labels):
        return jaxloss.linear_cross_entropy(hidden, table, labels, bias=bias, **options)

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*arrays)
    close(value, want.loss)
    for pair in zip(gradients, want.gradients, strict=True):
        near(*pair, 2**-7)


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
def test_devices_add_their_gradients_before_rounding(schedule):
    """Each device's part overflows float16, and the parts cancel."""
    hidden, table = (
        np.repeat(np.float16([1 + 2**-7, 1, 1, 1, -1, -1, -1, -1]), 5)[:, None],
        np.zeros((2, 1), np.float16),
    )
    options = {"mesh": cpu_mesh((8, 1)), "reduction": "sum", "schedule": schedule}

    def loss(table):
        return 2**15 * jaxloss.linear_cross_entropy(hidden, table, np.zeros(40, int), **options)

    close(jax.jit(jax.grad(loss))(table), [[-640], [640]])


@axis_types
def test_a_shard_map_that_leaves_out_an_axis_warns(kind):
    mesh = cpu_mesh(kind=kind)
    hidden, table, _, labels = head_problem((4,), 3, 512)
    local = functools.partial(jaxloss.linear_cross_entropy, batch_axis_name="data")
    specs = {"in_specs": (P("data"), P(), P("data")), "out_specs": P(), "axis_names": {"data"}}
    both = jax.jit(jax.value_and_grad(jax.shard_map(local, mesh=mesh, **specs), 1))
    with jax.set_mesh(mesh), pytest.warns(UserWarning, match=r"leaves out \['model'\]"):
        value, gradient = both(
            place(mesh, hidden, "data"), place(mesh, table, "model"), place(mesh, labels, "data")
        )
    want = oracle.linear(hidden, table, labels)
    close(value, want.loss)
    near(gradient, want.gradients[1])


def test_a_label_on_a_shard_far_below_another():
    table = np.zeros((4, 2), jnp.bfloat16)
    table[3, 0] = 200
    hidden, labels = np.eye(2, dtype=jnp.bfloat16), np.array([0, 1])
    loss = functools.partial(
        jaxloss.linear_cross_entropy, mesh=cpu_mesh((1, 2)), vocab_axis_name="model"
    )
    value, gradient = jax.jit(jax.value_and_grad(loss, 1))(hidden, table, labels)
    want = oracle.linear(hidden, table, labels)
    close(value, want.loss)
    near(gradient, want.gradients[1], 2**-7)


@pytest.mark.parametrize(
    ("kind", "batch", "rows"),
    [(EXPLICIT, (2, 6), ("data", "seq")), (AUTO, (2, 6), ("data", "seq")), (AUTO, (3, 3), ())],
    ids=str,
)
def test_results_for_each_token(kind, batch, rows):
    mesh = cpu_mesh((2, 2, 2), kind)
    hidden, table, _, labels = head_problem(batch, 4, 10)

    def total(hidden, table, labels, **options):
        both = jaxloss.linear_log_probs(hidden, table, labels, return_entropy=True, **options)
        teacher = jaxloss.linear_distillation_loss(
            hidden, table, hidden, table / 2, reduction="none", **options
        )
        mean = jaxloss.linear_distillation_loss(
            hidden, table, hidden, table / 2, divergence="js", **options
        )
        return sum((x**2).sum() for x in (*both, teacher, mean)), (*both, teacher, mean)

    def run(*arrays, **options):
        return jax.jit(jax.grad(functools.partial(total, **options), (0, 1), has_aux=True))(*arrays)

    placed = place(mesh, hidden, *rows), place(mesh, table, "model"), place(mesh, labels, *rows)
    jax.tree.map(near, run(*placed, mesh=mesh, vocab_axis_name="model"), run(hidden, table, labels))


GATHERED = {"vocab_axis_name": ("data", "model"), "batch_axis_name": P("data", "model")}


@pytest.fixture
def tokens_move(monkeypatch):
    """Has the head gather the tokens, even where the weight is smaller."""
    monkeypatch.setattr("jaxloss._head.placement._weight_is_smaller", lambda *_: False)


def has_rounds(program):
    return any(c.nested and c.name == "all-gather" for c in collectives(program))


@pytest.mark.parametrize(
    ("kind", "batch", "dtype", "names"),
    [
        (AUTO, (4, 28), np.float32, GATHERED),
        (EXPLICIT, (6, 20), np.float32, GATHERED),
        (AUTO, (5, 21), jnp.bfloat16, GATHERED),
        (AUTO, (2, 61), np.float32, GATHERED | {"batch_axis_name": "data"}),
        (AUTO, (6, 44), np.float32, GATHERED | {"vocab_axis_name": "model"}),
    ],
    ids=["auto", "explicit", "padded", "one axis gathers", "one axis splits the classes"],
)
@pytest.mark.usefixtures("tokens_move")
def test_tokens_that_are_gathered_in_rounds(kind, batch, dtype, names):
    mesh, (arrays, options, want) = cpu_mesh(kind=kind), make_case(dtype, 200, batch)
    ignored = (arrays[3] < 0) | ~options["mask"]
    arrays[0][ignored] = np.nan
    with jax.set_mesh(mesh):
        arrays = [place(mesh, x) for x in arrays]
        program = compiled(with_gradients(**options, **names), *arrays)
        got = program(*arrays)
    assert has_rounds(program)
    check_values(got, want, 1e-5 if dtype == np.float32 else 2**-7)
    assert not np.asarray(got[1][0])[ignored].any()


@pytest.mark.kernel
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices that run the kernels")
@pytest.mark.usefixtures("tokens_move")
def test_the_kernels_in_rounds():
    hidden, table, _, labels = head_problem((2, 160), 64, 256, dtype=jnp.bfloat16)
    labels[:, :80] = -100  # The first round has no token.
    mesh = jax.make_mesh((2, 1), ("data", "model"), (AUTO, AUTO))
    options = GATHERED | {"mesh": mesh, "chunk_size": 128}

    def loss(hidden, table):
        return jaxloss.linear_cross_entropy(
            hidden, table, labels, implementation="mosaic_gpu", **options
        )

    program = compiled(jax.value_and_grad(loss, (0, 1)), hidden, table)
    (value, gradients), want = program(hidden, table), oracle.linear(hidden, table, labels)
    assert has_rounds(program)
    close(value, want.loss)
    for got, wanted in zip(gradients, want.gradients[:2], strict=True):
        near(got, wanted, 2**-7)


def test_other_derivatives_in_rounds():
    """Those of a token's weight, of a shared scalar and of second order, and an infinite scale."""
    hidden, table, _, labels = head_problem((4, 28), FEATURES, 200)
    arguments = hidden, table, np.linspace(0.5, 2, labels.size, dtype=np.float32), np.float32(0.7)

    def derivatives(*arguments, **options):
        def loss(hidden, table, weights, temperature):
            more = {"weights": weights.reshape(labels.shape), "temperature": temperature}
            return jaxloss.linear_cross_entropy(hidden, table, labels, **more, **options)

        scaled = jax.grad(lambda x: jnp.inf * loss(x, *arguments[1:]))(arguments[0])
        return jax.jvp(jax.grad(loss, range(4)), arguments, arguments), scaled

    options = GATHERED | {"mesh": cpu_mesh(), "chunk_size": CHUNK}
    program = compiled(functools.partial(derivatives, **options), *arguments)
    got, scaled = program(*arguments)
    assert has_rounds(program) and not np.asarray(scaled)[labels < 0].any()
    jax.tree.map(near, got, jax.jit(derivatives)(*arguments)[0])


def lowered_step(mesh, shape, rows, columns, **options):
    """For float32 arrays with `shape` as their tokens, features and classes."""
    (tokens, features, classes), shardings = (
        shape,
        [NamedSharding(mesh, x) for x in (rows, columns)],
    )
    step = jax.grad(functools.partial(jaxloss.linear_cross_entropy, **options), (0, 1))
    return jax.jit(step, out_shardings=tuple(shardings)).lower(
        jax.ShapeDtypeStruct((tokens, features), "float32", sharding=shardings[0]),
        jax.ShapeDtypeStruct((classes, features), "float32", sharding=shardings[1]),
        jax.ShapeDtypeStruct((tokens,), "int32", sharding=shardings[0]),
    )


def test_rounds_hold_less_than_the_gathered_tokens_and_send_them_once():
    shape, names = (32768, 4096, 65536), {"vocab_axis_name": "x", "batch_axis_name": "x"}
    step = functools.partial(lowered_step, cpu_mesh((8,), names=("x",)), shape, P("x"), P("x"))
    gathered = 4 * shape[0] * shape[1]
    program, whole = step(**names).compile(), step(**names, schedule="stored").compile()
    assert bytes_held(program) < bytes_held(whole) - 2 * gathered
    assert bytes_sent(program) == pytest.approx(2 * gathered * 7 / 8, rel=0.01)


@pytest.mark.parametrize(("names", "classes"), [(("x", "y"), 2048), (("data", "fsdp"), 8192)])
def test_a_last_axis_of_an_unknown_name_takes_the_classes_in_a_tie(names, classes):
    step = lowered_step(cpu_mesh(names=names), (16384, 16, 8192), P(names), P())
    assert f"tensor<{classes}x16xf32>" in re.search(r"manual_axes=.*", step.as_text())[0]
