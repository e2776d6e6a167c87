"""Trains the model with its vocabulary and its batch split over a mesh."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from rich.progress import Progress, TextColumn

import jaxloss
from jaxloss.demo.model import CONTEXT, LanguageModel
from jaxloss.demo.text import Corpus

_ROWS = 32
_IGNORE = -100
_MOST_HELD_OUT = 65536
_VOCABULARY_SPECS = {
    ("embed", "embedding"): P("model"),
    ("head", "kernel"): P(None, "model"),
    ("head", "bias"): P("model"),
}

Batch = tuple[Any, Any]  # Tokens and labels, on the host or traced.


def _make_mesh() -> Mesh:
    count = jax.device_count()
    model = math.gcd(count, 4)
    return jax.make_mesh((count // model, model), ("data", "model"), (AxisType.Auto,) * 2)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _windows(ids: np.ndarray, starts: np.ndarray) -> Batch:
    """Inputs and next-token labels. Positions past the end of the text are ignored."""
    at = starts[:, None] + np.arange(CONTEXT)
    labels = np.where(at + 1 < len(ids), ids.take(at + 1, mode="clip"), _IGNORE)
    return ids.take(at, mode="clip"), labels.astype(np.int32)


def _in_order(ids: np.ndarray, rows: int) -> Iterator[Batch]:
    for first in range(0, len(ids) - 1, rows * CONTEXT):
        yield _windows(ids, first + np.arange(rows) * CONTEXT)


class Trainer:
    def __init__(self, corpus: Corpus, steps: int) -> None:
        self.corpus, self.steps, self.mesh = corpus, steps, _make_mesh()
        self.rows = _round_up(_ROWS, self.mesh.shape["data"])
        # The parameters must split evenly. `num_classes` keeps the padding out of the loss.
        padded = _round_up(corpus.vocabulary_size, self.mesh.shape["model"])
        self.graph, params = nnx.split(LanguageModel(padded, nnx.Rngs(0)))
        self.params = nnx.map_state(self._place, params)

    def _place(self, path: Any, variable: Any) -> Any:
        return jax.device_put(variable, NamedSharding(self.mesh, _VOCABULARY_SPECS.get(path, P())))

    def _batches(self) -> Iterator[Batch]:
        rng, ids = np.random.default_rng(0), self.corpus.train
        while True:
            yield _windows(ids, rng.integers(len(ids) - 1, size=self.rows))

    def _loss(self, params: Any, batch: Batch) -> tuple[Array, jaxloss.Metrics]:
        tokens, labels = jax.lax.with_sharding_constraint(
            batch, NamedSharding(self.mesh, P("data"))
        )
        model = nnx.merge(self.graph, params)
        return jaxloss.linear_cross_entropy(
            model(tokens),
            model.head.kernel,
            labels,
            bias=model.head.bias,
            layout="hv",
            mesh=self.mesh,
            vocab_axis_name="model",
            batch_axis_name="data",
            num_classes=self.corpus.vocabulary_size,
            return_metrics=True,
        )

    def _optax_loss(self, params: Any, batch: Batch) -> Array:
        tokens, labels = batch
        model = nnx.merge(self.graph, params)
        logits = model.head(model(tokens))[..., : self.corpus.vocabulary_size]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
        return losses.mean(where=labels != _IGNORE)

    def distance_from_optax(self) -> tuple[float, float]:
        """Relative differences in the first step's loss and gradients from optax on one device."""
        batch = next(self._batches())
        alone = jax.device_put(self.params, jax.devices()[0])
        # An accelerator's default matmul precision would hide the loss behind its rounding.
        with jax.default_matmul_precision("highest"):
            both = jax.jit(jax.value_and_grad(self._loss, has_aux=True))
            (loss, _), gradients = jax.device_get(both(self.params, batch))
            want, wanted = jax.device_get(
                jax.jit(jax.value_and_grad(self._optax_loss))(alone, batch)
            )
        difference = optax.tree.norm(optax.tree.sub(gradients, wanted)) / optax.tree.norm(wanted)
        return float(abs(loss - want) / want), float(difference)

    def held_out(self) -> jaxloss.Metrics:
        evaluate = jax.jit(self._loss)
        batches = _in_order(self.corpus.held_out[:_MOST_HELD_OUT], self.rows)
        first, *others = (jax.device_get(evaluate(self.params, batch)[1]) for batch in batches)
        return sum(others, first)

    def train(self) -> None:
        optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, self.steps), weight_decay=0.1)

        @jax.jit
        def step(params: Any, state: Any, batch: Batch) -> tuple[Any, Any, Array]:
            (loss, _), gradients = jax.value_and_grad(self._loss, has_aux=True)(params, batch)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        with jax.set_mesh(self.mesh):
            state = optimizer.init(self.params)
        status = TextColumn("{task.fields[status]}")
        with Progress(*Progress.get_default_columns(), status) as progress:
            task = progress.add_task("training", total=self.steps, status="compiling")
            for _, batch in zip(range(self.steps), self._batches(), strict=False):
                self.params, state, loss = step(self.params, state, batch)
                progress.update(task, advance=1, status=f"loss {float(loss):.3f}")
