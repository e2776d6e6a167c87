"""One pass over the tiles of the logits, with or without gradients.

The outer loop cuts the classes into *strips*, so that a strip's weight gradient is complete in
float32 before it is rounded. The inner loop packs the tokens that count into *chunks*, and stops
after the last of them. A tile is one chunk by one strip.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._drivers.head.tile import Extras, Operands, Tile, Work
from jaxloss._drivers.head.tiling import Tiling
from jaxloss._jax.mapped import largest_over_examples
from jaxloss._jax.refusals import refusing_reverse_mode
from jaxloss._jax.wanted import only
from jaxloss._math.product import Product
from jaxloss._math.stats import keep
from jaxloss._sharding.axes import Axes, vary_alike, zeros_as


class Masks(NamedTuple):
    row_mask: Array  # [tokens, 1]
    class_mask: Array | None  # [1, classes]


class _Gradients(NamedTuple):
    by_token: Any  # For `hidden[0]` and `extras.by_token`.
    by_class: Any  # For `weight[0]` and `extras.by_class`.
    shared: Any


def run_pass(
    work: Work,
    tiling: Tiling,
    operands: Operands,
    masks: Masks,
    wanted: Operands | None = None,
    cotangent: Any = None,
    aux: Any = None,
) -> tuple[Any, Any, Operands | None]:
    """Returns outputs, aux and gradients. The first two are [strips, tokens, 1], 0 if ignored.

    Gradients are computed for the leaves of `wanted` that are not None. They are in the compute
    type, except that with several strips the weight's is in the weight's type. `cotangent` and
    `aux` are shaped like an earlier pass's results, for the same strips or for whole rows.
    """
    operands, masks = _vary(operands, masks, work.axes)
    width, axis = tiling.classes, tiling.matmuls[0].class_axis
    classes = operands.weight[0].shape[axis]
    chunks = _chunk_rows(masks.row_mask, tiling.tokens)
    gradients = _Gradients(None, None, None) if wanted is None else _regroup(only(wanted, operands))
    strips = -(-classes // width)
    seeds = jax.tree.map(lambda x: jnp.broadcast_to(x, (strips, *x.shape[1:])), (cotangent, aux))

    def zeros(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(x, tiling.matmuls[0].compute_dtype), tree)

    def strip(total: _Gradients, inputs: Any) -> tuple[_Gradients, Any]:
        fresh, seeds = inputs
        first = jnp.minimum(fresh, classes - width)  # The last strip may overlap its neighbour.
        part, class_mask = _cut_strip(operands, masks.class_mask, tiling, first, fresh)
        start = total._replace(by_class=None)
        if wanted is not None:
            start = total._replace(by_class=zeros(_regroup(only(wanted, part)).by_class))
        found, sums = _over_tokens(work, tiling, part, chunks, class_mask, wanted, seeds, start)
        if wanted is None or width == classes:
            return sums, found

        def store(at: int) -> Any:
            return lambda x, y: lax.dynamic_update_slice_in_dim(x, y.astype(x.dtype), first, at)

        by_class = map(jax.tree.map, (store(axis), store(1)), total.by_class, sums.by_class)
        return sums._replace(by_class=tuple(by_class)), found

    total = zeros(gradients)._replace(by_class=jax.tree.map(jnp.empty_like, gradients.by_class))
    if width == classes:
        total, found = strip(total, (0, jax.tree.map(lambda x: x[0], seeds)))
        found = jax.tree.map(lambda x: x[None], found)
    else:
        # In reverse, so that a strip's own columns overwrite the zeros of the overlap.
        starts = jnp.arange(0, classes, width, dtype=jnp.int32)
        total, found = lax.scan(strip, total, (starts, seeds), reverse=True)
    outputs, aux = found
    if wanted is None:
        return outputs, aux, None
    (hidden, by_token), (weight, by_class), shared = total
    rest: Any = (None,) * (len(operands.hidden) - 1)
    extras = Extras(by_token, by_class, shared)
    return outputs, aux, Operands((hidden, *rest), (weight, *rest), extras)


def _vary(operands: Operands, masks: Masks, axes: Axes) -> tuple[Operands, Masks]:
    """Marks the inputs as varying over mesh axes, so that loops need collectives only on `axes`."""
    hidden, weight, (by_token, by_class, shared) = operands
    by_row = (by_token, shared, masks.row_mask)
    everything = vary_alike((hidden, weight, by_class, masks.class_mask, by_row))
    hidden, weight, by_class, class_mask, _ = everything
    by_token, shared, row_mask = vary_alike(by_row, everything, but=axes)
    return Operands(hidden, weight, Extras(by_token, by_class, shared)), Masks(row_mask, class_mask)


def _regroup(operands: Operands) -> _Gradients:
    hidden, weight, (by_token, by_class, shared) = operands
    return _Gradients((hidden[0], by_token), (weight[0], by_class), shared)


def _chunk_rows(row_mask: Array, size: int) -> tuple[Array, Array]:
    """Packs the indices of the rows that count into chunks, and counts the chunks in use.

    Out-of-range indices pad the chunks, so gathers read 0 there and scatters are dropped.
    """
    tokens, count = row_mask.shape[0], row_mask.sum(dtype=jnp.int32)
    chunks = (tokens + size - 1) // size
    position = jnp.arange(chunks * size, dtype=jnp.int32)
    place = keep(row_mask[:, 0], row_mask[:, 0].cumsum(dtype=jnp.int32) - 1, chunks * size)
    rows = (tokens + position).at[place].set(position[:tokens], mode="drop")
    return rows.reshape(chunks, size), -(-count // size)


def _cut_strip(
    operands: Operands, class_mask: Array | None, tiling: Tiling, first: Array, fresh: Array
) -> tuple[Operands, Array | None]:
    """The operands and class mask of the strip that starts at column `first`.

    Columns before `fresh` belong to the previous strip, and are masked like padding.
    """
    width = tiling.classes

    def cut(x: Array, axis: int = 1) -> Array:
        return lax.dynamic_slice_in_dim(x, first, width, axis)

    class_mask, by_class = jax.tree.map(cut, (class_mask, operands.extras.by_class))
    padding = class_mask if tiling.scrubs else None
    weights = tuple(
        scrub(cut(weight, matmul.class_axis), padding, matmul.class_axis).astype(matmul.dtype)
        for weight, matmul in zip(operands.weight, tiling.matmuls, strict=True)
    )
    if operands.weight[0].shape[tiling.matmuls[0].class_axis] % width:
        is_fresh = first + jnp.arange(width, dtype=jnp.int32)[None] >= fresh
        class_mask = keep(class_mask, is_fresh, False)
    extras = operands.extras._replace(by_class=by_class)
    return Operands(operands.hidden, weights, extras), class_mask


def scrub(weight: Array, class_mask: Array | None, class_axis: int) -> Array:
    """Zeroes the padding of a weight, where a NaN would reach the gradient of every token."""
    if class_mask is None:
        return weight
    return keep(class_mask if class_axis else class_mask.T, weight)


def _over_tokens(
    work: Work,
    tiling: Tiling,
    operands: Operands,
    chunks: tuple[Array, Array],
    class_mask: Array | None,
    wanted: Operands | None,
    seeds: Any,
    total: _Gradients,
) -> tuple[Any, _Gradients]:
    """The outputs and aux of one strip, and `total` with the strip's gradients added."""
    tokens, (all_rows, count) = operands.hidden[0].shape[0], chunks

    @jax.jit  # Traced once, for the types of the results and for the loop.
    def visit(rows: Array) -> tuple[Any, _Gradients]:
        def take(tree: Any) -> Any:
            return jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), tree)

        hidden, extras = take(operands.hidden), operands.extras
        factors = zip(hidden, operands.weight, tiling.matmuls, strict=True)
        products = tuple(Product(x, weight, None, matmuls) for x, weight, matmuls in factors)
        extras = extras._replace(by_token=take(extras.by_token))
        cotangent, aux = take(seeds)
        tile = Tile(products, extras, class_mask, aux)
        if wanted is None:
            return work.evaluate(tile), _Gradients(None, None, None)
        grads = work.vjp(tile, wanted.extras, cotangent)
        needed = wanted.hidden[0] is not None, wanted.weight[0] is not None
        d_hidden, d_weight = tiling.matmuls[0].pull_back(
            hidden[0], operands.weight[0], grads.d_logits, grads.by_row, needed
        )
        by_token, by_class, shared = grads.d_extras
        found = grads[:2] if cotangent is None else (None, None)
        return found, _Gradients((d_hidden, by_token), (d_weight, by_class), shared)

    def step(index: Array, state: tuple[Any, _Gradients]) -> tuple[Any, _Gradients]:
        rows = all_rows[index]
        found, gradients = visit(rows)
        where: Any = {"mode": "drop", "unique_indices": True}
        found = jax.tree.map(lambda x, y: x.at[rows].set(y, **where), state[0], found)
        by_token = jax.tree.map(lambda x, y: x.at[rows].add(y, **where), state[1][0], gradients[0])
        return found, _Gradients(by_token, *jax.tree.map(jnp.add, state[1][1:], gradients[1:]))

    found = jax.eval_shape(visit, all_rows[0])[0]
    found = jax.tree.map(lambda x: zeros_as(x, (tokens, 1), count), found)
    # Under `vmap`, a loop with a mapped trip count would copy all its state at each step, and a
    # mapped `cond` would copy the weight for each example. So all examples run as many chunks as
    # the longest.
    longest = largest_over_examples(count)
    if tiling.runs_ahead:
        state = _run_ahead(step, longest, len(all_rows), (found, total))
    else:
        state = lax.fori_loop(jnp.zeros_like(longest), longest, step, (found, total))
    found, total = refusing_reverse_mode(state)
    # A chunk of only padding gives zeros only if the parameters are finite, so select zeros if no
    # token counts. With +0 in place of -0, XLA would reuse the zeros that the accumulators start
    # from, and so hold a second array of the weight's size.
    summed = jax.tree.map(lambda x: keep(count > 0, x, -0.0), total[1:])
    return found, _Gradients(total.by_token, *summed)


def _run_ahead(step: Callable[[Array, Any], Any], count: Array, most: int, state: Any) -> Any:
    """Runs `step` on the first chunk, and then on the others below `count`, out of `most`.

    On a GPU the host waits for a while loop's condition, and no work is left to hide the last wait.
    These loops avoid that, because XLA can infer their trip counts. It unrolls the first, and then
    neither writes nor reads the zeros that the accumulators start from. The bounds are traced
    because constant ones would give a `scan`, which may lose derivative rules (see `_jax.borrow`).

    On an H100 this saves about 0.1 ms a call, which is 4% to 7% of a head that takes 2 ms.
    """
    zero = jnp.zeros_like(count)

    def if_needed(index: Array, state: Any) -> Any:
        return lax.cond(index < count, step, lambda _, state: state, index, state)

    state = lax.fori_loop(zero, zero + 1, step, state)
    return state if most == 1 else lax.fori_loop(zero + 1, zero + most, if_needed, state)
