"""One way to build and call a head of either kind."""

import functools

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

from jaxloss.flax import CrossEntropyHead, LinenCrossEntropyHead


def nnx_head(parameters, features, classes, **options):
    head = nnx.eval_shape(lambda: CrossEntropyHead(features, classes, rngs=nnx.Rngs(0), **options))
    nnx.update(head, parameters)
    return head


def linen_head(parameters, features, classes, **options):
    return LinenCrossEntropyHead(classes, **options).bind({"params": parameters})


class LinenModel(nn.Module):
    """A table and a head. With no `head`, it ends as a model without jaxloss would."""

    classes: int
    features: int
    tied: bool = False
    head: dict | None = None
    embedding_init: nn.initializers.Initializer = nn.initializers.normal(1)

    @nn.compact
    def __call__(self, tokens, labels):
        embed = nn.Embed(
            self.classes, self.features, embedding_init=self.embedding_init, name="wte"
        )
        hidden = embed(tokens)
        if self.head is None:
            return embed.attend(hidden) if self.tied else nn.Dense(self.classes, name="out")(hidden)
        head = LinenCrossEntropyHead(self.classes, tied=self.tied, name="out", **self.head)
        table = embed if self.tied else None
        return head(hidden, labels, embedding=table), head.logits(hidden, embedding=table)


class NnxModel(nnx.Module):
    """As `LinenModel`. The head's name sorts first, where a shared table would move to it."""

    def __init__(self, classes, features, tied=False, head=None, seed=0, **embed):
        self.tied, rngs = tied, nnx.Rngs(seed)
        self.wte = nnx.Embed(classes, features, rngs=rngs, **embed)
        if head is not None:
            self.out = CrossEntropyHead(features, classes, tied=tied, rngs=rngs, **head)
        elif not tied:
            self.out = nnx.Linear(features, classes, rngs=rngs)

    def __call__(self, tokens, labels):
        hidden = self.wte(tokens)
        if not isinstance(getattr(self, "out", None), CrossEntropyHead):
            return self.wte.attend(hidden) if self.tied else self.out(hidden)
        table = self.wte if self.tied else None
        return self.out(hidden, labels, embedding=table), self.out.logits(hidden, embedding=table)


def build(kind, classes, features, tied, head, seed=0):
    """A model's parameters as plain arrays, and the function that takes them."""
    if kind == "linen":
        model, example = LinenModel(classes, features, tied, head), np.zeros((1, 1), int)
        return model.init(jax.random.key(seed), example, example), model.apply
    graph, state = nnx.split(NnxModel(classes, features, tied, head, seed))
    return nnx.to_pure_dict(state), functools.partial(_call, graph)


def _call(graph, parameters, *batch):
    return nnx.merge(graph, parameters)(*batch)
