"""Shares the suite between CI's two versions of JAX, and records that no test falls between them.

`--share oldest` and `--share newest` each take half of a test's parameters, unless a marker says
otherwise. With `--ledger DIR`, a run lists the tests that need no GPU in `DIR/wanted.*`, and those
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


def pytest_addoption(parser):
    parser.addoption("--share", choices=SHARES, help="run only this JAX version's share of tests")
    parser.addoption("--ledger", type=Path, help="a folder for the tests wanted and run")


def takers(items):
    """The shares that take each item."""
    found, cases = {}, collections.defaultdict(list)
    # In the order of a hash, since that of a grid would tie one parameter to the share.
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        marked = [shares for name, shares in TAKEN_BY.items() if item.get_closest_marker(name)]
        found[item] = marked[0] if marked else set(SHARES)
        if not marked:
            cases[item.nodeid.partition("[")[0]].append(item)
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
    record(config, "wanted", (item.nodeid for item in items if not item.get_closest_marker("gpu")))
    if config.option.share:
        others = {item for item, by in takers(items).items() if config.option.share not in by}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and not report.skipped:
        record(item.config, "ran", [item.nodeid, item.nodeid.partition("::")[0]])
    return report
