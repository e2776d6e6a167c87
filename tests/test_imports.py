"""What importing jaxloss brings with it, and what its adapters may import."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import jaxloss

pytestmark = pytest.mark.every_jax


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_import_changes_nothing_and_adapters_load_on_first_use():
    result = run(
        "import sys, jax; before = dict(jax.config.values); import jaxloss\n"
        "assert not {'flax', 'optax', 'rich', 'jaxloss.compat'} & set(sys.modules)\n"
        "assert before.items() <= jax.config.values.items()\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"  # Fails once a back end has started.
        "jaxloss.compat.optax.softmax_cross_entropy, jaxloss.compat.paddle.nll_loss\n"
        "assert not {'flax', 'optax', 'paddle'} & set(sys.modules)\n"
        "jaxloss.flax.CrossEntropyHead"
    )
    assert result.returncode == 0, result.stderr
    assert not hasattr(jaxloss, "torch")


def test_the_check_needs_only_the_bare_install():
    """Importing it starts no back end either, which `--distributed` relies on."""
    result = run(
        "import sys, jax, jaxloss.check.__main__\n"
        "assert not {'flax', 'optax', 'rich', 'bench'} & set(sys.modules)\n"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    assert result.returncode == 0, result.stderr


def test_a_missing_extra_is_named():
    result = run("import sys; sys.modules['flax'] = None; import jaxloss.flax")
    assert 'pip install ".[flax]"' in result.stderr.splitlines()[-1]


def imports(source):
    for path in source.rglob("*.py") if source.is_dir() else [source]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("adapter", ["compat", "flax", "demo", "check"])
def test_adapters_use_the_public_functions_only(adapter):
    names = set(imports(Path(jaxloss.__file__).parent / adapter))
    helpers = {  # None of them holds any maths.
        "jaxloss._api.label_checks.EveryRow",
        "jaxloss._checks.IN_PLAIN_JAX",
        "jaxloss._extras.require",
        "jaxloss._jax.borrow.borrow_derivative",
        "jaxloss._jax.origin.INLINE",
    }
    assert {name for name in names if name.startswith("jaxloss._")} <= helpers


# Each may import only from itself and from those before it.
LAYERS = "typing _extras _checks _sharding _jax _math _backends _ragged _dense _head _api".split()  # noqa: SIM905


def test_imports_point_one_way():
    """Imports inside functions count too."""
    root, graph = Path(jaxloss.__file__).parent, {}
    paths = {".".join(p.relative_to(root).with_suffix("").parts): p for p in root.rglob("*.py")}
    for module, path in paths.items():
        names = [name.removeprefix("jaxloss.") for name in imports(path) if "jaxloss." in name]
        graph[module] = {x for name in names for x in (name, name.rpartition(".")[0]) if x in paths}
        if (layer := module.split(".")[0]) in LAYERS:
            allowed = LAYERS[: LAYERS.index(layer) + 1]
            assert {other.split(".")[0] for other in graph[module]} <= set(allowed), module
    assert len(graph["_api.linear"]) > 3
    graphlib.TopologicalSorter(graph).prepare()  # Raises for a cycle.


def test_only_the_back_ends_know_a_kernel_or_a_platform():
    """`_jax/` builds and lowers kernels on their behalf."""
    root = Path(jaxloss.__file__).parent
    for_kernels = [f"_jax/{name}.py" for name in ("deferred", "inline", "mosaic", "target")]
    private = ("_backends.hopper", "_jax.deferred", "_jax.mosaic", "on_one_gpu")
    asks = {
        "default_backend",
        "platform",
        "platform_dependent",
        "device_kind",
        "compute_capability",
    }
    asking = set()
    for path in root.rglob("*.py"):
        nodes, name = (
            ast.walk(ast.parse(path.read_text("utf-8"))),
            path.relative_to(root).as_posix(),
        )
        if asks & {node.attr for node in nodes if isinstance(node, ast.Attribute)}:
            asking.add(name)
        if not name.startswith("_backends/") and name not in for_kernels:
            found = [x for x in imports(path) if any(part in x for part in (*private, "pallas"))]
            assert not found, name
        if name.startswith("_head/"):
            assert not [x for x in imports(path) if "_backends.xla" in x], name
    assert "_backends/base.py" in asking
    commands = {"demo/__main__.py", "check/machine.py", "check/platforms.py"}
    assert {name for name in asking if not name.startswith("_backends/")} == commands
