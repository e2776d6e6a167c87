"""The schedules that run a `Work` over the tiles of the logits, with their derivative rules.

"fast" computes the gradients in the forward pass, and scales them in the backward pass. "lean"
recomputes the logits in the backward pass. "unfused" (`at_once`) uses one tile and autodiff.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxloss._drivers.head.loops import Masks, run_pass, scrub
from jaxloss._drivers.head.tile import Extras, Operands, Tile, Work
from jaxloss._drivers.head.tiling import Tiling
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.mapped import AxisSizes, mapped_alike, vmap_axis_sizes, with_axes_bound
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._jax.wanted import load_wanted, only, perturbed, save_flags, save_wanted
from jaxloss._math.product import Matmuls, Product
from jaxloss._math.stats import keep
from jaxloss._sharding.axes import share_cotangent, sum_as, zeros_as
from jaxloss._sharding.layout import pad_to

_FEATURE_ALIGNMENT = 8  # The features are padded to a multiple of this, for the tensor cores.


def at_once(work: Work, matmuls: tuple[Matmuls, ...], operands: Operands, masks: Masks) -> Any:
    """The same results as `lean`, from a single tile and with no custom derivative rule."""
    products = tuple(
        Product(keep(masks.row_mask, x), scrub(weight, masks.class_mask, m.class_axis), None, m)
        for x, weight, m in zip(operands.hidden, operands.weight, matmuls, strict=True)
    )
    tile = Tile(products, operands.extras, masks.class_mask)
    found = work(tile.logits(), tile)
    return jax.tree.map(lambda x: keep(masks.row_mask, x, False)[None], found)


def lean(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The outputs and aux, as [strips, tokens, 1]. The backward pass recomputes the logits."""
    sizes = vmap_axis_sizes(work.axes)
    return _lean(sizes, work, tiling, *_arguments(tiling, operands, masks))


def fast(work: Work, tiling: Tiling, operands: Operands, masks: Masks) -> Any:
    """The sum of `work`'s single output, and the aux. The forward pass computes the gradients.

    It computes them for a cotangent of 1 on every class shard, and the collectives of `work` mix
    those. So the backward pass can scale them only by a cotangent that is equal on all shards.
    """
    sizes = vmap_axis_sizes(work.axes)
    total, aux = _fast(sizes, work, tiling, *_arguments(tiling, operands, masks))
    if sizes:  # The aux is equal on all shards, but `vmap` has lost track of that.
        aux = lax.pmax(lax.stop_gradient(aux), tuple(dict(sizes)))
    return share_cotangent(total, work.axes), aux


def _arguments(tiling: Tiling, operands: Operands, masks: Masks) -> tuple[Operands, Masks, Any]:
    """The padded operands and masks, and the unpadded pair for `tiling.alone` if that is set."""
    unpadded = tiling.alone and lax.stop_gradient((operands, masks))
    operands, masks = _align(tiling, operands, masks)
    return refusing_forward_mode(operands), masks, unpadded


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
    sizes: AxisSizes, work: Work, tiling: Tiling, operands: Operands, masks: Masks, unpadded: Any
) -> Any:
    """The outputs and aux, with no gradients. `unpadded` comes from `_arguments`."""
    return _pass(sizes, work, tiling.alone or tiling, *(unpadded or (operands, masks)))[:2]


def _align(tiling: Tiling, operands: Operands, masks: Masks) -> tuple[Operands, Masks]:
    """Pads the features and the classes to sizes that suit the tensor cores."""
    hidden, weights, extras = operands
    classes = weights[0].shape[tiling.matmuls[0].class_axis]
    multiple = max(tiling.classes, classes)  # Several strips overlap, and need no padding.

    hidden = tuple(pad_to(x, 1, _FEATURE_ALIGNMENT) for x in hidden)
    weights = tuple(
        pad_to(pad_to(x, matmul.class_axis, multiple), 1 - matmul.class_axis, _FEATURE_ALIGNMENT)
        for x, matmul in zip(weights, tiling.matmuls, strict=True)
    )
    class_mask = masks.class_mask
    if class_mask is None and multiple > classes:
        class_mask = jnp.ones((1, classes), bool)
    class_mask, by_class = jax.tree.map(
        lambda x: pad_to(x, 1, multiple), (class_mask, extras.by_class)
    )
    extras = extras._replace(by_class=by_class)
    return Operands(hidden, weights, extras), Masks(masks.row_mask, class_mask)


