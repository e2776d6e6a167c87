"""The size of a tile in each pass over a head's logits, so that the pass keeps to a budget.

The budget bounds the logits in any form. A back end's `Planner` says how many bytes it holds for
each logit, and overrides the rules that its own way of working changes.
"""

import bisect
import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxloss._checks import at_most
from jaxloss._math.head import Matmuls
from jaxloss._math.numerics import power_below
from jaxloss._math.scaled_exp import BATCHES
from jaxloss._math.stats import Form, Want
from jaxloss.typing import Schedule

ALIGNMENT = 128  # Matrix units run at about half speed on an odd number of classes.
_ENTRY_BYTES = 6  # A logit or a weight, and its gradient: one in float32 and one in a half type.
_MOST_LOGITS = 2**29  # Caps the usual chunk of whole rows, counting a teacher's logits too.

# A schedule's pass, the backward pass over the tokens that "stored" had no room for, the forward
# pass of a frozen weight, or a pass that forms no gradients, in any tiles or in whole rows.
Purpose: TypeAlias = Literal[
    "stored", "fast", "lean", "rest", "projected", "values", "values of rows"
]


class Hardware(NamedTuple):
    budget: int  # The default `memory_budget`.
    tile_bytes: int  # For a tile's logits and its strip of the weight, with their gradients.
    # Each chunk reads and writes the weight's gradient, 8 bytes for an entry, and spends 2 flops
    # for each token on it. So a chunk waits on memory below 4 tokens for each flop that the device
    # does while it moves a byte.
    shortest: int
    usual: int  # The most tokens in a chunk of whole rows, unless memory is to spare.
    longest: int  # A longer chunk is no faster.


# A CPU's tiles fit its caches. The others were measured on an H100, which does 300 flops a byte.
HARDWARE = {
    "cpu": Hardware(128 * 2**20, 12 * 2**20, 32, 2048, 0),
    "accelerator": Hardware(2560 * 2**20, 820 * 2**20, 1024, 2048, 4096),
}


class Footprint(NamedTuple):
    """Arrays of a tile's shape in the compute type, beside the heads' logits and their gradient."""

    written: float = 0  # Those that XLA cannot fuse, such as a matmul's result.
    # The results of elementwise operations. XLA may hold them all on a CPU.
    shared: float = 0

    @property
    def unfused(self) -> float:
        """The most of `shared` that XLA was seen to hold on a GPU. It fuses the first few."""
        return max(self.shared - 12, 0) / 12

    def differentiated(self) -> "Footprint":
        """That of the definition under autodiff, which keeps its intermediate results."""
        return Footprint(self.written + 2, 2 * self.shared + 8)


class Sizes(NamedTuple):
    """One device's part of a call."""

    tokens: int  # Under `jax.export` it may be symbolic.
    features: int
    classes: int
    matmuls: tuple[Matmuls, ...]  # The head's, and any teacher's.
    has_adapter: bool
    weight_dtype: np.dtype  # As the caller holds it.
    is_widened: bool  # It was gathered in the matmuls' type and widened; see `_head/exchange.py`.
    is_cast: bool  # It reaches the loops in another type than the matmuls'.
    is_alone: bool  # The result is a sum, and no other device adds to the weight's gradient.
    is_full: bool  # The call has no labels or mask by which a token could be ignored.
    form: Form
    footprint: Footprint
    chunk: int | None  # The caller's `chunk_size`, `schedule` and `memory_budget`.
    schedule: Schedule | None
    budget: int | None
    trains_weight: bool = True  # Only a derivative rule can tell that it does not.
    has_rounds: bool = False  # "fast" would gather the tokens a few at a time.

    @property
    def whole_rows(self) -> bool:
        return Want.WHOLE_ROWS in self.form.wants


@dataclasses.dataclass(frozen=True)
class Plan:
    """A pass over the tokens that count, in the order in which they are packed."""

    chunk: int  # The most tokens in a tile.
    strip: int  # Its classes. For whole rows, this is at least the number in the weight.
    alignment: int  # The features are padded to a multiple of this.
    # The tokens in each of its parts. What a part saves lies in arrays of its own, so a part that
    # is one chunk saves them without a copy. There may be room for only some tokens, or for none.
    parts: tuple[int, ...]
    first: int = 0  # The number of tokens before the first part, which another pass takes.
    in_one_step: bool = False  # A backward pass takes all that was saved of a part at once.
    zeroes_padding: bool = True  # Of the weight, which only the gradients' matmuls need.
    # Whether the loop visits the chunks with no tokens too. On a GPU, the host waits for a loop's
    # condition at every step unless its length is fixed, and a kernel skips such a chunk anyway.
    visits_all: bool = False
    # For "fast": whether a step should look for rows that are not live. If the back end could skip
    # those only by making the host wait, the tokens with a weight of 0 get a pass of their own.
    skips_in_step: bool = True
    overwrites: bool = False  # The first chunk writes the weight's gradient instead of adding.

    def leaves_out(self, tokens: Any) -> bool:
        """Whether there are tokens after its last part."""
        return isinstance(tokens, int) and self.first + sum(self.parts) < tokens


