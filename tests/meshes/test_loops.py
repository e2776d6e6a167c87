"""No loop with a collective in its body may run longer on one device than on another.

XLA lets a device wait forever at a collective that any other device skips, even one outside its
group. A CPU does not, so these tests read the compiled programs.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import group_size
from tests.helpers import axis_types, compiled, cpu_mesh, head_problem, near, place

pytestmark = pytest.mark.slow
DEVICES = 4
HIDDEN, TABLE, _, LABELS = head_problem((16,), 4, 12)
LABELS = np.where(np.arange(16) < 10, abs(LABELS) % 12, -100)  # 8 tokens here, and 2 there.
_COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)[-(]")


def computations(text):
    """Each computation's instructions, by their names. The root has the name "" as well."""
    found = {}
    for name, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S):
        lines = re.findall(r"^ *(ROOT )?%(\S+) = (.*)$", body, re.M)
        found[name] = {key: line for root, own, line in lines for key in (own, *[""] * bool(root))}
    return found


def operands(line):
    return re.findall(r"%([\w.-]+)", re.search(r" [a-z-]+\((.*?)\)(,|$)", line)[1])


def uneven_loops(program):
    """How many loops hold a collective, and those whose length the devices have not agreed on."""
    parts = computations(program.as_text())

    def communicates(name):
        lines = parts[name].values()
        inner = {x for line in lines for x in re.findall(r"%([\w.-]+)", line) if x in parts}
        return any(map(_COLLECTIVE.search, lines)) or any(map(communicates, inner))

    def agreed(part, name):
        """Whether only constants and reductions over all devices lead to this value."""
        line = part[name]
        if " all-reduce(" in line:
            return group_size(line) == DEVICES
        if re.search(r" (parameter|partition-id|replica-id)\(", line):
            return False
        return all(agreed(part, x) for x in operands(line))

    def is_even(part, line):
        if "known_trip_count" in line:
            return True
        condition = "\n".join(parts[re.search(r"condition=%([\w.-]+)", line)[1]].values())
        start = operands(part[operands(line)[0]])
        return all(agreed(part, start[int(i)]) for i in re.findall(r"index=(\d+)(?!\*)", condition))

    loops = [
        (part, line)
        for part in parts.values()
        for name, line in part.items()
        if name
        and (body := re.search(r" while\(.*body=%([\w.-]+)", line))
        and communicates(body[1])
    ]
    return len(loops), [line for part, line in loops if not is_even(part, line)]


def test_the_reader_finds_an_uneven_loop():
    def loop(agree, x):
        length = agree(x[0].astype(int))
        return lax.fori_loop(0, length, lambda _, x: x + lax.psum(x, "model"), x)

    def uneven(agree):
        spec = P(("data", "model"))
        specs = {"in_specs": spec, "out_specs": spec, "check_vma": False}
        mapped = jax.shard_map(functools.partial(loop, agree), mesh=cpu_mesh((2, 2)), **specs)
        return len(uneven_loops(compiled(mapped, jnp.ones(4)))[1])

    assert uneven(lambda n: n) == uneven(lambda n: lax.pmax(n, "model")) == 1
    assert uneven(lambda n: lax.pmax(n, ("data", "model"))) == 0


def ids_of(labels):
    return jnp.where(labels[:, None] < 0, -100, (labels[:, None] + jnp.array([[0, 7]])) % 12)


CALLS = {
    "cross entropy": lambda h, w, y, **k: jaxloss.linear_cross_entropy(
        h, w, y, schedule="fast", **k
    ),
    "token loss": lambda h, w, y, **k: jaxloss.linear_token_loss(
        jnp.exp, h, w, y, schedule="fast", **k
    ),
    "distillation": lambda h, w, y, **k: jaxloss.linear_distillation_loss(
        h, w, -h, w, mask=y >= 0, schedule="lean", **k
    ),
    "several ids": lambda h, w, y, **k: jaxloss.linear_top_k_distillation_loss(
        h, w, jnp.full((len(y), 2), -2.0), ids_of(y), schedule="fast", **k
    ),
    "top k": lambda h, w, y, **k: jaxloss.linear_top_k(h, w, 2, mask=y >= 0, **k)[0].sum(),
}


def check(function, *arrays):
    program = compiled(jax.value_and_grad(function, (0, 1)), *arrays)
    count, uneven = uneven_loops(program)
    assert count and not uneven
    return program(*arrays)


def on_one_device(name, **options):
    """On a CPU, like the mesh, since a GPU would round the operands of its matmuls."""
    step = jax.jit(jax.value_and_grad(functools.partial(CALLS[name], **options), (0, 1)))
    return step(*jax.device_put((HIDDEN, TABLE, LABELS), jax.devices("cpu")[0]))


@axis_types
@pytest.mark.parametrize("name", CALLS)
def test_on_global_arrays(name, kind):
    mesh = cpu_mesh((2, 2), kind)
    arrays = place(mesh, HIDDEN, "data"), place(mesh, TABLE, "model"), place(mesh, LABELS, "data")
    with jax.set_mesh(mesh):
        got = check(functools.partial(CALLS[name], chunk_size=2, vocab_axis_name="model"), *arrays)
    jax.tree.map(near, got, on_one_device(name))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("batch_axis_name", ["data", None])
def test_in_a_shard_map(batch_axis_name, check_vma):
    names = {"vocab_axis_name": "model", "batch_axis_name": batch_axis_name}
    specs = {"in_specs": (P("data"), P("model"), P("data")), "out_specs": P()}

    @jax.shard_map(mesh=cpu_mesh((2, 2)), check_vma=check_vma, **specs)
    def loss(*arrays):
        total = CALLS["cross entropy"](*arrays, chunk_size=2, reduction="sum", **names)
        return total if batch_axis_name else lax.psum(total, "data")

    want = on_one_device("cross entropy", reduction="sum")
    jax.tree.map(near, check(loss, HIDDEN, TABLE, LABELS), want)
