"""Contests on a dense class axis, which is always axis 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxloss
from bench.harness import (
    FLOOR,
    PORTABLE,
    Contest,
    Runner,
    installed,
    jax_runner,
    to_torch,
    torch_device,
    torch_runner,
    untuned,
)

ALL_OPTIONS = "jaxloss, all options"
NO_SOFTCAP = "jaxloss, all but soft-cap"
SCALED = "jaxloss, scaled"
_SMOOTHING, _Z_LOSS, _SOFTCAP = 0.1, 1e-4, 30.0

Shape = tuple[int, ...]


def inputs(
    shape: Shape, dtype: str, form: str = "logits", soft: bool = False
) -> tuple[Array, Array]:
    @untuned
    def draw(key: Array) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        x = 2 * jax.random.normal(first, shape)
        x = {"logits": x, "log_probs": jax.nn.log_softmax(x, 1), "probs": jax.nn.softmax(x, 1)}[
            form
        ]
        if soft:
            labels = jax.nn.softmax(jax.random.normal(second, shape), 1).astype(dtype)
        else:
            labels = jax.random.randint(second, shape[:1] + shape[2:], 0, shape[1])
        return x.astype(dtype), labels

    return draw(jax.random.key(0))


def _plain(form: str, x: Array, labels: Array) -> Array:
    """The usual `jax.numpy` way, in float32."""
    x = jax.nn.log_softmax(x.astype(jnp.float32), 1) if form == "logits" else x
    if labels.ndim < x.ndim:
        x, labels = jnp.take_along_axis(x, labels[:, None], 1), jnp.ones(())
    log_p = jnp.log(x.astype(jnp.float32)) if form == "probs" else x.astype(jnp.float32)
    return -(labels * log_p).sum(1).mean()


def _plain_with_options(softcap: float | None, x: Array, labels: Array) -> Array:
    z = x.astype(jnp.float32)
    z = z if softcap is None else softcap * jnp.tanh(z / softcap)
    lse = jax.nn.logsumexp(z, 1)
    target = jnp.take_along_axis(z, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
    rows = lse - (1 - _SMOOTHING) * target - _SMOOTHING * z.mean(1) + _Z_LOSS * lse**2
    return rows.mean(where=labels >= 0)


def _ours_with_options(softcap: float | None, x: Array, labels: Array) -> Any:
    options: Any = {"label_smoothing": _SMOOTHING, "z_loss": _Z_LOSS, "softcap": softcap}
    loss = partial(jaxloss.cross_entropy, return_metrics=True, **options)
    (value, metrics), gradient = jax.value_and_grad(loss, has_aux=True)(x, labels)
    return value, gradient, metrics


def _ours_scaled(x: Array, labels: Array, scale: Array) -> Any:
    return jax.value_and_grad(lambda x: scale * jaxloss.cross_entropy(x, labels))(x)


def _optax(x: Array, labels: Array) -> Array:
    import optax

    x = x.astype(jnp.float32)
    if labels.ndim == x.ndim:
        return optax.softmax_cross_entropy(x, labels, axis=1).mean()
    return optax.softmax_cross_entropy_with_integer_labels(x, labels, axis=1).mean()


def _torch(x: Array, labels: Array, compiled: bool) -> Runner:
    import torch

    def loss(x: Any, target: Any) -> Any:
        return torch.nn.functional.cross_entropy(x.float(), target)

    if compiled:
        torch.compiler.reset()  # Past a few shapes, the cache would fall back to eager mode.
    function = torch.compile(loss, dynamic=False) if compiled else loss
    target = to_torch(labels)
    return torch_runner(lambda x: function(x, target), x)


def _liger(x: Array, labels: Array) -> Runner:
    from liger_kernel.transformers.functional import liger_cross_entropy

    target = to_torch(labels)
    return torch_runner(lambda x: liger_cross_entropy(x, target), x)


def _quack(x: Array, labels: Array) -> Runner:
    import quack

    target = to_torch(labels)
    return torch_runner(lambda x: quack.cross_entropy(x, target), x)


def _paddle(x: Array, labels: Array) -> Runner:
    import paddle

    leaf = paddle.to_tensor(np.asarray(x, np.float32), stop_gradient=False)
    target = paddle.to_tensor(np.asarray(labels, np.int64))

    def call() -> Any:
        value = paddle.nn.functional.cross_entropy(leaf, target)
        return value, paddle.grad(value, leaf)[0]

    return Runner(call, lambda _: None, lambda result: [t.numpy() for t in result], lambda: None)


def contest(
    shape: Shape,
    dtype: str,
    *,
    form: str = "logits",
    soft: bool = False,
    full: bool = False,
    few: bool = False,
) -> Contest:
    """The mean loss and its gradient.

    `full` adds the peers outside JAX, and more of jaxloss. With `few` the floor reads the labels.
    """
    x, labels = inputs(shape, dtype, form, soft)

    def in_jax(loss: Callable[..., Array]) -> Callable[[], Runner]:
        return partial(jax_runner, jax.value_and_grad(loss), x, labels)

    functions: dict[str, Callable[..., Array]] = {
        "logits": jaxloss.cross_entropy,
        "log_probs": jaxloss.nll_loss,
        "probs": jaxloss.cross_entropy_from_probs,
    }
    builders = {"jaxloss": in_jax(partial(functions[form], axis=1))}
    on_gpu = jax.default_backend() == "gpu"
    if on_gpu and form == "logits" and not soft:
        builders[PORTABLE] = in_jax(partial(jaxloss.cross_entropy, axis=1, implementation="xla"))
    if on_gpu and full:
        builders[SCALED] = partial(jax_runner, _ours_scaled, x, labels, jnp.ones(()))
    if form == "logits" and installed("optax"):
        builders["optax"] = in_jax(_optax)
    if not full:
        builders["jax.numpy"] = in_jax(partial(_plain, form))
    if full and torch_device():
        builders["torch"] = partial(_torch, x, labels, compiled=False)
        builders["torch.compile"] = partial(_torch, x, labels, compiled=True)
    if full and torch_device() == "cuda" and installed("liger_kernel"):
        builders["Liger"] = partial(_liger, x, labels)
    if full and torch_device() == "cuda" and installed("quack"):
        builders["quack"] = partial(_quack, x, labels)
    if full and jax.default_backend() == "cpu" and installed("paddle"):
        builders["Paddle"] = partial(_paddle, x, labels)

    def floor(x: Array, labels: Array) -> Any:
        return x + 1, labels.max() if few else None

    expected = untuned(jax.value_and_grad(partial(_plain, form)))(x, labels)
    entrants: Any = {FLOOR: (partial(jax_runner, floor, x, labels), None)}
    entrants |= {name: (build, expected) for name, build in builders.items()}
    if full:
        ignoring = labels.at[::10].set(-100)
        for name, softcap in ((NO_SOFTCAP, None), (ALL_OPTIONS, _SOFTCAP)):
            reference = untuned(jax.value_and_grad(partial(_plain_with_options, softcap)))
            build = partial(jax_runner, partial(_ours_with_options, softcap), x, ignoring)
            entrants[name] = build, reference(x, ignoring)
    return Contest(x.nbytes, 1e-4 if dtype == "float32" else 1e-2, entrants)


def loss_alone(shape: Shape, dtype: str) -> Contest:
    """The mean loss with no gradient. The floor is one read."""
    x, labels = inputs(shape, dtype)
    losses: dict[str, Callable[..., Array]] = {
        "jaxloss": jaxloss.cross_entropy,
        PORTABLE: partial(jaxloss.cross_entropy, implementation="xla"),
    }
    if installed("optax"):
        losses["optax"] = _optax

    def runner(loss: Callable[..., Array]) -> Runner:
        return jax_runner(lambda *args: (loss(*args),), x, labels)

    expected = untuned(partial(_plain, "logits"))(x, labels)
    entrants: Any = {FLOOR: (partial(runner, lambda x, _: x.max(1)), None)}
    entrants |= {name: (partial(runner, loss), expected) for name, loss in losses.items()}
    return Contest(x.nbytes, 1e-4, entrants)
