"""What a back end is: the two protocols, and the device that they are asked about.

A back end computes row statistics, and their first derivative, faster than the definition in
`_math.stats`. It works on one device, knows no loss, and is never differentiated. It lists the
`Want` flags that it can serve exactly and declines all others, so a new flag is safe by default.
"""

import enum
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
from jax import Array
from jax.sharding import AxisType

from jaxloss._backends.planner import Planner, Sizes
from jaxloss._math.head import Gradient, Head, WeightSum
from jaxloss._math.stats import Block, Form, RowStats, Sums, Want
from jaxloss._math.tile import Tile
from jaxloss._sharding.layout import AnyMesh, Parts, axes_of, count_shards, explicit_spec, mesh_of
from jaxloss.typing import Implementation

Result = TypeVar("Result")

_REFUSALS = {
    Want.SOFT_LABELS: "takes class indices, not soft labels",
    Want.CLASS_MASK: "takes no class_mask",
    Want.WEIGHTED_SOFT_LABELS: "takes class_weights or soft labels, but not both",
    Want.WEIGHTED_SMOOTHING: "takes class_weights or label_smoothing, but not both",
}


def lacks(abilities: Want, wants: Want) -> str | None:
    """The first of `wants` that a back end does not list, as the reason why it declines."""
    for want in wants & ~abilities:
        return _REFUSALS.get(want, f"does not support {str(want.name).lower().replace('_', ' ')}")
    return None


class Device(NamedTuple):
    """What a program is for, as far as that is known while it is traced."""

    platform: Literal["cpu", "gpu", "tpu"]
    kind: str | None = None  # The accelerator's name, if a mesh shows it.


def device_of(x: Any) -> Device:
    """The accelerator that the mesh of `x` shows, or else this process's platform."""
    shown = mesh_of(x).abstract_mesh.abstract_device
    if shown is None or shown.platform == "cpu":
        platform, kind = jax.default_backend(), None
    else:
        platform, kind = shown.platform, shown.device_kind
    return Device("cpu" if platform == "cpu" else "tpu" if platform == "tpu" else "gpu", kind)


def max_auto_shards(mesh: AnyMesh) -> int:
    """The most shards into which the compiler can split an array without its type showing it.

    The `in_shardings` of a `jit` can split an array whose type has no mesh at all, so any device
    may hold a shard. CPUs are exempt: several CPU devices are a test setup, and should not slow
    down unsharded calls.
    """
    if mesh.empty:
        return 1 if jax.default_backend() == "cpu" else jax.device_count()
    return count_shards(mesh, axes_of(mesh, AxisType.Auto))


def may_be_split(x: Array, axis: int) -> bool:
    """Whether the compiler may hold `axis` of `x` on several devices."""
    return max_auto_shards(mesh_of(x)) > 1 or bool(explicit_spec(x)[axis])


class Save(enum.Enum):
    """For how long a forward pass keeps what its backward pass can use."""

    NOTHING = enum.auto()
    FOR_THIS_CHUNK = enum.auto()  # The backward pass follows at once.
    FOR_ALL_CHUNKS = enum.auto()  # It is held for the whole batch, so it should be small.


class HeadBackend(Protocol):
    """Works on one tile of the fused head, on one device.

    `saved` is the back end's own: a pytree of arrays with a row for each token, or `empty` if the
    forward pass kept nothing. A subclass of `XlaHead` gets defaults for all that it leaves out.
    """

    @property
    def name(self) -> str: ...

    @property
    def empty(self) -> Any:
        """Its `saved` with None in place of each array."""

    def declines(self, tile: Tile) -> str | None:
        """Why it cannot take a device's whole `tile`, or would be slower than a later back end."""

    def planner(self, sizes: Sizes) -> Planner: ...

    def forward(self, tile: Tile, save: Save) -> tuple[RowStats, Any]:
        """The statistics, with the target's logit if anything is kept, and `saved`."""

    def backward(
        self, tile: Tile, row: RowStats, d_sums: Sums, saved: Any, need: Head, into: WeightSum
    ) -> Head:
        """The head's gradient, from the cotangent of the sums at the shift of `row`.

        A sum whose cotangent is None counts as 0. Like `pull_back`, it may skip the rows that are
        not `Rows.live`. If no row counts, `saved` may hold anything, and must not reach `into`.
        """

    def logits(self, tile: Tile, *, measured: bool) -> tuple[Array, RowStats | None]:
        """For a loss on whole rows: the logits in the compute type, and any statistics."""

    def row_sums(self, x: Array, *, strided: bool = False) -> Array:
        """The sum of each row of such an array. See `xla.slabs.row_sums`."""

    def pull_back(
        self, tile: Tile, d_logits: Gradient | Array, need: Head, into: WeightSum
    ) -> Head:
        """The head's gradient, from that of its logits. `backward` usually ends with this too."""

    def where_it_runs(
        self, tile: Tile, own: Callable[[], Result], portable: Callable[[], Result]
    ) -> Result:
        """`own()`, or `portable()` if the program turns out to be for another platform."""


LossVjp: TypeAlias = Callable[[Array, Sums, Array, Any], Sums]
"""The cotangent of a row's sums, from its shift, those sums, its mask and any `others`."""


class DenseBackend(Protocol):
    """Works on a block of logits, probabilities or log-probabilities that exist as an array."""

    @property
    def name(self) -> str: ...

    @property
    def one_pass(self) -> Want | None:
        """The flags with which `measure` takes a `loss_vjp`, or None if it never does."""

    def declines(
        self, values: Any, form: Form, implementation: Implementation | None
    ) -> str | None: ...

    def measure(
        self,
        block: Block,
        parts: Parts,
        implementation: Implementation | None,
        loss_vjp: LossVjp | None = None,
        others: Any = None,
    ) -> tuple[RowStats, Array | None]:
        """The statistics and, given `loss_vjp`, the gradient in the values from the same read."""
