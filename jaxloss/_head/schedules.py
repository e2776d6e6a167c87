"""The schedules that take a `Reader` over the tiles of the logits, with their derivative rules.

"fast" computes the gradients in the forward pass, and scales them in the backward pass. "stored"
and "lean" compute them in the backward pass, for any cotangent: the first from what the forward
pass kept, and the second from logits that it forms again. `at_once` uses one tile and autodiff.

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

from jaxloss._backends.planner import Plan, Purpose, Sizes
from jaxloss._head.loop import Found, Loop
from jaxloss._head.reader import ByDefinition, Conclude, Reader, Reading, vjp
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.mapped import AxisSizes, mapped_alike, with_axes_bound
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._jax.wanted import load_wanted, only, perturbed, save_flags, save_wanted
from jaxloss._math.head import Head, WeightSum
from jaxloss._math.stats import keep
from jaxloss._math.tile import Tile, map_tile, without_padding
from jaxloss._sharding.axes import Arrays, Axes, share_cotangent, sum_as, zeros_as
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

    def run(
        self,
        reader: Reader,
        step: Step,
        plan: Plan,
        need: Tile,
        tile: Tile,
        results: Arrays = None,
        saved: Arrays = None,
    ) -> Found:
        """A `Loop`, with results that a rule can return under `vmap`.

        A named `vmap` that splits the classes maps them too. The result of its `psum` is not
        mapped, so a rule would get the sum of all shards' cotangents, which the transposed `psum`
        in the rule would then count once for each shard.
        """
        given = tile, results, saved
        given = given if reader is self.definition else lax.stop_gradient(given)
        loop = Loop(
            functools.partial(step, reader, need), plan, need, self.axes, self.sizes.is_widened
        )
        found = with_axes_bound(loop, self.vmap_sizes)(*given)
        return found._replace(results=mapped_alike(found.results, given[0], self.axes))

    def plan(self, purpose: Purpose) -> Plan:
        return self.reader.plan(self.sizes, purpose)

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


def _read(passes: Passes, purpose: Purpose, need: Tile | None, tile: Tile) -> Reading:
    """The forward pass of "stored" and "lean". With no `need` it saves nothing."""

    def step(reader: Reader, nothing: Tile, tile: Tile, *_: Any) -> Found:
        reading = reader.read(tile, purpose, need)
        return Found(reading._replace(saved=None), reading.saved, nothing)

    found = passes.run(passes.reader, step, passes.plan(purpose), _nothing(tile), tile)
    return passes.reader.join(tile, found.results)._replace(saved=found.saved)


def _purpose(reader: Reader, purposes: tuple[Purpose, ...], need: Tile) -> Purpose:
    """How the gradients in `need` are formed. Both rules ask, and must get the same answer."""
    head = need.head
    # These need the gradient of each logit, and not just its product with the weight.
    by_logit = head.weight or head.bias or need.columns.class_weights or head.adapter is not None
    can = {"projected": head.hidden and not by_logit, "stored": bool(jax.tree.leaves(head))}
    return next((x for x in purposes if can[x] and reader.serves(x, need)), "lean")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _read_rows(passes: Passes, purposes: tuple[Purpose, ...], tile: Tile, alone: Tile) -> Reading:
    return _read(passes, "values", None, alone)


def _read_rows_forward(passes: Passes, purposes: tuple[Purpose, ...], *arguments: Any) -> Any:
    tile, alone, need = _unwrap(arguments)
    if (purpose := _purpose(passes.reader, purposes, need)) != "lean":
        parts, fixed, saved = _read(passes, purpose, need, _padded(tile, passes.plan(purpose)))
    else:
        # Whole rows take the backward pass's longer chunks, so that the logits are rounded alike.
        purpose, source = ("lean", tile) if passes.sizes.whole_rows else ("values", alone)
        (parts, fixed, _), saved = _read(passes, purpose, None, source), passes.reader.empty

    def step(reader: Reader, nothing: Tile, tile: Tile, fixed: Arrays, *_: Any) -> Found:
        return Found(reader.define(tile, tile.head.logits(), fixed).parts, None, nothing)

    def by_definition(tile: Tile, fixed: Arrays) -> Arrays:
        plan = passes.definition.plan(passes.sizes, "lean")
        found = passes.run(passes.definition, step, plan, _nothing(tile), tile, fixed)
        return jax.tree.map(lambda x: x.sum(0), found.results)

    reading = Reading(borrow_derivative(parts, by_definition, tile, fixed), fixed)
    # The residuals must have the same structure whatever was saved, so `save_wanted` needs an
    # example with an array in every field.
    example = jax.tree.map(
        lambda _: tile.rows.row_mask, passes.reader.empty, is_leaf=lambda x: x is None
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
        return Found(
            None, None, reader.gradient(tile, reading._replace(saved=saved), d_parts, need, into)
        )

    def run(reader: Reader, plan: Plan, tile: Tile, *given: Any) -> Tile:
        gradient = passes.run(reader, step, plan, need, tile, *given).gradient
        return jax.tree.map(sum_as, gradient, only(need, tile))

    by_definition = functools.partial(
        run, passes.definition, passes.definition.plan(passes.sizes, "lean")
    )
    purpose = _purpose(passes.reader, purposes, need)
    if not passes.reader.serves(purpose, need):
        return by_definition(tile, results), None
    plan = passes.plan(purpose)
    padded = tile if purpose == "lean" else _padded(tile, plan)
    if purpose == "projected" or (purpose == "stored" and plan.in_one_step):
        plan = dataclasses.replace(plan, chunk=None)
    gradient = run(passes.reader, plan, padded, results, load_wanted(saved))
    if purpose == "stored":  # A row's factor may be infinite, and would multiply the padding's 0.
        gradient = gradient._replace(head=without_padding(gradient.head, tile.columns.class_mask))
    return borrow_derivative(gradient, by_definition, tile, results), None


_read_rows.defvjp(_read_rows_forward, _read_rows_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fast(passes: Passes, conclude: Conclude, tile: Tile, alone: Tile) -> tuple[Array, Arrays]:
    def step(reader: Reader, nothing: Tile, tile: Tile, *_: Any) -> Found:
        return Found(conclude(tile, *reader.read(tile, "values", None)[:2]), None, nothing)

    plan = passes.plan("values of rows")
    return _summed(passes.run(passes.reader, step, plan, _nothing(alone), alone).results)


def _summed(results: Arrays) -> tuple[Array, Arrays]:
    loss, aux = jax.tree.map(lambda x: x.squeeze(0), results)
    return loss.sum(), aux


def _fast_forward(passes: Passes, conclude: Conclude, *arguments: Any) -> Any:
    tile, _, need = _unwrap(arguments)

    def step(reader: Reader, need: Tile, tile: Tile, _: None, __: None, into: WeightSum) -> Found:
        reading = reader.read(tile, "fast", need)
        loss, aux, pull_back = vjp(
            lambda tile, x: conclude(tile, x, reading.fixed), tile, reading.parts, need
        )
        direct, d_parts = pull_back(jnp.ones_like(loss))
        through = reader.gradient(tile, reading, d_parts, need, into)
        both = jax.tree.map(jnp.add, direct, through.without_head())
        return Found((loss, aux), None, both._replace(head=through.head))

    def run(reader: Reader, tile: Tile) -> tuple[tuple[Array, Tile], Arrays]:
        found = passes.run(reader, step, reader.plan(passes.sizes, "fast"), need, tile)
        total, aux = _summed(found.results)
        return (total, found.gradient), aux

    if passes.reader.serves("fast", need):
        results, aux = run(passes.reader, tile)
        results = borrow_derivative(results, lambda x: run(passes.definition, x)[0], tile)
    else:
        results, aux = run(passes.definition, tile)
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

    scaled = map_tile(
        gradient,
        by_token=lambda x: x * keep(row_mask, factor),
        by_class=by_class,
        shared=lambda x: x * factor,
    )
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
