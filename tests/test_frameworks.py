"""The examples of `docs/frameworks.md` give what the frameworks' own losses do.

So do the recipes that need the same extra.
"""

import dataclasses
import importlib.util
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import config as flax_config
from flax import linen as nn
from flax import nnx

import jaxloss
from bench.programs import collectives
from tests.helpers import close, cpu_mesh
from tests.test_docs import FRAMEWORKS, RECIPES, defined_by
from tests.test_recipes import check, nll, normal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(tunix|qwix)[.].*"),
    # Tunix finds its mesh in no other way.
    pytest.mark.filterwarnings("ignore:`with mesh.` context manager:DeprecationWarning"),
]


SIZES = dict(vocab_size=1000, embed_dim=32, hidden_dim=64, num_heads=4, num_kv_heads=2, head_dim=8)
TEXT = np.random.default_rng(0).integers(0, 1000, (8, 17))


def require(*packages):
    if not all(map(importlib.util.find_spec, packages)):
        pytest.skip("needs the frameworks extra")


def assert_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        close(a, b)


def auto_mesh(**axes):
    return cpu_mesh(tuple(axes.values()), names=tuple(axes))


@pytest.fixture(autouse=True, scope="module")
def as_the_frameworks_expect():
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_rank_promotion("allow"):
        yield


def test_graph_attention_in_jraph():
    require("jraph")
    import jraph

    recipe, rng = defined_by(RECIPES["Graph attention in jraph"]), np.random.default_rng(0)
    senders, receivers = rng.integers(6, size=(2, 20))
    counts = np.array([6]), np.array([20])
    graph = jraph.GraphsTuple(normal(6, 4), None, receivers, senders, None, *counts)
    padded = jax.device_put(jraph.pad_with_graphs(graph, n_node=8, n_edge=32))
    labels = rng.integers(3, size=8)

    def attend(weight, graph, softmax):
        layer = jraph.GraphNetwork(
            update_edge_fn=lambda edges, senders, receivers, _: senders @ weight,
            attention_logit_fn=lambda edges, _, nodes, __: (edges * (nodes @ weight)).sum(-1),
            attention_normalize_fn=softmax,
            attention_reduce_fn=lambda edges, attention: edges * attention[:, None],
            update_node_fn=lambda nodes, sent, received, _: received,
        )
        return layer(graph).nodes

    check(
        lambda w: recipe.node_loss(attend(w, padded, jaxloss.segment_softmax), labels, padded),
        lambda w: nll(attend(w, graph, jraph.segment_softmax), labels[:6]).mean(),
        normal(4, 3),
    )


def test_keras(monkeypatch, tmp_path):
    require("keras")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Importing Keras writes its settings there.
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras

    x, sample_weight = normal(64, 8), np.random.default_rng(0).random(64, np.float32)
    y = x[:, :3].argmax(-1)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), loss=defined_by(RECIPES["Keras"]).keras_loss)
    history = model.fit(x, y, sample_weight=sample_weight, batch_size=64, epochs=10, verbose=0)
    first, *_, last = history.history["loss"]
    assert np.isclose(first, (2 / 3) ** 2 * np.log(3) * sample_weight.mean())  # Each p is 1/3.
    assert last < first / 2


@pytest.fixture(scope="module")
def page():
    """The names that the page defines."""
    require("tunix", "equinox")
    flag = "flax_always_shard_variable"  # Importing Tunix's models turns it off.
    before = getattr(flax_config, flag)
    try:
        yield defined_by(FRAMEWORKS)
    finally:
        flax_config.update(flag, before)


