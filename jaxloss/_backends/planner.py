"""The size of a tile in each pass over a head's logits, and the memory that the pass then holds.

A back end gives its `Planner` a budget and a size of tile, and overrides the rules that its own way
of working changes.
"""

import dataclasses
import functools
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxloss._checks import at_most
from jaxloss._math.head import Matmuls
from jaxloss._math.numerics import power_below
from jaxloss._math.stats import Form, Want
from jaxloss.typing import Schedule

ALIGNMENT = 128  # Matrix units run at about half speed on an odd number of classes.
_ENTRY_BYTES = 6  # A logit or a weight, and its gradient: one in float32 and one in a half type.
_MOST_LOGITS = 2**29  # Caps a default chunk of whole rows, counting a teacher's logits too.
# The range of tokens in a chunk of whole rows that the budget may choose from. In a shorter chunk,
# adding to the weight's gradient waits on memory. A longer one is no faster.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 1024, 4096

# A schedule's pass, the forward pass of a frozen weight, or a pass that forms no gradients, in any
# tiles or in whole rows.
Purpose: TypeAlias = Literal["stored", "fast", "lean", "projected", "values", "values of rows"]


class Sizes(NamedTuple):
    """One device's part of a call."""

    tokens: int  # Under `jax.export` it may be symbolic.
    features: int
    classes: int
    matmuls: tuple[Matmuls, ...]  # The head's, and any teacher's.
    weight_dtype: np.dtype  # As the caller holds it.
    is_widened: bool  # It was gathered in the matmuls' type and widened; see `_head/shards.py`.
    is_cast: bool  # It reaches the loops in another type than the matmuls'.
    is_summed: bool  # Other devices add to the weight's gradient.
    form: Form
    chunk: int | None  # The caller's `chunk_size`.
    schedule: Schedule | None  # Likewise. None leaves the memory to us.

    @property
    def whole_rows(self) -> bool:
        return Want.WHOLE_ROWS in self.form.wants


@dataclasses.dataclass(frozen=True)
class Plan:
    chunk: int | None  # The tokens in a tile. None is all the rows that a forward pass saved.
    strip: int  # Its classes. For whole rows, this is at least the number in the weight.
    alignment: int  # The features are padded to a multiple of this.
    bytes_held: int = 0  # An estimate of the schedule's temporaries that grow with the classes.
    budget: int = (
        0  # For "stored": what it may hold by default, even if that is more than the rest.
    )
    copies: bool = True  # For "stored": it copies each chunk, which makes it slower than "fast".
    in_one_step: bool = False  # For "stored": its backward pass takes all tokens at once.
    zeroes_padding: bool = True  # Of the weight, which only the gradients' matmuls need.
    # Whether the loop visits the chunks with no tokens too. On a GPU, the host waits for a loop's
    # condition at every step unless its length is fixed, and a kernel skips such a chunk anyway.
    visits_all: bool = False
    overwrites: bool = False  # The first chunk writes the weight's gradient instead of adding.


