"""Contests for the calls that training code makes: from hidden states to both gradients.

Each is against plain JAX, which is `hidden @ weight`, a cast to float32, and optax or `jax.nn`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxloss
from bench.harness import FLOOR, Contest, jax_runner, untuned
from jaxloss.check.calls import by_masked_sum
from jaxloss.compat import optax as drop_in

PLAIN, MASKED_SUM = "plain JAX", "masked sum"
# The suites: a Dense kernel, an embedding table, and a Dense kernel with sizes that divide nothing.
DENSE, TABLE, ODD = "calls", "calls, [V, H]", "calls, odd sizes"
_ALIGNMENT, _CAP, _SMOOTHING = 128, 30.0, 0.1
# In GRPO, the policy's log-ratio for an advantage of 1, its clip, and the weight of the entropy.
DRIFT, CLIP, BONUS = 0.1, (0.8, 1.2), 0.01
_LOSS_SCALE = 2.0**15  # As float16 training has. Without one, plain JAX's gradient underflows.


class Sizes(NamedTuple):
    sequences: int
    length: int
    features: int
    classes: int


class Batch(NamedTuple):
    labels: Array
    mask: Array  # Floats, which leave out the last token of each sequence.
    advantages: Array
    teacher: tuple[Array, Array] | None


class Head(NamedTuple):
    hidden: Array
    weight: Array
    layout: str
    logits_dtype: Any = None

    def logits(self) -> Array:
        weight = (self.weight if self.layout == "hv" else self.weight.T).astype(self.hidden.dtype)
        return jnp.matmul(self.hidden, weight, preferred_element_type=self.logits_dtype)

    def cast_logits(self) -> Array:
        return self.logits().astype(jnp.float32)


Loss = Callable[[Head, Batch], Array]


def _mean(losses: Array, batch: Batch) -> Array:
    return (losses * batch.mask).sum() / batch.mask.sum()


def by_optax(logits: Array, labels: Array) -> Array:
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def _on_logits(loss: Callable[..., Array], head: Head, batch: Batch) -> Array:
    return _mean(loss(head.cast_logits(), batch.labels), batch)


def _on_shifted(loss: Callable[..., Array], head: Head, batch: Batch) -> Array:
    logits = head.logits()[:, :-1].astype(jnp.float32)
    return _mean(loss(logits, batch.labels[:, 1:]), batch._replace(mask=batch.mask[:, 1:]))


def _capped(logits: Array, labels: Array) -> Array:
    return by_optax(_CAP * jnp.tanh(logits / _CAP), labels)


def _smoothed(logits: Array, labels: Array) -> Array:
    log_p = jax.nn.log_softmax(logits)
    at_label = jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]
    return -(1 - _SMOOTHING) * at_label - _SMOOTHING * log_p.mean(-1)


def grpo(log_p: Array, *others: Array) -> Array:
    """A token's loss. `others` are its entropy, if that earns a bonus, and its advantage."""
    *entropy, advantage = others
    ratio = jnp.exp(log_p - lax.stop_gradient(log_p) + DRIFT * advantage)
    return -jnp.minimum(ratio * advantage, ratio.clip(*CLIP) * advantage) - BONUS * sum(entropy)


def entropy(logits: Array) -> Array:
    return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)


def _plain_grpo(head: Head, batch: Batch) -> Array:
    logits = head.cast_logits()
    return _mean(grpo(-by_optax(logits, batch.labels), entropy(logits), batch.advantages), batch)


def _fused_grpo(head: Head, batch: Batch) -> Array:
    found = jaxloss.linear_log_probs(*head[:2], batch.labels, return_entropy=True)
    return _mean(grpo(*found, batch.advantages), batch)


def _plain_kl(head: Head, batch: Batch) -> Array:
    assert batch.teacher is not None
    teacher = Head(*batch.teacher, *head[2:]).cast_logits()
    log_ratio = jax.nn.log_softmax(teacher) - jax.nn.log_softmax(head.cast_logits())
    return _mean((jax.nn.softmax(teacher) * log_ratio).sum(-1), batch)


def _fused_kl(head: Head, batch: Batch, **options: Any) -> Array:
    assert batch.teacher is not None
    return jaxloss.linear_distillation_loss(
        *head[:2], *batch.teacher, weights=batch.mask, **options
    )


def _dense(head: Head, batch: Batch) -> Array:
    return jaxloss.cross_entropy(head.cast_logits(), batch.labels, weights=batch.mask)


def _fused(head: Head, batch: Batch, **options: Any) -> Array:
    return jaxloss.linear_cross_entropy(*head[:2], batch.labels, weights=batch.mask, **options)


def _by_token(head: Head, batch: Batch) -> Array:
    return _mean(jaxloss.linear_cross_entropy(*head[:2], batch.labels, reduction="none"), batch)


@dataclasses.dataclass(frozen=True)
class Call:
    """`time` and `memory` are the targets on a GPU, as ratios to plain JAX."""

    name: str
    sizes: Sizes
    ours: Loss
    time: float
    memory: float | None = None
    plain: Loss = partial(_on_logits, by_optax)  # noqa: RUF009
    dtypes: tuple[str, str] = ("bfloat16", "bfloat16")  # Of the hidden states and the weight.
    fused: bool = True
    with_masked_sum: bool = False  # A second contestant in plain JAX.

    def resized(self, suite: str, size: str) -> Sizes:
        sizes = Sizes(2, 8, 16, 100) if size == "tiny" else self.sizes
        if suite != ODD:
            return sizes
        return Sizes(sizes.sequences, sizes.length - 3, sizes.features - 3, sizes.classes - 37)


