"""The schedules that take a `Reader` over the tiles of the logits, with their derivative rules.

"fast" computes the gradients in the forward pass, and scales them in the backward pass. "stored"
and "lean" compute them in the backward pass, for any cotangent: the first from what the forward
pass kept, and the second from logits that it forms again. So does "stored" for the *rest*, the
tokens that its budget has no room for. `at_once` uses one tile and autodiff.

The scaling of "fast" fuses into an optimiser's update. Folding it into the last chunk's matmul
would hold the chunk, the float32 sum and the rounded result together. In XLA both passes of "lean"
use the same tiles, so that the logits are rounded alike; the kernel does that in any tile.

A token is *live* unless its cotangent is exactly 0. The gradients' matmuls may skip all others.

What a back end computes borrows its own derivative from the same pass `ByDefinition`, which runs
only for a second derivative.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxloss._backends.planner import Plan, Purpose, Sizes, even_size
from jaxloss._head.exchange import Rounds
from jaxloss._head.loop import Found, Loop
from jaxloss._head.packing import in_chunks_of_no_weight
from jaxloss._head.reader import ByDefinition, Conclude, Reader, Reading, vjp
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.mapped import AxisSizes, largest_over_examples, mapped_alike, with_axes_bound
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._jax.wanted import load_wanted, only, perturbed, save_flags, save_wanted
from jaxloss._math.head import Head, WeightSum
from jaxloss._math.stats import keep
from jaxloss._math.tile import Tile, map_tile, without_padding
from jaxloss._sharding.axes import Arrays, Axes, share_cotangent, sum_as, vary, zeros_as
from jaxloss._sharding.layout import pad_to

# A `Loop`'s step, with the reader and `need` before its arguments.
Step: TypeAlias = Callable[[Reader, Tile, Tile, Arrays, Arrays, WeightSum], Found]


@dataclasses.dataclass(frozen=True)
class Passes:
    """The static argument of a rule: all that its passes over the tiles need to know."""

    reader: Reader
    definition: ByDefinition
    sizes: Sizes
    axes: Axes  # Those of the collectives in a step.
    vmap_sizes: AxisSizes  # Of those of `axes` that a `vmap` binds.
    rounds: Rounds | None = None  # Only for "fast". `sizes` then counts the tokens of one round.

    def run(
        self,
        reader: Reader,
        step: Step,
        plan: Plan,
        need: Tile,
        tile: Tile,
        results: Arrays = None,
        saved: Arrays = None,
        total: Array | None = None,
    ) -> Found:
        """A `Loop`, with results that a rule can return under `vmap`.

        A named `vmap` that splits the classes maps them too. The result of its `psum` is not
        mapped, so a rule would get the sum of all shards' cotangents, which the transposed `psum`
        in the rule would then count once for each shard.
        """
        given = tile, results, saved, total
        given = given if reader is self.definition else lax.stop_gradient(given)
        on_tile = functools.partial(step, reader, need)
        loop = Loop(on_tile, plan, need, self.axes, self.sizes.is_widened, reader.join)
        if self.rounds is None:
            found = with_axes_bound(loop, self.vmap_sizes)(*given)
        else:
            in_rounds = functools.partial(self.rounds.run, loop)
            found = with_axes_bound(in_rounds, self.vmap_sizes)(given[0])
        return found._replace(results=mapped_alike(found.results, given[0], self.axes))

    def plan(self, purpose: Purpose, need: Tile | None = None) -> Plan:
        trains = need is None or bool(need.head.weight)
        return self.reader.plan(self.sizes._replace(trains_weight=trains), purpose)

    def arguments(self, purpose: Purpose, tile: Tile) -> tuple[Tile, Tile]:
        """The tile padded for a schedule's passes, and for a pass with no gradients."""
        alone = _padded(tile, self.plan("values of rows" if purpose == "fast" else "values"))
        return refusing_forward_mode(_padded(tile, self.plan(purpose))), lax.stop_gradient(alone)