@dataclasses.dataclass(frozen=True)
class Planner:
    """The rules for a back end that holds a tile's logits in the compute type, as XLA does."""

    sizes: Sizes
    budget: int  # What the default schedule may hold, if that is more than the others would.
    tile_bytes: int  # For a tile's logits and its strip of the weight, with their gradients.
    lengthens: bool = True  # Whether a longer chunk, within the budget, is faster.
    pads_odd: bool = False  # Whether the compiler copies a weight that is no multiple of 8 wide.

    def plan(self, purpose: Purpose) -> Plan:
        sizes, usual = self.sizes, self._usual_rows()
        if purpose == "stored":
            held = self._bytes_stored() + self._by_token
            limit = 0 if sizes.chunk else self.budget
            return self._tiles(self._storing(), bytes_held=held, budget=limit)
        if purpose == "projected":
            fitting = max(self.budget // sum(self._buffers(1)), ALIGNMENT)
            return self._tiles(sizes.chunk or min(usual, even_size(self._most, fitting)))
        if purpose == "values of rows" or (purpose == "values" and sizes.whole_rows):
            return self._tiles(usual)
        held = self._in_chunks(self._compared_chunk()) + self._by_token
        if purpose == "fast" or sizes.whole_rows:
            return self._tiles(usual if sizes.schedule else self._longest(), bytes_held=held)
        chunk = min(sizes.chunk or even_size(self._most, self._usual_chunk), self._most)
        width = max(self.tile_bytes // _ENTRY_BYTES // (chunk + sizes.features), 8 * ALIGNMENT)
        return self._tiles(chunk, width, bytes_held=min(self.tile_bytes, held))

    def _tiles(
        self, chunk: int, width: int | None = None, bytes_held: int = 0, budget: int = 0
    ) -> Plan:
        classes = self.sizes.classes
        width = even_size(classes, width or classes)
        width = width if classes >= ALIGNMENT and self._pads() else min(width, classes)
        return Plan(min(chunk, self._most), width, 8, bytes_held, budget)

    def _pads(self) -> bool:
        """Whether to pad whole rows to `ALIGNMENT`. With few tokens the copies would not pay."""
        sizes = self.sizes
        return self._most > 2 * sizes.features or (self.pads_odd and sizes.classes % 8 != 0)

    @functools.cached_property
    def _most(self) -> int:
        return at_most(self.sizes.tokens)

    @functools.cached_property
    def _usual_chunk(self) -> int:
        """Each chunk reads and writes the weight's gradient, and needs enough tokens to repay that.

        So it has at least twice the features, or as many tokens as fit a tile, as a power of two.
        """
        fitting = power_below(self.tile_bytes // _ENTRY_BYTES // self.sizes.classes)
        return min(max(power_below(4 * self.sizes.features - 1), fitting, 256), _LONGEST_CHUNK)

    def _usual_rows(self) -> int:
        """The tokens in a chunk of whole rows."""
        most = power_below(_MOST_LOGITS // len(self.sizes.matmuls) // self.sizes.classes)
        size = even_size(self._most, max(min(self._usual_chunk, 2048, most), ALIGNMENT))
        return min(self.sizes.chunk or size, self._most)

    def _longest(self) -> int:
        """The longest chunk of whole rows that keeps "fast" within the budget, or the usual one."""
        usual = self._usual_rows()
        if self.sizes.chunk or not self.lengthens:
            return usual
        limit = max(self.budget - self._by_token, self._in_chunks(usual))
        sizes = (even_size(self._most, x) for x in range(usual, _LONGEST_CHUNK + 1, ALIGNMENT))
        return max((x for x in sizes if self._in_chunks(x) <= limit), default=usual)

    def _storing(self) -> int:
        """The tokens in a chunk of the forward pass of "stored"."""
        sizes = self.sizes
        at_once = sizes.chunk is None and isinstance(sizes.tokens, int) and not sizes.whole_rows
        smaller = at_once and self._stored_at_once() <= self._stored_in_chunks()
        return self._most if smaller else self._beside_matrix()

    @property
    def _stores_at_once(self) -> bool:
        return self._storing() >= self._most and not self.sizes.whole_rows

    def _bytes_stored(self) -> int:
        return self._stored_at_once() if self._stores_at_once else self._stored_in_chunks()

    def _compared_chunk(self) -> int:
        """The chunk at which to judge "fast", so that "stored" cannot win by a shorter one."""
        return self._usual_rows() if self._stores_at_once else self._beside_matrix()

    def _buffers(self, chunk: int) -> tuple[int, ...]:
        """The bytes of a tile of whole rows: its gradient, and each set of logits."""
        types = self.sizes.matmuls[0].dtype, *(x.compute_dtype for x in self.sizes.matmuls)
        return tuple(chunk * self.sizes.classes * x.itemsize for x in types)

    @property
    def _by_token(self) -> int:
        """The bytes of the hidden states' gradient in float32, or of two packed copies of them."""
        return self._most * self.sizes.features * 4

    @property
    def _unrounded(self) -> int:
        """The bytes of the weight's gradient before it is rounded, if it is."""
        sizes, wide = self.sizes, self.sizes.matmuls[0].compute_dtype.itemsize
        return sizes.features * sizes.classes * wide if sizes.weight_dtype.itemsize < wide else 0

    def _beside_result(self, buffers: tuple[int, ...]) -> int:
        """The bytes of these buffers, minus the one that XLA aliases with `d_weight`."""
        result = self.sizes.features * self.sizes.classes * self.sizes.weight_dtype.itemsize
        return sum(buffers) - max((x for x in buffers if x <= result), default=0)

    def _in_chunks(self, chunk: int) -> int:
        buffers = self._buffers(chunk)
        return self._unrounded + self._beside_result(buffers) if self._unrounded else sum(buffers)

    def _stored_at_once(self) -> int:
        matrix, *logits = self._buffers(self._most)
        unrounded = self._unrounded if self.sizes.is_summed else 0
        return matrix + max(self._beside_result(tuple(logits)), unrounded)

    def _beside_matrix(self) -> int:
        """The usual chunk, or a shorter one if that lets "stored" keep to the budget."""
        usual, room = (
            self._usual_rows(),
            self.budget - self._buffers(self._most)[0] - self._by_token,
        )
        if self.sizes.chunk or usual <= _SHORTEST_CHUNK or self._in_chunks(usual) <= room:
            return usual
        short = even_size(self._most, _SHORTEST_CHUNK)
        return short if self._in_chunks(short) <= room else usual

    def _stored_in_chunks(self) -> int:
        chunk = self._beside_matrix()
        return self._buffers(self._most)[0] * (chunk < self._most) + self._in_chunks(chunk)


def even_size(total: int, most: int) -> int:
    """The smallest aligned size that covers `total` in as few pieces as size `most` does."""
    pieces = -(-total // most)
    return -(-total // (pieces * ALIGNMENT)) * ALIGNMENT
