"""The checked arguments of a call."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxloss._checks import SCALAR_RANGES
from jaxloss._jax.faults import reported
from jaxloss._math.formula import Formula
from jaxloss._math.numerics import poison
from jaxloss._math.stats import Form, Want
from jaxloss._sharding.axes import Arrays, Axes
from jaxloss._sharding.layout import Shards, mesh_of, place
from jaxloss.typing import Implementation, Reduction

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a call. The first six may be traced, and are None where they are off."""

    label_smoothing: Array | None
    temperature: Array | None
    z_loss: Array | None
    normalizer: Array | None
    # `beta` and `1 - beta` of the Jensen-Shannon divergence. A Python number is subtracted before
    # it is rounded, since either share may be tiny.
    shares: tuple[Array, Array] | None
    constants: Arrays  # The arrays that `formula` or a row loss closes over.

    form: Form = dataclasses.field(metadata=_STATIC)
    classes: int = dataclasses.field(metadata=_STATIC)  # Over all shards, without padding.
    ignore_index: int | None = dataclasses.field(metadata=_STATIC)
    # Whether soft labels that are all 0 make a row ignored.
    skips_empty: bool = dataclasses.field(metadata=_STATIC)
    formula: Formula | None = dataclasses.field(metadata=_STATIC)  # None for cross entropy.
    reduction: Reduction = dataclasses.field(metadata=_STATIC)
    vocab_axes: Axes = dataclasses.field(metadata=_STATIC)
    batch_axes: Axes = dataclasses.field(metadata=_STATIC)
    implementation: Implementation | None = dataclasses.field(metadata=_STATIC)
    # The layout that `sharded_cross_entropy` was asked for.
    shards: Shards | None = dataclasses.field(metadata=_STATIC)

    @property
    def wants(self) -> Want:
        return self.form.wants

    def wanting(self, more: Want) -> "Options":
        return self.replace(form=dataclasses.replace(self.form, wants=self.wants | more))

    def replace(self, **changes: Any) -> "Options":
        return dataclasses.replace(self, **changes)


class Inputs(NamedTuple):
    """The checked arguments, as the caller gave them. Host data is still NumPy."""

    values: Array  # Logits or (log-)probabilities. Of a head, only the batch shape and its layout.
    labels: Array | None
    mask: Array | None
    weights: Array | None
    class_weights: Array | None
    options: Options
    arguments: tuple[Array, ...] = ()  # Those of a `Formula`, for each row.
    class_mask: Array | None = None  # It has the rank of `values`, and broadcasts to them.
    temperature: Array | None = None  # This and the next two are as in `Rows`.
    slots: tuple[Array, ...] = ()
    extras: tuple[Array, ...] = ()


def scalar(value: Array) -> Array:
    """A scalar option, without any `reduced` Explicit axes in its type."""
    return place(value, (), mesh_of(value))


def within_range(name: str, value: Array) -> Array:
    """An option's value, which becomes NaN where it is out of range."""
    wanted, allowed = SCALAR_RANGES[name]
    value = value if value.ndim else scalar(value)
    return poison(value, reported(~allowed(value), f"{name} must be {wanted}"))