@pytest.fixture(scope="module")
def qwen(page):
    """A small Qwen3 on a 4 x 2 mesh, trained with Tunix's loss and with the page's."""
    from tunix.models.qwen3.model import ModelConfig, Qwen3
    from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

    rng, mesh = np.random.default_rng(0), auto_mesh(fsdp=4, tp=2)
    config = ModelConfig(num_layers=1, rope_theta=10000, norm_eps=1e-6, **SIZES)
    training = TrainingConfig(eval_every_n_steps=100, gradient_accumulation_steps=2)

    @nnx.jit
    def new_model():
        rngs = nnx.Rngs(0)
        graph, state = nnx.split(Qwen3(config, rngs=rngs))
        # Some weights start at zero, where they would get no gradient.
        state = jax.tree.map(lambda x: x + 0.1 * rngs.normal(x.shape), state)
        placed = jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state))
        return nnx.merge(graph, placed)

    def new_batch():
        present = np.arange(12) < rng.integers(6, 13, (8, 1))  # The rest is padding, with the id 0.
        return {
            "input_tokens": rng.integers(1, 1000, (8, 12)) * present,
            "input_mask": present & (np.arange(12) >= 4),  # The prompt has four tokens.
            "positions": page.build_positions_from_mask(present),
            "attention_mask": page.make_causal_attn_mask(present),
        }

    batches = [new_batch() for _ in range(6)]

    def train_both_ways(start, rate):
        default, fused = nnx.clone(start), nnx.clone(start)
        PeftTrainer(default, optax.sgd(rate), training).train(batches)
        PeftTrainer(fused, optax.sgd(rate), training).with_loss_fn(page.fused_loss).train(batches)
        return default, fused

    with mesh:
        default, fused = train_both_ways(new_model(), 0.1)
    return types.SimpleNamespace(
        mesh=mesh,
        config=config,
        batches=batches,
        new_model=new_model,
        train_both_ways=train_both_ways,
        default=default,
        fused=fused,
        default_loss=PeftTrainer(default, optax.sgd(0.1), training).loss_fn,
    )


def distances(model, other):
    leaves = (jax.tree.leaves(nnx.state(each)) for each in (model, other))
    return [np.abs(a - b).max() for a, b in zip(*leaves, strict=True)]


def compiled(gradient, parameters, *batch):
    placed = jax.tree.map(lambda x: x.sharding, parameters)
    return jax.jit(gradient, out_shardings=placed).lower(parameters, *batch).compile()


def tunix_step(qwen, loss):
    graph, state = nnx.split(qwen.fused)
    batch = jax.device_put(qwen.batches[0], jax.NamedSharding(qwen.mesh, jax.P("fsdp")))
    step = jax.grad(lambda state, batch: loss(nnx.merge(graph, state), **batch))
    with qwen.mesh:
        return compiled(step, state, batch)


def test_tunix_reaches_the_same_weights(qwen):
    assert_close(nnx.state(qwen.fused), nnx.state(qwen.default))
    with qwen.mesh:
        assert min(distances(qwen.fused, qwen.new_model())) > 1e-4  # Far above that tolerance.


def test_log_probs_are_those_of_tunix(page, qwen):
    from tunix.rl.common import compute_per_token_logps

    prompts, completions = np.split(qwen.batches[0]["input_tokens"], [4], axis=1)
    with qwen.mesh:
        ours = nnx.jit(page.completion_log_probs)(qwen.fused, prompts, completions, 0.7)
        theirs = compute_per_token_logps(
            *nnx.split(qwen.fused), prompts, completions, pad_id=0, eos_id=1, temperature=0.7
        )
    assert_close(ours, np.where(completions != 0, theirs, 0))


def test_the_tunix_step_drops_the_models_logits_and_keeps_the_classes_split(page, qwen):
    logits = re.compile(r"f32\[\d+,1[12],(500|1000)\]")
    assert logits.search(tunix_step(qwen, qwen.default_loss).as_text())
    program = tunix_step(qwen, page.fused_loss)
    assert not logits.search(program.as_text())
    assert max(each.entries for each in collectives(program)) <= 500 * 32


def test_a_tied_tunix_model_with_lora_reaches_the_same_adapters(qwen):
    import qwix
    from tunix.models.qwen3.model import Qwen3

    def new_model():
        config = dataclasses.replace(qwen.config, use_tied_embedding=True)
        model = Qwen3(config, rngs=nnx.Rngs(0))
        lora = qwix.LoraProvider(module_path=".*(q|k|v)_proj", rank=4, alpha=8.0)
        inputs = model.get_model_input()
        model = qwix.apply_lora_to_model(model, lora, rngs=nnx.Rngs(1), **inputs)
        graph, state = nnx.split(model)
        placed = jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state))
        return nnx.merge(graph, placed)

    with qwen.mesh:
        start = nnx.jit(new_model)()
        default, fused = qwen.train_both_ways(start, 1.0)
    assert max(distances(fused, start)) > 1e-3
    assert_close(nnx.state(fused), nnx.state(default))


