"""What a user's type checker makes of the public functions."""

import re

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.oldest_jax]

RESULTS = {
    "cross_entropy(x, x)": "Array",
    "cross_entropy(x, x, reduction='sum', return_metrics=True)": "tuple[Array, Metrics]",
    "cross_entropy(x, x, return_metrics=flag)": "Array | tuple[Array, Metrics]",
    "softmax_with_cross_entropy(x, x)": "tuple[Array, Array]",
    "cross_entropy_from_probs(x, x)": "Array",
    "focal_loss(x, x, return_metrics=True)": "tuple[Array, Metrics]",
    "log_probs(x, x, class_mask=x)": "Array",
    "log_probs(x, x, return_entropy=True)": "tuple[Array, Array]",
    "sequence_softmax(x, x, implementation='autodiff')": "Array",
    "nll_loss(x, x, axis=1)": "Array",
    "sharded_cross_entropy(x, x, mesh=mesh, return_softmax=True)": "tuple[Array, Array]",
    "linear_cross_entropy(x, x, x, schedule='lean')": "Array",
    "linear_token_loss(abs, x, x, x, x, with_entropy=True)": "Array",
    "linear_token_loss(abs, x, x, x, return_log_probs=True)": "tuple[Array, Array]",
    "linear_log_probs(x, x, x, return_entropy=True)": "tuple[Array, Array]",
}
MISTAKES = [
    "cross_entropy(x, x, reduction='avg')",
    "cross_entropy(x, x, smoothing=0.1)",
    "linear_cross_entropy(x, x, x, layout='vv')",
    "nll_loss(x, x, implementation='mosaic_gpu')",
]


def test_results_have_types_and_mistakes_are_found(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    lines = [f"jaxloss.{call}" for call in MISTAKES]
    lines += [f"assert_type(jaxloss.{call}, {result})" for call, result in RESULTS.items()]
    header = (
        "from typing import assert_type; import jax, jaxloss; from jax import Array; "
        "from jaxloss import Metrics; x: Array; flag: bool; mesh: jax.sharding.Mesh"
    )
    (tmp_path / "user.py").write_text("\n".join([header, *lines]))
    output = mypy.run([str(tmp_path / "user.py")])[0]
    failing = {int(line) for line in re.findall(r"user\.py:(\d+): error", output)}
    assert failing == set(range(2, 2 + len(MISTAKES))), output
