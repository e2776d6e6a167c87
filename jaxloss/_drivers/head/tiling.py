"""The size of a tile of logits."""

import dataclasses

import jax

from jaxloss._checks import at_most
from jaxloss._math.numerics import power_below
from jaxloss._math.product import Matmuls
from jaxloss._sharding.layout import shown_accelerator

ALIGNMENT = 128  # Tensor cores run at about half speed on an odd number of classes.
# The memory budget for a tile's logits and its strip of the weight, with their gradients.
_TILE_BYTES, _CPU_TILE_BYTES = 820 * 2**20, 12 * 2**20
_ENTRY_BYTES = 6  # A logit or a weight, and its gradient: one in float32 and one in a half type.
# A chunk with at most `_FEW_LOGITS` is small (see `for_kernel`). `_MOST_LOGITS` caps a default
# chunk of whole rows, counting a teacher's logits too.
_FEW_LOGITS, _MOST_LOGITS = 2**27, 2**29
# Caps the entries of the hidden states in a default chunk, where the kernel stores no logits.
_MOST_GATHERED = 2**26
# A small chunk's matmul has fewer multiply-adds than this. Three such take 2.5 ms on an H100.
_LITTLE_WORK = 2**38


@dataclasses.dataclass(frozen=True)
class Tiling:
    tokens: int
    classes: int  # For whole rows, this is at least the number of classes in the weight.
    matmuls: tuple[Matmuls, ...]
    runs_ahead: bool = False  # Use `loops._run_ahead`: fewer waits on the host, but more code.
    scrubs: bool = True  # Zero the weight's padding, which only the gradients' matmuls need.
    alone: "Tiling | None" = None  # Larger tiles, for a pass with no gradients.


def choose_tiling(
    shape: tuple[int, int, int], matmuls: tuple[Matmuls, ...], chunk: int | None, whole_rows: bool
) -> Tiling:
    """The tile size for a `shape` of (tokens, features, classes), and `chunk` tokens if given."""
    tokens, features, classes = at_most(shape[0]), *shape[1:]
    accelerator = shown_accelerator(jax.sharding.get_abstract_mesh())
    on_cpu = accelerator is None and jax.default_backend() == "cpu"
    usual = (_CPU_TILE_BYTES if on_cpu else _TILE_BYTES) // _ENTRY_BYTES
    if chunk is None:
        # Each chunk reads and writes the weight's gradient, and needs enough tokens to repay that.
        # So take at least twice the features, or as many tokens as fit the budget, as a power of
        # two from 256 to 4096.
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
    """Adapts the `usual` tiles to a kernel that computes the logits itself.

    With the scaled-exponential method (`scaled`), whole rows take a third of the bytes, so a small
    default chunk is doubled. A pass with no gradients stores no logits, so it takes large chunks of
    whole rows, unless the weight must be `copied` for the kernel and is otherwise cut into strips.
    """
    tokens, features, classes = shape
    size = usual.tokens
    small = size * classes <= _FEW_LOGITS and size * features * classes < _LITTLE_WORK
    if chunk is None and scaled and small:
        size = min(_even_size(tokens, 2 * size), tokens)
    alone = None
    if not copied or usual.classes >= classes:
        chunk = chunk or _even_size(tokens, max(_MOST_GATHERED // max(features, 2048), ALIGNMENT))
        alone = Tiling(min(chunk, tokens), classes, usual.matmuls, runs_ahead=True, scrubs=False)
    return Tiling(size, usual.classes, usual.matmuls, runs_ahead=True, alone=alone)


def _even_size(total: int, most: int) -> int:
    """The smallest aligned size that covers `total` in as few pieces as size `most` does."""
    pieces = -(-total // most)
    return -(-total // (pieces * ALIGNMENT)) * ALIGNMENT