def at_once(reader: Reader, tile: Tile) -> Reading:
    """The same reading as `read_rows`, from a single tile and with no custom derivative rule."""
    row_mask = tile.rows.row_mask

    def clean(head: Head) -> Head:
        head, matmuls = without_padding(head, tile.columns.class_mask), head.matmuls
        head = head.replace(hidden=keep(row_mask, head.hidden))
        if matmuls.dtype != jnp.float16 and head.adapter is None:
            return head
        # Autodiff would round the gradients to the operands' type. float16 lacks their range, and
        # an adapter's part of `d_hidden` is yet to be added.
        hidden, weight = matmuls.as_operand(head.hidden), matmuls.as_operand(head.weight)
        return head.replace(hidden=hidden, weight=weight, matmuls=matmuls.wide)

    tile = tile.map_heads(clean)
    reading = reader.define(tile, tile.head.logits())
    return jax.tree.map(lambda x: keep(row_mask, x, jnp.zeros((), x.dtype)), reading)


def read_rows(passes: Passes, purposes: tuple[Purpose, ...], tile: Tile) -> Reading:
    """The reading of whole rows. Its gradient takes the first of `purposes` that can serve."""
    return _read_rows(
        passes, purposes, *passes.arguments("stored" if "stored" in purposes else "lean", tile)
    )


def fast(passes: Passes, conclude: Conclude, tile: Tile) -> tuple[Array, Arrays]:
    """The sum of the tokens' losses, and their aux. The forward pass computes the gradients.

    It computes them for a cotangent of 1 on every class shard, and a step's collectives mix those.
    So the backward pass can scale them only by a cotangent that is equal on all shards.
    """
    total, aux = _fast(passes, conclude, *passes.arguments("fast", tile))
    if passes.vmap_sizes:  # The aux is equal on all shards, but `vmap` has lost track of that.
        aux = lax.pmax(lax.stop_gradient(aux), tuple(dict(passes.vmap_sizes)))
    return share_cotangent(total, passes.axes), aux


def _padded(tile: Tile, plan: Plan) -> Tile:
    """Pads the features and the classes to the sizes that the back end asks for."""
    classes, class_mask = tile.head.classes, tile.columns.class_mask
    multiple = max(plan.strip, classes)  # Several strips overlap, and need no padding.

    def with_features(head: Head) -> Head:
        if classes % multiple or head.hidden.shape[1] % plan.alignment:
            head = without_padding(head, class_mask)  # `checkify` would blame NaN on the pad.
        pad = functools.partial(pad_to, multiple=plan.alignment)
        hidden, weight = pad(head.hidden, 1), pad(head.weight, 1 - head.matmuls.class_axis)
        adapter = head.adapter and (pad(head.adapter[0], 0), head.adapter[1])
        return head.replace(hidden=hidden, weight=weight, adapter=adapter)

    tile = tile.map_heads(with_features)
    if class_mask is None and multiple > classes:
        tile = tile._replace(columns=tile.columns._replace(class_mask=jnp.ones((1, classes), bool)))
    return map_tile(tile, by_class=functools.partial(pad_to, multiple=multiple))


def _unwrap(arguments: tuple[Tile, Tile]) -> tuple[Tile, Tile, Tile]:
    """The two arguments of a forward rule, and True for each leaf whose gradient is needed."""
    tile, alone = custom_vjp_primal_tree_values(arguments)
    return tile, alone, jax.tree.map(lambda _: True, perturbed(arguments[0]))


def _nothing(tile: Tile) -> Tile:
    return jax.tree.map(lambda _: None, tile)


def _instantiate(cotangent: Any) -> Array:
    if isinstance(cotangent, SymbolicZero):
        return zeros_as(cotangent.aval, cotangent.shape)
    return cotangent


def _read(passes: Passes, plan: Plan, purpose: Purpose, need: Tile | None, tile: Tile) -> Reading:
    """The forward pass of "stored" and "lean". With no `need` it saves nothing."""

    def step(reader: Reader, nothing: Tile, tile: Tile, *_: Any) -> Found:
        reading = reader.read(tile, purpose, need)
        return Found(reading._replace(saved=None), reading.saved, nothing)

    found = passes.run(passes.reader, step, plan, _nothing(tile), tile)
    return found.results._replace(saved=None if need is None else found.saved)


