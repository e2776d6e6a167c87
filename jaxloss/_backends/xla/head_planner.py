"""The head's tiles in XLA, for the device that a program is for."""

import dataclasses
import re

import jax
import jax.numpy as jnp

from jaxloss._backends.base import Device
from jaxloss._backends.planner import (
    ALIGNMENT,
    HARDWARE,
    Hardware,
    Plan,
    Planner,
    Purpose,
    Sizes,
    even_size,
)
from jaxloss._checks import at_most
from jaxloss._math import scaled_exp

_MOST_PARTS = 6  # Each part of "stored" is a copy of the step in the program.
_NO_BFLOAT16 = re.compile(r"\b(T4|V100S?|P100|RTX 20\d\d|Quadro RTX|TITAN)\b")
_FEW_BYTES = re.compile(r"TPU v6")  # It does 560 flops a byte, on paper. Other TPUs do 320 or less.


def planner_for(device: Device, sizes: Sizes) -> "XlaPlanner":
    is_local = device.platform == jax.default_backend()
    kind = device.kind or (jax.local_devices()[0].device_kind if is_local else "")
    hardware: Hardware = HARDWARE["cpu" if device.platform == "cpu" else "accelerator"]
    if _FEW_BYTES.match(kind):
        hardware = hardware._replace(shortest=2048, usual=4096)
    dtype, on_cpu = sizes.matmuls[0].dtype, device.platform == "cpu"
    widens = dtype.itemsize == 2 and (
        on_cpu or (dtype == jnp.bfloat16 and _NO_BFLOAT16.search(kind))
    )
    return XlaPlanner(sizes, hardware, device.platform, bool(widens))


@dataclasses.dataclass(frozen=True)
class XlaPlanner(Planner):
    platform: str
    widens: bool  # The device has no matmul in the operands' type, so XLA casts them to float32.

    def plan(self, purpose: Purpose) -> Plan:
        return dataclasses.replace(super().plan(purpose), skips_in_step=self.platform != "gpu")

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def _keeps_exponentials(self) -> bool:
        return scaled_exp.applies(self.sizes.matmuls[0], self.sizes.form.wants)

    @property
    def _kept(self) -> float:
        dtype = self.sizes.matmuls[0].dtype
        has_offsets = dtype.itemsize == 2 and not self._keeps_exponentials
        return super()._kept if has_offsets else dtype.itemsize

    @property
    def _working(self) -> float:
        form, shared = self.sizes.form, self.sizes.footprint.shared
        if self.on_cpu:  # It also holds the exponentials, and what each option derives from them.
            shared += 1 + bool(form.softcap) + form.smooths + form.wants_entropy + form.wants_argmax
        else:
            shared = self.sizes.footprint.unfused
        return self._with_logits(shared + self.widens + self.sizes.has_adapter)

    def _pads(self) -> bool:
        """With few tokens the copies would not pay, unless the compiler makes them anyway."""
        sizes = self.sizes
        return self._most > 2 * sizes.features or (not self.on_cpu and sizes.classes % 8 != 0)

    def _stored_chunk(self, parts: tuple[int, ...]) -> int:
        in_a_loop = self._copies and not self._at_once
        return super()._stored_chunk(parts) if in_a_loop else max(parts, default=1)

    @property
    def _copies(self) -> bool:
        """Whether to copy chunks into one matrix. A CPU does that in less time than it compiles."""
        sizes = self.sizes
        return self.on_cpu or sizes.chunk is not None or not isinstance(sizes.tokens, int)

    @property
    def _at_once(self) -> bool:
        if self.sizes.chunk is not None or not isinstance(tokens := self.sizes.tokens, int):
            return False
        return self._one_chunk_is_smaller and self._has_room(0, tokens)

    def _stored_parts(self) -> tuple[int, ...]:
        """Each part is one chunk. As the room runs out, they are halved to hold fewer logits."""
        tokens, usual = self._most, self._usual_rows()
        if self._at_once:
            return (tokens,)
        if self._copies:
            sizes, (rows,) = self.sizes, super()._stored_parts()
            # The strips of "lean" fit a CPU's caches, which outweighs a small stored share.
            is_free = not (sizes.budget or sizes.schedule or sizes.whole_rows)
            return () if is_free and 3 * at_most(rows) < tokens else (rows,)
        fitting = tokens if self._stores_all else int(self._budget / (self._kept * self._classes))
        size = max(usual, _share(min(fitting, tokens), _MOST_PARTS - 2))
        least, parts = min(self.hardware.shortest, usual), list[int]()
        while (left := tokens - sum(parts)) > 0 and len(parts) < _MOST_PARTS:
            if self._has_room(sum(parts), rows := even_size(min(left, size), size)):
                parts.append(rows)
            elif size > least:
                size = max(_share(size, 2), least)
            else:
                break
        return tuple(parts) or (usual,)

    @property
    def _stores_all(self) -> bool:
        return self.sizes.schedule == "stored"

    def _has_room(self, stored: int, rows: int) -> bool:
        """Whether a chunk of `rows` can be stored after `stored` others.

        Exponentials are multiplied as they lie, so only the forward pass holds a chunk in float32.
        It may use the memory that the weight's gradient takes later, and the peak is the same.
        """
        if self._stores_all:
            return True
        kept = (stored + rows) * self._kept * self._classes
        in_hand = rows * (self._working - self._kept) * self._classes
        if not self._keeps_exponentials or self.widens:
            return kept + in_hand <= self._budget
        moving = self._usual_rows() // 4 * self._kept * self._classes  # See `Packing.live_first`.
        return kept + max(in_hand - self._unrounded, moving * (stored > 0)) <= self._budget


def _share(total: int, count: int) -> int:
    """The size of `count` pieces that cover `total`, aligned unless they are small."""
    size = -(-total // count)
    return size + -size % ALIGNMENT if size > ALIGNMENT else size
