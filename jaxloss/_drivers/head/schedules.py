"""The schedules that run a `Work` over the tiles of the logits, with their derivative rules.

"fast" computes the gradients in the forward pass, and scales them in the backward pass. "stored"
and "lean" compute them in the backward pass, for any cotangent: the first from a matrix that the
forward pass kept, and the second from logits that it forms again. "unfused" (`at_once`) uses one
tile and autodiff.

Values and gradients come from a `Shortcut` wherever it serves. They then borrow their own
derivatives from the same pass by the `Work`, which runs only for a second derivative.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxloss._drivers.head import steps
from jaxloss._drivers.head.chunks import Given
from jaxloss._drivers.head.strips import Masks, Results, run_pass, scrub
from jaxloss._drivers.head.tile import Extras, Operands, Route, Shortcut, Stored, Tile, Work
from jaxloss._drivers.head.tiling import Tiling, Tilings
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.mapped import AxisSizes, mapped_alike, with_axes_bound
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._jax.wanted import load_wanted, only, perturbed, save_flags, save_wanted
from jaxloss._math.product import Matmuls, Product
from jaxloss._math.stats import Sums, keep
from jaxloss._sharding.axes import share_cotangent, sum_as, zeros_as
from jaxloss._sharding.layout import pad_to


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static arguments of a rule."""

    shortcut: Shortcut
    tilings: Tilings
    stores: bool
    projects: bool  # Whether a frozen weight may take `Shortcut.project`.
    sizes: AxisSizes  # Of those of the work's axes that a `vmap` binds.
    widened: tuple[bool, bool]  # The hidden states and the weight; see `shards.py`.


def at_once(work: Work, matmuls: tuple[Matmuls, ...], operands: Operands, masks: Masks) -> Any:
    """The same results as `by_token`, from a single tile and with no custom derivative rule."""

    def product(hidden: Array, weight: Array, m: Matmuls) -> Product:
        hidden, weight = keep(masks.row_mask, hidden), scrub(weight, masks.class_mask, m.class_axis)
        if m.dtype == jnp.float16 or operands.extras.by_token.low_rank is not None:
            # Autodiff would round the gradients to the operands' type. float16 lacks their range,
            # and an adapter's part of `d_hidden` is yet to be added.
            hidden, weight = m.as_operand(hidden), m.as_operand(weight)
            m = dataclasses.replace(m, dtype=m.compute_dtype)
        return Product(hidden, weight, None, m)

    products = tuple(map(product, operands.hidden, operands.weight, matmuls))
    tile = Tile(products, operands.extras, masks.class_mask)
    return jax.tree.map(
        lambda x: keep(masks.row_mask, x, jnp.zeros((), x.dtype)), work(tile.logits(), tile)
    )


def by_token(plan: Plan, operands: Operands, masks: Masks) -> Any:
    """The outputs and aux of each token, by "stored" or "lean"."""
    tiling = plan.tilings.storing if plan.stores else plan.tilings.strips
    return _by_token(plan, *_arguments(plan, tiling, operands, masks))


def fast(plan: Plan, operands: Operands, masks: Masks) -> Any:
    """The sum of the work's single output, and the aux. The forward pass computes the gradients.

    It computes them for a cotangent of 1 on every class shard, and the collectives of the work mix
    those. So the backward pass can scale them only by a cotangent that is equal on all shards.
    """
    total, aux = _fast(plan, *_arguments(plan, plan.tilings.rows, operands, masks))
    if plan.sizes:  # The aux is equal on all shards, but `vmap` has lost track of that.
        aux = lax.pmax(lax.stop_gradient(aux), tuple(dict(plan.sizes)))
    return share_cotangent(total, plan.shortcut.axes), aux