def _read_for_later(passes: Passes, later: Plan, tile: Tile, alone: Tile) -> Reading:
    """The reading of the tokens whose logits the `later` pass is to form again."""
    if passes.sizes.whole_rows:  # In the same chunks, so that the logits are rounded alike.
        return _read(passes, later, "values", None, tile)
    plan = dataclasses.replace(passes.plan("values"), parts=later.parts, first=later.first)
    if later.first:  # Those may be few.
        plan = dataclasses.replace(plan, chunk=even_size(later.parts[0], plan.chunk))
    return _read(passes, plan, "values", None, alone)


def _purpose(passes: Passes, purposes: tuple[Purpose, ...], need: Tile) -> Purpose:
    """How the gradients in `need` are formed. Both rules ask, and must get the same answer."""
    head, whole_rows = need.head, passes.plan("projected").strip >= passes.sizes.classes
    # These need the gradient of each logit, and not just its product with the weight.
    by_logit = head.weight or head.bias or need.columns.class_weights or head.adapter is not None
    can = {
        "projected": head.hidden and not by_logit and whole_rows,
        "stored": bool(jax.tree.leaves(head)),
    }
    return next((x for x in purposes if can[x] and passes.reader.serves(x, need)), "lean")


def _with_live(tile: Tile, parts: Arrays, d_parts: Arrays, axes: Axes = ()) -> Tile:
    """A token whose parts are NaN stays live, so that its gradient is NaN whatever is skipped.

    The devices of `axes` agree on the live tokens, and so do the examples of a `vmap`.
    """
    signs = [*map(jnp.isnan, jax.tree.leaves(parts)), *(x != 0 for x in jax.tree.leaves(d_parts))]
    live = functools.reduce(jnp.logical_or, (x.any(1, keepdims=True) for x in signs))
    count = largest_over_examples(live.astype(jnp.int32))
    if manual := tuple(x for x in axes if x in jax.sharding.get_abstract_mesh().manual_axes):
        count = lax.pmax(vary(count, frozenset(manual)), manual)
    return tile.with_rows(live=tile.rows.row_mask & (count > 0))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _read_rows(passes: Passes, purposes: tuple[Purpose, ...], tile: Tile, alone: Tile) -> Reading:
    return _read(passes, passes.plan("values"), "values", None, alone)


def _read_rows_forward(passes: Passes, purposes: tuple[Purpose, ...], *arguments: Any) -> Any:
    tile, alone, need = _unwrap(arguments)
    plan, empty = (
        passes.plan(purpose := _purpose(passes, purposes, need), need),
        passes.reader.empty,
    )
    if purpose == "lean":
        parts, fixed, saved = _read_for_later(passes, plan, tile, alone)
    elif plan.leaves_out(passes.sizes.tokens):
        rest = _read_for_later(passes, passes.plan("rest", need), tile, alone)
        # The rest goes first, so that its tiles are gone before anything is stored.
        rest, mask = lax.optimization_barrier(lax.stop_gradient((rest, tile.rows.row_mask)))
        *kept, saved = _read(passes, plan, purpose, need, tile.with_rows(row_mask=mask))
        parts, fixed = jax.tree.map(jnp.add, tuple(kept), rest[:2])
    else:
        parts, fixed, saved = _read(passes, plan, purpose, need, _padded(tile, plan))

    def step(reader: Reader, nothing: Tile, tile: Tile, fixed: Arrays, *_: Any) -> Found:
        return Found(reader.define(tile, tile.head.logits(), fixed).parts, None, nothing)

    def by_definition(tile: Tile, fixed: Arrays) -> Arrays:
        plan = passes.definition.plan(passes.sizes, "lean")
        return passes.run(passes.definition, step, plan, _nothing(tile), tile, fixed).results

    reading = Reading(borrow_derivative(parts, by_definition, tile, fixed), fixed)
    # The residuals must have the same structure whatever was saved, so `save_wanted` needs an
    # example with the most parts that any `need` brings, and an array in every field.
    needs = (None, _nothing(tile)) if "stored" in purposes else ()
    most = max([1, *(len(passes.plan("stored", x).parts) for x in needs)])
    saved = (*(saved or ()), *[empty] * most)[:most]
    example = jax.tree.map(
        lambda _: tile.rows.row_mask, (empty,) * most, is_leaf=lambda x: x is None
    )
    return reading, (
        tile,
        save_flags(need, tile),
        reading,
        save_wanted(saved, example, reading.parts),
    )


