"""A head whose matmul is overridden gives what the layer that it replaces gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jaxloss
from jaxloss.flax import CrossEntropyHead, LinenCrossEntropyHead, _overrides
from tests import oracle
from tests.flax.heads import linen_head, nnx_head
from tests.helpers import close, head_problem, near

HIDDEN, TABLE, BIAS, LABELS = head_problem((2, 5), 4, 12, 10)
OPTIONS = {"num_classes": 10, "softcap": 6.0}


def rounded(x, kernel, *args, **options):
    return lax.dot_general(jnp.round(x * 4) / 4, 2 * kernel, *args, **options)


@pytest.mark.parametrize("build", [nnx_head, linen_head])
@pytest.mark.slow
def test_a_dot_general_of_its_own(build):
    parameters = {"kernel": TABLE.T, "bias": BIAS}

    def ours(parameters):
        return build(parameters, 4, 12, dot_general=rounded, **OPTIONS)

    def logits(parameters):
        return nn.Dense(12, dot_general=rounded).apply({"params": parameters}, HIDDEN)

    got = jax.value_and_grad(lambda p: ours(p)(HIDDEN, LABELS, z_loss=0.1))(parameters)
    loss = functools.partial(jaxloss.cross_entropy, labels=LABELS, z_loss=0.1, **OPTIONS)
    jax.tree.map(near, got, jax.value_and_grad(lambda p: loss(logits(p)))(parameters))

    head, z, mask = ours(parameters), logits(parameters), np.arange(5) != 1
    close(head.logits(HIDDEN)[..., :10], 6 * np.tanh(z[..., :10] / 6))
    log_p, entropy = head.log_probs(HIDDEN, LABELS, mask=mask, return_entropy=True)
    close(log_p, -oracle.dense(z, LABELS, mask=mask, reduction="none", **OPTIONS).loss)
    close(log_p, head.log_probs(HIDDEN, LABELS, mask=mask))
    close(entropy, oracle.entropy(oracle.wide(z)[..., :10], softcap=6) * (mask & (LABELS >= 0)))


def test_a_dot_general_module_keeps_its_place_in_the_checkpoint():
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, *args, **options):
            return lax.dot_general(*args, **options) * self.param("scale", lambda _: 3.0)

    dense, head = (each(12, dot_general_cls=Scaled) for each in (nn.Dense, LinenCrossEntropyHead))
    variables = dense.init(jax.random.key(0), HIDDEN)
    jax.tree.map(close, head.init(jax.random.key(0), HIDDEN, LABELS), variables)
    want = jaxloss.cross_entropy(dense.apply(variables, HIDDEN), LABELS)
    close(head.apply(variables, HIDDEN, LABELS), want)


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_an_attend_of_its_own(kind, caplog):
    class Scaled(nnx.Embed if kind == "nnx" else nn.Embed):
        def attend(self, query):
            return super().attend(query) / 2

    if kind == "nnx":
        embed, head = Scaled(12, 4, rngs=nnx.Rngs(0)), CrossEntropyHead(4, 12, tied=True)
    else:
        embed = Scaled(12, 4).bind({"params": {"embedding": TABLE}})
        head = LinenCrossEntropyHead(12, tied=True).bind({})
    _overrides.log_unfused.cache_clear()
    close(
        head(HIDDEN, LABELS, embedding=embed), jaxloss.cross_entropy(embed.attend(HIDDEN), LABELS)
    )
    close(head.logits(HIDDEN, embedding=embed), embed.attend(HIDDEN))
    assert caplog.text.count("Scaled has an attend of its own") == 1


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_promote_dtype_of_its_own(kind):
    def quantised(arrays, **_):
        return [jnp.round(x * 2) / 2 for x in arrays]

    if kind == "nnx":
        embed = nnx.Embed(12, 4, promote_dtype=quantised, rngs=nnx.Rngs(0))
        head = CrossEntropyHead(4, 12, tied=True)
    else:
        embed = nn.Embed(12, 4, promote_dtype=lambda *arrays, **_: quantised(arrays))
        embed = embed.bind({"params": {"embedding": TABLE}})
        head = LinenCrossEntropyHead(12, tied=True).bind({})
    close(head.logits(HIDDEN, embedding=embed), embed.attend(HIDDEN))


@pytest.mark.parametrize("method", ["attend", "__call__"])
def test_an_interceptor_unfuses_the_head_only_if_it_changes_attend(method):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, hidden):
            embed = nn.Embed(12, 4, name="table")
            return LinenCrossEntropyHead(12, tied=True)(hidden, LABELS, embedding=embed)

    def triple(call, args, keywords, context):
        chosen = context.module.name == "table" and context.method_name == method
        return 3 * call(*args, **keywords) if chosen else call(*args, **keywords)

    loss = functools.partial(Model().apply, {"params": {"table": {"embedding": TABLE}}})
    with nn.intercept_methods(triple):
        want = oracle.linear(HIDDEN, TABLE * (3 if method == "attend" else 1), LABELS).loss
        close(loss(HIDDEN), want)
        assert ("run_head" in str(jax.make_jaxpr(loss)(HIDDEN))) == (method != "attend")


def test_nan_in_an_ignored_row_of_an_unfused_head():
    def gradient(hidden):
        def loss(kernel):
            head = nnx_head({"kernel": kernel, "bias": BIAS}, 4, 12, dot_general=rounded)
            return head(hidden, abs(LABELS) % 10, mask=np.arange(5) != 1)

        return jax.grad(loss)(TABLE.T)

    def spoilt(token):
        return jnp.asarray(HIDDEN).at[0, token, 0].set(np.nan)

    close(gradient(spoilt(1)), gradient(HIDDEN))
    assert np.isnan(gradient(spoilt(0))).any()


@pytest.mark.parametrize("factor", [None, 2])
def test_a_patch_unfuses_the_head_only_if_it_changes_the_matmul(factor, monkeypatch):
    head, original = nnx_head({"kernel": TABLE.T, "bias": BIAS}, 4, 12), lax.dot_general

    def dot_general(*args, **options):
        result = original(*args, **options)
        return result if factor is None else factor * result

    with monkeypatch.context() as patch:
        patch.setattr(lax, "dot_general", dot_general)
        close(head(HIDDEN, LABELS), oracle.linear(HIDDEN, TABLE * (factor or 1), LABELS, BIAS).loss)
        assert ("run_head" in str(jax.make_jaxpr(head)(HIDDEN, LABELS))) == (factor is None)
    close(head(HIDDEN, LABELS), oracle.linear(HIDDEN, TABLE, LABELS, BIAS).loss)


@pytest.mark.parametrize("build", [nnx_head, linen_head])
def test_a_softcap_of_zero_is_none(build):
    heads = [build({"kernel": TABLE.T, "bias": BIAS}, 4, 12, softcap=cap) for cap in (0, None)]
    close(*(head(HIDDEN, LABELS) for head in heads))
    close(*(head.logits(HIDDEN) for head in heads))


@pytest.mark.slow
@pytest.mark.parametrize("build", [nnx_head, linen_head])
@pytest.mark.parametrize("overridden", [False, True])
def test_the_methods_for_post_training(build, overridden):
    """The overriding matmul doubles the kernel."""
    mask, ids = np.arange(5) != 1, np.stack([LABELS, np.full_like(LABELS, 3)], -1)
    given = {"mask": mask, "temperature": np.where(mask, np.float32([[2], [0.5]]), 0)}
    given["adapter"] = HIDDEN[0, :4, :2], TABLE.T[:2] / 4
    reduce = {"with_entropy": True, "weights": np.float32([[1], [3]]), "return_log_probs": True}

    def loss(log_p, entropy, advantage):
        return -advantage * jnp.exp(log_p) - entropy

    def doubling(x, kernel, *args, **options):
        return lax.dot_general(x, 2 * kernel, *args, **options)

    def by_methods(kernel):
        options = OPTIONS | ({"dot_general": doubling} if overridden else {})
        head = build({"kernel": kernel / (1 + overridden), "bias": BIAS}, 4, 12, **options)
        return (
            head.token_loss(loss, HIDDEN, LABELS, np.arange(5.0), **given, **reduce),
            head.log_probs_at(HIDDEN, ids, **given),
            head(HIDDEN, LABELS, **given),
            head.top_k(HIDDEN, 3, **given),
            jax.nn.log_softmax(head.logits(HIDDEN, adapter=given["adapter"])).max(-1),
        )

    def by_functions(kernel):
        options, arrays = OPTIONS | given | {"bias": BIAS}, (HIDDEN, kernel)
        return (
            jaxloss.linear_token_loss(loss, *arrays, LABELS, np.arange(5.0), **options, **reduce),
            jaxloss.linear_log_probs_at(*arrays, ids, **options),
            jaxloss.linear_cross_entropy(*arrays, LABELS, **options),
            jaxloss.linear_top_k(*arrays, 3, **options),
            jaxloss.linear_top_k(*arrays, 1, **options | {"mask": None, "temperature": 1})[0][
                ..., 0
            ],
        )

    def total(function, kernel):
        results = function(kernel)
        return sum((x**2).sum() for x in jax.tree.leaves(results[:3])), results

    got, want = (
        jax.jit(jax.grad(functools.partial(total, f), has_aux=True))(TABLE.T)
        for f in (by_methods, by_functions)
    )
    jax.tree.map(near, got, want)
