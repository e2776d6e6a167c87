"""`jaxloss.Metrics` as a running metric of NNX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxloss import Metrics

_FIELDS = tuple(field.name for field in dataclasses.fields(Metrics))
_QUANTITIES = ("loss", "accuracy", "perplexity", *_FIELDS)


class CrossEntropyMetric(nnx.Metric):
    """One quantity of `jaxloss.Metrics` over many steps, for use in `nnx.MultiMetric`.

    Every token weighs alike, whereas `nnx.metrics.Average` of the loss weighs every step alike.
    The totals are float32 unless x64 is on, so `reset` it well before a million steps.

    Args:
        quantity: `"loss"`, `"accuracy"`, `"perplexity"`, or a field of `Metrics`.
        argname: The keyword under which `update` gets a step's `Metrics`.

    Examples:
        >>> import jaxloss
        >>> from flax import nnx
        >>> from jaxloss.flax import CrossEntropyMetric
        >>> epoch = nnx.MultiMetric(accuracy=CrossEntropyMetric("accuracy"))
        >>> for labels in ([1, -100, -100], [0, 0, 0]):
        ...     _, metrics = jaxloss.cross_entropy([[0.0, 1.0]] * 3, labels, return_metrics=True)
        ...     epoch.update(metrics=metrics)
        >>> float(epoch.compute()["accuracy"])
        0.25
    """

    def __init__(self, quantity: str = "loss", argname: str = "metrics") -> None:
        if quantity not in _QUANTITIES:
            raise ValueError(f"quantity must be one of {_QUANTITIES}; got {quantity!r}")
        self.quantity, self.argname = quantity, argname
        self.totals = nnx.Dict(
            {
                name: nnx.metrics.MetricState(jnp.zeros((), int if name == "invalid" else float))
                for name in _FIELDS
            }
        )

    def reset(self) -> None:
        """Forgets all steps."""
        for total in self.totals.values():
            total[...] = jnp.zeros_like(total[...])

    def update(self, **updates: Any) -> None:
        """Adds one step's `Metrics`, or a stack of them from `scan` or `vmap`.

        Other keywords are for the other members of a `MultiMetric`. That includes `mask`: give it
        to the loss.
        """
        metrics = updates.get(self.argname)
        if not isinstance(metrics, Metrics):
            raise TypeError(
                f"update needs {self.argname}=, the jaxloss.Metrics that return_metrics=True "
                f"gives; got {type(metrics).__name__}"
            )
        metrics = jax.tree.map(jnp.sum, metrics)
        for name, total in self.totals.items():
            total[...] += getattr(metrics, name).astype(total[...].dtype)

    def compute(self) -> Array:
        """The quantity over all steps since the last `reset`."""
        totals = Metrics(**{name: total[...] for name, total in self.totals.items()})
        return getattr(totals, self.quantity)
