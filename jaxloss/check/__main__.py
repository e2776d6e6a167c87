"""Checks jaxloss against float64 on your devices, and times its fused head beside plain JAX.

It prints Markdown that can go into a bug report, and exits with 1 if a call is wrong or raises.
"""

import argparse
import sys

import jax

from jaxloss.check import report
from jaxloss.check.calls import CALLS
from jaxloss.check.machine import is_hopper
from jaxloss.check.places import places
from jaxloss.check.platforms import settings
from jaxloss.check.processes import from_all
from jaxloss.check.run import run

_LEAST = {"tokens": 1, "features": 1, "classes": 2}


def _show(*lines: str) -> None:
    if jax.process_index() == 0:
        print(*lines, sep="\n", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxloss.check", description=__doc__)
    for name in _LEAST:
        meaning = f"the {name} of the timed head (the default suits the device)"
        parser.add_argument(f"--{name}", type=int, metavar="N", help=meaning)
    parser.add_argument(
        "--distributed",
        action="store_true",
        help="join several hosts through jax.distributed.initialize; run the same command on each",
    )
    args = parser.parse_args(argv)
    sizes = {name: size for name in _LEAST if (size := getattr(args, name)) is not None}
    for name, size in sizes.items():
        if size < _LEAST[name]:
            parser.error(f"--{name} must be at least {_LEAST[name]}, got {size}")
    if args.distributed:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            parser.error(
                "--distributed needs a cluster that JAX can detect, such as a TPU pod or a job of "
                f"Slurm or Open MPI: {error}"
            )

    chosen, has_kernels = settings(), from_all(is_hopper()).all()
    chosen = chosen._replace(timed=chosen.timed._replace(**sizes))
    _show(*report.opening(chosen))
    outcomes = []
    for call in CALLS:
        for place in places():
            if (has_kernels or not call.needs_hopper) and (place.is_alone or call.on_mesh):
                outcomes.append(run(call, place, chosen))
                _show(report.row(outcomes[-1]))
    _show(*report.closing(outcomes))
    return int(not all(outcome.passed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