def _read_rows_backward(
    passes: Passes, purposes: tuple[Purpose, ...], residuals: Any, cotangent: Reading
) -> tuple[Tile, None]:
    tile, flags, reading, saved = residuals
    need = jax.tree.map(lambda _: True, load_wanted(flags))
    results = reading, jax.tree.map(_instantiate, cotangent.parts)

    def step(
        reader: Reader, need: Tile, tile: Tile, results: Any, saved: Any, into: WeightSum
    ) -> Found:
        reading, d_parts = results
        reading = reading._replace(saved=passes.reader.empty if saved is None else saved)
        return Found(None, None, reader.gradient(tile, reading, d_parts, need, into))

    def summed(gradient: Tile, tile: Tile) -> Tile:
        return jax.tree.map(sum_as, gradient, only(need, tile))

    def by_definition(tile: Tile, results: Any) -> Tile:
        plan = passes.definition.plan(passes.sizes, "lean")
        return summed(passes.run(passes.definition, step, plan, need, tile, results).gradient, tile)

    def run(plan: Plan, tile: Tile, *given: Any) -> Tile:
        return passes.run(passes.reader, step, plan, need, tile, results, *given).gradient

    purpose = _purpose(passes, purposes, need)
    if not passes.reader.serves(purpose, need):
        return by_definition(tile, results), None
    plan = passes.plan(purpose, need)
    own = tile if purpose == "lean" else _padded(tile, plan)
    own = _with_live(own, *lax.stop_gradient((reading.parts, results[1])), passes.axes)
    if purpose == "projected":
        plan = dataclasses.replace(plan, in_one_step=True)
    gradient = run(plan, own, None if purpose == "lean" else load_wanted(saved)[: len(plan.parts)])
    if plan.leaves_out(passes.sizes.tokens):
        # The rest takes the memory of the stored matrix, and so must wait for its last use.
        gradient, live = lax.optimization_barrier((gradient, own.rows.live))
        rest = run(passes.plan("rest", need), own.with_rows(live=live), None, gradient.head.weight)
        both = jax.tree.map(jnp.add, *(x.with_head(weight=None) for x in (gradient, rest)))
        gradient = both.with_head(weight=rest.head.weight)
    gradient = summed(gradient, tile)
    if purpose == "stored":  # A row's factor may be infinite, and would multiply the padding's 0.
        gradient = gradient._replace(head=without_padding(gradient.head, tile.columns.class_mask))
    return borrow_derivative(gradient, by_definition, tile, results), None


