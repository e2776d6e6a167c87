"""The examples of `docs/frameworks.md` run, and what the page says about them holds.

So do the recipes that need the same extra.
"""

import dataclasses
import importlib.util
import re
import types

import jax
import numpy as np
import optax
import pytest
from flax import config as flax_config
from flax import linen as nn
from flax import nnx

import jaxloss
from bench.programs import collectives
from tests.test_docs import FRAMEWORK_RECIPES, FRAMEWORKS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(tunix|qwix)[.].*"),
    # Tunix finds its mesh in no other way.
    pytest.mark.filterwarnings("ignore:`with mesh.` context manager:DeprecationWarning"),
]


def require(*packages):
    if not all(map(importlib.util.find_spec, packages)):
        pytest.skip("needs the frameworks extra")


@pytest.mark.parametrize("package", FRAMEWORK_RECIPES)
def test_recipes(package, monkeypatch, tmp_path):
    require(package)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Importing Keras writes its settings there.
    with jax.numpy_rank_promotion("allow"):
        exec(FRAMEWORK_RECIPES[package], {"__name__": "recipes"})


@pytest.fixture(scope="module")
def page():
    """The names that the page defines, after its own assertions have passed."""
    require("tunix", "equinox")
    names = {"__name__": "frameworks"}
    flag = "flax_always_shard_variable"  # Importing Tunix's models turns it off.
    before = getattr(flax_config, flag)
    try:
        with jax.default_device(jax.devices("cpu")[0]), jax.numpy_rank_promotion("allow"):
            exec(FRAMEWORKS, names)
            yield types.SimpleNamespace(**names)
    finally:
        flax_config.update(flag, before)


def distances(model, other):
    leaves = (jax.tree.leaves(nnx.state(each)) for each in (model, other))
    return [np.abs(a - b).max() for a, b in zip(*leaves, strict=True)]


def default_loss(page):
    return page.PeftTrainer(page.default, optax.sgd(0.1), page.training).loss_fn


def compiled(gradient, parameters, *batch):
    placed = jax.tree.map(lambda x: x.sharding, parameters)
    return jax.jit(gradient, out_shardings=placed).lower(parameters, *batch).compile()


def tunix_step(page, loss):
    graph, state = nnx.split(page.fused)
    batch = jax.device_put(page.batches[0], jax.NamedSharding(page.tunix_mesh, jax.P("fsdp")))
    step = jax.grad(lambda state, batch: loss(nnx.merge(graph, state), **batch))
    with page.tunix_mesh:
        return compiled(step, state, batch)


def test_training_moves_every_weight_far_more_than_the_page_tolerates(page):
    with page.tunix_mesh:
        assert min(distances(page.fused, page.new_qwen())) > 1e-4


def test_the_tunix_step_drops_the_models_logits_and_keeps_the_classes_split(page):
    logits = re.compile(r"f32\[\d+,1[12],(500|1000)\]")
    assert logits.search(tunix_step(page, default_loss(page)).as_text())
    program = tunix_step(page, page.fused_loss)
    assert not logits.search(program.as_text())
    assert max(each.entries for each in collectives(program)) <= 500 * 32


def test_a_tied_tunix_model_with_lora_reaches_the_same_adapters(page):
    import qwix

    def new_model():
        config = dataclasses.replace(page.config, use_tied_embedding=True)
        model = page.Qwen3(config, rngs=nnx.Rngs(0))
        lora = qwix.LoraProvider(module_path=".*(q|k|v)_proj", rank=4, alpha=8.0)
        inputs = model.get_model_input()
        model = qwix.apply_lora_to_model(model, lora, rngs=nnx.Rngs(1), **inputs)
        graph, state = nnx.split(model)
        placed = jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state))
        return nnx.merge(graph, placed)

    with page.tunix_mesh:
        start = nnx.jit(new_model)()
        default, fused = nnx.clone(start), nnx.clone(start)
        page.PeftTrainer(default, optax.sgd(1.0), page.training).train(page.batches)
        trainer = page.PeftTrainer(fused, optax.sgd(1.0), page.training)
        trainer.with_loss_fn(page.fused_loss).train(page.batches)
    assert max(distances(fused, start)) > 1e-3
    page.assert_close(nnx.state(fused), nnx.state(default))


def test_gemma_matches_with_its_soft_cap(page):
    from tunix.models.gemma import model as gemma

    sizes = {name.replace("vocab_size", "num_embed"): size for name, size in page.sizes.items()}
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
            their_loss(model, **batch),
            jaxloss.linear_cross_entropy(*arrays, mask=mask, softcap=model.final_logits_softcap),
            jaxloss.linear_cross_entropy(*arrays, mask=mask),
        )

    their_loss = default_loss(page)
    theirs, capped, uncapped = losses(page.batches[0])
    page.assert_close(capped, theirs)
    assert abs(uncapped - theirs) > 1e-4


def test_logical_rules_keep_the_classes_and_the_tokens_split(page):
    with jax.set_mesh(page.mesh), nn.logical_axis_rules(page.rules):
        program = compiled(jax.grad(page.Decoder().apply), page.variables, *page.batch)
    found = collectives(program)
    assert max(each.entries for each in found) <= 500 * 32
    assert "all-to-all" not in {each.name for each in found}
