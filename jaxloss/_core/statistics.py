"""Computes a block's statistics by the fastest route, and gives them their derivative rule."""

from typing import Any

import jax
from jax import lax

from jaxloss._core import block as blocks
from jaxloss._core.block import Block, Frame, Sums
from jaxloss._core.mesh import may_be_split, vary_alike
from jaxloss._core.sweep import sweep

IMPLEMENTATIONS = (None, "xla", "autodiff")


def summarise(block: Block, implementation: str | None) -> tuple[Frame, Sums]:
    """The frame and the differentiable sums of a block. It uses no collective."""
    block = vary_alike(block)
    frozen = lax.stop_gradient(block)
    if implementation == "autodiff":
        frame = blocks.find_frame(frozen)
        return frame, blocks.block_sums(block, frame)
    frame, sums = _evaluate(frozen)
    return frame, _with_vjp(block, frame, sums)


def _evaluate(block: Block) -> tuple[Frame, Sums]:
    if may_be_split(block.values, block.form.axis):
        # Slices and gathers along a split axis would move the logits between devices.
        frame = blocks.find_frame(block)
        return frame, blocks.block_sums(block, frame)
    if block.form.kind != "logits":
        return _two_passes(block)
    return lax.platform_dependent(block, cuda=sweep, default=_two_passes)


def _two_passes(block: Block) -> tuple[Frame, Sums]:
    """Maximum, then sums. On a CPU, XLA reuses these exponentials for the gradient, in place."""
    frame = blocks.find_frame(block)
    sums = blocks.class_sums(blocks.cleaned(block), frame)
    return frame, blocks.with_pivot(sums, block, frame, blocks.pick_by_gather)


@jax.custom_vjp
def _with_vjp(block: Block, frame: Frame, sums: Sums) -> Sums:
    """Returns `sums`, differentiated as `block_sums(block, frame)`. Only the inputs are saved."""
    return sums


def _forward(block: Block, frame: Frame, sums: Sums) -> tuple[Sums, tuple[Block, Frame]]:
    return _with_jvp(block, frame, sums), (block, frame)


def _backward(saved: tuple[Block, Frame], cotangent: Sums) -> tuple[Block, None, None]:
    block, frame = saved
    _, pull_back = jax.vjp(lambda b: blocks.block_sums(b, frame), block)
    return pull_back(cotangent)[0], None, None


_with_vjp.defvjp(_forward, _backward)


@jax.custom_jvp
def _with_jvp(block: Block, frame: Frame, sums: Sums) -> Sums:
    """Second derivatives differentiate the forward rule, where the sums would look constant."""
    return sums


@_with_jvp.defjvp
def _tangent(primals: tuple[Block, Frame, Sums], tangents: Any) -> tuple[Sums, Sums]:
    block, frame, sums = primals
    _, tangent = jax.jvp(lambda b: blocks.block_sums(b, frame), (block,), (tangents[0],))
    return _with_jvp(block, frame, sums), tangent
