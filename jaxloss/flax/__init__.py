"""The fused head as a module for Flax NNX and Linen, and its metrics for `nnx.MultiMetric`."""

from jaxloss._extras import require

require("jaxloss.flax", "flax", "flax")

from jaxloss.flax._linen import LinenCrossEntropyHead  # noqa: E402
from jaxloss.flax._metric import CrossEntropyMetric  # noqa: E402
from jaxloss.flax._nnx import CrossEntropyHead  # noqa: E402

__all__ = ["CrossEntropyHead", "CrossEntropyMetric", "LinenCrossEntropyHead"]

# Pickles then store the public names. Older ones name the three modules above, which must stay.
for _name in __all__:
    globals()[_name].__module__ = __name__
