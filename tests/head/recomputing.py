"""A back end of the head that exists only in the tests, to show what one has to be.

It saves nothing, so its backward pass has only each row's statistics, and forms the logits again.
The tiles' sizes and the methods for whole rows are XLA's.
"""

import contextlib
import dataclasses

import jax
import pytest

from jaxloss._backends import choice
from jaxloss._backends.xla.head import XlaHead
from jaxloss._math import stats


@dataclasses.dataclass(frozen=True)
class Recomputing(XlaHead):
    name = "recomputing"
    empty = ()

    def declines(self, tile):
        return None

    def forward(self, tile, save):
        block = tile.block(tile.head.logits())
        row = stats.definition(block)
        return row._replace(target_logit=stats.pick(block.values, block.label, 1)), self.empty

    def backward(self, tile, row, d_sums, saved, need, into):
        block = tile.block(tile.head.logits())
        d_logits = stats.block_gradient(block, row, d_sums, masked=True).values
        return self.pull_back(tile, d_logits, need, into)


@contextlib.contextmanager
def first_in_the_list():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "HEAD_BACKENDS", [Recomputing, *choice.HEAD_BACKENDS])
        jax.clear_caches()
        yield
    jax.clear_caches()
