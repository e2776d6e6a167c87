"""The public interface, which later releases may only extend with optional keywords."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import jaxloss
from tests.helpers import PUBLIC_MODULES

pytestmark = pytest.mark.every_jax

PINNED = dict(
    line.split(" ", 1)
    for line in Path(__file__).with_name("signatures.txt").read_text("utf-8").splitlines()
)


def describe(name):
    """Parameters that may be positional, in order; then `*` and the keywords."""
    value = pkgutil.resolve_name(name)
    # NNX's metaclass hides a class's own signature.
    signature = inspect.signature(value.__init__ if isinstance(value, type) else value)
    parameters = (each for each in signature.parameters.values() if each.name != "self")
    words = []
    for each in parameters:
        if each.kind == each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        simple = isinstance(each.default, bool | int | float | str | None)
        default = repr(each.default) if simple else getattr(each.default, "__name__", "...")
        words.append(each.name if each.default is each.empty else f"{each.name}={default}")
    return words


def extends(now, pinned):
    positional, keywords = (part.split() for part in f"{pinned} ".partition("*")[::2])
    added = set(now) - {*positional, *keywords, "*"}
    kept = now[: len(positional)] == positional and set(keywords) <= set(now)
    return kept and all("=" in word for word in added)


@pytest.mark.parametrize("name", PINNED)
def test_a_released_signature_still_holds(name):
    assert extends(describe(name), PINNED[name]), " ".join(describe(name))


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_every_public_name_is_pinned(module):
    assert {f"{module}.{name}" for name in importlib.import_module(module).__all__} <= set(PINNED)


def test_what_counts_as_a_break():
    assert extends(["a", "b=1", "*", "d=0", "c=2"], "a b=1 * c=2")
    for now in ("b=1 a * c=2", "a b=2 * c=2", "a * b=1 c=2", "a b=1", "a b=1 * c=2 d"):
        assert not extends(now.split(), "a b=1 * c=2")


def test_the_properties_of_metrics():
    metrics = jaxloss.Metrics(loss_sum=6.0, nll_sum=0.0, weight_sum=2.0, correct=1.0, invalid=0)
    assert (metrics.loss, metrics.accuracy, metrics.perplexity) == (3, 0.5, 1)