@dataclasses.dataclass(frozen=True)
class Planner:
    sizes: Sizes
    hardware: Hardware

    def plan(self, purpose: Purpose) -> Plan:
        # A backward pass may skip tokens even if none is ignored.
        has_all = self.sizes.is_full and purpose not in ("stored", "lean", "rest")
        return dataclasses.replace(self._plan(purpose), visits_all=has_all)

    def _plan(self, purpose: Purpose) -> Plan:
        sizes = self.sizes
        if purpose == "stored":
            parts = self._stored_parts() if self.rows_pay else ()
            return dataclasses.replace(self._tiles(self._stored_chunk(parts)), parts=parts)
        if purpose == "rest":
            first = sum(self.plan("stored").parts)
            chunk = sizes.chunk or even_size(sizes.tokens - first, self._rest_chunk())
            return dataclasses.replace(
                self._tiles(chunk), parts=(sizes.tokens - first,), first=first
            )
        if purpose == "fast" or (purpose == "lean" and sizes.whole_rows):
            return self._tiles(self._usual_rows() if sizes.schedule else self._longest())
        if purpose == "values of rows" or sizes.whole_rows:
            return self._tiles(self._usual_rows())
        if purpose == "projected" and self.rows_pay:
            return self._tiles(self._usual_rows())
        return self._strips(purpose)

    def rows_of(self, width: int) -> int:
        """The rows of the largest tile of this width within the budget, which has at least one."""
        rows = max(self._budget // math.ceil(self._working * width), 1)
        return rows - rows % ALIGNMENT if rows > ALIGNMENT else rows

    @property
    def least_budget(self) -> int:
        """The bytes of the smallest tile."""
        classes = self._classes if self.sizes.whole_rows else min(self._classes, ALIGNMENT)
        return self._fewest_rows * math.ceil(self._working * classes)

    @property
    def budget_for_all(self) -> int:
        """The least budget with which "stored" has room for every token."""

        def suffices(budget: int) -> bool:
            other = dataclasses.replace(self, sizes=self.sizes._replace(budget=budget))
            return not other.plan("stored").leaves_out(self.sizes.tokens)

        return bisect.bisect_left(range(2**62), True, lo=1, key=suffices)

    @property
    def rows_pay(self) -> bool:
        """Whether to work in whole rows. In a chunk that is too short, strips are faster."""
        sizes = self.sizes
        if sizes.whole_rows or sizes.chunk or sizes.schedule:
            return True
        return self._fitting >= min(self._most, max(self.hardware.shortest // 2, self._fewest_rows))

    @property
    def _working(self) -> float:
        """The bytes for each logit of the tile in hand, with any that are kept of it."""
        raise NotImplementedError

    def _with_logits(self, arrays: float) -> float:
        """`_working` for a tile of each head's logits, more such `arrays`, and the gradient."""
        matmuls = self.sizes.matmuls
        arrays += len(matmuls) + self.sizes.footprint.written
        entry = arrays * matmuls[0].compute_dtype.itemsize + matmuls[0].dtype.itemsize
        return entry * (1 + 1 / BATCHES)

    @property
    def _kept(self) -> float:
        """The bytes that "stored" keeps for each logit, with the offsets of `half_logits`."""
        return self.sizes.matmuls[0].dtype.itemsize + 4 / ALIGNMENT

    @property
    def _fewest_rows(self) -> int:
        """A tile takes the memory of this many rows, even if it has fewer."""
        return 1

    def _pads(self) -> bool:
        """Whether to pad whole rows to `ALIGNMENT`."""
        raise NotImplementedError

    @functools.cached_property
    def _most(self) -> int:
        return at_most(self.sizes.tokens)

    @functools.cached_property
    def _classes(self) -> int:
        classes = self.sizes.classes
        return classes + -classes % ALIGNMENT if classes >= ALIGNMENT and self._pads() else classes

    @property
    def _budget(self) -> int:
        return self.sizes.budget or self.hardware.budget

    @property
    def _fitting(self) -> int:
        """The whole rows in the largest tile within the budget."""
        return self._budget // math.ceil(self._working * self._classes)

    @property
    def _unrounded(self) -> int:
        """The bytes of the weight's gradient before it is rounded, if it is."""
        sizes, wide = self.sizes, self.sizes.matmuls[0].compute_dtype.itemsize
        rounded = sizes.trains_weight and sizes.weight_dtype.itemsize < wide
        return sizes.features * sizes.classes * wide * rounded

    @property
    def _one_chunk_is_smaller(self) -> bool:
        """Whether all the tokens at once hold no more than the usual chunks do.

        One chunk rounds the weight's gradient at once, where several add it up in a wider type.
        """
        return (self._most - self._usual_rows()) * self._held * self._classes <= self._unrounded

    def _tiles(self, chunk: int, strip: int | None = None) -> Plan:
        strip = min(strip or self._classes, self._classes)
        return Plan(min(chunk, self._most), strip, 8, (self.sizes.tokens,))

    def _strips(self, purpose: Purpose) -> Plan:
        sizes, room = self.sizes, int(self._budget / self._working)
        narrowest = min(8 * ALIGNMENT, self._classes)
        chunk = even_size(self._most, min(self._usual_chunk, max(room // narrowest, 1)))
        chunk = min(sizes.chunk or chunk, self._most)
        entries = self.hardware.tile_bytes // _ENTRY_BYTES
        # A strip of the weight is a copy, which whole rows need only for a cast or a gradient.
        alone = purpose == "values" and not sizes.is_cast and chunk * self._classes <= entries
        width = self._classes if alone else max(entries // (chunk + sizes.features), narrowest)
        width = min(width, max(room // max(chunk, self._fewest_rows), ALIGNMENT))
        return self._tiles(
            chunk, even_size(sizes.classes, width) if width < self._classes else None
        )

    @functools.cached_property
    def _usual_chunk(self) -> int:
        """Twice the features, or as many tokens as fit a tile, as a power of two."""
        fitting = power_below(self.hardware.tile_bytes // _ENTRY_BYTES // self.sizes.classes)
        least = max(self.hardware.shortest, 256)
        return min(max(power_below(4 * self.sizes.features - 1), fitting, least), 4096)

    def _wanted_rows(self) -> int:
        """The tokens in a chunk of whole rows, if the budget allows."""
        most = power_below(_MOST_LOGITS // len(self.sizes.matmuls) // self.sizes.classes)
        return max(min(self._usual_chunk, self.hardware.usual, most), ALIGNMENT)

    def _usual_rows(self) -> int:
        sizes, most = self.sizes, self._wanted_rows()
        if sizes.budget or sizes.schedule not in ("stored", "fast"):
            most = min(most, max(self._fitting, 1))
        return min(sizes.chunk or even_size(self._most, most), self._most)

    def _longest(self) -> int:
        """A chunk is lengthened into memory that is there anyway.

        That is what the gradients leave of the budget, or else the memory of the weight's rounded
        gradient, which XLA uses for a temporary until that result is written.
        """
        sizes, usual = self.sizes, self._usual_rows()
        result = sizes.features * sizes.classes * sizes.weight_dtype.itemsize
        spare = self._budget - self._unrounded - self._most * sizes.features * 4
        room = max(spare, result * bool(self._unrounded)) / (self._held * self._classes)
        most = min(int(room), self._fitting, self.hardware.longest)
        return usual if sizes.chunk or most <= usual else max(even_size(self._most, most), usual)

    @property
    def _held(self) -> int:
        """`_working` without the little that comes on top of the whole matrices."""
        return int(self._working)

    def _rest_chunk(self) -> int:
        return self._longest()

    def _stored_chunk(self, parts: tuple[int, ...]) -> int:
        return self._usual_rows()

    def _stored_parts(self) -> tuple[int, ...]:
        """One part, into whose matrix each chunk is copied."""
        sizes, chunk = self.sizes, self._usual_rows()
        room = self._budget - math.ceil(chunk * (self._working + self._kept) * self._classes)
        rows = int(max(room, 0) / (self._kept * self._classes)) // chunk * chunk
        if sizes.schedule == "stored" or max(rows, chunk) >= self._most:
            return (sizes.tokens,)
        return (max(rows, chunk),)


def even_size(total: int, most: int) -> int:
    """The smallest size that covers `total` in as few pieces as size `most` does.

    It is a multiple of `ALIGNMENT` unless `most` is less than that.
    """
    unit = ALIGNMENT if most >= ALIGNMENT else 1
    pieces = -(-total // (most - most % unit))
    return -(-total // (pieces * unit)) * unit
