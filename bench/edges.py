"""Contests at the edges of the fused head, and for its two general functions.

The edges are batches past the memory budget, tokens with no gradient, confident models, few classes
and few tokens. Each is against plain JAX, as in `calls`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxloss
from bench import calls, trained
from bench.calls import PLAIN, Batch, Head, Sizes, by_optax
from bench.harness import FLOOR, PORTABLE, Contest, jax_runner, untuned

SUITE = "edges"
BUDGETED, BOTH = "jaxloss, budget", "jaxloss, xla, budget"
Arrays = tuple[Array, Array, Batch]


def _log_probs(head: Head, batch: Batch, temperature: float = 1) -> Array:
    logits = head.cast_logits()
    return -by_optax(logits if temperature == 1 else logits / temperature, batch.labels)


def _by_sequence(log_p: Array, batch: Batch) -> Array:
    """GSPO's loss, whose ratio is that of a whole sequence."""
    mean = (log_p * batch.mask).mean(1, keepdims=True)
    return -(jnp.exp(mean - lax.stop_gradient(mean)) * batch.advantages).mean()


def _mean(log_p: Array, batch: Batch) -> Array:
    return -(log_p * batch.mask).sum() / batch.mask.sum()


def _afterwards(total: Callable[..., Array], head: Head, batch: Batch, **options: Any) -> Array:
    return total(jaxloss.linear_log_probs(*head[:2], batch.labels, **options), batch)


def _weighted(head: Head, batch: Batch, **options: Any) -> Array:
    return jaxloss.linear_cross_entropy(*head[:2], batch.labels, weights=batch.mask, **options)


def _means(rows: Any, _: Batch) -> Any:
    return jax.tree.map(lambda x: x.mean(dtype=jnp.float32), rows)


def _hard_and_soft(teacher_weight: Array, dtype: Any, z: Array, label: Array, state: Array) -> Any:
    """Distillation with labels at a temperature of 2, and what a trainer logs of it."""
    teacher = jnp.matmul(state, teacher_weight, preferred_element_type=dtype)
    log_p = jax.nn.log_softmax(teacher.astype(jnp.float32) / 2)
    kl, hard = (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(z / 2))).sum(), by_optax(z, label)
    return hard / 2 + 2 * kl, (hard, kl, z.argmax() != log_p.argmax())


def _distilling(head: Head, batch: Batch) -> Any:
    """A row loss and its token arguments."""
    assert batch.teacher is not None
    state, weight = batch.teacher
    return partial(_hard_and_soft, weight, head.logits_dtype), batch.labels, state


def _retrieving(head: Head, batch: Batch) -> Any:
    """In-batch negatives with a logQ correction, less the duplicates of a query's own item."""
    column = jnp.arange(head.weight.shape[1])
    items, log_q = column * 7919 % 20000, jnp.linspace(0, 1, len(column))

    def loss(z: Array, label: Array) -> Any:
        duplicate = (items == items[label]) & (column != label)
        return by_optax(jnp.where(duplicate, -jnp.inf, z - log_q), label), ()

    return loss, batch.labels


def _on_rows(bind: Callable[..., Any], head: Head, batch: Batch) -> Any:
    function, *arguments = bind(head, batch)
    return jax.vmap(jax.vmap(function))(head.cast_logits(), *arguments)


def _row_loss(bind: Callable[..., Any], head: Head, batch: Batch, **options: Any) -> Any:
    function, *arguments = bind(head, batch)
    loss, aux = jaxloss.linear_row_loss(function, *head[:2], *arguments, has_aux=True, **options)
    return loss, _means(aux, batch)


def _argmax(head: Head, _: Batch) -> Array:
    return head._replace(logits_dtype=jnp.float32).logits().argmax(-1)


def _top_1(head: Head, batch: Batch, **options: Any) -> Any:
    return _means(jaxloss.linear_top_k(*head[:2], 1, **options)[1], batch)


def _evaluated(head: Head, batch: Batch) -> Any:
    return _log_probs(head, batch), head.logits().argmax(-1)


def _token_stats(head: Head, batch: Batch, **options: Any) -> Any:
    found = jaxloss.linear_token_stats(*head[:2], batch.labels, with_argmax=True, **options)
    return _means((found.log_prob, found.argmax), batch)