_SMALL, _LARGE = Sizes(8, 1024, 1024, 151936), Sizes(4, 2048, 4096, 128256)
_SWAPPED = drop_in.softmax_cross_entropy_with_integer_labels
CALLS = (
    Call("head, mean", _SMALL, _fused, 0.70, with_masked_sum=True),
    Call("head, mean", _LARGE, _fused, 0.94, with_masked_sum=True),
    Call("head, masked afterwards", _SMALL, _by_token, 0.72),
    Call("head, masked afterwards", _LARGE, _by_token, 0.95),
    Call("head, few tokens", Sizes(1, 2048, 4096, 128256), _fused, 0.95, 1.1),
    Call("head, float32 weight", _LARGE, _fused, 0.95, dtypes=("bfloat16", "float32")),
    Call(
        "head, soft-cap",
        Sizes(4, 2048, 1152, 262144),
        partial(_fused, softcap=_CAP),
        0.60,
        plain=partial(_on_logits, _capped),
    ),
    Call(
        "head, smoothing",
        _SMALL,
        partial(_fused, label_smoothing=_SMOOTHING),
        0.70,
        plain=partial(_on_logits, _smoothed),
    ),
    Call("head, float16", _SMALL, _fused, 0.95, dtypes=("float16", "float32")),
    Call("head, float32", Sizes(8, 1024, 768, 50304), _fused, 1.0, dtypes=("float32", "float32")),
    Call("head, without the kernel", _SMALL, partial(_fused, implementation="xla"), 0.90),
    Call("GRPO with entropy", Sizes(4, 2048, 2048, 151936), _fused_grpo, 0.85, plain=_plain_grpo),
    Call("distillation", _SMALL, _fused_kl, 0.88, plain=_plain_kl),
    Call("compat.optax, cast", _SMALL, partial(_on_logits, _SWAPPED), 0.82, 0.7, fused=False),
    Call(
        "compat.optax, shifted",
        _SMALL,
        partial(_on_shifted, _SWAPPED),
        0.88,
        0.7,
        partial(_on_shifted, by_optax),
        fused=False,
    ),
    Call("cross_entropy, cast", _SMALL, _dense, 0.85, 0.7, fused=False),
)


def inputs(
    sizes: Sizes, layout: str, dtypes: tuple[str, str] = Call.dtypes, *, has_teacher: bool
) -> tuple[Array, Array, Batch]:
    batch, (_, _, features, classes) = sizes[:2], sizes

    def head(key: Array) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        shape = (features, classes) if layout == "hv" else (classes, features)
        weight = jax.random.normal(first, shape) * 2 / features**0.5
        hidden = jax.random.normal(second, (*batch, features))
        return hidden.astype(dtypes[0]), weight.astype(dtypes[1])

    @untuned
    def draw(keys: Array) -> tuple[Array, Array, Batch]:
        labels = jax.random.randint(keys[0], batch, 0, classes)
        advantages = jax.random.normal(keys[1], (sizes.sequences, 1))
        teacher = head(keys[2]) if has_teacher else None
        return *head(keys[3]), Batch(labels, jnp.ones(batch).at[:, -1].set(0), advantages, teacher)

    return draw(jax.random.split(jax.random.key(0), 4))


def step(loss: Loss, layout: str, logits_dtype: Any = None) -> Callable[..., Any]:
    def scaled(hidden: Array, weight: Array, batch: Batch) -> Array:
        value = loss(Head(hidden, weight, layout, logits_dtype), batch)
        return value * _LOSS_SCALE if hidden.dtype == jnp.float16 else value

    return jax.value_and_grad(scaled, (0, 1))


def bare_matmuls(layout: str, hidden: Array, weight: Array, teacher: Any) -> Any:
    def logits(hidden: Array, weight: Array) -> Array:
        return Head(hidden, weight, layout).logits()

    result, pull_back = jax.vjp(logits, hidden, weight)
    return pull_back(lax.optimization_barrier(result)), teacher and logits(*teacher)


def for_bare_matmuls(hidden: Array, weight: Array, batch: Batch) -> Any:
    """Their operands, already in one type and padded to sizes that suit the tensor cores."""

    def aligned(x: Array) -> Array:
        x = x.reshape(-1, x.shape[-1]).astype(hidden.dtype)
        return jnp.pad(x, [(0, -size % _ALIGNMENT) for size in x.shape])

    return jax.tree.map(aligned, (hidden, weight, batch.teacher))


def contest(call: Call, suite: str, size: str) -> Contest:
    layout = "vh" if suite == TABLE else "hv"
    arrays = inputs(
        call.resized(suite, size), layout, call.dtypes, has_teacher=call.plain is _plain_kl
    )
    # The reference is plain JAX with float32 logits.
    expected = untuned(step(call.plain, layout, jnp.float32))(*arrays)
    # Plain JAX goes first, so that its time to compile includes tuning these matmuls.
    losses = {PLAIN: call.plain, "jaxloss": call.ours}
    if call.with_masked_sum:
        losses[MASKED_SUM] = partial(_on_logits, by_masked_sum)
    entrants: Any = {
        name: (partial(jax_runner, step(loss, layout), *arrays), expected)
        for name, loss in losses.items()
    }
    entrants[FLOOR] = (
        partial(jax_runner, partial(bare_matmuls, layout), *for_bare_matmuls(*arrays)),
        None,
    )
    # Rounded logits cost accuracy, and a loss on logits cannot get that back.
    lenient = dict.fromkeys([PLAIN, MASKED_SUM, *["jaxloss"] * (not call.fused)], 5e-2)
    return Contest(arrays[0].nbytes, 1e-2, entrants, lenient, sustained=True)
