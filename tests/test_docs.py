"""The examples in the README and the manual run, and the reference is complete."""

import importlib
import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxloss
from tests.helpers import PUBLIC_MODULES, head_problem, near

ROOT = Path(__file__).parent.parent


def code(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def sections(page):
    """The code under each heading, after the code that comes before the first."""
    setup, *others = (ROOT / page).read_text("utf-8").split("\n## ")
    return {section.partition("\n")[0]: code(setup + section) for section in others}


def defined_by(source):
    """Runs a page's code, and returns the names that it defines."""
    module = types.ModuleType("recipes")
    exec(source, vars(module))
    return module


EXAMPLES = {
    page.stem: found
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.stem != "recipes" and (found := code(page.read_text("utf-8")))
}
# test_recipes.py runs these, and test_frameworks.py runs what needs an extra.
RECIPES = sections("docs/recipes.md")
FRAMEWORKS = EXAMPLES.pop("frameworks")


@pytest.mark.every_jax
@pytest.mark.parametrize("page", EXAMPLES)
@pytest.mark.slow
def test_examples(page):
    exec(EXAMPLES[page], {"__name__": page})


@pytest.mark.every_jax
@pytest.mark.slow
def test_the_lora_recipe_keeps_the_adapter_that_a_bare_weight_bypasses():
    from flax import nnx

    hidden, _, _, labels = head_problem((4, 6), 16, 50)
    layer = nnx.LoRALinear(16, 50, lora_rank=4, use_bias=False, rngs=nnx.Rngs(0))
    layer.lora.lora_b[...] = np.random.default_rng(0).standard_normal((4, 50), np.float32) / 4
    recipe = defined_by(EXAMPLES["post_training"]).lora_loss
    with jax.default_matmul_precision("highest"):
        got = nnx.value_and_grad(recipe)(layer, hidden, labels)
        want = nnx.value_and_grad(lambda layer: jaxloss.cross_entropy(layer(hidden), labels))(layer)
    jax.tree.map(near, got, want)
    bypassed = jaxloss.linear_cross_entropy(hidden, layer.kernel[...], labels)
    assert not np.isclose(bypassed, want[0], rtol=1e-3)


@pytest.mark.every_jax
def test_the_reference_has_every_public_name_with_an_example():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, PUBLIC_MODULES)
        for name in module.__all__
    }
    pages = "\n".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(public)
    assert [name for name, value in public.items() if ">>>" not in value.__doc__] == []


@pytest.mark.slow
@pytest.mark.oldest_jax
def test_the_sharding_table_is_what_compiles():
    command = [sys.executable, "-m", "bench.sharding"]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "\n| 256 |" in table and table in (ROOT / "docs/sharding.md").read_text("utf-8")
