"""`python -m jaxloss.check`. `.ci/packaging` runs all of it on one CPU, from the bare wheel."""

import re
import socket
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss._head.exchange import Rounds
from jaxloss.check import __main__ as cli
from jaxloss.check import calls, float64, platforms, problems, timing
from jaxloss.check.places import Place
from tests.meshes import check_worker
from tests.meshes.test_distributed import run_together

pytestmark = pytest.mark.slow

TINY = ["--tokens=35", "--features=16", "--classes=99"]
COST = r"\d+\.\d\d ms, \d+ MiB"
NLL = next(call for call in calls.CALLS if call.function == "nll_loss")
MEAN, EACH = (call for call in calls.CALLS if call.plain)


def rows_of(printed):
    lines = (line for line in printed.splitlines() if line.startswith("| "))
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs some calls on some CPU devices. Returns the status, the rows and all that it printed."""

    def check(chosen, devices=1):
        monkeypatch.setattr(cli, "CALLS", chosen)
        monkeypatch.setattr(cli, "places", lambda: [Place.of(jax.devices("cpu")[:devices])])
        monkeypatch.setattr(cli, "is_hopper", lambda: False)
        status = cli.main(TINY)
        printed = capsys.readouterr().out
        return status, rows_of(printed), printed

    monkeypatch.setattr(jax.distributed, "initialize", None)  # Nothing here may call it.
    return check


@pytest.mark.every_jax
def test_on_one_device(check):
    status, rows, printed = check([NLL, MEAN])
    assert status == 0 and [row["Result"] for row in rows] == ["ok", "ok"]
    assert f"jax {jax.__version__}" in printed and "- Devices: " in printed
    assert (rows[0]["Back end"], rows[0]["Schedule"], rows[0]["jaxloss"]) == ("xla", "", "")
    assert (rows[1]["Input"], rows[1]["Devices"]) == ("bfloat16 35 x 16 x 99", "alone")
    assert (rows[1]["Back end"], rows[1]["Schedule"]) == ("xla", "stored")
    assert re.fullmatch(COST, rows[1]["jaxloss"]) and re.fullmatch(COST, rows[1]["plain JAX"])


@pytest.mark.oldest_jax
def test_every_call_on_a_mesh(check, monkeypatch):
    taken, run = [], Rounds.run
    monkeypatch.setattr(Rounds, "run", lambda *args: taken.append(args[0]) or run(*args))
    status, rows, printed = check(calls.CALLS, devices=8)
    assert status == 0 and taken, printed
    assert {(row["Devices"], row["Result"]) for row in rows} == {("mesh 2 x 4", "ok")}
    assert len({row["Call"].partition("(")[0] for row in rows}) == 6
    for row in rows[-2:]:
        assert row["Input"] == "bfloat16 40 x 16 x 100" and re.fullmatch(COST, row["plain JAX"])


@pytest.mark.oldest_jax
def test_two_processes_agree_on_the_faults_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    worker = [sys.executable, "-m", check_worker.__name__]
    run_together([[*worker, str(rank), str(port), tmp_path] for rank in (0, 1)], tmp_path)

    assert [(tmp_path / f"status{rank}").read_text() for rank in (0, 1)] == ["1", "1"]
    first, second = ((tmp_path / f"printed{rank}.md").read_text() for rank in (0, 1))
    assert not second and "- Processes: 2" in first and "ZeroDivisionError" in first
    rows = rows_of(first)
    assert [row["Devices"] for row in rows] == ["alone", "mesh 1 x 2"] * 4
    assert [row["Result"] for row in rows] == ["RAISED"] * 2 + ["WRONG"] * 2 + ["ok"] * 4
    assert re.fullmatch(COST, rows[-1]["jaxloss"]) and re.fullmatch(COST, rows[-1]["plain JAX"])


def with_gradient_times(factor, x):
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda tangent, *_: (tangent * factor).astype(x.dtype))
    return same(x)


def planted(value=1.0, hidden=1.0, table=1.0, softmax=1.0):
    """A head with a factor on its losses, or on the gradient of an input or of the logsumexp."""

    def head(h, w, labels, **_):
        h, w = with_gradient_times(hidden, h), with_gradient_times(table, w)
        logits = h.astype(jnp.float32) @ w.astype(jnp.float32).T
        losses = with_gradient_times(softmax, jax.nn.logsumexp(logits, 1))
        losses = jnp.where(labels >= 0, losses - logits[jnp.arange(len(h)), labels], 0)
        return losses + jax.lax.stop_gradient(losses * (value - 1))

    return head


def at_last_token(factor):
    return np.append(np.ones(34, np.float32), np.float32(factor))


FAULTS = {
    "none": {},
    "one loss": {"value": at_last_token(1.002)},
    "one NaN": {"value": at_last_token(np.nan)},
    "one token's gradient": {"hidden": at_last_token(1.03)[:, None]},
    "the table's gradient": {"table": 1.02},
    "a NaN in the last gradient": {"table": np.nan},
    "the softmax in the gradient": {"softmax": 1.03},
}


@pytest.mark.oldest_jax
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_result_fails_and_is_not_timed(fault, check, monkeypatch):
    monkeypatch.setattr(jaxloss, "linear_cross_entropy", planted(**FAULTS[fault]))
    status, (row,), _ = check([EACH])
    expected = (0, "ok", True) if fault == "none" else (1, "WRONG", False)
    assert (status, row["Result"], bool(row["jaxloss"])) == expected


@pytest.mark.oldest_jax
def test_it_goes_on_past_a_call_that_raises(check):
    status, rows, printed = check([NLL._replace(options={"reduction": "most"}), NLL])
    assert status == 1 and [row["Result"] for row in rows] == ["RAISED", "ok"]
    assert re.search(r"^ValueError: .*reduction", printed, re.MULTILINE) and "Traceback" in printed
    assert printed.endswith("1 of 2 calls FAILED.\n")


@pytest.mark.oldest_jax
def test_plain_jax_may_not_fit(check, monkeypatch):
    def too_large(hidden, table, labels):
        """It sorts 512 TiB, which no process can even address."""
        x = jnp.broadcast_to(labels[:1, None], (2**23, 2**24)) * jnp.arange(2**24)[None]
        return calls.plain_losses(hidden, table, labels) + jnp.sort(x)[labels, labels]

    monkeypatch.setattr(jaxloss, "linear_cross_entropy", planted())
    status, (row,), printed = check([EACH._replace(plain=too_large)])
    assert (status, row["Result"], row["plain JAX"]) == (0, "ok", "does not fit"), printed
    assert re.fullmatch(COST, row["jaxloss"]) and "Traceback" not in printed


@pytest.mark.oldest_jax
@pytest.mark.parametrize("call", [MEAN, EACH], ids=["mean", "each"])
def test_plain_jax_computes_the_same_loss(call):
    problem = call.draw(problems.Shape(35, 16, 99), "float32", call.is_mean)
    with jax.default_matmul_precision("highest"):
        value = jax.jit(call.plain)(*(x for x, _ in problem.inputs))
    assert float64.worst_error(value, problem.expected[0]) < 1e-5


def test_calls_on_a_cpu_mesh_are_not_queued():
    x = Place.of(jax.devices("cpu")).put(np.ones((512, 4096), np.float32), P("data", "model"))
    runner = timing.jax_runner(lambda x: jnp.tan(jnp.sin(x)).sum(), x)
    assert runner.call().is_ready()


def test_every_copy_of_a_result_is_compared():
    want, sharding = np.ones(4), jax.NamedSharding(Place.of(jax.devices("cpu")[:2]).mesh, P())
    copies = jax.device_put([want, want * 1.5], list(sharding.mesh.devices.flat))
    got = jax.make_array_from_single_device_arrays(want.shape, sharding, copies)
    assert float64.worst_error(got, want) == 0.5


@pytest.mark.parametrize(("platform", "gib", "tokens"), [("gpu", 59, 8192), ("tpu", 16, 4096)])
def test_settings_follow_the_device(platform, gib, tokens, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(platforms, "device_gib", lambda: gib)
    settings = platforms.settings()
    assert settings.timed.tokens == tokens
    assert (settings.tolerances["float32"] > 4e-4) == (platform == "tpu")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tokens=0", "--tokens must be at least 1, got 0"),
        ("--classes=1", "--classes must be at least 2, got 1"),
        ("--features=1k", "--features: invalid int value"),
        ("--distributed", "--distributed needs a cluster"),
    ],
)
def test_bad_flags(flag, message, monkeypatch, capsys):
    def finds_no_cluster():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", finds_no_cluster)
    with pytest.raises(SystemExit, match="2"):
        cli.main([flag])
    assert message in capsys.readouterr().err
