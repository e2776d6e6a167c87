"""A small transformer language model."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

CONTEXT = 32
_HEADS = 4


class _Layer(nnx.Module):
    def __init__(self, width: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(_HEADS, width, decode=False, dtype=dtype, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array, mask: Array) -> Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nnx.Module):
    """Its parameters are float32, whatever `dtype` it computes in."""

    def __init__(
        self,
        vocabulary_size: int,
        rngs: nnx.Rngs,
        *,
        width: int = 64,
        depth: int = 1,
        context: int = CONTEXT,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.embed = nnx.Embed(vocabulary_size, width, dtype=dtype, rngs=rngs)
        self.position = nnx.Embed(context, width, dtype=dtype, rngs=rngs)
        self.layers = nnx.List(_Layer(width, dtype, rngs) for _ in range(depth))
        self.head_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary_size, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        """The hidden states, `[batch, time, width]`, from which `head` predicts each next token."""
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1]))[None]
        for layer in self.layers:
            x = layer(x, nnx.make_causal_mask(tokens[:1]))
        return self.head_norm(x)
