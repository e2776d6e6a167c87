"""The ways to run a loss over logits that never exist whole, with their derivative rules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxloss._drivers.head.loops import Masks, run_pass, scrub
from jaxloss._drivers.head.matmuls import Products
from jaxloss._drivers.head.tile import Extras, Operands, Tile, Work
from jaxloss._drivers.head.tiling import Tiling
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.mapped import AxisSizes, mapped_alike, vmap_axis_sizes, with_axes_bound
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._jax.wanted import load_wanted, only, perturbed, save_flags, save_wanted
from jaxloss._math.stats import keep
from jaxloss._sharding.axes import share_cotangent, sum_as, zeros_as
from jaxloss._sharding.layout import pad_to

_FEATURE_ALIGNMENT = 8


def at_once(work: Work, products: tuple[Products, ...], operands: Operands, masks: Masks) -> Any:
    """As `recomputing`, in one tile and with no custom rule."""
    factors = [
        (keep(masks.kept, hidden), scrub(weight, masks.real, how.class_axis))
        for how, hidden, weight in zip(products, operands.hidden, operands.weight, strict=True)
    ]
    logits = tuple(how.logits(*pair) for how, pair in zip(products, factors, strict=True))
    found = work(Tile(logits, operands.extras, masks.real, factors[0]))
    return jax.tree.map(lambda x: keep(masks.kept, x, False)[None], found)


def recomputing(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The outputs and notes, [strips, tokens, 1]. The backward pass forms the logits again."""
    sizes = vmap_axis_sizes(work.axes)
    return _recomputing(sizes, work, tiling, *_arguments(tiling, operands, masks))


