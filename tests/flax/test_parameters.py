"""A head reads its parameters as the layer that it replaces does, and passes over none."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

from jaxloss.flax import CrossEntropyHead, CrossEntropyMetric, LinenCrossEntropyHead
from tests import oracle
from tests.flax.heads import linen_head, nnx_head
from tests.helpers import close, head_problem, near

HIDDEN, TABLE, BIAS, LABELS = head_problem((2, 5), 4, 12)
OWN = {"kernel": jnp.asarray(TABLE.T), "bias": jnp.asarray(BIAS)}
ADAPTER = HIDDEN[0, :2].T, TABLE.T[:2] / 4
makers = pytest.mark.parametrize("make", [nnx_head, linen_head])


class Doubled(nnx.Param):
    def get_value(self, **index):
        return 2 * super().get_value(**index)


# How to make a parameter, and the defaults in force.
VARIABLES = {
    "hook": (functools.partial(nnx.Param, on_get_value=lambda _, x: 2 * x), {}),
    "subclass": (Doubled, {}),
    "hijax": (nnx.Param, {"hijax": True}),
    "ref": (nnx.Param, {"ref": True}),
    "both": (nnx.Param, {"hijax": True, "ref": True}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Variable hooks are deprecated")
@pytest.mark.parametrize("kind", VARIABLES)
def test_every_kind_of_variable(kind):
    param, defaults = VARIABLES[kind]
    with nnx.var_defaults(**defaults) if defaults else contextlib.nullcontext():
        rngs = nnx.Rngs(0)
        head, linear = CrossEntropyHead(4, 12, rngs=rngs), nnx.Linear(4, 12, rngs=rngs)
        head.kernel = linear.kernel = param(OWN["kernel"])
        head.bias = linear.bias = param(OWN["bias"])
        embed, tied = nnx.Embed(12, 4, rngs=rngs), CrossEntropyHead(4, 12, tied=True)
        embed.embedding = param(jnp.asarray(TABLE))

        want = oracle.dense(linear(HIDDEN), LABELS).loss
        close(head.logits(HIDDEN), linear(HIDDEN))
        for table in (embed, embed.embedding):
            got = tied(HIDDEN, LABELS, embedding=table)
            close(got, oracle.dense(embed.attend(HIDDEN), LABELS).loss)

        metric = CrossEntropyMetric()
        for _ in range(2):
            metric.reset()
            metric.update(metrics=head(HIDDEN, LABELS, return_metrics=True)[1])
            close(metric.compute(), want)

        def step(head, metric):
            loss, metrics = head(HIDDEN, LABELS, return_metrics=True)
            if "hijax" not in defaults:  # Later versions of Flax cannot update these under jit.
                metric.update(metrics=metrics)
            return loss

        if kind != "both":  # Under jit, nnx.Linear fails with these too.
            close((jax.jit if defaults else nnx.jit)(step)(head, metric), want)
            close(metric.compute(), want)


def halves(arrays, dtype):
    assert dtype == jnp.float32
    return [jnp.round(x * 2) / 2 for x in arrays]


@makers
@pytest.mark.parametrize("dot_general", [lax.dot_general, functools.partial(lax.dot_general)])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": jnp.float32, "promote_dtype": halves},
        {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
        {"preferred_element_type": jnp.bfloat16},
    ],
    ids=["promoted", "widened", "rounded"],
)
def test_the_types_of_nnx_linear(make, dot_general, options):
    options = options | {"dot_general": dot_general}
    linear = nnx.Linear(4, 12, rngs=nnx.Rngs(0), **options)
    nnx.update(linear, OWN)
    if make is linen_head and "promote_dtype" in options:
        options["promote_dtype"] = lambda *arrays, dtype: halves(arrays, dtype)
    head = make(OWN, 4, 12, **options)
    close(head.logits(HIDDEN), linear(HIDDEN))
    close(head(HIDDEN, LABELS), oracle.dense(linear(HIDDEN), LABELS).loss)
    fused = "run_head" in str(jax.make_jaxpr(lambda: head(HIDDEN, LABELS))())
    assert fused == (dot_general is lax.dot_general)


@makers
@pytest.mark.parametrize("precision", ["highest", ("high", "default"), "F32_F32_F32"])
def test_a_high_precision_does_not_widen_dtype(make, precision):
    head = make(OWN, 4, 12, dtype=jnp.bfloat16, precision=precision)
    hidden, kernel = (oracle.wide(x.astype(jnp.bfloat16)) for x in (HIDDEN, TABLE.T))
    close(head.logits(HIDDEN), hidden @ kernel + BIAS, atol=1e-5)
    close(head(HIDDEN, LABELS), oracle.dense(hidden @ kernel + BIAS, LABELS).loss)


def test_a_high_precision_changes_no_step_in_half_precision():
    def program(precision):
        def loss(parameters, adapter):
            head = nnx_head(parameters, 4, 12, dtype=jnp.bfloat16, precision=precision)
            return head(HIDDEN, LABELS, adapter=adapter)

        return jax.jit(jax.grad(loss, (0, 1))).lower(OWN, ADAPTER).as_text()

    assert program("highest") == program(None)


def test_the_logits_round_an_adapter_as_the_loss_does():
    head = nnx_head(OWN, 4, 12, dtype=jnp.bfloat16, precision="highest")
    want = oracle.dense(head.logits(HIDDEN, adapter=ADAPTER), LABELS).loss
    close(head(HIDDEN, LABELS, adapter=ADAPTER), want)


def holding(kind, name, on_embed, base=lambda layer: layer, **options):
    """A head and its keywords, with one more parameter on it or on its `Embed`."""
    if kind == "nnx":
        head = base(CrossEntropyHead)(4, 12, tied=on_embed, rngs=nnx.Rngs(0), **options)
        embed = base(nnx.Embed)(12, 4, rngs=nnx.Rngs(0))
        setattr(embed if on_embed else head, name, nnx.LoRAParam(jnp.ones(2)))
    else:
        head = base(LinenCrossEntropyHead)(12, tied=on_embed, **options)
        head = head.bind({"params": {} if on_embed else OWN | {name: jnp.ones(2)}})
        embed = base(nn.Embed)(12, 4).bind({"params": {"embedding": TABLE, name: jnp.ones(2)}})
    return head, {"embedding": embed} if on_embed else {}


@pytest.mark.parametrize("kind", ["nnx", "linen"])
@pytest.mark.parametrize("on_embed", [False, True])
def test_a_parameter_that_the_head_would_not_read(kind, on_embed):
    def refused(name):
        return pytest.raises(ValueError, match=f"would pass over the parameters {name}")

    head, given = holding(kind, "scale", on_embed)
    for method in (functools.partial(head, labels=LABELS), head.logits):
        with refused("scale"):
            method(HIDDEN, **given)
    head.logits(HIDDEN, adapter=ADAPTER, **given)

    # A subclass or a matmul of the caller's may read what it holds, but not Qwix's adapter.
    lora = "embedding_lora_a" if on_embed else "kernel_lora_a"
    subclass = {"base": lambda layer: type("Mine", (layer,), {})}
    for options in (subclass, {"dot_general": functools.partial(lax.dot_general)}):
        for name in ("scale", lora):
            head, given = holding(kind, name, on_embed, **options)
            with refused(name) if name == lora else contextlib.nullcontext():
                head.logits(HIDDEN, **given)


@pytest.mark.parametrize("name", OWN)
def test_a_tied_linen_head_with_the_checkpoint_of_an_untied_one(name):
    with pytest.raises(ValueError, match=f"would pass over the parameters {name}"):
        linen_head({name: OWN[name]}, 4, 12, tied=True)(HIDDEN, LABELS, embedding=TABLE)


def test_a_linen_head_that_shares_its_scope():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, hidden):
            nn.share_scope(self, head := LinenCrossEntropyHead(12))
            return head.logits(hidden * self.param("scale", lambda _: 2.0))

    near(Model().apply({"params": OWN | {"scale": 2.0}}, HIDDEN), 2 * HIDDEN @ TABLE.T + BIAS)


@pytest.mark.parametrize(
    "option",
    [
        {"dot_general": functools.partial(lax.dot_general)},
        {"promote_dtype": lambda arrays, dtype: arrays},
        {"preferred_element_type": jnp.float32},
    ],
)
def test_options_that_an_attend_of_its_own_would_not_get(option):
    class Scaled(nnx.Embed):
        def attend(self, query):
            return super().attend(query) / 2

    head = CrossEntropyHead(4, 12, tied=True, **option)
    with pytest.raises(ValueError, match="must call attend"):
        head.logits(HIDDEN, embedding=Scaled(12, 4, rngs=nnx.Rngs(0)))