_read_rows.defvjp(_read_rows_forward, _read_rows_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fast(passes: Passes, conclude: Conclude, tile: Tile, alone: Tile) -> tuple[Array, Arrays]:
    return _summed(_concluded(passes, conclude, passes.plan("values of rows"), alone))


def _concluded(passes: Passes, conclude: Conclude, plan: Plan, tile: Tile) -> Arrays:
    """Each token's loss and aux, from a pass with no gradients."""

    def step(reader: Reader, nothing: Tile, tile: Tile, *_: Any) -> Found:
        return Found(conclude(tile, *reader.read(tile, "values", None)[:2]), None, nothing)

    return passes.run(passes.reader, step, plan, _nothing(tile), tile).results


def _summed(results: Arrays) -> tuple[Array, Arrays]:
    loss, aux = results
    return loss.sum(), aux


def _fast_forward(passes: Passes, conclude: Conclude, *arguments: Any) -> Any:
    (tile, _, need), plan = _unwrap(arguments), passes.plan("fast")

    def step(reader: Reader, need: Tile, tile: Tile, _: None, __: None, into: WeightSum) -> Found:
        reading = reader.read(tile, "fast", need)
        loss, aux, pull_back = vjp(
            lambda tile, x: conclude(tile, x, reading.fixed), tile, reading.parts, need
        )
        direct, d_parts = pull_back(jnp.ones_like(loss))
        if reader is passes.reader and plan.skips_in_step:  # The definition needs every token.
            tile = _with_live(tile, reading.parts, d_parts)
        through = reader.gradient(tile, reading, d_parts, need, into)
        both = jax.tree.map(jnp.add, direct, through.without_head())
        return Found((loss, aux), None, both._replace(head=through.head))

    def by_definition(tile: Tile) -> tuple[tuple[Array, Tile], Arrays]:
        plan = passes.definition.plan(passes.sizes, "fast")
        found = passes.run(passes.definition, step, plan, need, tile)
        total, aux = _summed(found.results)
        return (total, found.gradient), aux

    def by_backend(tile: Tile) -> Found:
        rows, tokens, chunk = tile.rows, passes.sizes.tokens, plan.chunk
        several = not isinstance(tokens, int) or tokens > chunk
        if plan.skips_in_step or rows.weights is None or need.rows.weights or not several:
            return passes.run(passes.reader, step, plan, need, tile)
        idle = in_chunks_of_no_weight(lax.stop_gradient(rows), chunk)
        some = dataclasses.replace(plan, visits_all=False)
        others = _concluded(passes, conclude, some, tile.with_rows(row_mask=idle))
        idle &= ~jnp.isnan(others[0])  # As in `_with_live`.
        found = passes.run(
            passes.reader, step, some, need, tile.with_rows(row_mask=rows.row_mask & ~idle)
        )
        return found._replace(
            results=jax.tree.map(functools.partial(keep, idle), others, found.results)
        )

    if passes.reader.serves("fast", need):
        found = by_backend(tile)
        total, aux = _summed(found.results)
        results = borrow_derivative((total, found.gradient), lambda x: by_definition(x)[0], tile)
    else:
        results, aux = by_definition(tile)
    total, gradient = results
    # The gradients stay unrounded until multiplied by the cotangent, which holds any loss scale.
    types = jax.tree.map(lambda x: zeros_as(jax.typeof(x), ()), tile)
    masks = tile.rows.row_mask, tile.columns.class_mask
    return (total, aux), (save_wanted(gradient, tile, total), types, masks)


def _fast_backward(
    passes: Passes, _: Conclude, residuals: Any, cotangent: Any
) -> tuple[Tile, None]:
    """`factor * gradient`. Ignored tokens and padding stay 0 even if the factor is infinite."""
    saved, types, (row_mask, class_mask) = residuals
    gradient, factor = load_wanted(saved), keep(row_mask.any(), _instantiate(cotangent[0]))
    for_classes = keep(class_mask, factor)

    def by_class(x: Array, axis: int) -> Array:
        return x * (for_classes if axis else for_classes.T)

    with jax.numpy_dtype_promotion("standard"):  # A row loss's arguments have types of their own.
        scaled = map_tile(
            gradient.with_head(hidden=None) if passes.rounds else gradient,
            by_token=lambda x: x * keep(row_mask, factor),
            by_class=by_class,
            shared=lambda x: x * factor,
        )
    if passes.rounds is not None and (d_hidden := gradient.head.hidden) is not None:
        scaled = scaled.with_head(hidden=d_hidden * keep(passes.rounds.own(row_mask), factor))
    d_weight, axis = gradient.head.weight, gradient.head.matmuls.class_axis
    # A cast would fuse with the scaling, but a collective needs the product in memory. XLA writes
    # that over the result of a loop only in another loop.
    if d_weight is not None and passes.sizes.is_widened and types.head.weight.dtype == factor.dtype:
        once = lax.optimization_barrier(jnp.ones((), jnp.int32))
        d_weight = lax.fori_loop(
            jnp.zeros_like(once), once, lambda _, x: by_class(x, axis), d_weight
        )
        scaled = scaled.with_head(weight=d_weight)
    return jax.tree.map(sum_as, scaled, only(scaled, types)), None


_fast.defvjp(_fast_forward, _fast_backward, symbolic_zeros=True)