def test_gemma_matches_with_its_soft_cap(page, qwen):
    from tunix.models.gemma import model as gemma

    sizes = {name.replace("vocab_size", "num_embed"): size for name, size in SIZES.items()}
    config = dataclasses.replace(
        gemma.ModelConfig.gemma2_2b(), num_layers=1, final_logit_softcap=0.1, **sizes
    )

    @nnx.jit
    def losses(batch):
        model, tokens = gemma.Gemma(config, rngs=nnx.Rngs(0)), batch["input_tokens"]
        inputs = tokens, batch["positions"], batch["attention_mask"]
        hidden, weight = page.hidden_and_weight(model, *inputs)
        arrays, mask = (hidden[:, :-1], weight, tokens[:, 1:]), batch["input_mask"][:, 1:]
        return (
            qwen.default_loss(model, **batch),
            jaxloss.linear_cross_entropy(*arrays, mask=mask, softcap=model.final_logits_softcap),
            jaxloss.linear_cross_entropy(*arrays, mask=mask),
        )

    theirs, capped, uncapped = losses(qwen.batches[0])
    assert_close(capped, theirs)
    assert abs(uncapped - theirs) > 1e-4


def test_logical_rules_give_the_dense_layers_result_and_keep_everything_split(page):
    rules = (
        ("batch", ("data", "fsdp", "expert")),
        ("length", ("sequence", "context")),
        ("embed", ("fsdp", "sequence", "context", "expert")),
        ("vocab", "tensor"),
    )

    def annotated(*names):
        return nn.with_logical_partitioning(nn.initializers.normal(0.2), names)

    class Decoder(nn.Module):
        fused: bool = True

        @nn.compact
        def __call__(self, tokens, labels, mask):
            hidden = nn.Embed(1000, 32, embedding_init=annotated("vocab", None))(tokens)
            hidden = nn.with_logical_constraint(jnp.tanh(hidden), ("batch", "length", None))
            if self.fused:
                return page.output_head(1000)(hidden, labels, mask=mask)
            dense = nn.Dense(1000, False, kernel_init=annotated("embed", "vocab"), name="output")
            return nll(dense(hidden), labels).mean(where=mask)

    mesh = auto_mesh(data=1, stage=1, fsdp=2, sequence=1, context=2, tensor=2, expert=1)
    example = TEXT[:, :-1], TEXT[:, 1:], np.random.default_rng(0).random((8, 16)) < 0.8
    with jax.set_mesh(mesh), nn.logical_axis_rules(rules):
        batch = jax.device_put(example, nn.logical_to_mesh_axes(("batch", "length")))
        boxed = jax.jit(Decoder(fused=False).init)(jax.random.key(0), *batch)
        shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh)
        variables = jax.device_put(nn.unbox(boxed), shardings)
        steps = (jax.jit(jax.value_and_grad(Decoder(fused).apply)) for fused in (True, False))
        assert_close(*(step(variables, *batch) for step in steps))
        found = collectives(compiled(jax.grad(Decoder().apply), variables, *batch))
    assert max(each.entries for each in found) <= 500 * 32
    assert "all-to-all" not in {each.name for each in found}


def test_equinox(page):
    import equinox as eqx

    class LanguageModel(eqx.Module):
        embed: eqx.nn.Embedding
        body: eqx.nn.MLP
        head: eqx.nn.Linear

        def hidden(self, sequence):
            return jax.vmap(self.body)(jax.vmap(self.embed)(sequence))

    def plain(model, tokens):
        logits = jax.vmap(jax.vmap(model.head))(jax.vmap(model.hidden)(tokens[:, :-1]))
        return nll(logits, tokens[:, 1:]).mean()

    keys = jax.random.split(jax.random.key(0), 3)
    model = LanguageModel(
        eqx.nn.Embedding(1000, 32, key=keys[0]),
        eqx.nn.MLP(32, 32, width_size=64, depth=1, key=keys[1]),
        eqx.nn.Linear(32, 1000, key=keys[2]),
    )
    steps = (eqx.filter_jit(eqx.filter_value_and_grad(f)) for f in (page.equinox_loss, plain))
    assert_close(*(step(model, TEXT) for step in steps))
