"""Stores each public class as the jaxloss on the path pickles it. It takes the file to write."""

import pickle
import sys
from pathlib import Path

import jax.numpy as jnp
from flax import nnx

import jaxloss


def examples():
    _, metrics = jaxloss.cross_entropy([[0.0, 1.0]] * 4, [1, 0, 0, 0], return_metrics=True)
    metric = jaxloss.flax.CrossEntropyMetric("accuracy")
    metric.update(metrics=metrics)
    head = jaxloss.flax.CrossEntropyHead(2, 3, softcap=5.0, rngs=nnx.Rngs(0))
    head.kernel[...] = jnp.arange(6.0).reshape(2, 3)
    # Flax's default initialiser is a local function, which pickle refuses.
    linen = jaxloss.flax.LinenCrossEntropyHead(3, softcap=5.0, kernel_init=nnx.initializers.ones)
    return metrics, metric, head, linen


if __name__ == "__main__":
    stored = {type(each).__name__: pickle.dumps(each) for each in examples()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
