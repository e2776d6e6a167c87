"""Pickles name public classes, and those of earlier commits still open.

Each file in `flax/pickles` comes from the `write.py` there, run on the commit in its name.
"""

import importlib
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.helpers import PUBLIC_MODULES, close

FILES = sorted(Path(__file__).parent.glob("flax/pickles/*.pickle"))
commits = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def load(path, name):
    return pickle.loads(pickle.loads(path.read_bytes())[name])


@commits
def test_old_metrics_open(path):
    metrics = load(path, "Metrics")
    assert type(metrics) is jaxloss.Metrics and (metrics + metrics).accuracy == 0.25


@pytest.mark.slow
@commits
def test_old_metrics_open_before_jaxloss_is_imported(path):
    stored = pickle.loads(path.read_bytes())["Metrics"]
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer).accuracy == 0.25"
    subprocess.run([sys.executable, "-c", script], input=stored, check=True)


@commits
def test_old_flax_modules_open_and_run(path):
    metric = load(path, "CrossEntropyMetric")
    metric.update(metrics=load(path, "Metrics"))
    assert metric.compute() == 0.25

    hidden, kernel = np.float32([[1, -0.5]]), np.arange(6, dtype="float32").reshape(2, 3)
    variables = {"params": {"kernel": kernel, "bias": np.zeros(3, "float32")}}
    linen = load(path, "LinenCrossEntropyHead").bind(variables)
    for head in (load(path, "CrossEntropyHead"), linen):
        with jax.default_matmul_precision("highest"):
            close(head(hidden, [1]), oracle.dense(hidden @ kernel, np.array([1]), softcap=5).loss)
            close(head.logits(hidden), 5 * np.tanh(hidden @ kernel / 5))


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_classes_pickle_under_their_public_names(module):
    public = importlib.import_module(module)
    for name in public.__all__:
        if isinstance(value := getattr(public, name), type):
            assert pickle.dumps(value, 0).startswith(f"c{module}\n{name}\n".encode())


def test_new_pickles_name_nothing_private():
    for each in importlib.import_module("tests.flax.pickles.write").examples():
        stored = pickle.dumps(each)
        assert b"jaxloss._" not in stored and b"jaxloss.flax._" not in stored
        assert type(pickle.loads(stored)) is type(each)


def test_the_annotations_of_metrics_resolve_under_its_public_name():
    assert typing.get_type_hints(jaxloss.Metrics)["loss_sum"] is jax.Array
