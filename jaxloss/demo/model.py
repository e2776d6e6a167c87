"""A one-layer transformer language model."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

CONTEXT = 32
_WIDTH, _HEADS = 64, 4


class LanguageModel(nnx.Module):
    def __init__(self, vocabulary_size: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocabulary_size, _WIDTH, rngs=rngs)
        self.position = nnx.Embed(CONTEXT, _WIDTH, rngs=rngs)
        self.attention_norm = nnx.RMSNorm(_WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(_HEADS, _WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(_WIDTH, rngs=rngs)
        self.up = nnx.Linear(_WIDTH, 2 * _WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * _WIDTH, _WIDTH, rngs=rngs)
        self.head_norm = nnx.RMSNorm(_WIDTH, rngs=rngs)
        self.head = nnx.Linear(_WIDTH, vocabulary_size, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        """The logits of each next token, `[batch, time, vocabulary]`."""
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1]))[None]
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(tokens))
        x += self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))
        return self.head(self.head_norm(x))
