"""One of two processes that run `python -m jaxloss.check --distributed`. The second has faults.

Arguments: its rank, a port, a folder.
"""

import contextlib
import sys
from pathlib import Path

import jax

import jaxloss
from jaxloss.check import __main__ as cli
from jaxloss.check import problems, timing
from tests.meshes.distributed_worker import on_loopback


def disputed(*args):
    """The fault is in the reference, since processes must run the same program on a mesh."""
    problem = problems.log_probs(*args)
    return problem._replace(expected=[problem.expected[0], problem.expected[1] * 1.03])


def main(rank, port, folder):
    jax.distributed.initialize = on_loopback(rank, port, devices=1)
    names = ("cross_entropy_from_probs", "nll_loss", "sequence_softmax")
    cli.CALLS = [c for c in cli.CALLS if c.function in names or (c.plain and not c.is_mean)]
    if rank == 1:
        cli.CALLS = [c._replace(draw=disputed) if c.function == names[1] else c for c in cli.CALLS]
        jaxloss.cross_entropy_from_probs = lambda *args, **options: 1 / 0
        timing._ROUND_SECONDS = 0  # Left to itself, it would time fewer calls than the first.
    with (folder / f"printed{rank}.md").open("w") as file, contextlib.redirect_stdout(file):
        status = cli.main(["--distributed", "--tokens=8", "--features=8", "--classes=64"])
    (folder / f"status{rank}").write_text(str(status))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
