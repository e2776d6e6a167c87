"""The loop over the tokens of one strip. They are packed, so that it can skip the ignored ones."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType

from jaxloss._drivers.head.steps import Found, Step, kernel_of
from jaxloss._drivers.head.tile import Extras, Operands, Route, Shortcut, Stored, Tile
from jaxloss._drivers.head.tiling import ALIGNMENT
from jaxloss._jax.mapped import largest_over_examples, mapped_alike
from jaxloss._jax.refusals import refusing_reverse_mode
from jaxloss._math.product import Product, WeightSum
from jaxloss._math.stats import keep
from jaxloss._sharding.axes import Axes, may_differ_over, vary, zeros_as
from jaxloss._sharding.layout import axes_of, mesh_of


class Given(NamedTuple):
    """What a backward pass gets, for whole rows. `stored` is in packed order."""

    cotangent: Any = None
    aux: Any = None
    stored: Stored = Stored()


class Packing(NamedTuple):
    """Packed rows hold the tokens that count, in their order, and then padding.

    So the first rows are the same for any size of chunk.
    """

    tokens: Array  # [chunks, size]: the token in each row, which is out of range for padding.
    rows: Array  # The row of each token, which is out of range if the token is ignored.
    used: Array  # How many rows hold a token.

    def chunk(self, index: Any, tree: Any) -> Any:
        """One chunk of arrays that have a row for each token, with zeros for the padding."""
        return _gather(self.tokens[index], tree)

    def unpack(self, tree: Any) -> Any:
        """Packed arrays with a row for each token again, and zeros for the ignored ones."""
        return _gather(self.rows, tree)


def pack(row_mask: Array, chunks: int, size: int) -> Packing:
    # With no labels and no mask it is a constant, and XLA would spend seconds on folding the sums.
    tokens, counts = row_mask.shape[0], lax.optimization_barrier(row_mask[:, 0])
    position = jnp.arange(chunks * size, dtype=jnp.int32)
    rows = keep(counts, counts.cumsum(dtype=jnp.int32) - 1, chunks * size)
    held = (tokens + position).at[rows].set(position[:tokens], mode="drop")
    return Packing(held.reshape(chunks, size), rows, counts.sum(dtype=jnp.int32))


def _gather(rows: Array, tree: Any) -> Any:
    if axes_of(mesh_of(rows), AxisType.Explicit):
        tree = mapped_alike(tree, rows)  # JAX cannot index a shared array by split examples.
    return jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), tree)


def over_chunks(
    step: Step,
    route: Route,
    wanted: Operands | None,
    packing: Packing,
    given: Given,
    dtype: Any,
    strip: Tile,
    so_far: Found | None,
) -> Found:
    """The packed results of one strip, with `d_weight` in `dtype`.

    The gradients that all strips share are added to those of the earlier ones, in `so_far`.
    """
    chunks, size = packing.tokens.shape

    def rows_of(index: Array, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, index * size, size)

    def visit(index: Any, into: WeightSum) -> Found:
        products = tuple(x.with_hidden(packing.chunk(index, x.hidden)) for x in strip.products)
        by_token, cotangent, aux = packing.chunk(index, (strip.extras.by_token, *given[:2]))
        stored = jax.tree.map(functools.partial(rows_of, index), given.stored)
        extras = strip.extras._replace(by_token=by_token)
        tile = Tile(products, extras, strip.class_mask, cotangent, aux, stored)
        return step(route, wanted, tile, jnp.clip(packing.used - index * size, 0, size), into)

    if isinstance(chunks, int) and chunks == 1:
        found = visit(0, WeightSum(dtype))
        found = found if so_far is None else _with_shared(found, jnp.add, so_far, found)
    else:
        sums_weight = wanted is not None and wanted.weight[0] is not None
        length = _length(route, packing, strip.extras.shared.batch_axes)
        found = _loop(
            visit, route, packing, length, strip.products[0] if sums_weight else None, so_far
        )
        found = found._replace(d_weight=jax.tree.map(lambda x: x.astype(dtype), found.d_weight))
    # If every token is ignored, a chunk of padding may still have run. A NaN in a parameter would
    # then reach the gradients that all tokens share, which must be 0.
    by_token, *others = found.d_extras
    others = jax.tree.map(functools.partial(keep, packing.used > 0), others)
    return refusing_reverse_mode(found._replace(d_extras=Extras(by_token, *others)))


def _with_shared(found: Found, function: Any, *operands: Found) -> Found:
    """`found`, with `function` of the `operands` for each gradient that all strips add to."""
    parts = ((x.d_hidden, x.d_extras.by_token, x.d_extras.shared) for x in operands)
    d_hidden, by_token, shared = jax.tree.map(function, *parts)
    d_extras = found.d_extras._replace(by_token=by_token, shared=shared)
    return found._replace(d_hidden=d_hidden, d_extras=d_extras)


def _loop(
    visit: Any,
    route: Route,
    packing: Packing,
    length: Array | None,
    product: Product | None,
    so_far: Found | None,
) -> Found:
    """Calls `visit` on each chunk. `product` is given if the weight's gradient may be summed."""
    (chunks, size), by_kernel = packing.tokens.shape, kernel_of(route) is not None

    @jax.jit  # Traced once, for the types of the results and for the loop.
    def on_chunk(index: Array, total: Array | None) -> Found:
        return visit(index, WeightSum(None if total is None else total.dtype, total, index == 0))

    def put(index: Array, adds: bool, whole: Array, part: Array) -> Array:
        part = part + lax.dynamic_slice_in_dim(whole, index * size, size) if adds else part
        return lax.dynamic_update_slice_in_dim(whole, part, index * size, 0)

    def next_chunk(index: Array, state: Found) -> Found:
        found = on_chunk(index, state.d_weight)
        results = jax.tree.map(functools.partial(put, index, False), state[:3], found[:3])
        d_hidden, by_token = jax.tree.map(
            functools.partial(put, index, so_far is not None),
            *((x.d_hidden, x.d_extras.by_token) for x in (state, found)),
        )
        others = jax.tree.map(jnp.add, state.d_extras[1:], found.d_extras[1:])
        return Found._make((*results, d_hidden, found.d_weight, Extras(by_token, *others)))

    def blank(like: Any, packed: bool = True, filled: bool = True) -> Array:
        shape = (chunks * size, like.shape[1]) if packed else like.shape
        return zeros_as(like, shape, packing.used, filled=filled)

    zero, total = jnp.zeros((), jnp.int32), None
    if product is not None:  # The kernel overwrites it with the first chunk's part.
        like = jax.typeof(product.weight).update(dtype=product.dtype)
        total = blank(like, packed=False, filled=not by_kernel)
    types = jax.eval_shape(on_chunk, zero, total)
    others = jax.tree.map(functools.partial(blank, packed=False), types.d_extras[1:])
    state = jax.tree.map(blank, types._replace(d_weight=None, d_extras=types.d_extras.by_token))
    state = state._replace(d_extras=Extras(state.d_extras, *others))
    state = state._replace(d_weight=None if types.d_weight is None else total)
    if types.stored.matrix is not None and size % ALIGNMENT == 0:
        # Nothing reads the chunks that the loop skips, unless a kernel's step spans two chunks.
        matrix = blank(types.stored.matrix, filled=False)
        state = state._replace(stored=state.stored._replace(matrix=matrix))
    state = state if so_far is None else _with_shared(state, lambda x: x, so_far)

    if length is None:
        return lax.fori_loop(np.int32(0), np.int32(chunks), next_chunk, state)
    return lax.fori_loop(jnp.zeros_like(length), length, next_chunk, state)


def _length(route: Route, packing: Packing, batch_axes: Axes) -> Array | None:
    """How many chunks the loop must visit, or None if it is to visit them all."""
    if isinstance(route, Shortcut) and route.skips:
        # On a GPU the host waits for a loop's condition at every step, unless the count is fixed.
        return None
    # Under `vmap`, a loop with a mapped trip count would copy all its state at each step. So all
    # examples run as many chunks as the longest.
    size, least = packing.tokens.shape[1], int(kernel_of(route) is not None)
    length = largest_over_examples(jnp.maximum(-(-packing.used // size), least))
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not set(route.axes) & set(manual) or not (apart := may_differ_over(length)):
        return length
    # Every device must run a collective equally often, even one outside its group. Devices agree on
    # the longest loop over the axes that the call names. Over any other axis, some of them may not
    # be making this call, as in a pipeline, so no collective is safe and the loop runs to its end.
    named = tuple(name for name in manual if name in batch_axes + route.axes)
    return lax.pmax(vary(length, frozenset(named)), named) if set(apart) <= set(named) else None
