"""The size of a tile of logits, and the matrix products that make and consume one."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._core.checks import at_most
from jaxloss._core.numerics import compute_type, differentiated_as

ALIGNMENT = 128  # Matrix units run an odd number of classes at about half their speed.
_TILE_BYTES, _CPU_TILE_BYTES = 820 * 2**20, 12 * 2**20
_ENTRY_BYTES = 6  # A logit or a weight, and its gradient: one in float32 and one in a half type.
_MOST_LOGITS = 2**29
_MOST_GATHERED = 2**26  # Entries of the hidden states.
_LITTLE_WORK = 2**38  # Multiply-adds in a product. Three take 2.5 ms on an H100.


@dataclasses.dataclass(frozen=True)
class Products:
    """How one weight matrix meets its hidden states."""

    class_axis: int
    dtype: np.dtype  # Of the operands.
    logits_dtype: np.dtype
    precision: Any

    def logits(self, hidden: Array, weight: Array) -> Array:
        wide = compute_type(self.dtype)
        stored = self.dtype if self.logits_dtype == self.dtype else wide
        logits = self._dot(hidden, 1, weight, 1 - self.class_axis, stored).astype(wide)
        if self.logits_dtype.itemsize >= wide.itemsize:
            return logits
        # XLA drops a cast down and up again on a GPU, and may do so in one pass and not the other.
        rounded = jnp.finfo(self.logits_dtype)
        return lax.reduce_precision(logits, rounded.nexp, rounded.nmant)

    def pull_back(
        self,
        hidden: Array,
        weight: Array,
        gradient: Array,
        by_row: Array | None,
        wanted: tuple[bool, bool],
    ) -> tuple[Array | None, Array | None]:
        """The wanted gradients in `hidden` and `weight`, from `by_row * gradient` in the logits."""
        if self.dtype != np.float16:
            return self._pull_back(wanted, by_row, hidden, weight, gradient)

        def scaled(hidden: Array, weight: Array, gradient: Array) -> Any:
            # Whatever the loss scale, the largest entry is brought near the top of the range.
            power = jnp.maximum(jnp.frexp(jnp.abs(gradient).max())[1] - 15, -120)
            undo = jnp.ldexp(jnp.ones((), gradient.dtype), power)
            found = self._pull_back(wanted, None, hidden, weight, gradient / undo)
            return jax.tree.map(lambda x: x * undo, found)

        # That scale would overflow a tangent.
        wide = dataclasses.replace(self, dtype=compute_type(self.dtype))
        twin = functools.partial(wide._pull_back, wanted, None)
        return differentiated_as(scaled, twin)(hidden, weight, gradient)

    def _pull_back(
        self,
        wanted: tuple[bool, bool],
        by_row: Array | None,
        hidden: Array,
        weight: Array,
        gradient: Array,
    ) -> tuple[Array | None, Array | None]:
        wide, of_hidden, of_weight = compute_type(self.dtype), None, None
        if wanted[0]:
            of_hidden = self._dot(gradient, 1, weight, self.class_axis, wide)
            of_hidden = of_hidden if by_row is None else of_hidden * by_row
        if wanted[1]:
            hidden = hidden if by_row is None else hidden.astype(wide) * by_row
            first, second = (hidden, gradient) if self.class_axis else (gradient, hidden)
            of_weight = self._dot(first, 0, second, 0, wide)
        return of_hidden, of_weight

    def _dot(self, a: Array, over_a: int, b: Array, over_b: int, result: np.dtype) -> Array:
        dimensions = (((over_a,), (over_b,)), ((), ()))
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        return lax.dot_general(a, b, dimensions, self.precision, result)


@dataclasses.dataclass(frozen=True)
class Tiling:
    tokens: int
    classes: int  # At least the width of the weights, for whole rows.
    products: tuple[Products, ...]
    eager: bool = False  # Whether to spare the host some waits, at the price of more code.
    alone: "Tiling | None" = None  # Larger tiles, for a pass that stores none of their logits.


def choose_tiling(
    shape: tuple[int, int, int], products: tuple[Products, ...], chunk: int | None, whole_rows: bool
) -> Tiling:
    """The tiles for tokens x features x classes, by the rule in the manual."""
    tokens, features, classes = at_most(shape[0]), *shape[1:]
    usual = (_CPU_TILE_BYTES if jax.default_backend() == "cpu" else _TILE_BYTES) // _ENTRY_BYTES
    if chunk is None:
        # Each chunk reads and writes the weight's gradient, which fewer tokens would not pay for.
        chunk = min(max(_power_below(4 * features - 1), _power_below(usual // classes), 256), 4096)
        if whole_rows:
            most = _power_below(_MOST_LOGITS // len(products) // classes)
            chunk = max(min(chunk, 2048, most), ALIGNMENT)
        chunk = _even_size(tokens, chunk)
    chunk = min(chunk, tokens)
    width = classes if whole_rows else max(usual // (chunk + features), 8 * ALIGNMENT)
    return Tiling(chunk, classes if classes < ALIGNMENT else _even_size(classes, width), products)


def for_kernel(
    usual: Tiling, shape: tuple[int, int, int], chunk: int | None, *, factored: bool, copied: bool
) -> Tiling:
    """The tiles for a kernel that forms the logits.

    If `factored`, it stores a third of the bytes of whole rows. It may need the weight `copied`.
    """
    tokens, features, classes = shape
    size = usual.tokens
    if chunk is None and factored and size * features * classes < _LITTLE_WORK:
        size = min(_even_size(tokens, 2 * size), tokens)
    alone = None
    if not copied or usual.classes >= classes:
        chunk = chunk or _even_size(tokens, max(_MOST_GATHERED // max(features, 2048), ALIGNMENT))
        alone = Tiling(min(chunk, tokens), classes, usual.products, eager=True)
    return Tiling(size, usual.classes, usual.products, eager=True, alone=alone)


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _even_size(total: int, most: int) -> int:
    """The least aligned size that covers `total` in as few pieces as `most` does."""
    pieces = -(-total // most)
    return -(-total // (pieces * ALIGNMENT)) * ALIGNMENT