def _no_advantage(hidden: Array, weight: Array, batch: Batch) -> Arrays:
    every_other = jnp.arange(len(hidden))[:, None] % 2
    return hidden, weight, batch._replace(advantages=batch.advantages * every_other)


def _prompts(hidden: Array, weight: Array, batch: Batch) -> Arrays:
    return hidden, weight, batch._replace(mask=batch.mask.at[:, : hidden.shape[1] // 2].set(0))


def _scattered(hidden: Array, weight: Array, batch: Batch) -> Arrays:
    chosen = jax.random.uniform(jax.random.key(3), batch.mask.shape) < 0.15
    return hidden, weight, batch._replace(mask=chosen.astype(jnp.float32).at[0, 0].set(1))


def _confident(hidden: Array, weight: Array, batch: Batch) -> Arrays:
    """One class leads by 55. It is the label of 95% of the tokens."""
    top = weight.T[batch.labels].astype(jnp.float32)
    hidden = (hidden + 55 * top / (top * top).sum(-1, keepdims=True)).astype(hidden.dtype)
    elsewhere = (jnp.arange(batch.labels.size) % 20 == 0).reshape(batch.labels.shape)
    labels = jnp.where(elsewhere, (batch.labels + 7) % weight.shape[1], batch.labels)
    return hidden, weight, batch._replace(labels=labels)


def _of_a_model(_: Array, __: Array, batch: Batch) -> Arrays:
    hidden, weight, labels = map(jnp.asarray, trained.load())
    repeats = len(batch.labels) // len(labels)
    labels, hidden = jnp.tile(labels, (repeats, 1)), jnp.tile(hidden, (repeats, 1, 1))
    return hidden, weight, batch._replace(labels=labels)


@dataclasses.dataclass(frozen=True)
class Edge:
    """Plain JAX is the `total` of the `rows`, which have a value for each token."""

    name: str
    sizes: Sizes
    targets: dict[str, float]  # Each contestant's most time on a GPU, over that of plain JAX.
    ours: Callable[..., Any] = _weighted
    rows: Callable[[Head, Batch], Any] = _log_probs
    total: Callable[[Any, Batch], Any] = _mean
    edit: Callable[..., Arrays] = lambda *arrays: arrays
    gibibytes: tuple[int, int] = (0, 0)  # The budgets of `BUDGETED` and of `BOTH`.
    memory: float | None = None  # The most temporaries, over those of plain JAX.
    has_gradient: bool = True
    has_teacher: bool = False

    def options(self, contestant: str) -> dict[str, Any]:
        budget = dict(zip((BUDGETED, BOTH), self.gibibytes, strict=True)).get(contestant)
        implementation = "xla" if contestant in (PORTABLE, BOTH) else None
        return {"implementation": implementation, "memory_budget": budget and budget * 2**30}


_S, _M = Sizes(8, 1024, 1024, 151936), Sizes(8, 1024, 2048, 151936)
_GSPO: Any = {"ours": partial(_afterwards, _by_sequence), "total": _by_sequence}
_TOP_1: Any = {"ours": _top_1, "rows": _argmax, "total": _means, "has_gradient": False}


def _of_rows(bind: Callable[..., Any]) -> Any:
    return {"ours": partial(_row_loss, bind), "rows": partial(_on_rows, bind), "total": _means}


EDGES = (
    Edge(
        "GSPO",
        _S._replace(length=4096, features=2048),
        {"jaxloss": 1.03, BUDGETED: 0.83},
        gibibytes=(10, 0),
        **_GSPO,
    ),
    Edge(
        "GSPO",
        Sizes(4, 4096, 4096, 128256),
        {"jaxloss": 1.08, BUDGETED: 0.95, PORTABLE: 1.25, BOTH: 1.06},
        gibibytes=(5, 8),
        **_GSPO,
    ),
    Edge("GSPO", _S, {"jaxloss": 0.72, PORTABLE: 0.95}, **_GSPO),
    Edge("GSPO, half with no advantage", _M, {"jaxloss": 0.6}, edit=_no_advantage, **_GSPO),
    Edge("half prompts, by weights", _M, {"jaxloss": 0.6}, edit=_prompts),
    Edge(
        "half prompts, masked afterwards",
        _M,
        {"jaxloss": 0.6},
        partial(_afterwards, _mean),
        edit=_prompts,
    ),
    Edge(
        "15% scattered, by weights", Sizes(64, 512, 768, 30522), {"jaxloss": 0.22}, edit=_scattered
    ),
    Edge("a lead of 55", _S, {"jaxloss": 0.72, PORTABLE: 0.95}, edit=_confident),
    Edge("few classes", Sizes(32, 2048, 1024, 4096), {"jaxloss": 0.75}),
    Edge("top-1", _M._replace(sequences=16, length=1), {"jaxloss": 1.05}, **_TOP_1),
    Edge("top-1", _M._replace(sequences=256, length=1), {"jaxloss": 1.05}, **_TOP_1),
    Edge(
        "log-probs and argmax, no gradient",
        _M,
        {"jaxloss": 0.78},
        _token_stats,
        _evaluated,
        _means,
        has_gradient=False,
    ),
    Edge(
        "hard and soft distillation",
        _S,
        {"jaxloss": 1.15},
        has_teacher=True,
        **_of_rows(_distilling),
    ),
    Edge(
        "hard and soft distillation",
        Sizes(4, 2048, 4096, 128256),
        {"jaxloss": 1.08},
        has_teacher=True,
        **_of_rows(_distilling),
    ),
    Edge(
        "retrieval",
        Sizes(8, 4096, 128, 32768),
        {"jaxloss": 1.35},
        memory=0.25,
        **_of_rows(_retrieving),
    ),
)
# These need the model, and have no tiny size.
TRAINED = tuple(
    Edge(
        f"{trained.NAME} at temperature {temperature}",
        Sizes(2 * trained.SEQUENCES, trained.LENGTH, 576, 49152),
        {"jaxloss": 0.72, PORTABLE: 0.95},
        partial(_weighted, temperature=temperature),
        partial(_log_probs, temperature=temperature),
        edit=_of_a_model,
    )
    for temperature in (1, 0.3)
)


def _step(edge: Edge, function: Callable[..., Any], logits_dtype: Any = None) -> Any:
    def with_aux(hidden: Array, weight: Array, batch: Batch) -> Any:
        loss, *aux = jax.tree.leaves(function(Head(hidden, weight, "hv", logits_dtype), batch))
        return loss, aux

    return jax.value_and_grad(with_aux, (0, 1), has_aux=True) if edge.has_gradient else with_aux


def _reference(edge: Edge, head: Head, batch: Batch) -> Any:
    """Plain JAX in float32, a few sequences at a time."""
    teacher: Any = batch.teacher or (None, None)
    state, teacher_weight = teacher
    weight = head.weight.astype(jnp.float32)

    @jax.checkpoint
    def of_sequences(given: tuple[Array, Array, Any]) -> Any:
        hidden, labels, state = given
        some = batch._replace(labels=labels, teacher=batch.teacher and (state, teacher_weight))
        return edge.rows(head._replace(hidden=hidden.astype(jnp.float32), weight=weight), some)

    given = head.hidden, batch.labels, state
    groups = jax.tree.map(lambda x: x.reshape(min(len(x), 8), -1, *x.shape[1:]), given)
    rows = jax.tree.map(lambda x: x.reshape(batch.labels.shape), lax.map(of_sequences, groups))
    return edge.total(rows, batch)


def contest(edge: Edge, sizes: Sizes) -> Contest:
    arrays = edge.edit(*calls.inputs(sizes, "hv", has_teacher=edge.has_teacher))
    reference = _step(edge, partial(_reference, edge), jnp.float32)
    expected = untuned(reference)(*arrays)
    functions = {PLAIN: lambda head, batch: edge.total(edge.rows(head, batch), batch)}
    functions |= {name: partial(edge.ours, **edge.options(name)) for name in edge.targets}
    entrants: Any = {
        name: (partial(jax_runner, _step(edge, function), *arrays), expected)
        for name, function in functions.items()
    }
    hidden, weight, teacher = calls.for_bare_matmuls(*arrays)
    floor = partial(calls.bare_matmuls, "hv") if edge.has_gradient else lambda x, w, _: (x @ w,)
    entrants[FLOOR] = partial(jax_runner, floor, hidden, weight, teacher), None
    # Plain JAX rounds its logits to bfloat16, which a confident model's gradient shows.
    return Contest(arrays[0].nbytes, 1e-2, entrants, {PLAIN: 0.25}, sustained=True)
