"""The ways to run a loss over logits that never exist whole, with their derivative rules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxloss._core.block import keep
from jaxloss._core.layout import pad_to
from jaxloss._core.mesh import sum_as, zeros_as
from jaxloss._core.wanted import only, perturbed
from jaxloss._schedules.loops import Backward, Masks, run_pass, scrub
from jaxloss._schedules.tile import Operands, Tile, Work
from jaxloss._schedules.tiling import Products, Tiling

_FEATURE_ALIGNMENT = 8


def at_once(work: Work, products: tuple[Products, ...], operands: Operands, masks: Masks) -> Any:
    """As `recomputing`, in one tile and with no custom rule."""
    logits = tuple(
        how.logits(keep(masks.kept, hidden), scrub(weight, masks.real, how.class_axis))
        for how, hidden, weight in zip(products, operands.hidden, operands.weight, strict=True)
    )
    found = work(Tile(logits, operands.extras, masks.real))
    return jax.tree.map(lambda x: keep(masks.kept, x, False)[None], found)


def recomputing(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The outputs and notes, [strips, tokens, 1]. The backward pass forms the logits again."""
    return _recomputing(work, tiling, *_align(tiling, operands, masks))


def summing(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The sum of the one output, and the notes. The forward pass forms the gradients too."""
    return _summing(work, tiling, *_align(tiling, operands, masks))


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


def _unwrap(operands: Any, masks: Any) -> tuple[Operands, Masks, Operands]:
    """The arguments of a forward rule, and the operands whose gradient is wanted."""
    return *custom_vjp_primal_tree_values((operands, masks)), perturbed(operands)


def _instantiate(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return zeros_as(cotangent.aval, cotangent.shape)
    return cotangent


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recomputing(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    return run_pass(work, tiling, operands, masks)[:2]


def _recomputing_forward(work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, wanted = _unwrap(*arguments)
    outputs, notes, _ = run_pass(work, tiling, operands, masks)
    return (outputs, notes), (operands, masks, wanted, notes)


def _recomputing_backward(work: Work, tiling: Tiling, saved: Any, cotangents: Any) -> Any:
    operands, masks, wanted, notes = saved
    backward = Backward(wanted, jax.tree.map(_instantiate, cotangents[0]), notes)
    gradients = run_pass(work, tiling, operands, masks, backward)[2]
    return jax.tree.map(sum_as, gradients, only(gradients, wanted)), None


_recomputing.defvjp(_recomputing_forward, _recomputing_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _summing(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    outputs, notes, _ = run_pass(work, tiling, operands, masks)
    return outputs.sum(), notes


def _summing_forward(work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, wanted = _unwrap(*arguments)
    outputs, notes, gradients = run_pass(work, tiling, operands, masks, Backward(wanted))
    # They stay unrounded until the cotangent, which holds any loss scale, has multiplied them.
    types = jax.tree.map(lambda x: zeros_as(jax.typeof(x), (0,)), only(gradients, wanted))
    return (outputs.sum(), notes), (gradients, types)


def _summing_backward(work: Work, tiling: Tiling, saved: Any, cotangents: Any) -> Any:
    factor = _instantiate(cotangents[0])
    return jax.tree.map(lambda x, like: sum_as(x * factor, like), *saved), None


_summing.defvjp(_summing_forward, _summing_backward, symbolic_zeros=True)
