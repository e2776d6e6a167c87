"""How time, memory and compiling grow with ten times the input, as Markdown tables."""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

import jaxloss
from bench.harness import Contest, Runner, jax_runner, measure, untuned

Call: TypeAlias = tuple[Callable[..., Array], tuple[Any, ...], tuple[Any, ...]]
"""A loss, the arguments in which it is differentiated, and the others."""

_FEATURES = 768


def _normal(*shape: int, dtype: str = "bfloat16", scale: float = 1, seed: int = 0) -> Array:
    return untuned(lambda key: scale * jax.random.normal(key, shape, dtype))(jax.random.key(seed))


def _integers(count: int, high: int) -> Array:
    return jax.random.randint(jax.random.key(1), (count,), 0, high)


def _dense(rows: int, classes: int, **options: Any) -> Call:
    loss = functools.partial(jaxloss.cross_entropy, **options)
    return loss, (_normal(rows, classes),), (_integers(rows, classes),)


def _head(tokens: int, classes: int, **options: Any) -> Call:
    loss = functools.partial(jaxloss.linear_cross_entropy, **options)
    arrays = _normal(tokens, _FEATURES), _normal(classes, _FEATURES, scale=0.05, seed=2)
    return loss, arrays, (_integers(tokens, classes),)


def _mapped_head(tokens: int) -> Call:
    """The matmuls are small, so that any work for each chunk that grows with the tokens shows."""

    def loss(hidden: Array, weight: Array, labels: Array) -> Array:
        return jax.vmap(jaxloss.linear_cross_entropy, (0, None, 0))(hidden, weight, labels).sum()

    arrays = _normal(2, tokens, 128), _normal(256, 128, scale=0.05, seed=2)
    return loss, arrays, (_integers(2 * tokens, 256).reshape(2, tokens),)


def _one_sequence(size: int) -> Call:
    def loss(x: Array, lengths: Array) -> Array:
        return jnp.square(jaxloss.sequence_softmax(x, lengths=lengths)).sum()

    return loss, (_normal(size, dtype="float32"),), (jnp.array([size]),)


def _segments(size: int, count: int) -> Call:
    def loss(x: Array, ids: Array) -> Array:
        return jnp.square(jaxloss.segment_softmax(x, ids, count)).sum()

    return loss, (_normal(size, dtype="float32"),), (_integers(size, count),)


def _cases(rows: int, classes: int, entries: int) -> Iterator[tuple[str, Callable[[int], Call]]]:
    """Each takes the factor on the size that its name marks with †."""
    yield f"{rows}† x {classes} logits", lambda n: _dense(rows * n, classes)
    yield "the same, xla", lambda n: _dense(rows * n, classes, implementation="xla")
    yield f"{rows} x {classes}† logits", lambda n: _dense(rows, classes * n)
    yield f"head, {rows}† x {_FEATURES} x {classes}", lambda n: _head(rows * n, classes)
    yield "the same, lean", lambda n: _head(rows * n, classes, schedule="lean")
    yield f"head, {rows} x {_FEATURES} x {classes}†", lambda n: _head(rows, classes * n)
    yield f"head, vmap over 2 x {rows}† x 128 x 256", lambda n: _mapped_head(rows * n)
    yield f"one sequence of {entries}†", lambda n: _one_sequence(entries * n)
    yield f"one segment of {entries}†", lambda n: _segments(entries * n, 1)


def _runner(call: Call) -> Runner:
    loss, moving, others = call
    return jax_runner(jax.value_and_grad(loss, range(len(moving))), *moving, *others)


def _seconds_to_compile(call: Call) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    _runner(call)
    return time.perf_counter() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--size", choices=("full", "tiny"), default="full")
    full = parser.parse_args(arguments).size == "full"
    rows, classes, entries = (8192, 50304, 2**25) if full else (8, 12, 3)

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Loss and gradients | ms | Ten times the † | MiB of temporaries | Ten times the † |")
    print("|---|---|---|---|---|")
    for name, case in _cases(rows, classes, entries):
        entrants: Any = {str(n): (functools.partial(_runner, case(n)), None) for n in (1, 10)}
        usual, tenfold = records = measure(Contest(0, 0, entrants), rounds=5).values()
        del entrants
        ms, longer = usual["median_ms"], tenfold["median_ms"]
        mib = " | ".join(f"{record['temporary_bytes'] / 2**20:.0f}" for record in records)
        print(f"| {name} | {ms:.2f} | {longer / ms:.1f}x | {mib} |")

    # One chunk size, so that all three find their matmuls already tuned.
    chunk = rows // 8
    _, few, many = (
        _seconds_to_compile(_head(chunk * count, classes, chunk_size=chunk))
        for count in (4, 8, 800)
    )
    print("\n| Compiling | s for 8 chunks | For 800 |\n|---|---|---|")
    print(f"| head, chunks of {chunk} | {few:.1f} | {many / few:.1f}x |")


if __name__ == "__main__":
    main()
