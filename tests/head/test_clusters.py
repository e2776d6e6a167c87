"""The fused head in the layouts of real clusters: right values, a fair share of work, few bytes.

A CPU computes bfloat16 collectives in float32, so their types are read from the lowered program.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import bytes_sent, collectives
from jaxloss._backends.planner import HARDWARE
from tests.helpers import (
    AUTO,
    EXPLICIT,
    axis_types,
    compiled,
    cpu_mesh,
    head_problem,
    near,
    place,
    without_a_gpu,
)
from tests.properties.head import NAMES

pytestmark = pytest.mark.slow

FEATURES, CLASSES = 24, 1024


def total(name, hidden, table, labels, **options):
    ids = jnp.stack([labels, jnp.where(labels < 0, labels, (labels + 1) % len(table))], -1)
    rest = {
        "linear_distillation_loss": (hidden * 2, table),
        "linear_log_probs_at": (ids,),
        "linear_top_k": (2,),
        "linear_top_k_distillation_loss": (ids * 0 - 1.0, ids),
        "linear_row_loss": (),
    }.get(name, (labels,))
    first = {"linear_token_loss": [jnp.sin], "linear_row_loss": [jax.nn.logsumexp]}.get(name, ())
    result = getattr(jaxloss, name)(*first, hidden, table, *rest, **options)
    return (jax.tree.leaves(result)[0] ** 2).sum()


def program_for(mesh, batch, rows, columns, name=NAMES[0], classes=CLASSES, **options):
    """The compiled step, once its results are checked against those of one device."""
    hidden, table, _, labels = head_problem(batch, FEATURES, classes)
    arrays = (
        place(mesh, hidden, *rows),
        place(mesh, table, *columns),
        place(mesh, labels, *rows[:2]),
    )

    def step(**options):
        return jax.value_and_grad(functools.partial(total, name, **options), (0, 1))

    shardings = None, (arrays[0].sharding, arrays[1].sharding)
    with jax.set_mesh(mesh):
        program = jax.jit(step(**options), out_shardings=shardings).lower(*arrays).compile()
        got = program(*arrays)
    jax.tree.map(near, got, jax.jit(step())(hidden, table, labels))
    return program


def largest_matmul(program):
    """The entries of a device's largest set of logits."""
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", program.as_text())
    sizes = [list(map(int, shape.split(","))) for shape in shapes]
    return max(math.prod(size) for size in sizes if FEATURES not in size)


def sizes_of(program, *names):
    return [x.entries for x in collectives(program) if x.name in names and x.entries > 1]


CONTEXT = {"fsdp": 1, "context": 8}
BOTH = ("fsdp", "context")


@axis_types
@pytest.mark.parametrize(
    ("axes", "batch", "names"),
    [
        (CONTEXT, (1, 128), None),
        (CONTEXT, (1, 128), "fsdp"),
        (CONTEXT, (1, 128), BOTH),
        ({"fsdp": 2, "context": 4}, (8, 16), BOTH),
        ({"x": 2, "y": 4}, (2, 64), ("x", "y")),
        ({"x": 2, "y": 4}, (8, 16), P("x", "y")),
    ],
    ids=str,
)
def test_a_split_sequence(kind, axes, batch, names):
    mesh = cpu_mesh(tuple(axes.values()), kind, tuple(axes))
    program = program_for(mesh, batch, tuple(axes), (), batch_axis_name=names)
    assert largest_matmul(program) == 16 * CLASSES
    assert not sizes_of(program, "all-gather", "all-to-all", "collective-permute")


def test_a_batch_that_no_axis_divides_is_padded():
    program = program_for(cpu_mesh((2, 4)), (3, 41), (), (), classes=300, batch_axis_name="data")
    assert largest_matmul(program) <= 3 * 6 * 384


@axis_types
@pytest.mark.parametrize("features", [None, "tensor"])
@pytest.mark.parametrize("named", [True, False])
def test_fsdp_context_and_tensor(kind, named, features, capfd):
    mesh = cpu_mesh((2, 2, 2), kind, (*BOTH, "tensor"))
    names = {"vocab_axis_name": "tensor", "batch_axis_name": BOTH} if named else {}
    program = program_for(mesh, (4, 32), (*BOTH, features), ("tensor", "fsdp"), **names)
    assert largest_matmul(program) == 32 * CLASSES // 2
    assert max(sizes_of(program, "all-gather", "add")) == FEATURES * CLASSES // 2
    assert "Involuntary" not in capfd.readouterr().err


