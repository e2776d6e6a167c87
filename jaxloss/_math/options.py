"""A call's arguments once they are checked: its arrays, and its static options."""

import dataclasses
from typing import Any, NamedTuple

from jaxloss._math.stats import Kind
from jaxloss._sharding.axes import Axes
from jaxloss._sharding.layout import Shards


class Scalars(NamedTuple):
    """The options that may be traced; None where they are off."""

    label_smoothing: Any
    temperature: Any
    z_loss: Any
    normalizer: Any


class Inputs(NamedTuple):
    values: Any
    labels: Any
    mask: Any
    weights: Any
    class_weights: Any
    scalars: Scalars

    @property
    def smooths_by_class(self) -> bool:
        return self.class_weights is not None and self.scalars.label_smoothing is not None


@dataclasses.dataclass(frozen=True)
class Plan:
    kind: Kind
    axis: int
    classes: int  # Real classes, over all shards.
    ignore_index: int | None
    softcap: float | None
    steep: bool  # As in `Form`.
    reduction: str
    return_softmax: bool
    return_metrics: bool
    return_entropy: bool
    vocab_axes: Axes
    batch_axes: Axes
    implementation: str | None
    shards: Shards | None = None
