"""Contests for post-training at long context: GRPO, top-k, sparse distillation and LoRA.

Each has plain JAX on all the logits, and most have the call of jaxloss that they should cost.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxloss
from bench import calls
from bench.calls import PLAIN, Sizes
from bench.harness import (
    FLOOR,
    Contest,
    Runner,
    installed,
    jax_runner,
    to_torch,
    torch_device,
    torch_runner,
    untuned,
)

SUITE, BASELINE, LIGER = "post-training", "jaxloss, cross entropy", "Liger, Hopper"
SIZES = {"gpu": Sizes(8, 4096, 2048, 151936), "tiny": Sizes(2, 8, 16, 100)}
SLOTS, RANK = 64, 16


class Batch(NamedTuple):
    labels: Array
    advantages: Array
    teacher_log_probs: Array
    teacher_ids: Array


class Head(NamedTuple):
    hidden: Array
    weight: Array  # [V, H]
    adapter: tuple[Array, Array]


def inputs(sizes: Sizes) -> tuple[Head, Batch]:
    batch, (_, _, features, classes) = sizes[:2], sizes

    @untuned
    def draw(keys: Array) -> tuple[Head, Batch]:
        def matrix(key: Array, scale: float, *shape: int) -> Array:
            return (scale * jax.random.normal(key, shape)).astype(jnp.bfloat16)

        a = matrix(keys[0], features**-0.5, features, RANK)
        head = Head(
            matrix(keys[1], 1, *batch, features),
            matrix(keys[2], 2 / features**0.5, classes, features),
            (a, matrix(keys[3], RANK**-0.5, RANK, classes)),
        )
        # One id from each of `SLOTS` ranges of the classes, so they differ.
        width = classes // SLOTS
        ids = jax.random.randint(keys[4], (*batch, SLOTS), 0, width)
        ids += width * lax.broadcasted_iota(jnp.int32, ids.shape, 2)
        teacher = jax.nn.log_softmax(3 * jax.random.normal(keys[5], ids.shape)) - 0.05
        labels = jax.random.randint(keys[6], batch, 0, classes)
        return head, Batch(labels, 0.5 + jax.random.normal(keys[7], (batch[0], 1)), teacher, ids)

    return draw(jax.random.split(jax.random.key(0), 8))


def _logits(head: Head, dtype: Any = None, adapted: bool = False) -> Array:
    logits = jnp.matmul(head.hidden, head.weight.T, preferred_element_type=dtype)
    if adapted:
        logits += head.hidden @ head.adapter[0] @ head.adapter[1]
    return logits.astype(jnp.float32)


def _plain_grpo(with_entropy: bool, logits: Array, batch: Batch) -> Array:
    entropy = [calls.entropy(logits)] if with_entropy else []
    return calls.grpo(-calls.by_optax(logits, batch.labels), *entropy, batch.advantages)


def _plain_distillation(logits: Array, batch: Batch) -> Array:
    log_q = jnp.take_along_axis(logits, batch.teacher_ids, -1)
    log_q -= jax.nn.logsumexp(logits, -1, keepdims=True)
    p = jnp.exp(batch.teacher_log_probs)
    rest_p, rest_q = 1 - p.sum(-1), 1 - jnp.exp(log_q).sum(-1)
    return (p * (batch.teacher_log_probs - log_q)).sum(-1) + rest_p * jnp.log(rest_p / rest_q)


def _plain_cross_entropy(logits: Array, batch: Batch) -> Array:
    return calls.by_optax(logits, batch.labels)


def _cross_entropy(head: Head, batch: Batch, adapted: bool = False) -> Array:
    adapter = head.adapter if adapted else None
    return jaxloss.linear_cross_entropy(*head[:2], batch.labels, adapter=adapter)


def _grpo(with_entropy: bool, head: Head, batch: Batch) -> Array:
    arrays = *head[:2], batch.labels, batch.advantages
    return jaxloss.linear_token_loss(calls.grpo, *arrays, with_entropy=with_entropy)


def _distillation(head: Head, batch: Batch) -> Array:
    return jaxloss.linear_top_k_distillation_loss(*head[:2], *batch[2:])


def step(loss: Callable[[Head, Batch], Array], *trained: str) -> Callable[..., Any]:
    """The loss and its gradients in the fields of the head that are `trained`."""

    def both(head: Head, batch: Batch) -> Any:
        def of(values: list[Any]) -> Array:
            return loss(head._replace(**dict(zip(trained, values, strict=True))), batch)

        return jax.value_and_grad(of)([getattr(head, name) for name in trained])

    return both


def _reference(rows: Callable[..., Array], adapted: bool, head: Head, batch: Batch) -> Array:
    """In float32, one sequence at a time."""
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), head)

    @jax.checkpoint
    def of_sequence(sequence: tuple[Array, Batch]) -> Array:
        return rows(_logits(wide._replace(hidden=sequence[0]), adapted=adapted), sequence[1])

    return lax.map(of_sequence, (wide.hidden, batch)).mean()


def _liger(with_entropy: bool, head: Head, batch: Batch) -> Runner:
    """Its fastest route to a token's log-probability and entropy, and the formula in torch."""
    import torch
    from liger_kernel.ops.cutedsl.ops import fused_scaled_cross_entropy_sm90 as sm90

    labels = to_torch(batch.labels.ravel())
    advantage = to_torch(jnp.broadcast_to(batch.advantages, batch.labels.shape).ravel())

    def loss(hidden: Any, weight: Any) -> Any:
        options = 1.0, -100, 1, with_entropy, None, torch.float32
        found = sm90.LigerFusedScaledCrossEntropySM90Function.apply(
            hidden, weight, labels, *options
        )
        nll, entropy = found if with_entropy else (found, 0)
        ratio = torch.exp(nll.detach() - nll + calls.DRIFT * advantage)
        gain = torch.minimum(ratio * advantage, ratio.clamp(*calls.CLIP) * advantage)
        return (-gain - calls.BONUS * entropy).mean()

    return torch_runner(loss, (head.hidden.reshape(len(labels), -1), head.weight))


