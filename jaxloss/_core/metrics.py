"""Where the earliest pickles of `Metrics` look for their class."""

from jaxloss._math.metrics import Metrics

__all__ = ["Metrics"]
