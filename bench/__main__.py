"""Times loss and gradient for jaxloss, a copy floor and the installed peers, in one run."""

import argparse
import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

import jax

from bench import ahead
from bench.cases import SIZES, cases
from bench.harness import measure, torch_device, versions
from bench.report import FORMAT_VERSION, judge, markdown
from jaxloss.check.machine import device_name


def _release_memory() -> None:
    gc.collect()
    if torch_device() == "cuda":
        import torch

        torch.cuda.empty_cache()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="the shapes; by default, the back end's")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="cases whose suite or name contains one of these"
    )
    parser.add_argument("--suite", nargs="+", help="only the suites with exactly these names")
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds (default 7)")
    parser.add_argument("--jobs", type=int, default=1, help="threads that compile between timings")
    parser.add_argument("--json", type=Path, default=Path("bench-results.json"), help="output")
    parser.add_argument("--show", type=Path, metavar="JSON", help="print a stored run and stop")
    args = parser.parse_args(argv)
    if args.show:
        print(*markdown(json.loads(args.show.read_text())), sep="\n")
        return 0

    # JAX must leave GPU memory for torch. The back end has not started yet.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    size = args.size or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    chosen = [
        case
        for case in cases(size)
        if any(word in f"{case.suite} {case.name}" for word in args.only)
        and case.suite in (args.suite or [case.suite])
    ]
    if not chosen:
        parser.error(f"no case matches {args.suite or args.only}")
    if min(args.rounds, args.jobs) < 1:
        parser.error("--rounds and --jobs must be positive")

    records: list[dict[str, Any]] = []
    run = {"format_version": FORMAT_VERSION, "device": device_name(), "versions": versions()}
    run |= {"size": size, "rounds": args.rounds, "cases": records}
    contests = ahead.contests(chosen, args.jobs)
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {case.suite}: {case.name}", file=sys.stderr, flush=True)
        contest = next(contests)
        record = {"suite": case.suite, "name": case.name, "input_bytes": contest.input_bytes}
        record["results"] = measure(contest, args.rounds)
        record["targets"] = judge(case, record, records)
        records.append(record)
        args.json.write_text(json.dumps(run, indent=1) + "\n")
        del contest
        _release_memory()

    print(*markdown(run), sep="\n")
    ours = [v for r in records for k, v in r["results"].items() if k.startswith("jaxloss")]
    return 0 if all(result["status"] == "ok" for result in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