def _bare_matmuls(trained: tuple[str, ...], head: Head) -> Any:
    hidden = head.hidden.reshape(-1, head.hidden.shape[-1])
    logits = lax.optimization_barrier(hidden @ head.weight.T)
    gradients = {"hidden": lambda: logits @ head.weight, "weight": lambda: logits.T @ hidden}
    return [gradients[name]() for name in trained] or [logits]


def _training(
    sizes: Sizes, ours: Callable[..., Array], rows: Callable[..., Array], adapted: bool = False
) -> tuple[Contest, Any]:
    arrays = head, _ = inputs(sizes)
    usual = ("hidden",) if adapted else ("hidden", "weight")
    trained = (*usual, "adapter") if adapted else usual
    expected = untuned(step(partial(_reference, rows, adapted), *trained))(*arrays)
    baseline = untuned(step(partial(_reference, _plain_cross_entropy, False), *usual))(*arrays)

    def plain(head: Head, batch: Batch) -> Array:
        return rows(_logits(head, adapted=adapted), batch).mean()

    entrants: Any = {
        FLOOR: (partial(jax_runner, partial(_bare_matmuls, usual), head), None),
        "jaxloss": (partial(jax_runner, step(ours, *trained), *arrays), expected),
        BASELINE: (partial(jax_runner, step(_cross_entropy, *usual), *arrays), baseline),
        PLAIN: (partial(jax_runner, step(plain, *trained), *arrays), expected),
    }
    return Contest(head.hidden.nbytes, 1e-2, entrants, {PLAIN: 5e-2}, sustained=True), arrays


def grpo(sizes: Sizes, with_entropy: bool) -> Contest:
    ours, rows = (partial(function, with_entropy) for function in (_grpo, _plain_grpo))
    contest, arrays = _training(sizes, ours, rows)
    if torch_device() == "cuda" and installed("liger_kernel") and installed("cutlass"):
        expected = contest.entrants["jaxloss"][1]
        contest.entrants[LIGER] = partial(_liger, with_entropy, *arrays), expected
    return contest


def distillation(sizes: Sizes) -> Contest:
    return _training(sizes, _distillation, _plain_distillation)[0]


def adapter(sizes: Sizes) -> Contest:
    """The weight is frozen, for the baseline too."""
    return _training(sizes, partial(_cross_entropy, adapted=True), _plain_cross_entropy, True)[0]


def top_k(sizes: Sizes, k: int) -> Contest:
    """Plain JAX takes a sequence at a time, since sorting all the logits would not fit the card."""
    head, _ = inputs(sizes)

    def of_sequence(weight: Array, hidden: Array) -> tuple[Array, Array]:
        logits = _logits(head._replace(hidden=hidden, weight=weight), jnp.float32)
        if k == 1:
            largest, ids = logits.max(-1, keepdims=True), logits.argmax(-1, keepdims=True)
        else:
            largest, ids = lax.top_k(logits, k)
        return largest - jax.nn.logsumexp(logits, -1, keepdims=True), ids

    def plain(hidden: Array, weight: Array) -> tuple[Array, Array]:
        return lax.map(partial(of_sequence, weight), hidden)

    def comparable(result: tuple[Array, Array]) -> list[Array]:
        """Rounding can swap two ids whose logits nearly tie, so only their mean is compared."""
        return [result[0], result[1].astype(jnp.float32).mean()]

    def runner(function: Callable[..., Any]) -> Runner:
        return dataclasses.replace(jax_runner(function, *head[:2]), to_jax=comparable)

    expected = untuned(plain)(*head[:2])
    entrants: Any = {FLOOR: (partial(jax_runner, partial(_bare_matmuls, ()), head), None)}
    for name, function in (("jaxloss", partial(jaxloss.linear_top_k, k=k)), (PLAIN, plain)):
        entrants[name] = partial(runner, function), comparable(expected)
    return Contest(head.hidden.nbytes, 1e-4, entrants, sustained=True)