def _unwrap(*arguments: Any) -> tuple[Operands, Masks, Any, Operands]:
    """The arguments of a forward rule, and the operands whose gradient is wanted."""
    return *custom_vjp_primal_tree_values(arguments), perturbed(arguments[0])


def _instantiate(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return zeros_as(cotangent.aval, cotangent.shape)
    return cotangent


def _lean_forward(sizes: AxisSizes, work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, unpadded, wanted = _unwrap(*arguments)
    outputs, aux = _evaluate(sizes, work, tiling, operands, masks, unpadded)

    def in_strips(operands: Operands, masks: Masks, aux: Any) -> Any:
        found = run_pass(work, tiling, operands, masks, aux=aux)[0]
        return jax.tree.map(lambda x: x.sum(0, keepdims=True), found)

    if unpadded:
        # The outputs came from the larger tiles of `tiling.alone`. A second derivative would store
        # the logits of those, so it differentiates a pass in strips instead.
        outputs = borrow_derivative(outputs, in_strips, operands, masks, aux)
    return (outputs, aux), (operands, masks, save_flags(wanted, operands), aux)


def _lean_backward(
    sizes: AxisSizes, work: Work, tiling: Tiling, saved: Any, cotangents: Any
) -> Any:
    operands, masks, flags, aux = saved
    wanted = only(load_wanted(flags), operands)
    cotangent = jax.tree.map(_instantiate, cotangents[0])
    gradients = _pass(sizes, work, tiling, operands, masks, wanted, cotangent, aux)[2]
    return jax.tree.map(sum_as, gradients, only(gradients, wanted)), None, None


_lean = jax.custom_vjp(_evaluate, nondiff_argnums=(0, 1, 2))
_lean.defvjp(_lean_forward, _lean_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _fast(
    sizes: AxisSizes, work: Work, tiling: Tiling, operands: Operands, masks: Masks, unpadded: Any
) -> Any:
    outputs, aux = _evaluate(sizes, work, tiling, operands, masks, unpadded)
    return outputs.sum(), aux


def _fast_forward(sizes: AxisSizes, work: Work, tiling: Tiling, *arguments: Any) -> Any:
    operands, masks, _, wanted = _unwrap(*arguments)
    outputs, aux, gradients = _pass(sizes, work, tiling, operands, masks, wanted)
    total = outputs.sum()
    # The gradients stay unrounded until multiplied by the cotangent, which holds any loss scale.
    types = jax.tree.map(lambda x: zeros_as(jax.typeof(x), ()), operands)
    return (total, aux), (save_wanted(gradients, operands, total), types, masks)


def _fast_backward(
    sizes: AxisSizes, work: Work, tiling: Tiling, saved: Any, cotangents: Any
) -> Any:
    gradients, types, masks = saved
    gradients = _scaled(load_wanted(gradients), _instantiate(cotangents[0]), masks, tiling)
    return jax.tree.map(sum_as, gradients, only(gradients, types)), None, None


def _scaled(gradients: Operands, factor: Array, masks: Masks, tiling: Tiling) -> Operands:
    """`factor * gradients`. Ignored tokens and padding stay 0 even if the factor is infinite."""
    hidden, weight, (by_token, by_class, shared) = gradients
    factor = keep(masks.row_mask.any(), factor)
    for_tokens, for_classes = keep(masks.row_mask, factor), keep(masks.class_mask, factor)

    def times(tree: Any, factor: Array) -> Any:
        return jax.tree.map(lambda x: x * factor, tree)

    weight = times(weight, for_classes if tiling.matmuls[0].class_axis else for_classes.T)
    extras = Extras(
        times(by_token, for_tokens), times(by_class, for_classes), times(shared, factor)
    )
    return Operands(times(hidden, for_tokens), weight, extras)


_fast.defvjp(_fast_forward, _fast_backward, symbolic_zeros=True)
