"""How the head's kernels change the size of a tile. The numbers were measured on an H100."""

import dataclasses

from jaxloss._backends.hopper.head_types import ALIGNMENTS, LINE
from jaxloss._backends.planner import ALIGNMENT, Plan, Planner, Purpose, even_size

BUDGET, TILE_BYTES = 2560 * 2**20, 820 * 2**20
_MOST_GATHERED = 2**26  # Caps the entries of the hidden states in a chunk that stores no logits.
# A small chunk has at most this many logits, and a matmul of fewer multiply-adds than the second.
# Three such take 2.5 ms.
_FEW_LOGITS, _LITTLE_WORK = 2**27, 2**38


class HopperPlanner(Planner):
    """Unless a loss reads whole rows, the kernel holds no logits, but only their gradient."""

    def plan(self, purpose: Purpose) -> Plan:
        sizes, plan = self.sizes, super().plan(purpose)
        assert plan.chunk is not None
        alone = purpose in ("values", "values of rows") and not sizes.whole_rows
        if alone and (plan.strip >= sizes.classes or not self._copies_weight):
            most = max(_MOST_GATHERED // max(sizes.features, 2048), ALIGNMENT)
            chunk = min(sizes.chunk or even_size(self._most, most), self._most)
            return Plan(chunk, sizes.classes, 1, zeroes_padding=False, overwrites=True)
        # The matrix of a chunk that is not aligned would be copied to pad it.
        chunk = plan.chunk + -plan.chunk % ALIGNMENT if plan.chunk > ALIGNMENT else plan.chunk
        return dataclasses.replace(
            plan, chunk=chunk, alignment=LINE, copies=False, in_one_step=True, overwrites=True
        )

    @property
    def _copies_weight(self) -> bool:
        """Whether the kernel needs a cast or padded copy of the weight."""
        sizes, axis = self.sizes, self.sizes.matmuls[0].class_axis
        shape = (sizes.features, sizes.classes) if axis else (sizes.classes, sizes.features)
        return sizes.is_cast or any(n % m for n, m in zip(shape, ALIGNMENTS[axis], strict=True))

    def _pads(self) -> bool:
        return self.sizes.classes % LINE != 0

    def _usual_rows(self) -> int:
        sizes, chunk = self.sizes, super()._usual_rows()
        entries = (chunk + -chunk % ALIGNMENT) * sizes.classes
        small = entries <= _FEW_LOGITS and entries * sizes.features < _LITTLE_WORK
        if sizes.chunk or sizes.whole_rows or not small:
            return chunk
        return min(even_size(self._most, 2 * chunk), self._most)  # A third of the bytes of XLA's.

    def _storing(self) -> int:
        return super()._storing() if self.sizes.whole_rows else self._most

    def _compared_chunk(self) -> int:
        return self._usual_rows()

    def _buffers(self, chunk: int) -> tuple[int, ...]:
        return super()._buffers(chunk)[: None if self.sizes.whole_rows else 1]