@pytest.mark.parametrize("batch", [(2, 64), (122,)], ids=str)
def test_an_explicit_axis_that_splits_nothing_shares_the_tokens(batch):
    program = program_for(cpu_mesh(kind=EXPLICIT), batch, ("data",), (), "linear_log_probs")
    assert largest_matmul(program) == 16 * CLASSES
    assert max(sizes_of(program, "all-gather")) <= 64 * FEATURES


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("kind", "rows"),
    [(AUTO, ("fsdp",)), (EXPLICIT, ("fsdp",)), (EXPLICIT, (None, "fsdp"))],
    ids=str,
)
def test_few_tokens_move_to_the_classes(name, kind, rows):
    mesh, names = cpu_mesh((8,), kind, ("fsdp",)), ("vocab_axis_name", "batch_axis_name")
    options = dict.fromkeys(names, "fsdp") if kind == AUTO else {}
    program = program_for(mesh, (8, 8), rows, ("fsdp",), name, **options)
    exchanged = CLASSES // 8 if name == "linear_row_loss" else FEATURES  # It needs whole rows.
    assert max(x.entries for x in collectives(program)) <= 64 * exchanged
    assert largest_matmul(program) == 64 * CLASSES // 8
    assert sizes_of(program, "reduce-scatter") == [8 * FEATURES] * (name != "linear_top_k")


@pytest.mark.parametrize("name", ["x", "model"])
@pytest.mark.parametrize("tokens", [256, 32768])
@pytest.mark.parametrize("layout", ["data", "tensor", "by class"])
def test_no_name_of_an_axis_costs_much_more_than_plain_jax(name, tokens, layout):
    mesh, features, classes = cpu_mesh((8,), names=(name,)), 256, 8192
    rows, columns = P(name) if layout != "tensor" else P(), P(name) if layout != "data" else P()
    arrays = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for shape, dtype, spec in (
            ((tokens, features), "float32", rows),
            ((classes, features), "float32", columns),
            ((tokens,), "int32", rows),
        )
    ]

    def plain(hidden, table, labels):
        return jnp.take_along_axis(jax.nn.log_softmax(hidden @ table.T), labels[:, None], 1).mean()

    def sent(loss):
        step = jax.jit(jax.grad(loss, (0, 1)), out_shardings=tuple(x.sharding for x in arrays[:2]))
        return bytes_sent(step.lower(*arrays).compile())

    assert sent(jaxloss.linear_cross_entropy) <= 2.1 * sent(plain)


@pytest.mark.parametrize("columns", [("fsdp",), (None, "fsdp")], ids=["by class", "by feature"])
def test_many_tokens_gather_the_weight_and_scatter_its_gradient(columns):
    program = program_for(
        cpu_mesh((8,), EXPLICIT, ("fsdp",)), (8, 32), ("fsdp",), columns, classes=128
    )
    assert sizes_of(program, "all-gather") == [128 * FEATURES]
    assert sizes_of(program, "reduce-scatter") == [16 * FEATURES]
    assert max(sizes_of(program, "add"), default=0) < 8


@pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
@pytest.mark.parametrize(("reduce_dtype", "summed"), [(None, "f32"), (jnp.bfloat16, "bf16")])
@pytest.mark.parametrize("way", ["fsdp", "data", "shard_map"])
def test_the_types_that_devices_exchange(way, reduce_dtype, summed, schedule):
    mesh = cpu_mesh((8,), EXPLICIT, ("x",))
    hidden, table, _, labels = head_problem((8, 32), FEATURES, 128, dtype=jnp.bfloat16)
    arrays = hidden, table.astype(np.float32), labels
    loss = functools.partial(
        jaxloss.linear_cross_entropy, reduce_dtype=reduce_dtype, schedule=schedule
    )
    want = jax.jit(jax.grad(loss, 1))(*arrays)
    specs = P("x"), P(None, "x" if way == "fsdp" else None), P("x")
    if way == "shard_map":
        local = functools.partial(loss, batch_axis_name="x")
        loss = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P())
    placed = [place(mesh, x, *spec) for x, spec in zip(arrays, specs, strict=True)]
    lowered = jax.jit(jax.grad(loss, 1)).lower(*placed)
    pattern = r'stablehlo.(all_gather|all_reduce|reduce_scatter)".*?-> tensor<([\dx]*)x?(\w+)>'
    found = re.findall(pattern, lowered.as_text(), re.DOTALL)
    found = {(name, dtype) for name, shape, dtype in found if shape.startswith("128x")}
    gathers = {("all_gather", "bf16"), ("reduce_scatter", summed)}
    assert found == (gathers if way == "fsdp" else {("all_reduce", summed)})
    got = lowered.compile()(*placed)
    assert got.dtype == np.float32
    near(got, want, 1e-5 if reduce_dtype is None else 2**-6)


