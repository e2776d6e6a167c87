"""The examples in the README and the manual run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = ("usage", "performance", "sharding", "head", "kernels")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_sharding_table_is_what_compiles():
    command = [sys.executable, "-m", "bench.sharding"]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "\n| 256 |" in table and table in (ROOT / "docs/sharding.md").read_text("utf-8")