def summing(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The sum of the one output, and the notes. The forward pass forms the gradients too.

    It forms them for a cotangent of 1 on every shard of the classes, and the collectives of `work`
    mix those. So the backward pass can scale them only by a cotangent that all shards have.
    """
    sizes = vmap_axis_sizes(work.axes)
    total, notes = _summing(sizes, work, tiling, *_arguments(tiling, operands, masks))
    if sizes:  # The notes are equal on all shards, which `vmap` no longer knows.
        notes = lax.pmax(lax.stop_gradient(notes), tuple(dict(sizes)))
    return share_cotangent(total, work.axes), notes


def _arguments(tiling: Tiling, operands: Operands, masks: Masks) -> tuple[Operands, Masks, Any]:
    """The padded operands and masks, and the same with no padding for tiles that need none."""
    given = tiling.alone and lax.stop_gradient((operands, masks))
    operands, masks = _align(tiling, operands, masks)
    return refusing_forward_mode(operands), masks, given


def _pass(sizes: AxisSizes, work: Work, tiling: Tiling, *arguments: Any) -> Any:
    """`run_pass`, with results that a rule can return under `vmap`.

    A named `vmap` that splits the classes maps them too. The result of its `psum` is not mapped, so
    a rule would get the sum of all shards' cotangents, which the transposed `psum` in the rule
    would then count once for each shard.
    """
    *results, gradients = with_axes_bound(functools.partial(run_pass, work, tiling), sizes)(
        *arguments
    )
    return *mapped_alike(results, arguments[:2], work.axes), gradients


def _evaluate(
    sizes: AxisSizes, work: Work, tiling: Tiling, operands: Operands, masks: Masks, given: Any
) -> Any:
    """The outputs and notes alone."""
    return _pass(sizes, work, tiling.alone or tiling, *(given or (operands, masks)))[:2]


def _align(tiling: Tiling, operands: Operands, masks: Masks) -> tuple[Operands, Masks]:
    """Pads the features and the classes for the matrix units."""
    hidden, weights, extras = operands
    classes = weights[0].shape[tiling.products[0].class_axis]
    multiple = max(tiling.classes, classes)  # Several strips overlap, and need no padding.

    hidden = tuple(pad_to(x, 1, _FEATURE_ALIGNMENT) for x in hidden)
    weights = tuple(
        pad_to(pad_to(x, how.class_axis, multiple), 1 - how.class_axis, _FEATURE_ALIGNMENT)
        for x, how in zip(weights, tiling.products, strict=True)
    )
    real = jnp.ones((1, classes), bool) if multiple > classes and masks.real is None else masks.real
    real, by_class = jax.tree.map(lambda x: pad_to(x, 1, multiple), (real, extras.by_class))
    extras = extras._replace(by_class=by_class)
    return Operands(hidden, weights, extras), Masks(masks.kept, real)


def _unwrap(*arguments: Any) -> tuple[Operands, Masks, Any, Operands]:
    """The arguments of a forward rule, and the operands whose gradient is wanted."""
    return *custom_vjp_primal_tree_values(arguments), perturbed(arguments[0])


def _instantiate(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return zeros_as(cotangent.aval, cotangent.shape)
    return cotangent


def _recomputing_forward(sizes: AxisSizes, work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, given, wanted = _unwrap(*arguments)
    outputs, notes = _evaluate(sizes, work, tiling, operands, masks, given)

    def in_strips(operands: Operands, masks: Masks, notes: Any) -> Any:
        found = run_pass(work, tiling, operands, masks, notes=notes)[0]
        return jax.tree.map(lambda x: x.sum(0, keepdims=True), found)

    if given:  # A second derivative would store the logits of the larger tiles.
        outputs = borrow_derivative(outputs, in_strips, operands, masks, notes)
    return (outputs, notes), (operands, masks, save_flags(wanted, operands), notes)


def _recomputing_backward(
    sizes: AxisSizes, work: Work, tiling: Tiling, saved: Any, cotangents: Any
) -> Any:
    operands, masks, flags, notes = saved
    wanted = only(load_wanted(flags), operands)
    cotangent = jax.tree.map(_instantiate, cotangents[0])
    gradients = _pass(sizes, work, tiling, operands, masks, wanted, cotangent, notes)[2]
    return jax.tree.map(sum_as, gradients, only(gradients, wanted)), None, None


_recomputing = jax.custom_vjp(_evaluate, nondiff_argnums=(0, 1, 2))
_recomputing.defvjp(_recomputing_forward, _recomputing_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _summing(
    sizes: AxisSizes, work: Work, tiling: Tiling, operands: Operands, masks: Masks, given: Any
) -> Any:
    outputs, notes = _evaluate(sizes, work, tiling, operands, masks, given)
    return outputs.sum(), notes


def _summing_forward(sizes: AxisSizes, work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, _, wanted = _unwrap(*arguments)
    outputs, notes, gradients = _pass(sizes, work, tiling, operands, masks, wanted)
    total = outputs.sum()
    # They stay unrounded until the cotangent, which holds any loss scale, has multiplied them.
    types = jax.tree.map(lambda x: zeros_as(jax.typeof(x), ()), operands)
    return (total, notes), (save_wanted(gradients, operands, total), types, masks)


def _summing_backward(
    sizes: AxisSizes, work: Work, tiling: Tiling, saved: Any, cotangents: Any
) -> Any:
    gradients, types, masks = saved
    gradients = _scaled(load_wanted(gradients), _instantiate(cotangents[0]), masks, tiling)
    return jax.tree.map(sum_as, gradients, only(gradients, types)), None, None


def _scaled(gradients: Operands, factor: Array, masks: Masks, tiling: Tiling) -> Operands:
    """`factor * gradients`, which stay 0 for ignored tokens and padding at an infinite factor."""
    hidden, weight, (by_token, by_class, shared) = gradients
    factor = keep(masks.kept.any(), factor)
    for_tokens, for_classes = keep(masks.kept, factor), keep(masks.real, factor)

    def times(tree: Any, factor: Array) -> Any:
        return jax.tree.map(lambda x: x * factor, tree)

    weight = times(weight, for_classes if tiling.products[0].class_axis else for_classes.T)
    extras = Extras(
        times(by_token, for_tokens), times(by_class, for_classes), times(shared, factor)
    )
    return Operands(times(hidden, for_tokens), weight, extras)


_summing.defvjp(_summing_forward, _summing_backward, symbolic_zeros=True)