def _arguments(plan: Plan, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The operands and masks padded for `tiling`, and for a pass with no gradients."""
    alone = lax.stop_gradient(_align(plan.tilings.alone, operands, masks))
    operands, masks = _align(tiling, operands, masks)
    return refusing_forward_mode(operands), masks, alone


def _align(tiling: Tiling, operands: Operands, masks: Masks) -> tuple[Operands, Masks]:
    """Pads the features and the classes to sizes that suit the tensor cores."""
    hidden, weights, extras = operands
    classes = weights[0].shape[tiling.matmuls[0].class_axis]
    multiple = max(tiling.classes, classes)  # Several strips overlap, and need no padding.

    def padded(weight: Array, axis: int) -> Array:
        if weight.shape[axis] % multiple or weight.shape[1 - axis] % tiling.feature_multiple:
            weight = scrub(weight, masks.class_mask, axis)  # `checkify` would blame NaN on the pad.
        return pad_to(pad_to(weight, axis, multiple), 1 - axis, tiling.feature_multiple)

    hidden = tuple(pad_to(x, 1, tiling.feature_multiple) for x in hidden)
    weights = tuple(padded(x, m.class_axis) for x, m in zip(weights, tiling.matmuls, strict=True))
    class_mask = masks.class_mask
    if class_mask is None and multiple > classes:
        class_mask = jnp.ones((1, classes), bool)
    class_mask, by_class = jax.tree.map(
        lambda x: pad_to(x, 1, multiple), (class_mask, extras.by_class)
    )
    extras = extras._replace(by_class=by_class)
    return Operands(hidden, weights, extras), Masks(masks.row_mask, class_mask)


def _pass(
    plan: Plan,
    step: steps.Step,
    route: Route,
    tiling: Tiling,
    wanted: Operands | None,
    operands: Operands,
    masks: Masks,
    given: Given = Given(),  # noqa: B008
) -> Results:
    """`run_pass`, with results that a rule can return under `vmap`.

    A named `vmap` that splits the classes maps them too. The result of its `psum` is not mapped, so
    a rule would get the sum of all shards' cotangents, which the transposed `psum` in the rule
    would then count once for each shard.
    """
    arguments = operands, masks, given
    arguments = lax.stop_gradient(arguments) if route is plan.shortcut else arguments
    run = with_axes_bound(
        functools.partial(run_pass, step, route, tiling, wanted, plan.widened), plan.sizes
    )
    found = run(*arguments)
    outputs, aux = mapped_alike(found[:2], arguments[:2], route.axes)
    return found._replace(outputs=outputs, aux=aux)


def _evaluate(plan: Plan, alone: Any) -> Results:
    return _pass(plan, steps.evaluate, plan.shortcut, plan.tilings.alone, None, *alone)


def _joined(plan: Plan, found: Results, operands: Operands) -> tuple[Any, Any]:
    options = lax.stop_gradient(operands.extras).options
    return plan.shortcut.work.join(found.outputs, found.aux, options)


def _unwrap(*arguments: Any) -> tuple[Operands, Masks, Any, Operands]:
    """The arguments of a forward rule, and True for each operand whose gradient is wanted."""
    operands, masks, alone = custom_vjp_primal_tree_values(arguments)
    return operands, masks, alone, _flags(perturbed(arguments[0]))


def _flags(wanted: Operands) -> Operands:
    return jax.tree.map(lambda _: True, wanted)


def _instantiate(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return zeros_as(cotangent.aval, cotangent.shape)
    return cotangent


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_token(plan: Plan, operands: Operands, masks: Masks, alone: Any) -> Any:
    return _joined(plan, _evaluate(plan, alone), operands)


def _by_token_forward(plan: Plan, *arguments: Any) -> Any:
    operands, masks, alone, wanted = _unwrap(*arguments)
    shortcut, tilings = plan.shortcut, plan.tilings
    # These gradients need that of each logit, and not just its product with the weight.
    others = jax.tree.leaves(
        (wanted.weight, wanted.extras.by_class, wanted.extras.by_token.low_rank)
    )
    frozen = wanted.hidden[0] and not others
    if plan.projects and frozen and shortcut.serves("projected", wanted.extras):
        aligned = _align(tilings.projecting, operands, masks)
        found = _pass(plan, steps.project, shortcut, tilings.projecting, wanted, *aligned)
    elif plan.stores and (frozen or others) and shortcut.serves("stored", wanted.extras):
        found = _pass(plan, steps.store, shortcut, tilings.storing, wanted, operands, masks)
    else:
        found = _evaluate(plan, alone)
    outputs, aux = _joined(plan, found, operands)

    def by_work(operands: Operands, masks: Masks, aux: Any) -> Any:
        arguments = operands, masks, Given(aux=aux)
        found = _pass(plan, steps.evaluate, shortcut.work, tilings.strips, None, *arguments)
        return jax.tree.map(lambda x: x.sum(0), found.outputs)

    outputs = borrow_derivative(outputs, by_work, operands, masks, aux)
    # The residuals must have the same structure whatever was stored, so `save_wanted` needs an
    # example with an array in every field.
    any_array = masks.row_mask
    example = Stored._make(any_array for _ in Stored._fields)
    example = example._replace(sums=Sums._make(any_array for _ in Sums._fields))
    stored = save_wanted(found.stored, example, outputs)
    return (outputs, aux), (operands, masks, save_flags(wanted, operands), aux, stored)


def _by_token_backward(plan: Plan, saved: Any, cotangents: Any) -> Any:
    operands, masks, flags, aux, stored = saved
    shortcut, tilings, wanted = plan.shortcut, plan.tilings, _flags(load_wanted(flags))
    given = Given(jax.tree.map(_instantiate, cotangents[0]), aux, load_wanted(stored))

    def run(step: steps.Step, route: Route, tiling: Tiling, *arguments: Any) -> Operands:
        gradients = _pass(plan, step, route, tiling, wanted, *arguments).gradients
        return jax.tree.map(sum_as, gradients, only(gradients, arguments[0]))

    by_work = functools.partial(run, steps.gradients, shortcut.work, tilings.strips)
    arguments = operands, masks, given._replace(stored=Stored())
    if given.stored.projection is not None:
        tiling = dataclasses.replace(tilings.projecting, tokens=None)
        gradients = run(
            steps.from_projection, shortcut, tiling, *_align(tiling, operands, masks), given
        )
    elif given.stored.matrix is not None:
        gradients = run(steps.gradients, shortcut, tilings.stored, operands, masks, given)
        # A row's factor may be infinite, and the matmul multiplies the padding's zeros by it.
        axis = tilings.stored.matmuls[0].class_axis
        weight = jax.tree.map(lambda x: scrub(x, masks.class_mask, axis), gradients.weight)
        gradients = gradients._replace(weight=weight)
    elif shortcut.serves("lean", wanted.extras):
        gradients = run(steps.gradients, shortcut, tilings.strips, *arguments)
    else:
        return by_work(*arguments), None, None
    return borrow_derivative(gradients, by_work, *arguments), None, None


_by_token.defvjp(_by_token_forward, _by_token_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fast(plan: Plan, operands: Operands, masks: Masks, alone: Any) -> Any:
    outputs, aux = _joined(plan, _evaluate(plan, alone), operands)
    return outputs.sum(), aux


def _fast_forward(plan: Plan, *arguments: Any) -> Any:
    operands, masks, _, wanted = _unwrap(*arguments)

    def run(route: Route, operands: Operands, masks: Masks) -> Any:
        found = _pass(plan, steps.gradients, route, plan.tilings.rows, wanted, operands, masks)
        outputs, aux = _joined(plan, found, operands)
        return (outputs.sum(), found.gradients), aux

    by_work = functools.partial(run, plan.shortcut.work)
    if plan.shortcut.serves("fast", wanted.extras):
        results, aux = run(plan.shortcut, operands, masks)
        results = borrow_derivative(results, lambda *xs: by_work(*xs)[0], operands, masks)
    else:
        results, aux = by_work(operands, masks)
    total, gradients = results
    # The gradients stay unrounded until multiplied by the cotangent, which holds any loss scale.
    types = jax.tree.map(lambda x: zeros_as(jax.typeof(x), ()), operands)
    return (total, aux), (save_wanted(gradients, operands, total), types, masks)


def _fast_backward(plan: Plan, saved: Any, cotangents: Any) -> Any:
    gradients, types, masks = saved
    factor, axis = _instantiate(cotangents[0]), plan.tilings.rows.matmuls[0].class_axis
    gradients = load_wanted(gradients)
    # A cast would fuse with the scaling, but a collective needs the product in memory.
    in_place = plan.widened[1] and types.weight[0].dtype == factor.dtype
    gradients = _scaled(gradients, factor, masks, axis, in_place)
    return jax.tree.map(sum_as, gradients, only(gradients, types)), None, None


def _scaled(
    gradients: Operands, factor: Array, masks: Masks, class_axis: int, in_place: bool
) -> Operands:
    """`factor * gradients`. Ignored tokens and padding stay 0 even if the factor is infinite."""
    hidden, weight, (by_token, by_class, shared) = gradients
    factor = keep(masks.row_mask.any(), factor)
    for_tokens, for_classes = keep(masks.row_mask, factor), keep(masks.class_mask, factor)

    def times(tree: Any, factor: Array) -> Any:
        return jax.tree.map(lambda x: x * factor, tree)

    of_weight = functools.partial(times, factor=for_classes if class_axis else for_classes.T)
    if in_place:  # XLA writes over the result of a loop only in another loop.
        once = lax.optimization_barrier(jnp.ones((), jnp.int32))
        weight = lax.fori_loop(jnp.zeros_like(once), once, lambda _, x: of_weight(x), weight)
    else:
        weight = of_weight(weight)
    extras = Extras(
        times(by_token, for_tokens), times(by_class, for_classes), times(shared, factor)
    )
    return Operands(times(hidden, for_tokens), weight, extras)


_fast.defvjp(_fast_forward, _fast_backward, symbolic_zeros=True)
