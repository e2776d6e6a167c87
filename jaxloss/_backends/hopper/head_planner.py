"""How the head's kernels change the size of a tile. The numbers were measured on an H100."""

import dataclasses

from jaxloss._backends.hopper.head_types import ALIGNMENTS, LINE
from jaxloss._backends.planner import ALIGNMENT, Plan, Planner, Purpose, even_size
from jaxloss._math import scaled_exp

_MOST_GATHERED = 2**26  # Caps the entries of the hidden states in a chunk that stores no logits.
# A small chunk has at most this many logits, and a matmul of fewer multiply-adds than the second.
# Three such take 2.5 ms.
_FEW_LOGITS, _LITTLE_WORK = 2**27, 2**38


@dataclasses.dataclass(frozen=True)
class HopperPlanner(Planner):
    """Unless a loss reads whole rows, the kernel holds no logits, but only their gradient."""

    skips_chunks: bool  # Only kernels touch the matrix, so an empty chunk costs next to nothing.

    def plan(self, purpose: Purpose) -> Plan:
        sizes, plan = self.sizes, super().plan(purpose)
        plan = dataclasses.replace(
            plan, visits_all=plan.visits_all or self.skips_chunks, overwrites=True
        )
        alone = purpose in ("values", "values of rows") and not sizes.whole_rows
        if alone and (plan.strip >= sizes.classes or not self._copies_weight):
            most = max(_MOST_GATHERED // max(sizes.features, 2048), ALIGNMENT)
            chunk = min(sizes.chunk or even_size(self._most, most), self._most)
            return dataclasses.replace(
                plan, chunk=chunk, strip=sizes.classes, alignment=1, zeroes_padding=False
            )
        # The matrix of a chunk that is not aligned would be copied to pad it.
        chunk = plan.chunk + -plan.chunk % ALIGNMENT if plan.chunk > ALIGNMENT else plan.chunk
        return dataclasses.replace(plan, chunk=chunk, alignment=LINE, in_one_step=True)

    @property
    def _working(self) -> float:
        if self.sizes.whole_rows:
            return self._with_logits(self.sizes.footprint.unfused)
        return self._kept * (1 + 1 / scaled_exp.BATCHES)

    @property
    def _fewest_rows(self) -> int:
        return 2 * ALIGNMENT

    @property
    def _fitting(self) -> int:
        """A second attempt takes at least `ALIGNMENT` rows."""
        return min(super()._fitting, int(self._budget / (self._held * self._classes)) - ALIGNMENT)

    @property
    def _copies_weight(self) -> bool:
        """Whether the kernel needs a cast or padded copy of the weight."""
        sizes, axis = self.sizes, self.sizes.matmuls[0].class_axis
        shape = (sizes.features, sizes.classes) if axis else (sizes.classes, sizes.features)
        return sizes.is_cast or any(n % m for n, m in zip(shape, ALIGNMENTS[axis], strict=True))

    def _pads(self) -> bool:
        return self.sizes.classes % LINE != 0

    def _wanted_rows(self) -> int:
        sizes, chunk = self.sizes, super()._wanted_rows()
        entries = chunk * sizes.classes
        small = entries <= _FEW_LOGITS and entries * sizes.features < _LITTLE_WORK
        return 2 * chunk if small and not sizes.whole_rows else chunk  # A third of XLA's bytes.

    def _rest_chunk(self) -> int:
        """The kernels skip rows within a chunk, so it may take the stored matrix's memory."""
        return super()._rest_chunk() if self.sizes.whole_rows else max(self._fitting, ALIGNMENT)

    def _stored_chunk(self, parts: tuple[int, ...]) -> int:
        return super()._stored_chunk(parts) if self.sizes.whole_rows else max(parts, default=1)

    def _stored_parts(self) -> tuple[int, ...]:
        if self.sizes.whole_rows:
            return super()._stored_parts()
        rows = max(self._fitting - self._fitting % self._fewest_rows, ALIGNMENT)
        sizes = self.sizes
        smaller = sizes.is_alone and not sizes.budget and self._one_chunk_is_smaller
        return (self._most if sizes.schedule or smaller or self._most <= self._fitting else rows,)
