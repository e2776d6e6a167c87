"""The softmax within spans, by a kernel that takes one stretch of the entries at a time.

A span that lies within a stretch needs nothing else. For the two that may cross its ends, XLA
first finds the totals. Both run the rules of `segment_softmax`, with stand-ins for `Segments`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._core import segment_softmax as core
from jaxloss._core import segments
from jaxloss._core.layout import pad_to, shown_layout
from jaxloss._core.mesh import Axes, vary_alike
from jaxloss._core.numerics import differentiated_as, poison
from jaxloss._core.parts import Part
from jaxloss._kernels.choice import use_kernel
from jaxloss._kernels.deferred import defer

THREADS, RUN = 128, 31
STRETCH = THREADS * RUN

OnEntries = Callable[[Any, Array, Any, Any], Array]
"""Takes the segments, each entry's position, the entries and some scalars."""


class Cuts(NamedTuple):
    """Where the spans start."""

    starts: Any  # For each run, a bit for each of its entries and for the one after.
    first: Any  # For each stretch, the place of its first start, or its size.
    last: Any  # Likewise.


class Ends(NamedTuple):
    """For each stretch, the totals of the spans before its first start and from its last."""

    head: Array
    tail: Array

    def around(self, inner: Any, place: Array, first: Array, last: Array) -> Array:
        return jnp.where(place < first, self.head, jnp.where(place >= last, self.tail, inner))


class _CrossingSpans:
    """Stands in for `Segments` on [stretches, size], and keeps the totals that it finds."""

    def __init__(self, cuts: Cuts) -> None:
        self.found: list[Ends] = []
        self.place = jnp.arange(STRETCH, dtype=jnp.int32)[None]
        self.first, self.last = cuts.first[:, None], cuts.last[:, None]
        cut = (cuts.first < STRETCH).astype(jnp.int32)
        after = jnp.cumsum(cut, dtype=jnp.int32)
        ids = jnp.stack([after - cut, after], 1).ravel()
        self.groups = segments.from_ids(ids, len(cut) + 1, Part((), False), are_sorted=True)

    def _pieces(self, x: Array, unit: float) -> list[Array]:
        return [jnp.where(m, x, unit) for m in (self.place < self.first, self.place >= self.last)]

    def _joined(self, join: Callable[[Array], Array], *pieces: Array) -> Array:
        table = self.groups.spread(join(jnp.stack(pieces, 1).ravel())).reshape(-1, 2)
        self.found.append(Ends(table[:, 0], table[:, 1]))
        return table

    def sum(self, x: Array) -> Array:
        # As one reduction, or XLA would store some of the work that two of them share.
        both = lax.complex(*self._pieces(x, 0)).sum(1)
        return self._joined(self.groups.sum, both.real, both.imag)

    def max(self, x: Array) -> Array:
        return self._joined(self.groups.max, *(x.max(1) for x in self._pieces(x, -np.inf)))

    def spread(self, table: Array) -> Array:
        return Ends(table[:, :1], table[:, 1:]).around(0, self.place, self.first, self.last)


def takes(implementation: str | None, x: Array, axes: Axes) -> bool:
    """Whether the kernel runs. It would have to transpose an array with several heads."""
    split = axes or any(shown_layout(x))
    lack = "takes an x that no mesh axis splits" if split else None
    return use_kernel(implementation, x, lack, faster=x.size == x.shape[0])


def softmax(x: Array, offsets: Array, bad: Array) -> Array:
    """The softmax between valid `offsets`; NaN if they stand in for `bad` ones."""
    x, offsets, bad = vary_alike((x, offsets, bad))
    bounds = (offsets[0], offsets[-1], bad.astype(jnp.int32))
    by_head = jax.vmap(lambda x: _softmax(x, bounds, offsets), 1, 1)
    return by_head(x.reshape(len(x), -1)).astype(x.dtype).reshape(x.shape)


def _cut(offsets: Array, size: int) -> Cuts:
    """What lies before the first offset, or after the last, is a span too."""
    stretches = -(-size // STRETCH)
    distinct = jnp.append(offsets[:-1] < offsets[1:], True)
    words = segments.as_bits(jnp.where(distinct, offsets, -1), RUN, stretches * THREADS + 1)
    runs = words[:-1].reshape(stretches, THREADS)
    base = jnp.arange(1, THREADS + 1, dtype=jnp.int32)[None] * RUN

    def highest(bits: Array) -> Array:
        return base - lax.clz(bits).astype(jnp.int32)

    first = highest(runs & -runs).min(1, where=runs != 0, initial=STRETCH)
    last = highest(runs).max(1, where=runs != 0, initial=0)
    starts = lax.bitcast_convert_type(words[:-1] | words[1:] << RUN, jnp.int32)
    return Cuts(starts, first, jnp.where(first < STRETCH, last, STRETCH))


def _in_kernel(function: OnEntries, dtype: Any, entries: Any, scalars: Any, offsets: Array) -> Array:
    cuts = _cut(offsets, entries[0].shape[0])
    crossing = _CrossingSpans(cuts)
    stretched = jax.tree.map(lambda x: pad_to(x, 0, STRETCH).reshape(-1, STRETCH), entries)
    position = jnp.arange(stretched[0].size, dtype=jnp.int32).reshape(-1, STRETCH)
    function(crossing, position, stretched, scalars)
    kernel = functools.partial(_kernel, function)
    return defer(kernel, (entries[0], dtype), entries, scalars, cuts, crossing.found)


def _kernel(*args: Any) -> Array:
    from jaxloss._kernels.mosaic import spans

    return spans.run(*args)


def _in_xla(function: OnEntries, dtype: Any, entries: Any, scalars: Any, offsets: Array) -> Array:
    size = entries[0].shape[0]
    groups = segments.from_offsets(offsets, size, Part((), False))
    return function(groups, jnp.arange(size, dtype=jnp.int32), entries, scalars).astype(dtype)


def _over_spans(function: OnEntries, dtype: Any, *args: Any) -> Array:
    """Second derivatives differentiate both rules, and get XLA's."""
    routes = (functools.partial(route, function, dtype) for route in (_in_kernel, _in_xla))
    return differentiated_as(*routes)(*args)


def _probabilities(groups: Any, position: Array, entries: Any, bounds: Any) -> Array:
    start, stop, bad = bounds
    x = poison(entries[0].astype(jnp.float32), bad != 0)
    x = jnp.where((position >= start) & (position < stop), x, -jnp.inf)
    return core.probabilities(x, groups)


def _gradient(groups: Any, position: Array, entries: Any, bounds: Any) -> Array:
    return core.pull_back(*entries, groups)


@jax.custom_vjp
def _softmax(x: Array, bounds: Any, offsets: Array) -> Array:
    return _forward(x, bounds, offsets)[0]


def _forward(x: Array, bounds: Any, offsets: Array) -> tuple[Array, Any]:
    p = _over_spans(_probabilities, jnp.float32, (x,), bounds, offsets)
    return p, (p, offsets, x[:0])


def _backward(saved: Any, cotangent: Array) -> tuple[Array, None, None]:
    p, offsets, like = saved
    return _over_spans(_gradient, like.dtype, (p, cotangent), (), offsets), None, None


_softmax.defvjp(_forward, _backward)
