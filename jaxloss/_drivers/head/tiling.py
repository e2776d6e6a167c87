"""The size of a tile of logits."""

import dataclasses

import jax

from jaxloss._checks import at_most
from jaxloss._drivers.head.matmuls import Matmuls
from jaxloss._math.numerics import power_below
from jaxloss._sharding.layout import shown_accelerator

ALIGNMENT = 128  # Matrix units run an odd number of classes at about half their speed.
_TILE_BYTES, _CPU_TILE_BYTES = 820 * 2**20, 12 * 2**20
_ENTRY_BYTES = 6  # A logit or a weight, and its gradient: one in float32 and one in a half type.
_FEW_LOGITS, _MOST_LOGITS = 2**27, 2**29
_MOST_GATHERED = 2**26  # Entries of the hidden states.
_LITTLE_WORK = 2**38  # Multiply-adds in a product. Three take 2.5 ms on an H100.


@dataclasses.dataclass(frozen=True)
class Tiling:
    tokens: int
    classes: int  # At least the width of the weights, for whole rows.
    matmuls: tuple[Matmuls, ...]
    runs_ahead: bool = False  # Spares the host some waits, at the price of more code.
    formed: bool = True  # If not, the logits are zeros that stand in for those of a kernel.
    alone: "Tiling | None" = None  # Larger tiles of that kind, for a pass with no derivative.


def choose_tiling(
    shape: tuple[int, int, int], matmuls: tuple[Matmuls, ...], chunk: int | None, whole_rows: bool
) -> Tiling:
    """The tiles for tokens x features x classes, by the rule in the manual."""
    tokens, features, classes = at_most(shape[0]), *shape[1:]
    accelerator = shown_accelerator(jax.sharding.get_abstract_mesh())
    on_cpu = accelerator is None and jax.default_backend() == "cpu"
    usual = (_CPU_TILE_BYTES if on_cpu else _TILE_BYTES) // _ENTRY_BYTES
    if chunk is None:
        # Each chunk reads and writes the weight's gradient, which fewer tokens would not pay for.
        chunk = min(max(power_below(4 * features - 1), power_below(usual // classes), 256), 4096)
        if whole_rows:
            most = power_below(_MOST_LOGITS // len(matmuls) // classes)
            chunk = max(min(chunk, 2048, most), ALIGNMENT)
        chunk = _even_size(tokens, chunk)
    chunk = min(chunk, tokens)
    width = classes if whole_rows else max(usual // (chunk + features), 8 * ALIGNMENT)
    return Tiling(chunk, classes if classes < ALIGNMENT else _even_size(classes, width), matmuls)


def for_kernel(
    usual: Tiling, shape: tuple[int, int, int], chunk: int | None, *, scaled: bool, copied: bool
) -> Tiling:
    """The tiles for a kernel that forms the logits.

    If `scaled`, it stores a third of the bytes of whole rows. It may need the weight `copied`.
    """
    tokens, features, classes = shape
    size = usual.tokens
    small = size * classes <= _FEW_LOGITS and size * features * classes < _LITTLE_WORK
    if chunk is None and scaled and small:
        size = min(_even_size(tokens, 2 * size), tokens)
    alone = None
    if not copied or usual.classes >= classes:
        chunk = chunk or _even_size(tokens, max(_MOST_GATHERED // max(features, 2048), ALIGNMENT))
        alone = Tiling(min(chunk, tokens), classes, usual.matmuls, runs_ahead=True, formed=False)
    return Tiling(size, usual.classes, usual.matmuls, runs_ahead=True, alone=alone)


def _even_size(total: int, most: int) -> int:
    """The least aligned size that covers `total` in as few pieces as `most` does."""
    pieces = -(-total // most)
    return -(-total // (pieces * ALIGNMENT)) * ALIGNMENT
