"""A call's arguments once they are checked: its arrays, and its static options."""

import dataclasses
from typing import Any, NamedTuple

from jaxloss._math.objectives import Formula
from jaxloss._math.stats import Kind, Want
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


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static options of a call."""

    kind: Kind
    axis: int
    classes: int  # The number of classes over all shards, without padding.
    ignore_index: int | None
    softcap: float | None
    steep: bool  # As in `Form`.
    wants: Want
    formula: Formula | None  # None for cross entropy.
    reduction: str
    vocab_axes: Axes
    batch_axes: Axes
    implementation: str | None
    shards: Shards | None = None
