"""The benchmark's checks and its JSON. No test here asserts a speed."""

import itertools
import json
import re
import types
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import pytest

from bench import __main__ as cli
from bench import accuracy, cluster, dense, dispatch, head, ragged, scale, tables
from bench.cases import Case, Target
from bench.harness import Contest, Runner, jax_runner, measure
from bench.report import judge
from jaxloss.check import float64, timing

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


@pytest.mark.oldest_jax
def test_a_whole_run(tmp_path, monkeypatch, capsys, request):
    for module in (dense, head, ragged):
        monkeypatch.setattr(module, "installed", lambda name: name == "optax")
        monkeypatch.setattr(module, "torch_device", lambda: None)
    monkeypatch.setattr(head.jax_peers, "losses", dict)
    if request.config.option.share:  # CI takes a third of each suite.
        suites = itertools.groupby(cli.cases("tiny"), lambda case: case.suite)
        some = [case for _, cases in suites for case in list(cases)[::3]]
        monkeypatch.setattr(cli, "cases", lambda size: some)
    path = tmp_path / "run.json"
    assert cli.main(["--size", "tiny", "--rounds", "2", "--jobs", "2", "--json", str(path)]) == 0
    run = json.loads(path.read_text())
    assert {case["suite"] for case in run["cases"]} == {
        "calls",
        "post-training",
        "edges",
        "wide",
        "alone",
        "few",
        "other",
        "classifiers",
        "head",
        "head, no gradient",
        "ragged",
    }
    for case in run["cases"]:
        assert {"floor", "jaxloss"} < case["results"].keys()
        for result in case["results"].values():
            assert 0 < result["min_ms"] <= result["median_ms"] <= result["max_ms"]

    printed = capsys.readouterr().out
    cli.main(["--show", str(path)])
    assert capsys.readouterr().out == printed


def test_wrong_and_failing_contestants_are_not_timed():
    x = jnp.ones(3)
    functions = {
        "right": lambda x: (x, x),
        "off": lambda x: (x, x * 1.01),
        "nan": lambda x: (x, x * jnp.nan),
        "broken": lambda x: x.missing,
    }
    entrants = {name: (partial(jax_runner, f, x), (x, x)) for name, f in functions.items()}
    results = measure(Contest(x.nbytes, 1e-4, entrants), rounds=1)
    assert [r["status"] for r in results.values()] == ["ok", "wrong", "wrong", "failed"]
    assert [name for name, r in results.items() if "median_ms" in r] == ["right"]


@pytest.mark.parametrize(
    ("sustained", "seconds", "fastest"),
    [(True, 2**-5, 2**-5), (True, 2**-3, 2**-3), (False, 2**-5, 2**-6), (True, 1, 0.5)],
    ids=["settled", "two calls a round", "short rounds", "a call outlasts a round"],
)
def test_rounds_on_a_card_whose_clock_drifts(monkeypatch, sustained, seconds, fastest):
    """The card runs twice as fast for two calls after a change of contestant."""
    card = types.SimpleNamespace(now=0, last=None, streak=0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: card.now))

    def call(name):
        card.last, card.streak = name, 1 + card.streak * (card.last == name)
        card.now += seconds / 2 if card.streak <= 2 else seconds

    entrants = {name: (partial(Runner, partial(call, name), id, id, int), None) for name in "abc"}
    results = measure(Contest(0, 0, entrants, sustained=sustained), rounds=5)
    assert {result["min_ms"] for result in results.values()} == {fastest * 1e3}


def test_targets_compare_with_the_best_peer_that_ran():
    results = {name: {"median_ms": ms} for name, ms in {"jaxloss": 3, "a": 6, "b": 2}.items()}
    case = Case("", "", None, (Target(("a", "b", "absent"), 1), Target(("absent",), 1)))
    verdicts = judge(case, {"results": results}, [])
    assert verdicts == [{"what": "jaxloss / b", "ratio": 1.5, "limit": 1, "met": False}]


