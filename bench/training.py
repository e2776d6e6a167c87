"""Times a training step of a small Flax transformer, and finds the largest batch that fits."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jaxloss
from bench.programs import bytes_held
from jaxloss.demo.model import LanguageModel

_SIZES = {
    "gpu": {"classes": 128256, "width": 768, "depth": 4, "context": 512, "batch": 32},
    "tiny": {"classes": 200, "width": 16, "depth": 1, "context": 8, "batch": 2},
}
Loss = Callable[[LanguageModel, Array, Array], Array]


def _optax(model: LanguageModel, hidden: Array, labels: Array) -> Array:
    logits = model.head(hidden).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _jaxloss(model: LanguageModel, hidden: Array, labels: Array) -> Array:
    return jaxloss.linear_cross_entropy(hidden, model.head.kernel, labels, bias=model.head.bias)


class Training:
    """AdamW on float32 parameters, with bfloat16 arithmetic, on random tokens."""

    def __init__(self, loss: Loss, classes: int, **shape: Any) -> None:
        optimizer, self.classes, self.context = optax.adamw(1e-3), classes, shape["context"]

        def build() -> LanguageModel:
            return LanguageModel(classes, nnx.Rngs(0), dtype=jnp.bfloat16, **shape)

        graph = nnx.graphdef(nnx.eval_shape(build))

        def start() -> Any:
            params = nnx.state(build())
            return params, optimizer.init(params)

        def step(state: Any, tokens: Array) -> tuple[Any, Array]:
            def of_params(params: Any) -> Array:
                model = nnx.merge(graph, params)
                return loss(model, model(tokens[:, :-1]), tokens[:, 1:])

            value, gradients = jax.value_and_grad(of_params)(state[0])
            updates, moments = optimizer.update(gradients, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), value

        self.start, self.step = jax.jit(start), jax.jit(step, donate_argnums=0)
        self.compiled = functools.cache(self._compile)

    def _tokens(self, batch: int) -> Array:
        return jax.random.randint(jax.random.key(1), (batch, self.context + 1), 0, self.classes)

    def _compile(self, batch: int) -> Any:
        return self.step.lower(jax.eval_shape(self.start), self._tokens(batch)).compile()

    def run(self, batch: int, steps: int) -> tuple[float, float]:
        """The last loss, and tokens per second by the median step after the first."""
        step, state, tokens, seconds = self.compiled(batch), self.start(), self._tokens(batch), []
        for _ in range(1 + steps):
            began = time.perf_counter()
            state, loss = jax.block_until_ready(step(state, tokens))
            seconds.append(time.perf_counter() - began)
        return float(loss), batch * self.context / statistics.median(seconds[1:])

    def largest_batch(self, known: int, limit: int) -> tuple[int, float]:
        """The largest of 8, 12, 16, 24, 32, ... that runs, and its tokens per second."""

        def rate(batch: int) -> float | None:
            try:
                return self.run(batch, 2)[1] if bytes_held(self.compiled(batch)) <= limit else None
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                return None

        # Too low, since some temporaries do not grow with the batch either.
        state = self.compiled(known).memory_analysis().argument_size_in_bytes
        guess = known * (limit - state) / (bytes_held(self.compiled(known)) - state)
        ladder = [base << power for power in range(20) for base in (8, 12)]
        at = max(sum(batch <= guess for batch in ladder) - 1, 0)
        while (speed := rate(ladder[at])) is None:
            at -= 1
        while (faster := rate(ladder[at + 1])) is not None:
            at, speed = at + 1, faster
        return ladder[at], speed


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    parser.add_argument("--size", choices=_SIZES, default="gpu")
    size = parser.parse_args(argv).size
    shape = dict(_SIZES[size])
    memory = jax.devices()[0].memory_stats() if size == "gpu" else None
    batch, limit = shape.pop("batch"), (memory or {}).get("bytes_limit")
    trainings = {"optax": Training(_optax, **shape), "jaxloss": Training(_jaxloss, **shape)}
    rounds = [{name: t.run(batch, 10) for name, t in trainings.items()} for _ in range(3)]
    theirs, ours = (loss for loss, _ in rounds[0].values())
    if not abs(ours - theirs) < 0.01 * theirs:
        raise SystemExit(f"after 11 steps the losses differ: optax {theirs}, jaxloss {ours}")

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {(limit or 0) / 2**30:.1f} GiB")
    print(f"| Loss | Tokens/s at batch {batch} | GiB held | Largest batch | Tokens/s there |")
    print("|---|---|---|---|---|")
    for name, training in trainings.items():
        speed = statistics.median(found[name][1] for found in rounds)
        held = bytes_held(training.compiled(batch)) / 2**30
        largest = "{} | {:.0f}".format(*training.largest_batch(batch, limit)) if limit else " | "
        print(f"| {name} | {speed:.0f} | {held:.1f} | {largest} |", flush=True)


if __name__ == "__main__":
    main()
