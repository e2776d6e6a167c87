"""The examples in the README and the manual run, and the reference is complete."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import PUBLIC_MODULES

ROOT = Path(__file__).parent.parent


def code(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def sections(page):
    """The code under each heading, after the code that comes before the first."""
    setup, *others = (ROOT / page).read_text("utf-8").split("\n## ")
    return {section.partition("\n")[0]: code(setup + section) for section in others}


EXAMPLES = {
    page.stem: found
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.stem != "recipes" and (found := code(page.read_text("utf-8")))
}
RECIPES = sections("docs/recipes.md")
# These need an extra, so test_frameworks.py runs them.
FRAMEWORKS = EXAMPLES.pop("frameworks")
FRAMEWORK_RECIPES = {
    "jraph": RECIPES.pop("Graph attention in jraph"),
    "keras": RECIPES.pop("Keras"),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("page", EXAMPLES)
@pytest.mark.slow
def test_examples(page):
    exec(EXAMPLES[page], {"__name__": page})


@pytest.mark.parametrize("heading", RECIPES)
def test_recipes(heading):
    exec(RECIPES[heading], {"__name__": "recipes"})


@pytest.mark.every_jax
def test_the_reference_has_every_public_name_with_an_example():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, PUBLIC_MODULES)
        for name in module.__all__
    }
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    assert sorted(re.findall(r"^::: (\S+)", page, re.MULTILINE)) == sorted(public)
    assert [name for name, value in public.items() if ">>>" not in value.__doc__] == []


@pytest.mark.slow
@pytest.mark.oldest_jax
def test_the_sharding_table_is_what_compiles():
    command = [sys.executable, "-m", "bench.sharding"]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "\n| 256 |" in table and table in (ROOT / "docs/sharding.md").read_text("utf-8")
