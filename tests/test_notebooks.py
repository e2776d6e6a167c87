"""The notebooks run, and are stored with the outputs of a clean run."""

import json
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NEEDS = {
    "1_tour": ("networkx", "optax", "skimage", "sklearn"),
    "2_sharding": (),
    "3_distilgpt2": ("flax", "optax", "torch", "transformers"),
    "4_post_training": ("flax", "optax", "torch", "transformers"),
    "5_check": (),
}

each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


@pytest.mark.slow
@each_notebook
@pytest.mark.oldest_jax
def test_notebook_runs(path, tmp_path, monkeypatch):
    for package in ("nbclient", "ipykernel", "matplotlib", *NEEDS[path.stem]):
        pytest.importorskip(package)
    import nbclient
    import nbformat

    # A kernel of our own, since the user's `python3` may belong to another environment.
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = tmp_path / "kernels/jaxloss-test/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": command, "display_name": "test", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv(
        "PYTHONPATH", str(ROOT), prepend=os.pathsep if os.getenv("PYTHONPATH") else None
    )
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # Training needs optimised code.
    monkeypatch.delenv("MPLBACKEND", raising=False)

    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name=spec.parent.name, timeout=600)


@each_notebook
def test_stored_outputs_are_those_of_a_clean_run(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))

    outputs = [output for cell in code for output in cell["outputs"]]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert any("image/png" in output.get("data", ()) for output in outputs)
