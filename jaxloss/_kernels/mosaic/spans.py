"""Runs a function of entries that needs their spans' sums or maxima, on one stretch at a time.

Those totals are segmented scans. A thread scans a run of entries, the threads scan their runs'
ends, and a second scan hands each span's last value back to all of it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._core.layout import pad_to
from jaxloss._kernels.mosaic.inline import inlined
from jaxloss._kernels.mosaic.launch import block_index, launch, load, strided, sync
from jaxloss._kernels.stretches import RUN, STRETCH, THREADS, Cuts, Ends, OnEntries

_PER_THREAD = strided((THREADS,))
_Operation = Callable[[Array, Array], Array]


class _Scratch(NamedTuple):
    runs: Any  # [threads, run]. An odd run keeps the threads on different banks.
    ring: Any  # A value and a flag for each thread, twice in a row. Two of them take turns.


def run(
    function: OnEntries, wanted: Any, entries: Any, scalars: Any, cuts: Cuts, ends: list[Ends]
) -> Array:
    """`function` on `entries`, [..., size]. `cuts` and `ends` have the same leading axes."""
    batch, size = math.prod(wanted.shape[:-1]), wanted.shape[-1]
    whole, stretches = size - size % STRETCH, -(-size // STRETCH)
    entries, cuts, ends = jax.tree.map(lambda x: x.reshape(batch, -1), (entries, cuts, ends))
    scalars = jax.tree.map(lambda x: jnp.broadcast_to(x.T, wanted.shape[-2::-1]).T.ravel(), scalars)

    # No access may pass the end, so a short last stretch is a padded array of its own.
    sources, targets = {}, {}
    if whole:
        sources["whole"] = entries
        targets["whole"] = jax.ShapeDtypeStruct((batch, size), wanted.dtype)
    if whole < size:
        sources["short"] = jax.tree.map(lambda x: pad_to(x[:, whole:], 1, STRETCH), entries)
        targets["short"] = jax.ShapeDtypeStruct((batch, STRETCH), wanted.dtype)
    scratch = _Scratch(
        plgpu.SMEM((THREADS, RUN), jnp.float32), plgpu.SMEM((2, 2, 2 * THREADS), jnp.float32)
    )
    found = launch(
        functools.partial(_body, function, size),
        (sources, scalars, cuts, ends),
        targets,
        scratch,
        name="over_spans",
        blocks=batch * stretches,
    )
    # XLA (as of JAX 0.11.2) would fuse the update below into the call that it depends on.
    found = lax.optimization_barrier(found)
    result = found.get("whole")
    if whole < size:
        short = found["short"][:, : size - whole]
        result = short if result is None else result.at[:, whole:].set(short)
    return result.reshape(wanted.shape)


def _body(function: OnEntries, size: int, operands: Any, targets: Any, scratch: _Scratch) -> None:
    sources, scalars, cuts, ends = operands
    stretches = jnp.int32(-(-size // STRETCH))
    item, stretch = lax.div(block_index(), stretches), lax.rem(block_index(), stretches)
    layout = strided((STRETCH,))

    def where_it_lies(access: Callable[[Any], Any], refs: Any) -> Any:
        def at(name: str) -> Any:
            span = pl.ds(stretch * STRETCH if name == "whole" else 0, STRETCH)
            return access(jax.tree.map(lambda ref: ref.at[item, span], refs[name]))

        if len(refs) == 1:
            return at(*refs)
        return lax.cond(stretch < stretches - 1, lambda: at("whole"), lambda: at("short"))

    entries = where_it_lies(functools.partial(jax.tree.map, lambda x: load(x, layout)), sources)
    starts = load(cuts.starts.at[item, pl.ds(stretch * THREADS, THREADS)], _PER_THREAD)
    first, last, ends = jax.tree.map(lambda ref: ref[item, stretch], (cuts.first, cuts.last, ends))
    place = plgpu.broadcasted_iota(jnp.int32, (STRETCH,), 0, layout=layout)
    known = iter(ends)

    def total(operation: _Operation, x: Array) -> Array:
        return next(known).around(_local_totals(operation, x, starts, scratch), place, first, last)

    groups = _Groups(functools.partial(total, jnp.add), functools.partial(total, jnp.maximum))
    scalars = jax.tree.map(lambda ref: ref[item], scalars)
    result = inlined(lambda: function(groups, place + stretch * STRETCH, entries, scalars))()
    where_it_lies(lambda ref: ref.__setitem__(..., result.astype(ref.dtype)), targets)


class _Groups(NamedTuple):
    """Stands in for `Segments`. Its totals come already spread over the entries."""

    sum: Callable[[Array], Array]
    max: Callable[[Array], Array]
    spread: Callable[[Array], Array] = lambda x: x


def _local_totals(operation: _Operation, x: Array, starts: Array, scratch: _Scratch) -> Array:
    """Each entry's total over its span. It is right between the stretch's first and last start."""
    sync()
    scratch.runs[...] = x.reshape(THREADS, RUN)
    sync()
    values = [load(scratch.runs.at[:, i], _PER_THREAD) for i in range(RUN)]
    flags = [starts & (1 << i) != 0 for i in range(RUN)] + [starts < 0]
    rings = itertools.cycle([scratch.ring.at[0], scratch.ring.at[1]])
    values = _scan(operation, values, flags[:-1], 1, rings)
    values = _scan(lambda later, _: later, values[::-1], flags[:0:-1], -1, rings)[::-1]
    for i, value in enumerate(values):
        scratch.runs[:, i] = value
    sync()
    return load(scratch.runs, strided((THREADS, RUN))).reshape(STRETCH)


def _scan(
    operation: _Operation, values: list[Array], resets: list[Array], direction: int, rings: Any
) -> list[Array]:
    """An inclusive scan along the runs and, in `direction`, the threads, anew at each reset."""

    def step(before: Array, value: Array, reset: Array) -> Array:
        return jnp.where(reset, value, operation(before, value))

    def from_thread(distance: int, *arrays: Array) -> list[Array]:
        ring = next(rings)
        for i, x in enumerate(arrays):
            ring[i, :THREADS] = ring[i, THREADS:] = x
        sync()
        shifted = pl.ds(-direction * distance % THREADS, THREADS)
        return [load(ring.at[i, shifted], _PER_THREAD) for i in range(len(arrays))]

    end = values[0]
    for value, reset in zip(values[1:], resets[1:], strict=True):
        end = step(end, value, reset)
    closed = functools.reduce(jnp.logical_or, resets).astype(jnp.float32)
    for power in range(THREADS.bit_length() - 1):
        before, closed_before = from_thread(2**power, end, closed)
        end, closed = step(before, end, closed > 0), closed + closed_before

    results = from_thread(1, end)
    for value, reset in zip(values, resets, strict=True):
        results.append(step(results[-1], value, reset))
    return results[1:]
