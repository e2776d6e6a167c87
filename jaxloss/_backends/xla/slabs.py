"""Cuts a block into slabs: slices along one axis, with one GPU thread working on all of them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math.stats import Block
from jaxloss._sharding.axes import Tree
from jaxloss._sharding.layout import explicit_sharding

VECTOR = 4  # Entries that XLA loads in one instruction.


def is_innermost(x: Array, axis: int) -> bool:
    return all(size == 1 for size in x.shape[axis + 1 :])


def aligned_width(size: int, count: int) -> int:
    """The least width, a multiple of 16 bytes in any type, at which `count` slabs cover `size`."""
    return -(-size // (count * 8)) * 8


def numbered(block: Block) -> tuple[Block, Array]:
    """The block without its row mask, and the column number of every entry.

    The numbers have the block's full shape because XLA fuses a slice of such an iota. It would
    write a short iota plus an offset to memory.
    """
    x, axis = block.values, block.form.axis
    column = lax.broadcasted_iota(jnp.int32, x.shape, axis, out_sharding=explicit_sharding(x))
    return dataclasses.replace(block, row_mask=None), column


def cut(tree: Tree, axis: int, start: int, stop: int) -> Tree:
    """Slices the leaves that do not broadcast along `axis`."""

    def one(x: Array) -> Array:
        return x if x.ndim == 0 or x.shape[axis] == 1 else lax.slice_in_dim(x, start, stop, 1, axis)

    return jax.tree.map(one, tree)


def row_sums(x: Array, *, strided: bool = False) -> Array:
    """The sum of each row of a tile, which XLA can fuse with a store of its entries.

    XLA cuts a long sum in two itself. But it pads the row to do so, unless the length has a factor
    near its square root, and then reads the operands a second time for the store.

    The first step adds up groups of neighbours, or if `strided`, entries that lie a group apart.
    Use that when `x` is computed from several arrays: for neighbours, XLA then moves the operands
    through each thread's local memory.
    """
    (rows, classes), width = x.shape, math.gcd(x.shape[1], 128)
    if width >= 32:  # A narrower group would not fill a warp.
        groups = x.reshape(rows, classes // width, width)
        x = lax.optimization_barrier(groups.sum(1 if strided else 2))
    return x.sum(1, keepdims=True)
