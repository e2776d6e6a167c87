"""The XLA side of the sequence softmax kernel. `sequence_types` defines the terms.

A span that lies within one stretch needs no other thread block, but a stretch's first and last
spans may extend beyond it. So the kernel `end_pieces` reduces those pieces, `Segments` combines
them, and the kernel `apply` computes the result. Both kernels trace the formulas of
`_math.segment_softmax`, with a stand-in for `Segments`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.hopper.common import THREADS, defer, kernel_declines, on_cuda
from jaxloss._backends.hopper.sequence_types import RUN, STRETCH, Cuts, Ends, Rule
from jaxloss._checks import MOSAIC_GPU
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._math import segment_softmax as core
from jaxloss._math import segments
from jaxloss._math.numerics import poison
from jaxloss._sharding.axes import Axes, Part, vary_alike
from jaxloss._sharding.layout import explicit_spec
from jaxloss.typing import Implementation

NAME = MOSAIC_GPU


def declines(implementation: Implementation | None, x: Array, axes: Axes) -> str | None:
    cannot = "takes an x that no mesh axis splits" if axes or any(explicit_spec(x)) else None
    slower = None if x.size == x.shape[0] else "would have to transpose several heads"
    return kernel_declines(implementation, x, x.size, cannot, slower)


def softmax(
    implementation: Implementation | None,
    x: Array,
    offsets: Array,
    bad: Array,
    portable: Callable[[], Array],
) -> Array:
    """The softmax within the spans of valid `offsets`, or NaN if the caller's were `bad`."""
    own = functools.partial(_by_head, implementation, x, offsets, bad)
    return on_cuda(implementation, x, own, portable)


def _by_head(implementation: Implementation | None, x: Array, offsets: Array, bad: Array) -> Array:
    x, offsets, bad = refusing_forward_mode(vary_alike((x, offsets, bad)))
    bounds = (offsets[0], offsets[-1], bad.astype(jnp.int32))
    by_head = jax.vmap(lambda x: _softmax(implementation, x, bounds, offsets), 1, 1)
    return by_head(x.reshape(len(x), -1)).astype(x.dtype).reshape(x.shape)


def _cut(offsets: Array, size: int) -> Cuts:
    """Finds the span starts. Entries before the first offset or after the last form spans too."""
    stretches = -(-size // STRETCH)
    distinct = jnp.append(offsets[:-1] < offsets[1:], offsets[-1:] >= 0)
    words = segments.as_bits(jnp.where(distinct, offsets, -1), RUN, stretches * THREADS + 1)
    runs = words[:-1].reshape(stretches, THREADS)
    base = jnp.arange(1, THREADS + 1, dtype=jnp.int32)[None] * RUN

    def highest(bits: Array) -> Array:
        return base - lax.clz(bits).astype(jnp.int32)

    first = highest(runs & -runs).min(1, where=runs != 0, initial=STRETCH)
    last = highest(runs).max(1, where=runs != 0, initial=0)
    starts = lax.bitcast_convert_type(words[:-1] | words[1:] << RUN, jnp.int32)
    return Cuts(starts, first, jnp.where(first < STRETCH, last, STRETCH))


def _in_kernel(
    implementation: Implementation | None,
    rule: Rule,
    dtype: Any,
    entries: Any,
    scalars: Any,
    offsets: Array,
) -> Array:
    cuts = _cut(offsets, entries[0].shape[0])
    is_cut = (cuts.first < STRETCH).astype(jnp.int32)
    tail = jnp.cumsum(is_cut, dtype=jnp.int32)
    ids = jnp.stack([tail - is_cut, tail], 1).ravel()
    crossing = segments.from_ids(ids, len(tail) + 1, Part((), False), are_sorted=True)

    ends: list[Ends] = []
    for total in rule.totals:
        kernel = functools.partial(_kernel, "end_pieces", rule)
        wanted = Ends(*[(cuts.first, jnp.float32)] * 2)
        pieces = defer(implementation, kernel, wanted, entries, scalars, cuts, ends)
        table = crossing.spread(getattr(crossing, total)(jnp.stack(pieces, 1).ravel()))
        ends.append(Ends(table[::2], table[1::2]))
    kernel = functools.partial(_kernel, "apply", rule)
    return defer(implementation, kernel, (entries[0], dtype), entries, scalars, cuts, ends)


def _kernel(name: str, *args: Any) -> Any:
    from jaxloss._backends.hopper import sequence_kernel

    return getattr(sequence_kernel, name)(*args)


def _in_xla(rule: Rule, dtype: Any, entries: Any, scalars: Any, offsets: Array) -> Array:
    size = entries[0].shape[0]
    groups = segments.from_offsets(offsets, size, Part((), False))
    return rule.function(groups, jnp.arange(size, dtype=jnp.int32), entries, scalars).astype(dtype)


def _over_spans(implementation: Implementation | None, rule: Rule, dtype: Any, *args: Any) -> Array:
    """Runs `rule` in the kernel. Its derivative, needed at second order, comes from `_in_xla`."""
    found = _in_kernel(implementation, rule, dtype, *lax.stop_gradient(args))
    return borrow_derivative(found, functools.partial(_in_xla, rule, dtype), *args)


def _probabilities(groups: Any, position: Array, entries: Any, bounds: Any) -> Array:
    start, stop, bad = bounds
    x = poison(entries[0].astype(jnp.float32), bad != 0)
    x = jnp.where((position >= start) & (position < stop), x, -jnp.inf)
    return core.probabilities(x, groups)


def _gradient(groups: Any, position: Array, entries: Any, bounds: Any) -> Array:
    return core.pull_back(entries[0], entries[1], groups)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(implementation: Implementation | None, x: Array, bounds: Any, offsets: Array) -> Array:
    return _forward(implementation, x, bounds, offsets)[0]


def _forward(
    implementation: Implementation | None, x: Array, bounds: Any, offsets: Array
) -> tuple[Array, Any]:
    rule = Rule(_probabilities, ("max", "sum"))
    p = _over_spans(implementation, rule, jnp.float32, (x,), bounds, offsets)
    return p, (p, offsets, x[:0])


def _backward(
    implementation: Implementation | None, saved: Any, cotangent: Array
) -> tuple[Array, None, None]:
    p, offsets, like = saved
    rule = Rule(_gradient, ("sum",))
    return _over_spans(implementation, rule, like.dtype, (p, cotangent), (), offsets), None, None


_softmax.defvjp(_forward, _backward)
