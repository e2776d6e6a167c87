"""A summed or mean loss whose forward pass also writes the gradient, so the logits are read once.

That gradient, called `early` below, is for a cotangent of 1. Scaling it afterwards would round it
twice, and in float16 it would already have underflowed. So the backward pass uses it only if the
cotangent is the constant 1, as under `jax.grad`. Otherwise nothing reads it, and under a `jit`
around `grad`, dead-code elimination builds the kernel without it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxloss._backends import choice
from jaxloss._backends.base import DenseBackend
from jaxloss._dense import rule
from jaxloss._dense.loss import begin, conclude, dense_loss
from jaxloss._dense.shards import count_parts
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.constants import is_one
from jaxloss._jax.mapped import mapped_alike
from jaxloss._jax.origin import INLINE
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._jax.wanted import filled, load_wanted, only, perturbed, save_flags, save_wanted
from jaxloss._math.options import Inputs, Options
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.rows import Rows
from jaxloss._math.stages import finish, public, weighted_loss, with_shares
from jaxloss._math.stats import Block, RowStats, Sums, Want, keep, label_mass
from jaxloss._sharding.axes import sum_as, vary_alike
from jaxloss._sharding.layout import mesh_of, on_mesh


class _Others(NamedTuple):
    """What the kernel needs, other than the block, to differentiate a row's loss."""

    invalid: Array
    weights: Array | None
    mass: Array | None  # The class weight of the label.
    options: Options
    factor: Array  # The derivative of the result in each row's weighted loss.


def loss_on_logits(inputs: Inputs) -> Any:
    """`dense_loss`, with loss and gradient in one pass where the kernel can give that."""
    if backend := choice.one_pass_backend(inputs):
        return _loss(backend, refusing_forward_mode(inputs))
    return dense_loss(inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss(backend: DenseBackend, inputs: Inputs) -> Any:
    return mapped_alike(dense_loss(inputs), inputs)


def _forward(backend: DenseBackend, given: Any) -> tuple[Any, Any]:
    inputs, wanted = custom_vjp_primal_tree_values(given), perturbed(given)
    result, row, early = _measure(inputs, backend, wanted.values is not None)
    result = mapped_alike(result, inputs)
    early = save_wanted(early, inputs.values, result)
    return result, (inputs, save_flags(wanted, inputs), row, early)


def _backward(backend: DenseBackend, saved: Any, cotangents: Any) -> tuple[Inputs | None]:
    inputs, flags, row, early = saved
    cotangent = cotangents[0] if Want.ARGMAX in inputs.options.wants else cotangents
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    wanted, early = only(load_wanted(flags), inputs), load_wanted(early)
    early = early if is_one(cotangent) else None
    return (_pull_back(inputs, wanted, row, early, cotangent),)


_loss.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=INLINE)  # As `dense_loss` is.
def _measure(inputs: Inputs, backend: DenseBackend, with_gradient: bool) -> Any:
    with on_mesh(mesh_of(inputs)):
        block, rows, options = begin(inputs)
        frozen, others = lax.stop_gradient((block, _others(block, rows, options)))
        parts = count_parts(block.values, block.form.axis)
        row, early = backend.measure(frozen, parts, options.implementation, _loss_vjp, others)
        attached = rule.attach(block, row, parts)
        _, *result = conclude(attached, rows, options)
        return public(*result), row, early if with_gradient else None


def _others(block: Block, rows: Rows, options: Options) -> _Others:
    mass = None if block.class_weights is None else label_mass(block)

    def result(total: Array) -> Array:
        losses = with_shares(total, mass, rows)
        return reduce_rows(losses, options.reduction, options.normalizer, options.batch_axes)[0]

    total, _ = vary_alike((jnp.zeros((), block.dtype), block))
    for_rows, factor = options.replace(normalizer=None), jax.grad(result)(total)
    return vary_alike((_Others(rows.invalid, rows.weights, mass, for_rows, factor), block))[0]


def _loss_vjp(shift: Array, sums: Sums, row_mask: Array, others: _Others) -> Sums:
    """The cotangents of a row's sums, for a cotangent of 1 on the result. Runs in the kernel."""
    invalid, weights, mass, options, factor = others
    rows = Rows(None, None, row_mask, invalid, weights)

    def loss(sums: Sums) -> Array:
        if sums.target_mass is None:
            sums = sums._replace(target_mass=jnp.ones_like(shift) if mass is None else mass)
        row = RowStats(jax.tree.map(functools.partial(keep, row_mask), sums), shift)
        return weighted_loss(finish(row, rows, options), rows)

    return jax.vjp(loss, sums)[1](jnp.broadcast_to(factor, shift.shape))[0]


@jax.jit
def _pull_back(
    inputs: Inputs, wanted: Inputs, row: RowStats, early: Array | None, cotangent: Array
) -> Inputs:
    def loss(wanted: Inputs) -> Array:
        block, rows, options = begin(filled(wanted, inputs))
        attached = rule.with_rule(count_parts(block.values, block.form.axis), block, row)
        return conclude(attached, rows, options)[1]

    with on_mesh(mesh_of(inputs)):
        (gradient,) = jax.vjp(loss, wanted)[1](cotangent)
        if early is None:
            return gradient
        late = gradient.values
        values = sum_as(early, late)
        # Return the kernel's gradient with the derivative of XLA's, which then runs only for a
        # second derivative.
        return gradient._replace(values=borrow_derivative(values, lambda x: x, late))
