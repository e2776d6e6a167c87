"""The NNX and Linen heads on one device."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx

import jaxloss
from jaxloss.flax import CrossEntropyHead, CrossEntropyMetric, LinenCrossEntropyHead
from tests import oracle
from tests.flax.heads import NnxModel, build, linen_head, nnx_head
from tests.helpers import close, every_option, head_problem, near

FEATURES, CLASSES = 8, 20
HIDDEN, TABLE, BIAS, LABELS = head_problem((2, 5), FEATURES, CLASSES, classes=17)
TOKENS = np.arange(10).reshape(2, 5)
OWN = {"kernel": jnp.asarray(TABLE.T), "bias": jnp.asarray(BIAS)}

kinds = pytest.mark.parametrize("kind", ["nnx", "linen"])
makers = pytest.mark.parametrize("make", [nnx_head, linen_head])
tying = pytest.mark.parametrize("tied", [False, True])


def test_both_heads_have_the_same_options():
    nnx_options = inspect.signature(CrossEntropyHead.__init__).parameters
    only_nnx = {"self", "in_features", "out_features", "kernel_metadata", "bias_metadata", "rngs"}
    fields = {f.name: f.default for f in dataclasses.fields(LinenCrossEntropyHead)}
    assert (
        set(fields) - {"features", "dot_general_cls", "name", "parent"}
        == set(nnx_options) - only_nnx
    )
    for name in set(nnx_options) - only_nnx - {"kernel_init"}:
        assert fields[name] == nnx_options[name].default, name


@makers
@tying
def test_every_option_reaches_the_loss(make, tied):
    options = every_option(LABELS.shape, CLASSES, 17)
    fixed = {k: options[k] for k in ("softcap", "num_classes", "label_smoothing", "z_loss")}
    call = {k: v for k, v in options.items() if k not in fixed}
    parameters, table = ({"bias": OWN["bias"]}, TABLE) if tied else (OWN, None)
    labels = np.where(LABELS < 0, 3, LABELS)
    head = make(parameters, FEATURES, CLASSES, tied=tied, use_bias=True, ignore_index=3, **fixed)

    def want(**more):
        return oracle.dense(HIDDEN @ TABLE.T + BIAS, labels, ignore_index=3, **options | more).loss

    close(head(HIDDEN, labels, embedding=table, **call), want())
    more = {"label_smoothing": 0.0, "z_loss": 0.5, "normalizer": 4}
    loss, metrics = head(HIDDEN, labels, embedding=table, return_metrics=True, **call, **more)
    close(loss, want(**more))
    close(metrics.loss_sum, loss * 4)
    close(head(HIDDEN, labels, embedding=table, reduction="none", **call), want(reduction="none"))

    logits = head.logits(HIDDEN, embedding=table)
    assert np.isneginf(logits[..., 17:]).all()
    close(logits[..., :17], 5 * np.tanh((HIDDEN @ TABLE.T + BIAS) / 5)[..., :17], atol=1e-5)
    call = {"mask": options["mask"], "temperature": 0.7}
    log_p, entropy = head.log_probs(HIDDEN, labels, embedding=table, return_entropy=True, **call)
    close(-log_p, jaxloss.cross_entropy(logits, labels, ignore_index=3, reduction="none", **call))
    assert ((entropy > 0) == (log_p < 0)).all()


@makers
@pytest.mark.parametrize("option", [{"chunk_size": 0}, {"schedule": "?"}, {"implementation": "?"}])
def test_the_options_that_change_no_result_arrive(make, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make(OWN, FEATURES, CLASSES, **option)(HIDDEN, LABELS)


@kinds
@tying
def test_checkpoints_pass_both_ways(kind, tied, tmp_path):
    plain, plain_logits = build(kind, CLASSES, FEATURES, tied, None)
    fused, fused_loss = build(kind, CLASSES, FEATURES, tied, {})
    jax.tree.map(np.testing.assert_array_equal, plain, fused)  # The same seed, the same start.

    trained = jax.tree.map(lambda x: x + jnp.cos(jnp.arange(x.size)).reshape(x.shape), plain)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", trained)
        checkpointer.wait_until_finished()
        loaded = checkpointer.restore(tmp_path / "plain", fused)
        checkpointer.save(tmp_path / "fused", loaded)
        checkpointer.wait_until_finished()
        back = checkpointer.restore(tmp_path / "fused", plain)
    jax.tree.map(np.testing.assert_array_equal, back, trained)

    def unfused(parameters):
        logits = plain_logits(parameters, TOKENS, LABELS)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS.clip(0))
        return losses.mean(where=LABELS >= 0), logits

    got = jax.jit(jax.value_and_grad(lambda p: fused_loss(p, TOKENS, LABELS), has_aux=True))(loaded)
    jax.tree.map(near, got, jax.jit(jax.value_and_grad(unfused, has_aux=True))(trained))


def test_the_stored_names_and_shapes():
    """Checkpoints rest on these."""
    own = {"kernel": (FEATURES, CLASSES), "bias": (CLASSES,)}
    for options, want in [
        ({}, own),
        ({"use_bias": False}, {"kernel": own["kernel"]}),
        ({"tied": True}, {}),
        ({"tied": True, "use_bias": True}, {"bias": own["bias"]}),
    ]:
        state = nnx.state(CrossEntropyHead(FEATURES, CLASSES, rngs=nnx.Rngs(0), **options))
        table = TABLE if options.get("tied") else None
        variables = LinenCrossEntropyHead(CLASSES, **options).init(
            jax.random.key(0), HIDDEN, embedding=table, method="logits"
        )
        for parameters in (nnx.to_pure_dict(state), variables.get("params", {})):
            assert jax.tree.map(jnp.shape, parameters) == want


@makers
def test_mixed_precision(make):
    half, rounded = HIDDEN.astype(jnp.bfloat16), TABLE.astype(jnp.bfloat16).astype(float)

    def loss(parameters, hidden, **options):
        return make(parameters, FEATURES, CLASSES, **options)(hidden, LABELS)

    got, gradients = jax.value_and_grad(loss)(OWN, HIDDEN, dtype=jnp.bfloat16)
    logits = half.astype(float) @ rounded.T + BIAS
    close(got, oracle.dense(logits, LABELS).loss)
    close(make(OWN, FEATURES, CLASSES, dtype=jnp.bfloat16).logits(HIDDEN), logits, atol=1e-5)
    assert {x.dtype.name for x in jax.tree.leaves((got, gradients))} == {"float32"}
    # With no dtype the types promote, as in Flax's own layers.
    close(loss(OWN, half), oracle.dense(half.astype(float) @ TABLE.T + BIAS, LABELS).loss)


def test_a_tied_head_takes_the_type_of_its_embed_module():
    embed = nnx.Embed(CLASSES, FEATURES, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    table = embed.embedding[...]
    linen = nn.Embed(CLASSES, FEATURES, dtype=jnp.bfloat16).bind({"params": {"embedding": table}})
    want = HIDDEN.astype(jnp.bfloat16).astype(float) @ oracle.wide(table.astype(jnp.bfloat16)).T
    for make, module in ((nnx_head, embed), (linen_head, linen)):
        close(make({}, FEATURES, CLASSES, tied=True).logits(HIDDEN, embedding=module), want)


def test_an_initialiser_that_needs_a_concrete_key():
    def init(key, shape, dtype):
        return np.random.default_rng(np.asarray(jax.random.key_data(key))).random(shape, "float32")

    variables = LinenCrossEntropyHead(3, kernel_init=init).init(jax.random.key(0), [[1.0]], [0])
    assert variables["params"]["kernel"].shape == (1, 3)


@makers
def test_a_call_without_labels_points_to_the_logits(make):
    with pytest.raises(TypeError, match=r"CrossEntropyHead gives the loss.*its logits method"):
        make(OWN, FEATURES, CLASSES)(HIDDEN)


def test_parameter_type():
    head = CrossEntropyHead(FEATURES, CLASSES, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    linen = LinenCrossEntropyHead(CLASSES, param_dtype=jnp.bfloat16)
    leaves = jax.tree.leaves((nnx.state(head), linen.init(jax.random.key(0), HIDDEN, LABELS)))
    assert [x.dtype.name for x in leaves] == ["bfloat16"] * 4


def test_a_square_kernel_needs_no_layout():
    hidden, table, bias, labels = head_problem((6,), 7, 7)
    want = oracle.dense(hidden @ table.T, labels).loss
    close(nnx_head({"kernel": table.T, "bias": 0 * bias}, 7, 7)(hidden, labels), want)
    close(CrossEntropyHead(7, 7, tied=True)(hidden, labels, embedding=nnx.Param(table)), want)


def test_linen_transforms_and_tools():
    variables, want = {"params": OWN}, oracle.dense(HIDDEN @ TABLE.T + BIAS, LABELS).loss
    for lift in (nn.remat, nn.jit):
        close(lift(LinenCrossEntropyHead)(CLASSES).apply(variables, HIDDEN, LABELS), want)
    head = LinenCrossEntropyHead(CLASSES)
    _, state = head.apply(variables, HIDDEN, LABELS, capture_intermediates=True)
    close(state["intermediates"]["__call__"][0], want)
    assert "kernel" in head.tabulate(jax.random.key(0), HIDDEN, LABELS)


@tying
def test_an_nnx_training_loop(tied):
    model = NnxModel(CLASSES, FEATURES, tied, {"dtype": jnp.bfloat16})
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    epoch = nnx.MultiMetric(
        loss=CrossEntropyMetric(),
        accuracy=CrossEntropyMetric("accuracy"),
        other=nnx.metrics.Average(),
    )

    @nnx.jit
    def step(model, optimizer, epoch):
        def loss(model):
            table = model.wte if tied else None
            return model.out(model.wte(TOKENS), LABELS, embedding=table, return_metrics=True)

        (value, metrics), gradients = nnx.value_and_grad(loss, has_aux=True)(model)
        optimizer.update(model, gradients)
        epoch.update(metrics=metrics, values=value)

    results = []
    for _ in range(2):
        epoch.reset()
        for _ in range(40):
            step(model, optimizer, epoch)
        results.append(epoch.compute())
        close(results[-1]["loss"], results[-1]["other"])
    assert results[1]["loss"] < results[0]["loss"] / 4 and results[1]["accuracy"] == 1


def test_metrics_weigh_tokens_and_take_stacks():
    logits, labels = HIDDEN @ TABLE.T, np.where(TOKENS < 3, -100, LABELS)
    _, whole = jaxloss.cross_entropy(logits, labels, z_loss=0.1, return_metrics=True)
    names = ("loss", "accuracy", "perplexity", "weight_sum", "invalid")
    epoch = nnx.MultiMetric(**{name: CrossEntropyMetric(name, "step") for name in names})
    _, stack = jax.vmap(lambda *a: jaxloss.cross_entropy(*a, z_loss=0.1, return_metrics=True))(
        logits, labels
    )
    for steps in ([stack], [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(2)]):
        epoch.reset()
        for step in steps:
            epoch.update(step=step)
        for name, value in epoch.compute().items():
            close(value, getattr(whole, name))
    with pytest.raises(TypeError, match="update needs step="):
        epoch.update(step=whole.loss)
    with pytest.raises(ValueError, match="quantity must be one of"):
        CrossEntropyMetric("ppl")


@makers
@pytest.mark.parametrize(
    ("options", "call", "error", "message"),
    [
        ({"tied": True}, {}, TypeError, "needs embedding="),
        ({}, {"embedding": TABLE}, TypeError, "set tied=True"),
        ({"tied": True}, {"embedding": TABLE.T}, ValueError, r"embedding to be \(20, 8\)"),
        ({"tied": True}, {"embedding": TABLE[:19]}, ValueError, r"got \(19, 8\)"),
        ({"tied": True}, {"embedding": {"embedding": TABLE}}, TypeError, "Embed module.*got dict"),
        ({}, {"hidden": LABELS}, TypeError, "floating hidden states"),
        ({"num_classes": 21}, {}, ValueError, "num_classes must lie"),
        ({"softcap": -1}, {}, ValueError, "softcap must be"),
    ],
    ids=range(8),
)
def test_bad_arguments(make, options, call, error, message):
    head = make({} if options.get("tied") else OWN, FEATURES, CLASSES, **options)
    call = {"hidden": HIDDEN} | call
    with pytest.raises(error, match=message):
        head(labels=LABELS, **call)
    with pytest.raises(error, match=message):
        head.logits(**call)


def test_parameters_need_rngs():
    with pytest.raises(TypeError, match="needs rngs="):
        CrossEntropyHead(FEATURES, CLASSES)
