"""Contests on segments. Each takes the softmax and pulls a random cotangent back through it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxloss
from bench.harness import (
    FLOOR,
    PORTABLE,
    Contest,
    Runner,
    installed,
    jax_runner,
    to_torch,
    torch_device,
    torch_runner,
)
from jaxloss.check import float64

# Past this length, the plain recipe can take a GPU seconds for each call.
_LONGEST_PLAIN = 8
# XLA may run the floor as two kernels that each read both inputs. This reads each once.
COPIES = "two copies"


def plain_softmax(x: Array, ids: Array, count: int) -> Array:
    relative = jnp.exp(x - jax.ops.segment_max(jax.lax.stop_gradient(x), ids, count)[ids])
    return relative / jax.ops.segment_sum(relative, ids, count)[ids]


def _in_jax(softmax: Callable[..., Array], x: Array, cotangent: Array, table: Array) -> Runner:
    def both(x: Array, cotangent: Array, table: Array) -> tuple[Array, Array]:
        value, pull_back = jax.vjp(lambda x: softmax(x, table), x)
        return value, pull_back(cotangent)[0]

    return jax_runner(both, x, cotangent, table)


def _geometric(x: Array, cotangent: Array, keyword: str, table: Array, count: int) -> Runner:
    from torch_geometric.utils import softmax

    function = partial(softmax, num_nodes=count, **{keyword: to_torch(table)})
    return torch_runner(function, x, to_torch(cotangent))


def _contest(
    shape: tuple[int, ...], ids: np.ndarray, count: int, offsets: np.ndarray | None, plain: bool
) -> Contest:
    x, cotangent = jax.random.normal(jax.random.key(0), (2, *shape))
    tables = {"index": jnp.asarray(ids)}
    by_id = partial(jaxloss.segment_softmax, num_segments=count)
    in_jax: Any = partial(_in_jax, x=x, cotangent=cotangent, table=tables["index"])
    builders = {"jaxloss": partial(in_jax, by_id)}
    if offsets is not None:
        tables["ptr"] = jnp.asarray(offsets)
        builders["jaxloss"] = partial(in_jax, jaxloss.sequence_softmax, table=tables["ptr"])
        if jax.default_backend() == "gpu":
            portable = partial(jaxloss.sequence_softmax, implementation="xla")
            builders[PORTABLE] = partial(in_jax, portable, table=tables["ptr"])
        builders["jaxloss, sorted ids"] = partial(in_jax, partial(by_id, indices_are_sorted=True))
    if plain:
        builders["jax.ops"] = partial(in_jax, partial(plain_softmax, count=count))
    if torch_device() and installed("torch_geometric"):
        for keyword, table in tables.items():
            builders[f"PyG {keyword}"] = partial(_geometric, x, cotangent, keyword, table, count)

    expected = float64.segment_softmax(x, cotangent, ids, count)
    entrants: Any = {FLOOR: (partial(jax_runner, lambda a, b: (a + b, a * b), x, cotangent), None)}
    entrants[COPIES] = partial(jax_runner, lambda a, b: (a + 1, b + 1), x, cotangent), None
    entrants |= {name: (build, expected) for name, build in builders.items()}
    return Contest(x.nbytes, 1e-4, entrants)


def sequences(size: int, mean_length: int) -> Contest:
    """Sequences cut at uniformly random points."""
    count = max(size // mean_length, 1)
    cuts = np.sort(np.random.default_rng(0).integers(size, size=count - 1))
    offsets = np.concatenate([[0], cuts, [size]])
    ids = np.repeat(np.arange(count), np.diff(offsets))
    return _contest((size,), ids, count, offsets, plain=mean_length <= _LONGEST_PLAIN)


def graph(edges: int, power_law: bool) -> Contest:
    """Unsorted edges, 8 heads, mean degree 16. Under the power law, degree goes as 1 / rank."""
    rng, nodes = np.random.default_rng(0), edges // 16
    share = 1 / np.arange(1, nodes + 1) if power_law else np.ones(nodes)
    ids = rng.choice(nodes, edges, p=rng.permutation(share) / share.sum())
    return _contest((edges, 8), ids, nodes, None, plain=True)
