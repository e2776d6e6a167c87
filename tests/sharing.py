"""Shares the suite between CI's two versions of JAX, and records that no test falls between them.

`--share oldest` and `--share newest` each take half of a test's cases, unless a marker says
otherwise. Of a slow test with several parameters they take enough cases to try each value of each.
Of a `sampled` test they take half as many, and the kernels' interpreter runs fewer still.
With `--ledger DIR`, a run lists the tests that some share should run in `DIR/wanted.*`, and those
that it ran in `DIR/ran.*`.
"""

import collections
import hashlib
import os
from pathlib import Path

import pytest

from tests.helpers import REFUSED

SHARES = ("oldest", "newest")
# Only the newest JAX has the kernels' interpreter.
TAKEN_BY = {"kernel": {"newest"}, "oldest_jax": {"oldest"}, "every_jax": set(SHARES)}
SAMPLED = 6  # One in this many of a test's cases runs in the interpreter.


def pytest_addoption(parser):
    parser.addoption("--share", choices=SHARES, help="run only this JAX version's share of tests")
    parser.addoption("--ledger", type=Path, help="a folder for the tests wanted and run")


def values_in(item):
    """Its value of each `parametrize` mark and of each parametrised fixture."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    marks = (mark.args[0] for mark in item.iter_markers("parametrize"))
    groups = [(names,) if isinstance(names, str) else tuple(names) for names in marks]
    groups += [(name,) for name in params if not any(name in group for group in groups)]
    return {(group, *(id(params[name]) for name in group)) for group in groups}


def covering(items):
    """The quick ones among a test's cases, and enough others to have every value."""
    taken = [item for item in items if not item.get_closest_marker("slow")] or items[:1]
    missing = set().union(*map(values_in, items)).difference(*map(values_in, taken))
    while missing:
        taken.append(max(items, key=lambda item: len(values_in(item) & missing)))
        missing -= values_in(taken[-1])
    return taken


def takers(items):
    """The shares that take each item."""
    found, tests = dict.fromkeys(items, frozenset()), collections.defaultdict(list)
    # In the order of a hash, since that of a grid would tie one parameter to the share.
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        marker = next((name for name in TAKEN_BY if item.get_closest_marker(name)), None)
        tests[item.nodeid.partition("[")[0], marker].append(item)
    for (name, marker), cases in tests.items():
        if marker == "kernel":
            cases = [item for item in cases if not item.get_closest_marker("gpu")]
            cases = [item for item in cases if not repeats_an_option(item)]
            whole = [item for item in cases if item.get_closest_marker("every_jax")]
            cases = whole or cases[: -(-len(cases) // SAMPLED)]
            found |= dict.fromkeys(cases, TAKEN_BY[marker])
        elif marker:
            found |= dict.fromkeys(cases, TAKEN_BY[marker])
        else:
            step = 2 if cases[0].get_closest_marker("sampled") else 1
            turns = enumerate(covering(cases)[::step], hashlib.sha256(name.encode()).digest()[0])
            found |= {item: {SHARES[i % 2]} for i, item in turns}
    return found


def repeats_an_option(item):
    """A test of the head's options on the kernel. `test_backends.py` has the kernel's own part."""
    return "route" in item.fixturenames and item.nodeid.startswith("tests/head/")


def record(config, kind, names):
    if config.option.ledger:
        with (config.option.ledger / f"{kind}.{os.getpid()}").open("a") as file:
            file.writelines(f"{name}\n" for name in names)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped:  # A whole module, for want of a package. Some run must take a test from it.
        record(collector.config, "wanted", [collector.nodeid])
    return report


def pytest_collection_modifyitems(config, items):
    taken = takers(items) if config.option.share else dict.fromkeys(items, SHARES)
    wanted = (item for item in items if taken[item] and not item.get_closest_marker("gpu"))
    record(config, "wanted", (item.nodeid for item in wanted))
    if config.option.share:
        others = {item for item in items if config.option.share not in taken[item]}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and (not report.skipped or REFUSED in str(report.longrepr)):
        record(item.config, "ran", [item.nodeid, item.nodeid.partition("::")[0]])
    return report
