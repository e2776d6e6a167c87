"""Prints what each device receives and holds for a vocabulary-sharded loss and its gradient.

The programs are compiled for simulated CPU devices and never run, so any machine will do.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from bench.programs import bytes_held, collectives

TOKENS, CLASSES = 8192, 128256
COUNTS = (2, 4, 8, 16, 32, 64, 128, 256)


def _row(count: int) -> Iterator[str]:
    mesh = jax.make_mesh((count,), ("model",), devices=jax.devices("cpu")[:count])
    split, whole = NamedSharding(mesh, P(None, "model")), NamedSharding(mesh, P())
    logits = jax.ShapeDtypeStruct((TOKENS, CLASSES), jnp.float32, sharding=split)
    labels = jax.ShapeDtypeStruct((TOKENS,), jnp.int32, sharding=whole)
    losses: list[Callable[[Array, Array], Array]] = [
        lambda x, y: jaxloss.sharded_cross_entropy(x, y, mesh=mesh),
        lambda x, y: jaxloss.cross_entropy(jax.sharding.reshard(x, whole), y),
    ]
    yield str(count)
    for loss in losses:
        program = jax.jit(jax.value_and_grad(loss)).lower(logits, labels).compile()
        yield f"{sum(found.nbytes for found in collectives(program)) / 2**20:g}"
        yield f"{bytes_held(program) / 2**20:.0f}"


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # Beside a GPU, the library would plan for that.
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    print("| Devices | Sharded: moved | Sharded: held | Gathered: moved | Gathered: held |")
    print("|---|---|---|---|---|")
    for count in COUNTS:
        print(f"| {' | '.join(_row(count))} |")


if __name__ == "__main__":
    main()
