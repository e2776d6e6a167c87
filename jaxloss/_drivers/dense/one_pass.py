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
from jaxloss._backends.hopper import dense_call
from jaxloss._backends.hopper.common import on_cuda
from jaxloss._backends.hopper.partials import RowInputs
from jaxloss._drivers import rule
from jaxloss._drivers.dense.loss import begin, conclude, dense_loss
from jaxloss._drivers.stages import Canonical, finish, public, to_rows, weigh
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.constants import is_one
from jaxloss._jax.mapped import mapped_alike
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._jax.wanted import filled, load_wanted, only, perturbed, save_flags, save_wanted
from jaxloss._math.options import Inputs, Plan, Scalars
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import Block, Frame, Sums, Want, keep, widened, with_target
from jaxloss._math.targets import Targets
from jaxloss._sharding.axes import sum_as, vary_alike
from jaxloss._sharding.layout import mesh_of, on_mesh


class _Others(NamedTuple):
    """What the kernel needs, other than the block, to differentiate a row's loss."""

    invalid: Array
    weights: Array | None
    mass: Array | None  # The class weight of the label.
    scalars: Scalars
    factor: Array  # The derivative of the result in each row's weighted loss.


def loss_on_logits(inputs: Inputs, plan: Plan) -> Any:
    """`dense_loss`, with loss and gradient in one pass where the kernel can give that."""
    if choice.uses_one_pass(inputs.values, plan):
        return _loss(plan, refusing_forward_mode(inputs))
    return dense_loss(inputs, plan)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss(plan: Plan, inputs: Inputs) -> Any:
    return mapped_alike(dense_loss(inputs, plan), inputs)


def _forward(plan: Plan, given: Any) -> tuple[Any, Any]:
    inputs, wanted = custom_vjp_primal_tree_values(given), perturbed(given)
    result, (frame, sums, early) = _measure(plan, inputs, wanted.values is not None)
    result = mapped_alike(result, inputs)
    early = save_wanted(early, inputs.values, result)
    return result, (inputs, save_flags(wanted, inputs), frame, sums, early)


def _backward(plan: Plan, saved: Any, cotangents: Any) -> tuple[Inputs | None]:
    inputs, flags, frame, sums, early = saved
    cotangent = cotangents[0] if Want.ARGMAX in plan.wants else cotangents
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    wanted, early = only(load_wanted(flags), inputs), load_wanted(early)
    early = early if is_one(cotangent) else None
    return (_pull_back(plan, inputs, wanted, frame, sums, early, cotangent),)


_loss.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _measure(plan: Plan, inputs: Inputs, with_gradient: bool) -> Any:
    with on_mesh(mesh_of(inputs)):
        canonical, block = begin(inputs, plan)
        frozen, others = lax.stop_gradient((block, _others(canonical, block, plan)))
        frame, sums, early = on_cuda(
            plan.implementation,
            lambda: dense_call.measure(
                plan.implementation, frozen, functools.partial(_loss_vjp, plan), others
            ),
            lambda: (*rule.in_xla(1, frozen), jnp.zeros_like(frozen.values)),
        )
        result = conclude(canonical, block, frame, rule.attach(block, frame, sums), plan)
        return public(*result), (frame, sums, early if with_gradient else None)


def _others(inputs: Canonical, block: Block, plan: Plan) -> _Others:
    targets, mass = inputs.targets, None
    if block.class_weights is not None:
        frame = Frame(jnp.zeros_like(targets.row_mask, block.dtype), block.label, None, None)
        mass = with_target(Sums(), widened(block), frame, masked=False).target_mass

    def result(total: Array) -> Array:
        rows = to_rows(total, mass, targets)
        return reduce_rows(rows, plan.reduction, inputs.scalars.normalizer, plan.batch_axes)[0]

    total, _ = vary_alike((jnp.zeros((), block.dtype), block))
    scalars = inputs.scalars._replace(normalizer=None)
    others = _Others(targets.invalid, targets.weights, mass, scalars, jax.grad(result)(total))
    return vary_alike((others, block))[0]


def _loss_vjp(plan: Plan, shift: Array, sums: Sums, row: RowInputs) -> Sums:
    """The cotangents of a row's sums, for a cotangent of 1 on the result. Runs in the kernel."""
    invalid, weights, mass, scalars, factor = row.others
    targets, frame = (
        Targets(None, None, row.row_mask, invalid, weights),
        Frame(shift, None, None, None),
    )

    def loss(sums: Sums) -> Array:
        sums = sums._replace(target_mass=jnp.ones_like(shift) if mass is None else mass)
        sums = jax.tree.map(functools.partial(keep, row.row_mask), sums)
        return weigh(finish(frame, sums, targets, scalars, plan), frame, targets, False).loss

    return jax.vjp(loss, sums)[1](jnp.broadcast_to(factor, shift.shape))[0]


@functools.partial(jax.jit, static_argnums=0)
def _pull_back(
    plan: Plan,
    inputs: Inputs,
    wanted: Inputs,
    frame: Frame,
    sums: Sums,
    early: Array | None,
    cotangent: Array,
) -> Inputs:
    def loss(wanted: Inputs) -> Array:
        canonical, block = begin(filled(wanted, inputs), plan)
        return conclude(canonical, block, frame, rule.recall(block, frame, sums), plan)[0]

    with on_mesh(mesh_of(inputs)):
        (gradient,) = jax.vjp(loss, wanted)[1](cotangent)
        if early is None:
            return gradient
        late = gradient.values
        summed = sum_as(early, late)
        values = on_cuda(plan.implementation, lambda: summed, lambda: late)
        # Return the kernel's gradient with the derivative of XLA's, which then runs only for a
        # second derivative.
        return gradient._replace(values=borrow_derivative(values, lambda x: x, late))
