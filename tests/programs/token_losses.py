"""A small grammar of what a user may write in the loss of a token.

A loss passes the token's log-probability through a chain of steps. Each step has a smooth effect on
the value, or jumps only with an argument, so that rounding cannot tell two routes apart.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TABLE = np.float32([0.5, 2, 1.25, 0.75])
KNOTS = np.float32([-9, -3.1, -1.3, 1])


class Token(NamedTuple):
    """What a step can read. The first three are arguments, and the loss closes over the others."""

    advantage: Any
    index: Any
    key: Any
    factor: Any  # It has a gradient.
    own: Any  # It has a gradient too, and differs between the shards of `axis`.
    seed: Any  # One key for all tokens.
    axis: str | None


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.05, 0.05),))


@jax.custom_jvp
def halve_gradient(x):
    return x


halve_gradient.defjvp(lambda x, dx: (x[0], dx[0] / 2))


def branch(x, t):
    # In a `shard_map`, JAX cannot `vmap` a branch that closes over a value that the devices share.
    factor = t.factor if t.axis is None else t.factor + 0 * t.advantage
    return lax.cond(t.advantage > 1.2, jnp.sin, lambda x: x * factor, x)


LOCAL = {
    "custom_vjp": lambda x, t: clip_gradient(x),
    "interp": lambda x, t: jnp.interp(x, KNOTS, TABLE.cumsum()),
    "cond": branch,
    "key as an argument": lambda x, t: x * (1 + jax.random.uniform(t.key)),
    "custom_vjp of a closure": lambda x, t: x * clip_gradient(t.factor),
    "digitize": lambda x, t: x * (1 + jnp.digitize(t.advantage, np.sort(TABLE))),
    "relu": lambda x, t: jax.nn.relu(x + 2.3) + x / 4,
    "softplus": lambda x, t: jax.nn.softplus(x),
    "custom_jvp": lambda x, t: halve_gradient(x),
    "table": lambda x, t: x * (t.factor * jnp.asarray(TABLE))[t.index],
    "key in a closure": lambda x, t: x + jax.random.uniform(jax.random.fold_in(t.seed, t.index)),
}
# These need a named axis.
COLLECTIVE = {
    "pmean of a closure": lambda x, t: x / (1 + lax.pmean(t.own, t.axis) ** 2),
    "psum of a token": lambda x, t: x + jnp.sin(lax.psum(x * t.advantage, t.axis) / 8),
    "axis_index": lambda x, t: x * (1 + lax.axis_index(t.axis)),
}
STEPS = LOCAL | COLLECTIVE


@dataclasses.dataclass(frozen=True)
class TokenLoss:
    steps: tuple[str, ...]

    def bind(self, advantages, labels, factor, own=None, axis=None):
        """The function, and the arguments that it takes for each token."""
        seed, index = jax.random.key(0), labels % len(TABLE)
        arguments = [advantages, index]
        if "key as an argument" in self.steps:
            arguments.append(jnp.vectorize(lambda x: jax.random.fold_in(seed, x))(abs(labels)))

        def loss(x, advantage, index, key=None):
            for name in self.steps:
                x = STEPS[name](x, Token(advantage, index, key, factor, own, seed, axis))
            return -advantage * x

        return loss, arguments


def unfused(loss, arguments, log_probs, kept):
    """What `linear_token_loss` stands for. An ignored token has a log-probability and loss of 0."""
    flat = (x.reshape(-1) for x in (jnp.where(kept, log_probs, 0), *arguments))
    return jnp.where(kept, jax.vmap(loss)(*flat).reshape(kept.shape), 0)
