"""The ways to run a loss over logits that never exist whole, with their derivative rules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxloss._core.block import keep
from jaxloss._core.borrow import borrow_derivative
from jaxloss._core.layout import pad_to
from jaxloss._core.mesh import sum_as, zeros_as
from jaxloss._core.wanted import only, perturbed
from jaxloss._schedules.loops import Masks, run_pass, scrub
from jaxloss._schedules.products import Products
from jaxloss._schedules.tile import Operands, Tile, Work
from jaxloss._schedules.tiling import Tiling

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
    return _recomputing(
        work, tiling, *_align(tiling, operands, masks), _given(tiling, operands, masks)
    )


def summing(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The sum of the one output, and the notes. The forward pass forms the gradients too."""
    return _summing(work, tiling, *_align(tiling, operands, masks), _given(tiling, operands, masks))


def _given(tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The inputs with no padding, for the tiles that need none."""
    return tiling.alone and lax.stop_gradient((operands, masks))


def _evaluate(work: Work, tiling: Tiling, operands: Operands, masks: Masks, given: Any) -> Any:
    """The outputs and notes alone."""
    return run_pass(work, tiling.alone or tiling, *(given or (operands, masks)))[:2]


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


def _recomputing_forward(work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, given, wanted = _unwrap(*arguments)
    outputs, notes = _evaluate(work, tiling, operands, masks, given)

    def in_strips(operands: Operands, masks: Masks, notes: Any) -> Any:
        found = run_pass(work, tiling, operands, masks, notes=notes)[0]
        return jax.tree.map(lambda x: x.sum(0, keepdims=True), found)

    if given:  # A second derivative would store the logits of the larger tiles.
        outputs = borrow_derivative(outputs, in_strips, operands, masks, notes)
    return (outputs, notes), (operands, masks, wanted, notes)


def _recomputing_backward(work: Work, tiling: Tiling, saved: Any, cotangents: Any) -> Any:
    operands, masks, wanted, notes = saved
    cotangent = jax.tree.map(_instantiate, cotangents[0])
    gradients = run_pass(work, tiling, operands, masks, wanted, cotangent, notes)[2]
    return jax.tree.map(sum_as, gradients, only(gradients, wanted)), None, None


_recomputing = jax.custom_vjp(_evaluate, nondiff_argnums=(0, 1))
_recomputing.defvjp(_recomputing_forward, _recomputing_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _summing(work: Work, tiling: Tiling, operands: Operands, masks: Masks, given: Any) -> Any:
    outputs, notes = _evaluate(work, tiling, operands, masks, given)
    return outputs.sum(), notes


def _summing_forward(work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, _, wanted = _unwrap(*arguments)
    outputs, notes, gradients = run_pass(work, tiling, operands, masks, wanted)
    # They stay unrounded until the cotangent, which holds any loss scale, has multiplied them.
    types = jax.tree.map(lambda x: zeros_as(jax.typeof(x), (0,)), only(gradients, wanted))
    return (outputs.sum(), notes), (gradients, types)


def _summing_backward(work: Work, tiling: Tiling, saved: Any, cotangents: Any) -> Any:
    factor = _instantiate(cotangents[0])
    return jax.tree.map(lambda x, like: sum_as(x * factor, like), *saved), None, None


_summing.defvjp(_summing_forward, _summing_backward, symbolic_zeros=True)
