"""Shares the suite between CI's two versions of JAX, and records that no test falls between them.

`--share oldest` and `--share newest` each take half of a test's parameters, unless a marker says
otherwise. The kernels' interpreter is slow, so it runs only a sample of each test's cases.
With `--ledger DIR`, a run lists the tests that some share should run in `DIR/wanted.*`, and those
that it ran in `DIR/ran.*`.
"""

import collections
import hashlib
import os
from pathlib import Path

import pytest

SHARES = ("oldest", "newest")
# Only the newest JAX has the kernels' interpreter.
TAKEN_BY = {"kernel": {"newest"}, "oldest_jax": {"oldest"}, "every_jax": set(SHARES)}
SAMPLED = 2  # The cases of a test that run in the interpreter, or a quarter if that is more.


def pytest_addoption(parser):
    parser.addoption("--share", choices=SHARES, help="run only this JAX version's share of tests")
    parser.addoption("--ledger", type=Path, help="a folder for the tests wanted and run")


def takers(items):
    """The shares that take each item."""
    found, cases, interpreted = {}, collections.defaultdict(list), collections.defaultdict(list)
    # In the order of a hash, since that of a grid would tie one parameter to the share.
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        marked = [shares for name, shares in TAKEN_BY.items() if item.get_closest_marker(name)]
        found[item] = marked[0] if marked else set(SHARES)
        if not marked:
            cases[item.nodeid.partition("[")[0]].append(item)
        elif item.get_closest_marker("kernel") and not item.get_closest_marker("gpu"):
            interpreted[item.nodeid.partition("[")[0]].append(item)
    for some in interpreted.values():
        found |= {item: set() for item in some[max(SAMPLED, len(some) // 4) :]}
    for some in cases.values():
        if len(some) > 1:
            found |= {item: {SHARES[i % 2]} for i, item in enumerate(some)}
    return found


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
    if report.when == "call" and not report.skipped:
        record(item.config, "ran", [item.nodeid, item.nodeid.partition("::")[0]])
    return report