def test_published_tables_are_the_stored_runs():
    page = tables.PAGE.read_text("utf-8")
    assert tables.filled(page) == page
    assert tables.filled(page.replace("| floor |", "| ceiling |")) == page


@pytest.mark.oldest_jax
def test_the_published_chart_is_the_stored_runs(tmp_path):
    chart = pytest.importorskip("bench.chart", exc_type=ModuleNotFoundError)
    runs = sorted(ROOT.glob("bench/results/*.json"), reverse=True)
    chart.main([*map(str, runs), str(tmp_path / "chart.svg")])
    # The labels, and the colour of each dot. Positions depend on the version of matplotlib.
    drawn, published = (
        re.findall(r">[^<>]+</text>|fill: #(?:0b6fb8|d1495b)", path.read_text("utf-8"))
        for path in (tmp_path / "chart.svg", ROOT / "docs/peers.svg")
    )
    assert len(drawn) > 50 and drawn == published


@pytest.mark.parametrize("path", sorted(ROOT.glob("bench/results/*.json")), ids=lambda p: p.name)
@pytest.mark.every_jax
def test_a_stored_run_can_be_shown(path, capsys):
    assert cli.main(["--show", str(path)]) == 0
    assert "| floor |" in capsys.readouterr().out


def test_a_run_of_the_first_release_can_be_shown(capsys):
    assert cli.main(["--show", str(ROOT / "tests/bench-ad90983.json")]) == 0
    shown = capsys.readouterr().out
    assert "| 1023 x 38512 float32 | 123 ±37% [0] | 213 ±19% [0] | 422 ±13% [0] |" in shown
    assert "jaxloss / optax = 0.50 (at most 1)" in shown


def test_the_accuracy_goal_is_met(monkeypatch, capsys):
    monkeypatch.setattr(accuracy, "torch_device", lambda: None)
    assert accuracy.main(["--size", "tiny"]) == 0
    assert "\n| wide and confident | " in capsys.readouterr().out
    monkeypatch.setattr(
        accuracy, "contestants", lambda: {"jaxloss": accuracy.in_jax(accuracy.in_optax)}
    )
    assert accuracy.main(["--size", "tiny"]) == 1


@mpmath.workdps(80)
def test_the_accuracy_reference_against_mpmath():
    for _, (x, labels) in accuracy.drawn_rows(2, 300):
        (loss,), (gradient,) = float64.cross_entropy(x[-1:], labels[-1:])
        powers = [mpmath.exp(value) for value in x[-1]]
        p = powers[labels[-1]] / mpmath.fsum(powers)
        assert mpmath.almosteq(loss, -mpmath.log(p), 1e-13, 0)
        assert mpmath.almosteq(gradient[labels[-1]], p - 1, 1e-13, 0)


@pytest.mark.oldest_jax
def test_the_scaling_report(capsys):
    scale.main(["--size", "tiny"])
    assert len(re.findall(r"^\| .* \| [\d.]+x \|", capsys.readouterr().out, re.MULTILINE)) == 10


@pytest.mark.every_jax
def test_the_cluster_report(monkeypatch, capsys):
    """On CPU devices, which sum in float32. A ring sends 7/8 of the gradient twice."""
    monkeypatch.setattr(cluster, "devices", lambda card, count: jax.devices("cpu")[:count])
    monkeypatch.setattr(cluster, "HEADS", {"small": (256, 4096)})
    monkeypatch.setattr(cluster, "_LENGTH", 256)
    cluster.main(["--only", "^8 x H100 . small . data$"])
    row = r"^\| 8 x H100 \| small \| data \| no( \| \d+){3} \| 7 \| 7 \| \d \|$"
    assert re.search(row, capsys.readouterr().out, re.MULTILINE)


def test_the_dispatch_report(capsys):
    dispatch.main(["--layers", "1", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert re.search(r"^\| 7( \| [\d.]+){3} \| (met|MISSED) \|", printed, re.MULTILINE)
    assert re.search(r"^First call: .* (met|MISSED)", printed, re.MULTILINE)