@pytest.mark.parametrize("way", ["auto", "spmd_axis_name", "explicit"])
def test_examples_that_a_vmap_splits(way):
    mesh = cpu_mesh((8,), EXPLICIT if way == "explicit" else AUTO, ("data",))
    hidden, table, _, labels = head_problem((8, 16), FEATURES, CLASSES)

    def by_example(mesh=None, **options):
        loss = functools.partial(jaxloss.linear_cross_entropy, mesh=mesh)
        loss = jax.jit(loss) if way == "explicit" else loss
        return jax.vmap(jax.grad(loss, 1), (0, None, 0), **options)

    arrays = place(mesh, hidden, "data"), place(mesh, table), place(mesh, labels, "data")
    with jax.set_mesh(mesh):
        options = {"spmd_axis_name": "data"} if way == "spmd_axis_name" else {}
        program = compiled(by_example(None if way == "auto" else mesh, **options), *arrays)
        got = program(*arrays)
    near(got, jax.jit(by_example())(hidden, table, labels))
    assert not [x for x in collectives(program) if x.entries > 8]
    assert largest_matmul(program) == 16 * CLASSES


def test_the_gradient_of_a_vmap_over_split_tokens():
    mesh, (hidden, table, _, labels) = (
        cpu_mesh((8,), names=("x",)),
        head_problem((8, 16), FEATURES, 128),
    )
    mapped = jax.vmap(jaxloss.linear_cross_entropy, (0, None, 0))
    arrays = place(mesh, hidden, None, "x"), place(mesh, table), place(mesh, labels, None, "x")
    program = compiled(jax.grad(lambda *xs: mapped(*xs).sum(), (0, 1)), *arrays)
    assert largest_matmul(program) == 16 * 128 and not sizes_of(program, "all-gather")


@pytest.mark.parametrize(
    ("kind", "spmd_axis_name"), [(AUTO, "data"), (AUTO, None), (EXPLICIT, None)], ids=str
)
@pytest.mark.every_jax
def test_a_mean_over_the_named_axis_of_a_vmap(kind, spmd_axis_name):
    if kind == EXPLICIT and jax.__version_info__ >= (0, 11):
        pytest.skip("later JAX cannot sum an array over the name of a vmap on an Explicit mesh")
    hidden, table, _, labels = head_problem((2, 6), FEATURES, 40)
    loss = functools.partial(jaxloss.linear_cross_entropy, batch_axis_name="i")
    mapped = jax.vmap(loss, (0, None, 0), axis_name="i", spmd_axis_name=spmd_axis_name)
    mesh = cpu_mesh(kind=kind)
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(lambda *xs: mapped(*xs)[0], (0, 1)))
        got = step(*(place(mesh, x) for x in (hidden, table, labels)))
    want = jax.value_and_grad(jaxloss.linear_cross_entropy, (0, 1))(hidden, table, labels)
    jax.tree.map(near, got, want)


@pytest.mark.parametrize("name", NAMES)
def test_an_ensemble_of_heads_on_an_explicit_axis(name):
    mesh, (hidden, table, _, labels) = cpu_mesh(kind=EXPLICIT), head_problem((8,), FEATURES, 40)
    tables = np.stack([table, -table])
    step = jax.jit(jax.vmap(jax.value_and_grad(functools.partial(total, name), 1), (None, 0, None)))
    with jax.set_mesh(mesh):
        got = step(place(mesh, hidden), place(mesh, tables, "data", "model"), place(mesh, labels))
    jax.tree.map(near, got, step(hidden, tables, labels))


