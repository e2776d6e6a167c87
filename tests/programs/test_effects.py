"""A loss adds no effect to the caller's program, and `checkify` still names every fault."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxloss
from tests.calls import NAMES, arguments, scalar
from tests.helpers import close, problem

# For each fault: the function, the argument, how it goes bad, and the words that name it.
FAULTS = {
    "label": ("cross_entropy", "labels", lambda x: x * 0 + 99, "labels lie outside"),
    "head's label": ("linear_cross_entropy", "labels", lambda x: x * 0 - 1, "labels lie outside"),
    "temperature": ("linear_log_probs", "temperature", np.negative, "temperature must be"),
    "a token's temperature": ("linear_token_loss", "temperatures", np.negative, "temperature must"),
    "id": ("linear_log_probs_at", "ids", lambda x: x * 0 + 99, "ids lie outside"),
    "repeated id": (
        "linear_top_k_distillation_loss",
        "teacher_ids",
        lambda x: x * 0,
        "must differ",
    ),
    "z_loss": ("cross_entropy", "z_loss", np.negative, "z_loss must be"),
    "lengths": ("sequence_softmax", "lengths", np.negative, "offsets must ascend"),
    "segment label": ("segment_cross_entropy", "labels", np.negative, "must not be negative"),
}
TRANSFORMS = {
    "grad": jax.grad,
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "vmap": lambda f: lambda *a: jax.vmap(jax.grad(f))(*jax.tree.map(lambda x: x[None], a)),
    "scan": lambda f: jax.grad(
        lambda *a: lax.map(lambda a: f(*a), jax.tree.map(lambda x: x[None], a)).sum()
    ),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_step_has_no_effects(name):
    floats, others = arguments(name, rows=6)
    if "mask" in others:
        others["mask"] = np.float32(others["mask"])
    floats.pop("normalizer", None)
    for function in (scalar(name), jax.value_and_grad(scalar(name))):
        assert not jax.make_jaxpr(function)(floats, others).effects


def test_an_export_survives_serialising():
    x, labels = problem((4, 5))
    step = jax.jit(jax.grad(jaxloss.cross_entropy))
    exported = jax.export.deserialize(jax.export.export(step)(x, labels).serialize())
    close(exported.call(x, labels), step(x, labels))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
@pytest.mark.sampled
def test_checkify_names_a_fault_through_transforms(fault, transform):
    name, key, spoil, words = FAULTS[fault]
    checked = jax.jit(checkify.checkify(TRANSFORMS[transform](scalar(name))))
    clean = arguments(name, rows=6)
    assert checked(*clean)[0].get() is None
    bad = [{k: spoil(x) if k == key else x for k, x in some.items()} for some in clean]
    assert words in checked(*bad)[0].get()


def test_checkify_leaves_out_the_checks_that_were_not_asked_for():
    loss = checkify.checkify(jaxloss.cross_entropy, checkify.div_checks)
    error, value = jax.jit(loss)(np.zeros((1, 3), np.float32), np.int32([3]))
    assert error.get() is None and np.isnan(value)


def test_checkify_without_the_private_names():
    script = """
import jax, jax._src.checkify as private
from jax.experimental import checkify
hidden = private.error_checks
del private.error_checks
import jaxloss
private.error_checks = hidden
x, labels = jax.numpy.zeros((2, 2, 3)), jax.numpy.array([[0, 1], [7, 7]])
print(jax.jit(checkify.checkify(jax.vmap(jaxloss.cross_entropy)))(x, labels)[0].get())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "2 labels lie outside" in result.stdout, result.stderr


def test_a_missing_full_lower_costs_only_the_early_gradient(monkeypatch):
    """JAX still calls the method itself, so it is hidden from jaxloss alone."""
    found = []
    jax.jit(lambda x: found.append(type(x)))(0)
    (tracer,), original = found, found[0].full_lower

    def hidden_from_us(self):
        if sys._getframe(1).f_globals["__name__"].startswith("jaxloss"):
            raise AttributeError("full_lower")
        return original.__get__(self)

    def writes_the_gradient():
        loss = functools.partial(jaxloss.cross_entropy, implementation="mosaic_gpu")
        exported = jax.export.export(jax.jit(jax.grad(loss)), platforms=["cuda"])
        text = exported(jnp.zeros((64, 8), jnp.bfloat16), np.arange(64) % 8).mlir_module()
        (results,) = re.findall(r"custom_call @mosaic_gpu.*-> (.*)", text)
        return "bf16" in results

    assert writes_the_gradient()
    monkeypatch.setattr(tracer, "full_lower", property(hidden_from_us))
    assert not writes_the_gradient()
