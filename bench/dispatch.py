"""Times what the host does for a small loss: launching a training step, and the first call."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxloss
from bench.harness import Contest, Runner, measure

TARGET = 1.15  # jaxloss's time over optax's.
FIRST_CALL_TARGET = 2
_ROWS, _WIDTH, _CLASSES = 128, 32, 10


def _optax(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _training(loss: Callable[[Array, Array], Array], layers: int) -> Runner:
    """Adam on a stack of linear layers. Each call continues from the state that the last left."""
    x, labels = jax.random.normal(jax.random.key(0), (_ROWS, _WIDTH)), jnp.arange(_ROWS) % _CLASSES
    params, adam = [jnp.eye(_WIDTH)] * layers + [jnp.eye(_WIDTH, _CLASSES)], optax.adam(1e-5)

    @jax.jit
    def step(params: Any, moments: Any, x: Array, labels: Array) -> Any:
        def of_params(params: Any) -> Array:
            return loss(functools.reduce(jnp.matmul, params, x), labels)

        value, gradients = jax.value_and_grad(of_params)(params)
        updates, moments = adam.update(gradients, moments)
        return value, optax.apply_updates(params, updates), moments

    state: list[Any] = [params, adam.init(params)]

    def call() -> Any:
        value, *state[:] = step(*state, x, labels)
        return value, state[1][0].mu  # After one step, a tenth of the gradients.

    return Runner(call, jax.block_until_ready, jax.tree.leaves, lambda: None)


def _first_call(loss: Callable[[Array, Array], Array]) -> float:
    """The ms that the loss and its gradient take to trace, compile and run, with empty caches."""
    logits, labels = jnp.zeros((_ROWS, _CLASSES)), jnp.arange(_ROWS) % _CLASSES
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(logits, labels))
    return (time.perf_counter() - start) * 1e3


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.dispatch", description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 60], help="default: 2 60")
    parser.add_argument("--rounds", type=int, default=201, help="timed rounds (default 201)")
    args = parser.parse_args(arguments)

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print(f"| Arrays of state | optax, ms | jaxloss, ms | Ratio | At most {TARGET} |")
    print("|---|---|---|---|---|")
    for layers in args.layers:
        expected = _training(_optax, layers).call()
        entrants: Any = {
            name: (functools.partial(_training, loss, layers), expected)
            for name, loss in (("optax", _optax), ("jaxloss", jaxloss.cross_entropy))
        }
        records = measure(Contest(0, 1e-3, entrants), args.rounds)
        if any(record["status"] != "ok" for record in records.values()):
            raise SystemExit(f"a step failed or gave a wrong result: {records}")
        theirs, ours = (record["median_ms"] for record in records.values())
        verdict = "met" if ours <= TARGET * theirs else "MISSED"
        print(f"| {3 * layers + 4} | {theirs:.3f} | {ours:.3f} | {ours / theirs:.2f} | {verdict} |")

    losses: Any = _optax, jaxloss.cross_entropy
    turns = [list(map(_first_call, losses)) for _ in range(min(args.rounds, 9))]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    verdict = "met" if ours <= FIRST_CALL_TARGET * theirs else "MISSED"
    print(
        f"\nFirst call: optax {theirs:.0f} ms, jaxloss {ours:.0f} ms, {ours / theirs:.2f}x; ",
        end="",
    )
    print(f"at most {FIRST_CALL_TARGET}x: {verdict}")


if __name__ == "__main__":
    main()
