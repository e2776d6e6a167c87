"""The worst errors of jaxloss and its peers against float64, as a Markdown table."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import jaxloss
from bench.harness import installed, torch_device
from jaxloss.check import float64
from jaxloss.check.machine import is_hopper
from jaxloss.demo.text import default_text

Problem: TypeAlias = tuple[np.ndarray, np.ndarray]
Contestant: TypeAlias = Callable[[np.ndarray, np.ndarray], Problem]
"""From logits and labels to each row's loss, and the gradient of their sum."""

LOSS_GOAL, UNITS_GOAL = 1e-5, 1.0
UNDERFLOW = "underflowing"
_SMALLEST = float(np.finfo(np.float32).tiny)
_TOKENS = 128


class Errors(NamedTuple):
    loss: float  # Relative, in float32.
    gradient: float  # Likewise.
    units: float  # In the last place of a bfloat16 gradient.


def drawn_rows(rows: int, widest: int) -> Iterator[tuple[str, Problem]]:
    rng = np.random.default_rng(0)

    def draw(rows: int, classes: int, margins: tuple[float, float] | None = None) -> Problem:
        """With `margins`, the label's logit lies that far above the mean of the others."""
        x, labels = rng.normal(size=(rows, classes)) * 2, rng.integers(classes, size=rows)
        if margins is not None:
            x[np.arange(rows), labels] = np.linspace(*margins, rows)
        return x, labels

    yield "ordinary", draw(rows, 1000)
    yield "confident", draw(rows, 1000, (10, 80))
    x, labels = draw(rows, 1000, (0, 8))
    yield (
        "offset",
        (x + np.geomspace(10, 1e6, rows)[:, None] * rng.choice([-1, 1], (rows, 1)), labels),
    )
    x, labels = draw(rows, 1000, (0, 8))
    masked = (rng.random(x.shape) < 0.9) & (np.arange(1000) != labels[:, None])
    yield "masked", (np.where(masked, rng.choice([-np.inf, -1e9], (rows, 1)), x), labels)
    yield "wide", draw(16, widest)
    yield "wide and confident", draw(16, widest, (20, 78))
    yield UNDERFLOW, draw(rows, 1000, (80, 96))


def real_rows() -> Problem:
    """distilgpt2's logits and the next tokens, on the demo's text."""
    import torch
    import transformers

    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(default_text()[:2000]).input_ids
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        logits = model(torch.tensor([tokens[:_TOKENS]])).logits[0].numpy()
    return logits, np.array(tokens[1 : _TOKENS + 1])


def in_jax(function: Callable[..., jax.Array]) -> Contestant:
    def both(x: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        return function(x, labels, reduction="none"), jax.grad(function)(x, labels, reduction="sum")

    return jax.jit(both)


def in_optax(x: jax.Array, labels: jax.Array, reduction: str) -> jax.Array:
    import optax

    loss = optax.softmax_cross_entropy_with_integer_labels(x.astype(jnp.float32), labels)
    return loss.sum() if reduction == "sum" else loss


def in_torch(logits: np.ndarray, labels: np.ndarray) -> Problem:
    import torch

    x = torch.tensor(logits.astype(np.float32), device=torch_device(), requires_grad=True)
    y = torch.tensor(labels, device=x.device)
    loss = torch.nn.functional.cross_entropy(x, y, reduction="none")
    loss.sum().backward()
    return loss.detach().cpu().numpy(), x.grad.cpu().numpy().astype(logits.dtype)


def contestants() -> dict[str, Contestant]:
    routes = {"jaxloss": "xla"}
    if is_hopper():
        routes = {"jaxloss": "mosaic_gpu", "jaxloss, xla": "xla"}
    found = {
        name: in_jax(functools.partial(jaxloss.cross_entropy, implementation=route))
        for name, route in routes.items()
    }
    found |= {"optax": in_jax(in_optax)} if installed("optax") else {}
    return found | ({"torch": in_torch} if torch_device() else {})


def _worst(got: Any, want: np.ndarray, unit: np.ndarray) -> float:
    """Below float32's normal range, where hardware flushes to 0, only larger errors count."""
    error = abs(np.asarray(got).astype(np.float64) - want)
    excused = (abs(want) < 2 * _SMALLEST) & (error < 2 * _SMALLEST)
    return float(np.where(excused, 0, error / np.maximum(unit, 1e-300)).max())


def measure(contestant: Contestant, logits: np.ndarray, labels: np.ndarray) -> Errors:
    """The reference sees the logits as they are after rounding."""
    single, half = logits.astype(np.float32), logits.astype(jnp.bfloat16)
    pairs = zip(contestant(single, labels), float64.cross_entropy(single, labels), strict=True)
    loss, gradient = (_worst(got, want, abs(want)) for got, want in pairs)
    want = float64.cross_entropy(half, labels)[1]
    unit = np.ldexp(float(jnp.finfo(jnp.bfloat16).eps), np.frexp(want)[1] - 1)
    return Errors(loss, gradient, _worst(contestant(half, labels)[1], want, unit))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("--size", choices=("full", "tiny"), default="full")
    parser.add_argument(
        "--logits",
        type=Path,
        metavar="FILE",
        help="an .npz file of distilgpt2's logits, which is written if it is missing; "
        "for a machine without transformers or the Hugging Face hub",
    )
    args = parser.parse_args(arguments)
    problems = dict(drawn_rows(*((512, 2**20) if args.size == "full" else (64, 2**15))))
    if args.logits and args.logits.exists():
        with np.load(args.logits) as stored:
            problems["distilgpt2"] = stored["logits"], stored["labels"]
    elif args.logits or (args.size == "full" and installed("transformers")):
        problems["distilgpt2"] = logits, labels = real_rows()
        if args.logits:
            with args.logits.open("wb") as file:
                np.savez(file, logits=logits, labels=labels)

    entrants, met = contestants(), True
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print("Relative error of the loss / of the gradient / bfloat16 units in the last place\n")
    print(f"| Rows | {' | '.join(entrants)} |\n{'|---' * (len(entrants) + 1)}|")
    for kind, problem in problems.items():
        found = {name: measure(entrant, *problem) for name, entrant in entrants.items()}
        cells = (f"{e.loss:.0e} / {e.gradient:.0e} / {e.units:.2f}" for e in found.values())
        print(f"| {kind} | {' | '.join(cells)} |")
        ours = (e for name, e in found.items() if name.startswith("jaxloss") and kind != UNDERFLOW)
        met &= all(e.loss <= LOSS_GOAL and e.units <= UNITS_GOAL for e in ours)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
