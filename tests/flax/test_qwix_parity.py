"""Under Qwix, a model with our head gives the loss of the same model with a plain last layer."""

import warnings

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxloss
from tests.flax.heads import LinenModel, NnxModel
from tests.helpers import close, near

with warnings.catch_warnings(action="ignore"):
    qwix = pytest.importorskip("qwix")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.oldest_jax,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
TOKENS, LABELS = np.random.default_rng(0).integers(32, size=(2, 2, 6))


@pytest.fixture(autouse=True)
def clean_dot():
    """Qwix's matmul stays in the cache of `jnp.dot`, which `Embed.attend` calls."""
    yield
    jax.clear_caches()


def provider(name, path):
    if name == "lora":
        normal = nn.initializers.normal(1)
        return qwix.LoraProvider(module_path=path, rank=2, alpha=1.0, lora_b_initializer=normal)
    if name == "ptq":
        return qwix.PtqProvider([qwix.QuantizationRule(module_path=path, weight_qtype="int4")])
    return qwix.QtProvider([qwix.QtRule(module_path=path, weight_qtype="int4", act_qtype="int4")])


def loss_of(result):
    return result[0] if isinstance(result, tuple) else jaxloss.cross_entropy(result, LABELS)


def linen_step(head, tied, provider):
    model = LinenModel(32, 16, tied, head)
    model = qwix.quantize_model(model, provider) if provider else model
    variables = model.init(jax.random.key(0), TOKENS, LABELS)
    return lambda variables: loss_of(model.apply(variables, TOKENS, LABELS)), variables


def nnx_step(head, tied, provider):
    model = NnxModel(32, 16, tied, head)
    if provider:
        model = qwix.quantize_model(model, provider, TOKENS, LABELS, rngs=nnx.Rngs(1))
    graph, state = nnx.split(model)
    return lambda state: loss_of(nnx.merge(graph, state)(TOKENS, LABELS)), state


@pytest.mark.parametrize(
    ("name", "tied"), [("qt", False), ("lora", False), ("ptq", False), ("qt", True)]
)
@pytest.mark.parametrize("step", [linen_step, nnx_step])
def test_a_rule_that_covers_the_head(step, name, tied):
    def run(head, path):
        loss, parameters = step(head, tied, provider(name, path))
        return jax.tree.leaves(
            jax.jit(loss if name == "ptq" else jax.value_and_grad(loss))(parameters)
        )

    plain = run(None, "nothing")
    jax.clear_caches()
    got = run({}, ".*")
    jax.tree.map(near, got, run(None, ".*"))
    assert abs(got[0] - plain[0]) > 1e-4
    later, parameters = step({}, tied, None)
    close(later(parameters), plain[0])


@pytest.mark.parametrize("step", [linen_step, nnx_step])
def test_an_eager_tied_head_under_lora(step):
    """Qwix treats a traced table unlike a concrete one, so tracing the matmul can fail."""
    (ours, parameters), (plain, _) = (step(x, True, provider("lora", ".*")) for x in ({}, None))
    close(ours(parameters), plain(parameters))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("step", [linen_step, nnx_step])
def test_a_head_that_no_rule_covers_stays_fused(step, tied):
    loss, parameters = step({}, tied, provider("qt", "attention"))
    assert "run_head" in str(jax.make_jaxpr(loss)(parameters))


def test_lora_outside_the_wrapped_method_of_an_nnx_model():
    lora = provider("lora", ".*")
    model = qwix.quantize_model(NnxModel(32, 16, head={}), lora, TOKENS, LABELS, rngs=nnx.Rngs(1))
    head, hidden = model.out, model.wte(TOKENS)
    with pytest.raises(ValueError, match=r"parameters kernel_lora_a, kernel_lora_b\. Qwix acts"):
        head(hidden, LABELS)
    adapter = head.kernel_lora_a[...] / 2, head.kernel_lora_b  # The scale is alpha / rank.
    close(head(hidden, LABELS, adapter=adapter), model(TOKENS, LABELS)[0])


def test_lora_parameters_given_to_a_linen_model_that_is_not_wrapped():
    _, variables = linen_step({}, False, provider("lora", ".*"))
    with pytest.raises(ValueError, match=r"parameters kernel_lora_a, kernel_lora_b\. Qwix acts"):
        LinenModel(32, 16, head={}).apply(variables, TOKENS, LABELS)


def test_a_quantised_kernel_outside_the_wrapped_method():
    model = qwix.quantize_model(NnxModel(32, 16, head={}), provider("ptq", "out"), TOKENS, LABELS)
    with pytest.raises(TypeError, match=r"cannot multiply by a WithAux\. Qwix acts"):
        model.out(model.wte(TOKENS), LABELS)
