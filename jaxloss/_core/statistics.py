"""Computes a block's statistics by the fastest route, and gives them their derivative rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core import block as blocks
from jaxloss._core.block import Block, Frame, Pick, Sums
from jaxloss._core.gpu import gradient, sweep
from jaxloss._core.mesh import may_be_split, split_alike, vary_alike
from jaxloss._core.numerics import poison

IMPLEMENTATIONS = (None, "xla", "autodiff")


def summarise(block: Block, implementation: str | None) -> tuple[Frame, Sums]:
    """The frame and the differentiable sums of a block. It uses no collective."""
    block = vary_alike(split_alike(block))
    frozen = lax.stop_gradient(block)
    if implementation == "autodiff":
        frame = blocks.find_frame(frozen)
        return frame, blocks.block_sums(block, frame, blocks.pick_by_mask)
    # Slices and gathers along a split axis would move the logits between devices.
    split = may_be_split(block.values, block.form.axis)
    pick = blocks.pick_by_mask if split else blocks.pick_by_gather
    frame, sums = _by_platform(
        pick, sweep.sweep if sweep.supports(block) else None, _two_passes, frozen
    )
    return frame, _with_vjp(pick, block, frame, sums)


def _by_platform(
    pick: Pick,
    on_gpu: Callable[..., Any] | None,
    portable: Callable[..., Any],
    block: Block,
    *args: Any,
) -> Any:
    portable = functools.partial(portable, pick)
    if on_gpu is None or pick is blocks.pick_by_mask:
        return portable(block, *args)
    return lax.platform_dependent(block, *args, cuda=on_gpu, default=portable)


def _two_passes(pick: Pick, block: Block) -> tuple[Frame, Sums]:
    """Maximum, then sums. On a CPU, XLA reuses these exponentials for the gradient, in place."""
    frame = blocks.find_frame(block)
    return frame, blocks.block_sums(block, frame, pick)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_vjp(pick: Pick, block: Block, frame: Frame, sums: Sums) -> Sums:
    """Returns `sums`, differentiated as `block_sums` is. Only the inputs are saved."""
    return sums


def _forward(pick: Pick, block: Block, frame: Frame, sums: Sums) -> tuple[Sums, Any]:
    return _with_jvp(pick, block, frame, sums), (block, frame)


def _backward(pick: Pick, saved: tuple[Block, Frame], cotangent: Sums) -> tuple[Block, None, None]:
    block, frame = saved
    on_gpu = gradient.gradient if gradient.supports(block) else None
    values = _by_platform(pick, on_gpu, _values_gradient, block, frame, cotangent)
    return dataclasses.replace(_pull_back(pick, block, frame, cotangent), values=values), None, None


def _pull_back(pick: Pick, block: Block, frame: Frame, cotangent: Sums) -> Block:
    return jax.vjp(lambda b: blocks.block_sums(b, frame, pick), block)[1](cotangent)[0]


def _values_gradient(pick: Pick, block: Block, frame: Frame, cotangent: Sums) -> Array:
    values = _pull_back(pick, block, frame, cotangent).values
    if cotangent.rest is None and cotangent.gap is not None:
        # With no normaliser, the NaN of an invalid row would reach one entry at most.
        return poison(values, jnp.isnan(cotangent.gap))
    return values


_with_vjp.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_jvp(pick: Pick, block: Block, frame: Frame, sums: Sums) -> Sums:
    """Second derivatives differentiate the forward rule, where the sums would look constant."""
    return sums


@_with_jvp.defjvp
def _tangent(pick: Pick, primals: tuple[Block, Frame, Sums], tangents: Any) -> tuple[Sums, Sums]:
    block, frame, sums = primals
    _, tangent = jax.jvp(lambda b: blocks.block_sums(b, frame, pick), (block,), (tangents[0],))
    return _with_jvp(pick, block, frame, sums), tangent
