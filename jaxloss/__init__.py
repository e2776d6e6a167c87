"""Cross-entropy losses for JAX: fast, lean in memory and never silently wrong."""

import importlib
from types import ModuleType

from jaxloss._api.dense import cross_entropy, softmax_with_cross_entropy
from jaxloss._api.distillation import linear_distillation_loss, linear_top_k_distillation_loss
from jaxloss._api.focal import focal_loss
from jaxloss._api.likelihood import cross_entropy_from_probs, nll_loss
from jaxloss._api.linear import linear_cross_entropy, linear_log_probs
from jaxloss._api.log_probs import log_probs
from jaxloss._api.ragged import (
    segment_cross_entropy,
    segment_log_softmax,
    segment_softmax,
    sequence_softmax,
)
from jaxloss._api.row_loss import linear_row_loss
from jaxloss._api.sharded import sharded_cross_entropy
from jaxloss._api.token_loss import linear_token_loss
from jaxloss._api.token_stats import linear_token_stats
from jaxloss._api.top_k import linear_log_probs_at, linear_top_k
from jaxloss._math.metrics import Metrics
from jaxloss._math.token_stats import TokenStats

__version__ = "0.2.0"

Metrics.__module__ = TokenStats.__module__ = __name__  # Pickles then store their public names.

__all__ = [
    "Metrics",
    "TokenStats",
    "cross_entropy",
    "cross_entropy_from_probs",
    "focal_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_log_probs_at",
    "linear_row_loss",
    "linear_token_loss",
    "linear_token_stats",
    "linear_top_k",
    "linear_top_k_distillation_loss",
    "log_probs",
    "nll_loss",
    "segment_cross_entropy",
    "segment_log_softmax",
    "segment_softmax",
    "sequence_softmax",
    "sharded_cross_entropy",
    "softmax_with_cross_entropy",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `jaxloss.flax` and `jaxloss.compat` on first use."""
    if name in ("compat", "flax"):
        return importlib.import_module(f"jaxloss.{name}")
    raise AttributeError(f"module 'jaxloss' has no attribute {name!r}")
