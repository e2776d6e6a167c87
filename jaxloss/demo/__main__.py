"""Trains a small Flax language model on real text, with its vocabulary split over a mesh."""

import argparse
import sys
from pathlib import Path

import jax

import jaxloss
from jaxloss._extras import require
from jaxloss.demo.text import TextError, default_text, read_text, tokenise


def _show(when: str, metrics: jaxloss.Metrics) -> None:
    print(f"held-out perplexity {when}: {metrics.perplexity:.1f} (accuracy {metrics.accuracy:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxloss.demo", description=__doc__)
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="a UTF-8 or UTF-16 file to train on (default: the Python language reference)",
    )
    parser.add_argument("--steps", type=int, default=300, help="training steps (default: 300)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, got {args.steps}")
    try:
        corpus = tokenise(default_text() if args.text is None else read_text(args.text))
        require("the demo", "flax", "flax", "optax", "rich")
    except (TextError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")

    # Accelerators, where there are any, stay the default devices.
    if jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        jax.config.update("jax_num_cpu_devices", 8)
    from jaxloss.demo.train import Trainer

    print(
        f"text: {len(corpus.train)} tokens for training, {len(corpus.held_out)} held out, "
        f"vocabulary {corpus.vocabulary_size}"
    )
    trainer = Trainer(corpus, args.steps)
    data, model = trainer.mesh.axis_sizes
    print(f"mesh: data {data} x model {model} ({jax.devices()[0].device_kind})")
    loss, gradients = trainer.distance_from_optax()
    print(
        "first step against optax on one device, relative difference: "
        f"loss {loss:.1e}, gradients {gradients:.1e}"
    )
    _show("before", trainer.held_out())
    trainer.train()
    _show("after", trainer.held_out())


if __name__ == "__main__":
    main()
