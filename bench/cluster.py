"""Compiles a training step of the head for many GPUs, and prints what a device holds and sends.

Nothing runs, so no GPU is needed. It takes `jax[cuda13]`, and on a host without a GPU the settings
`JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1`.
"""

import argparse
import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.calls import by_optax
from bench.programs import bytes_held, bytes_sent

HEADS = {"Llama-8B": (4096, 128256), "Qwen-0.6B": (1024, 151936)}
_LENGTH = 8192


class Card(NamedTuple):
    name: str
    generation: tuple[int, int]
    multiprocessors: int
    shared_kib: int
    gigabytes_a_second: int
    cache_mib: int
    gigahertz: float


CARDS = {
    "T4": Card("Tesla T4", (7, 5), 40, 64, 320, 4, 1.59),
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 164, 2039, 40, 1.41),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 228, 3352, 50, 1.98),
    "B200": Card("NVIDIA B200", (10, 0), 148, 228, 7672, 126, 1.965),
}


class Setup(NamedTuple):
    """A mesh of Auto axes, how the arrays lie on it, and the names that the call passes."""

    name: str
    axes: dict[str, int]
    batch: tuple[int, int]
    tokens: P
    weight: P  # [H, V]
    names: dict[str, Any]


def setups(count: int) -> Iterator[Setup]:
    if count == 1:
        yield Setup("alone", {"data": 1}, (2, _LENGTH), P(), P(), {})
        return
    batch, tensor = (2 * count, _LENGTH), 2 if count == 8 else 8
    yield Setup("data", {"data": count}, batch, P("data"), P(), {})
    yield Setup("FSDP", {"fsdp": count}, batch, P("fsdp"), P("fsdp"), {})
    axes, names = {"fsdp": count // tensor, "tensor": tensor}, {"vocab_axis_name": "tensor"}
    yield Setup("FSDP x tensor", axes, batch, P("fsdp"), P("fsdp", "tensor"), names)
    axes, both = {"fsdp": count // 8, "context": 8}, ("fsdp", "context")
    yield Setup("context", axes, (count // 8, 16 * _LENGTH), P(*both), P(both), {})
    names = {"vocab_axis_name": "fsdp", "batch_axis_name": "fsdp"}
    yield Setup("FSDP by class", {"fsdp": count}, (count, 1024), P("fsdp"), P(None, "fsdp"), names)
    # Neither the call nor the axes' names say anything about these layouts.
    axes, short = {"x": count // tensor, "y": tensor}, (count, 1024)
    yield Setup("FSDP x tensor, unnamed", axes, batch, P("x"), P("x", "y"), {})
    yield Setup("FSDP by class, unnamed", {"x": count}, short, P("x"), P(None, "x"), {})
    yield Setup("data, few tokens, unnamed", {"x": count}, short, P("x"), P(), {})
    yield Setup("tensor, unnamed", {"x": count}, (2, _LENGTH), P(), P(None, "x"), {})


@cache
def devices(card: Card, count: int) -> list[Any]:
    """Devices that can be compiled for. XLA takes their description as a protocol buffer's text."""
    major, minor = card.generation
    features = "feature_extension: ACCELERATED_FEATURES" * (major > 8)
    fields = {
        "name": f'"{card.name}"',
        "core_count": card.multiprocessors,
        "fpus_per_core": 128 if major > 8 else 64,
        "clock_rate_ghz": card.gigahertz,
        "memory_bandwidth": card.gigabytes_a_second * 10**9,
        "device_memory_size": 79 * 2**30,
        "l2_cache_size": card.cache_mib * 2**20,
        "shared_memory_per_core": card.shared_kib * 2**10,
        "shared_memory_per_block_optin": (card.shared_kib - 1) * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "dnn_version": '"9.10.0"',
        "cub_version": '"3.1.2"',
    }
    for axis, blocks, threads in (("x", 2**31 - 1, 1024), ("y", 65535, 1024), ("z", 65535, 64)):
        fields |= {f"block_dim_limit_{axis}": blocks, f"thread_dim_limit_{axis}": threads}
    fields |= {f"registers_per_{each}_limit": 2**16 for each in ("core", "block")}
    fields |= {f"{x}_version": '"13.0.0"' for x in ("driver", "runtime", "compile_time_toolkit")}
    text = (
        f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in fields.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{card.name}" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    jax.devices()  # Loads the CUDA plug-in.
    options: Any = {"target_config": text, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(platform="cuda", **options).devices


def _plain(hidden: Array, weight: Array, labels: Array) -> Array:
    return by_optax((hidden @ weight).astype(jnp.float32), labels).mean()


def lowered(loss: Callable[..., Array], found: list[Any], setup: Setup, head: Any) -> Any:
    """A step of SGD on a bfloat16 weight, which also returns the gradient of the hidden states."""
    mesh = Mesh(np.reshape(found, tuple(setup.axes.values())), tuple(setup.axes))
    tokens, weight = (NamedSharding(mesh, spec) for spec in (setup.tokens, setup.weight))

    def step(hidden: Array, weight: Array, labels: Array) -> Any:
        value, (d_hidden, d_weight) = jax.value_and_grad(loss, (0, 1))(hidden, weight, labels)
        return value, d_hidden, weight - 0.01 * d_weight

    return jax.jit(step, out_shardings=(None, tokens, weight), donate_argnums=1).lower(
        jax.ShapeDtypeStruct((*setup.batch, head[0]), jnp.bfloat16, sharding=tokens),
        jax.ShapeDtypeStruct(head, jnp.bfloat16, sharding=weight),
        jax.ShapeDtypeStruct(setup.batch, jnp.int32, sharding=tokens),
    )


class Figures(NamedTuple):
    """MiB on one device, and whether the program has a kernel of ours."""

    held: float
    sent: float
    kernels: bool


def _figures(program: Any) -> Figures:
    compiled = program.compile()
    sent = bytes_sent(compiled)
    return Figures(bytes_held(compiled) / 2**20, sent / 2**20, "mosaic_gpu" in compiled.as_text())


def _losses(setup: Setup, count: int) -> list[Callable[..., Array]]:
    ours = partial(jaxloss.linear_cross_entropy, **setup.names)
    losses: list[Any] = [_plain, ours, partial(ours, reduce_dtype=jnp.bfloat16)]
    return losses[: 3 if count > 1 else 2]


def _missed(
    unnamed: bool, plain: Figures, ours: Figures, halved: Figures | None = None
) -> Iterator[str]:
    """The 1 MiB allows for the few numbers of each token that class shards exchange."""
    if ours.held >= plain.held:
        yield "holds no less than plain JAX"
    if ours.sent > 2 * plain.sent + 1:
        yield "sends more than twice what plain JAX does"
    if halved and halved.sent > (1 + unnamed) * plain.sent + 1:
        yield f"sends more than {'twice ' * unnamed}what plain JAX does with bfloat16 sums"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cluster", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    only, rows, pool = parser.parse_args(argv).only, {}, ThreadPoolExecutor()
    for card, count in (
        ("H100", 1),
        ("H100", 8),
        ("H100", 64),
        ("A100", 1),
        ("T4", 1),
        ("B200", 1),
    ):
        for (name, head), setup in itertools.product(HEADS.items(), setups(count)):
            if re.search(only, label := f"{count} x {card} | {name} | {setup.name}"):
                found = devices(CARDS[card], count)
                programs = (lowered(loss, found, setup, head) for loss in _losses(setup, count))
                rows[label] = [pool.submit(_figures, program) for program in programs]

    print(f"JAX {jax.__version__}. MiB on each device; compiled, and not run.\n")
    held, sent = (f"{x}: plain JAX | jaxloss | with bfloat16 sums" for x in ("Held", "Sent"))
    print(f"| Devices | Head | Layout | Kernels | {held} | {sent} |\n{'|---' * 10}|")
    missed = []
    for label, futures in rows.items():
        figures = [future.result() for future in futures]
        cells = [f"{x[i]:.0f}" if x else "" for i in (0, 1) for x in (*figures, None)[:3]]
        print(f"| {label} | {'yes' if figures[1].kernels else 'no'} | {' | '.join(cells)} |")
        missed += [f"MISSED {label}: {what}" for what in _missed("unnamed" in label, *figures)]
    print("", *missed, sep="\n")


if __name__ == "__main__":
    main()