def test_host_arrays_take_the_ambient_mesh():
    hidden, table, _, labels = head_problem((8, 16), FEATURES, 128)
    with jax.set_mesh(cpu_mesh((8,), names=("x",))):
        step = jax.jit(jax.grad(jaxloss.linear_cross_entropy), in_shardings=(P("x"), P(), P("x")))
        assert largest_matmul(step.lower(hidden, table, labels).compile()) == 16 * 128


def test_spmd_axis_name_beside_split_classes():
    mesh, (hidden, table, _, labels) = cpu_mesh(), head_problem((2, 6), FEATURES, 40)

    def step(spmd_axis_name=None, **options):
        loss = functools.partial(jaxloss.linear_cross_entropy, **options)
        mapped = jax.vmap(loss, (0, None, 0), spmd_axis_name=spmd_axis_name)
        return jax.jit(jax.value_and_grad(lambda *xs: (mapped(*xs) ** 2).sum(), (0, 1)))

    with jax.set_mesh(mesh):
        got = step("data", vocab_axis_name="model")(hidden, table, labels)
    jax.tree.map(near, got, step()(hidden, table, labels))


@pytest.mark.parametrize("hide", [jax.checkpoint, jax.jit])
def test_a_hidden_spmd_axis_name(hide):
    mesh, (hidden, table, _, labels) = cpu_mesh((2, 2)), head_problem((2, 6), FEATURES, 40)

    def step(spmd_axis_name=None, **options):
        loss = hide(functools.partial(jaxloss.linear_cross_entropy, chunk_size=2, **options))
        mapped = jax.vmap(loss, (0, None, 0), spmd_axis_name=spmd_axis_name)
        return jax.jit(jax.value_and_grad(lambda *xs: (mapped(*xs) ** 2).sum(), (0, 1)))

    with jax.set_mesh(mesh):
        with pytest.raises(ValueError, match=r"pass batch_axis_name=\(\)"):
            step("data")(hidden, table, labels)
        named = step("data", batch_axis_name=(), vocab_axis_name="model")(hidden, table, labels)
        alone = step("data", batch_axis_name=())(hidden, table, labels)
    jax.tree.map(near, (named, alone), (step()(hidden, table, labels),) * 2)


def test_a_warning_only_if_in_shardings_hide_a_mesh(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    hidden, table, _, labels = head_problem((4,), 3, 7)
    jax.jit(jaxloss.linear_cross_entropy).lower(hidden, table, labels)
    rows = NamedSharding(cpu_mesh(), P("data"))
    with pytest.warns(UserWarning, match="pass mesh= or use jax.set_mesh") as caught:
        step = jax.grad(jaxloss.linear_cross_entropy)
        jax.jit(step, in_shardings=(rows, None, rows)).lower(hidden, table, labels)
    assert len(caught) == 1


@without_a_gpu()
def test_an_export_from_a_cpu_has_the_chunks_of_its_platform(monkeypatch):
    usual = HARDWARE["accelerator"]._replace(tile_bytes=820 * 2**20)
    monkeypatch.setitem(HARDWARE, "accelerator", usual)
    shapes = ((4096, 64), "float32"), ((32768, 64), "float32"), ((4096,), "int32")
    step = jax.jit(jax.grad(functools.partial(jaxloss.linear_cross_entropy, schedule="fast")))

    def chunk(platform):
        exported = jax.export.export(step, platforms=[platform])
        text = exported(*(jax.ShapeDtypeStruct(*x) for x in shapes)).mlir_module()
        return set(re.findall(r"dot_general.*-> tensor<(\d+)x32768xf32>", text))

    assert chunk("cuda") == chunk("tpu") == {"2048"}
    assert chunk("cpu") == {"256"}


def test_names_that_the_ambient_mesh_lacks():
    hidden, table, _, labels = head_problem((8,), 3, 7)
    with jax.sharding.use_abstract_mesh(AbstractMesh((2,), ("data",))):
        loss = functools.partial(jaxloss.linear_cross_entropy, vocab_axis_name="model")
        with pytest.raises(ValueError, match="must be among the mesh's axes"):
            jax.eval_shape(loss, hidden, table, labels)
