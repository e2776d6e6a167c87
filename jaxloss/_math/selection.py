"""Picks some rows of arrays, or the largest entries of each row."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType

from jaxloss._jax.mapped import mapped_alike
from jaxloss._math.numerics import differentiated_as
from jaxloss._sharding.axes import Tree
from jaxloss._sharding.layout import axes_of, mesh_of

# The sizes of a group. The first that leaves at most a quarter of the row is taken.
_GROUPS = (128, 8)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k` of `[rows, length]`: the values and their positions, the lowest first on ties.

    Cut a row into groups of neighbours, and rank the groups by their largest entry, the earlier one
    first on a tie. Any entry outside the first `k` groups is outranked by one entry in each of
    those. So the `k` largest lie in them, and only the groups' maxima and those groups are sorted.
    """
    rows, length = x.shape
    size = next((size for size in _GROUPS if 4 * k * size <= length), None)
    if size is None:
        return lax.top_k(jnp.where(x == 0, 0, x), k)  # It would rank 0.0 above -0.0.
    padded = jnp.pad(x, ((0, 0), (0, -length % size)), constant_values=-jnp.inf)
    groups = padded.reshape(rows, padded.shape[1] // size, size)
    chosen = jnp.sort(top_k(groups.max(2), k)[1], 1)
    candidates = jnp.take_along_axis(groups, chosen[:, :, None], 1, mode="clip")
    values, at = top_k(candidates.reshape(rows, k * size), k)
    return values, jnp.take_along_axis(chosen, at // size, 1, mode="clip") * size + at % size


def positions(chosen: Array, batch: int) -> tuple[Array, Array]:
    """The positions where `chosen` holds, as `[batches, batch]`, and how many there are.

    Those after them are out of range.
    """
    size = -(-chosen.shape[0] // batch) * batch
    found = inverted(jnp.where(chosen, numbered(chosen), size), size)
    return found.reshape(-1, batch), chosen.sum(dtype=jnp.int32)


def numbered(chosen: Array) -> Array:
    """Numbers the positions where `chosen` holds from 0. The others may get any number."""
    return chosen.cumsum(dtype=jnp.int32) - 1


def inverted(places: Array, size: int) -> Array:
    """For each of `size` places, its position in `places`, or else one that is out of range."""
    count = places.shape[0]
    absent = count + jnp.arange(size, dtype=jnp.int32)
    return put_rows(places, absent, jnp.arange(count, dtype=jnp.int32))


def take_rows(at: Array, tree: Tree) -> Tree:
    """Each leaf's rows `at`, with zeros for those that are out of range on either side."""
    return jax.tree.map(functools.partial(_take, at), _indexable(tree, at))


def take_wide_rows(at: Array, tree: Tree) -> Tree:
    """`take_rows` that reads bfloat16 as bits. On a CPU, JAX 0.10 would widen the whole array."""

    def as_bits(at: Array, x: Array) -> Array:
        at, x = lax.optimization_barrier((at, x))  # Or the cast of all rows would leave the loop.
        return lax.bitcast_convert_type(_take(at, lax.bitcast_convert_type(x, jnp.uint16)), x.dtype)

    def take(x: Array) -> Array:
        return (differentiated_as(as_bits, _take) if x.dtype == jnp.bfloat16 else _take)(at, x)

    return jax.tree.map(take, _indexable(tree, at))


def _take(at: Array, x: Array) -> Array:
    return x.at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put_rows(at: Array, tree: Tree, rows: Tree) -> Tree:
    """Each leaf with `rows` in its distinct rows `at`, less those that are out of range."""
    return jax.tree.map(
        lambda x, new: x.at[at].set(new, mode="drop", wrap_negative_indices=False),
        *_indexable((tree, rows), at),
    )


def _indexable(tree: Tree, at: Array) -> Tree:
    """JAX cannot index an array that a `vmap` shares by examples that an Explicit axis splits."""
    return mapped_alike(tree, at) if axes_of(mesh_of(at), AxisType.Explicit) else tree
