"""The kernels that evaluate a `Rule`, one stretch per block. `sequence_types` defines the terms.

The totals of spans come from segmented scans. Each thread scans its run, and then the threads scan
the runs' last values. A second, backward scan copies each span's last value, which is its total, to
all its entries.
"""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper.common import THREADS
from jaxloss._backends.hopper.sequence_types import RUN, STRETCH, Cuts, Ends, Rule
from jaxloss._jax.inline import inlined
from jaxloss._jax.mosaic import block_index, full, launch, load, store, strided, sync
from jaxloss._sharding.layout import pad_to

_PER_THREAD = strided((THREADS,))
_CHUNK = 4 * THREADS  # The number of entries that `end_pieces` reads at a time.
_Operation = Callable[[Array, Array], Array]
_TOTALS: Any = {"sum": (jnp.add, jnp.sum, 0.0), "max": (jnp.maximum, jnp.max, -jnp.inf)}


class _Scratch(NamedTuple):
    runs: Any  # [THREADS, RUN]. Rearranges a stretch so that each thread holds one run.
    # Two buffers, used alternately, for passing a value and a flag between threads. Each array is
    # stored twice in a row, so that a rotation is a slice.
    ring: Any


class _Operands(NamedTuple):
    """The kernels' operands, with all `vmap` axes flattened into one leading axis."""

    sources: dict[str, Any]
    scalars: Any
    cuts: Cuts
    ends: list[Ends]


def _flatten(entries: Any, scalars: Any, cuts: Cuts, ends: list[Ends]) -> _Operands:
    """Copies a short last stretch into its own padded array, so that no access is out of bounds."""
    *batch, size = entries[0].shape
    whole = size - size % STRETCH
    entries, cuts, ends = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (entries, cuts, ends))
    scalars = jax.tree.map(lambda x: jnp.broadcast_to(x.T, batch[::-1]).T.ravel(), scalars)
    sources = {"whole": entries} if whole else {}
    if whole < size:
        sources["short"] = jax.tree.map(lambda x: pad_to(x[:, whole:], 1, STRETCH), entries)
    return _Operands(sources, scalars, cuts, ends)


class _Stretch:
    """The part of the operands that this thread block handles."""

    def __init__(self, rule: Rule, operands: _Operands) -> None:
        self.rule, self.sources, cuts = rule, operands.sources, operands.cuts
        self.count = cuts.first.shape[1]
        self.item, self.index = (f(block_index(), np.int32(self.count)) for f in (lax.div, lax.rem))
        self.first, self.last, self.ends = jax.tree.map(
            lambda ref: ref[self.item, self.index], (cuts.first, cuts.last, operands.ends)
        )
        self.scalars = jax.tree.map(lambda ref: ref[self.item], operands.scalars)

    def access(self, use: Callable[[Any], Any], refs: Any, start: Any, size: int) -> Any:
        def at(name: str) -> Any:
            span = pl.ds(start + (self.index * STRETCH if name == "whole" else 0), size)
            return jax.tree.map(lambda ref: use(ref.at[self.item, span]), refs[name])

        if len(refs) == 1:
            return at(*refs)
        return lax.cond(self.index < self.count - 1, lambda: at("whole"), lambda: at("short"))

    def read(self, start: Any, size: int) -> tuple[Array, Any]:
        """`size` positions within the stretch, from `start` on, and the entries there."""
        layout = strided((size,))
        place = start + plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)
        return place, self.access(lambda ref: load(ref, layout), self.sources, start, size)

    def evaluate(self, place: Array, entries: Any, total: Callable[[int, Array], Array]) -> Array:
        """Evaluates the rule. `total(n, x)` gives each entry its span's n-th total."""
        numbers = itertools.count()
        methods = dict.fromkeys(_TOTALS, lambda x: total(next(numbers), x))
        groups = types.SimpleNamespace(spread=lambda x: x, outside=lambda x, _: x, **methods)
        return self.rule.function(groups, place + self.index * STRETCH, entries, self.scalars)


def end_pieces(rule: Rule, wanted: Ends, *given: Any) -> Ends:
    """Each stretch's part of its first and last spans' totals, for the next total of the rule."""
    operands = _flatten(*given)
    number = len(operands.ends)
    operation, reduce, unit = _TOTALS[rule.totals[number]]

    def body(operands: _Operands, results: Ends, _: None) -> None:
        stretch = _Stretch(rule, operands)

        def terms(side: int, place: Array, entries: Any) -> Array:
            asked: list[Array] = []

            def total(n: int, x: Array) -> Array:
                asked.append(x)
                return stretch.ends[n][side] if n < number else x

            stretch.evaluate(place, entries, total)
            return asked[number]

        def piece(side: int, start: Any, stop: Any) -> Array:
            def add_chunk(index: Array, so_far: Array) -> Array:
                fresh = start + index * _CHUNK
                place, entries = stretch.read(jnp.minimum(fresh, STRETCH - _CHUNK), _CHUNK)
                x = inlined(functools.partial(terms, side))(place, entries)
                return operation(so_far, jnp.where((place >= fresh) & (place < stop), x, unit))

            nothing = full((_CHUNK,), jnp.float32(unit), strided((_CHUNK,)))
            return reduce(lax.fori_loop(0, pl.cdiv(stop - start, _CHUNK), add_chunk, nothing))

        pieces = (piece(0, 0, stretch.first), piece(1, stretch.last, STRETCH))
        for ref, x in zip(results, pieces, strict=True):
            ref[stretch.item, stretch.index] = x

    table = jax.ShapeDtypeStruct(operands.cuts.first.shape, jnp.float32)
    found = launch(body, operands, Ends(table, table), None, name="span_ends", blocks=table.size)
    return jax.tree.map(lambda like, x: x.reshape(like.shape), wanted, found)


def apply(rule: Rule, wanted: Any, *given: Any) -> Array:
    """Runs the rule on every entry, given all totals of each stretch's first and last spans."""
    operands = _flatten(*given)

    def body(operands: _Operands, targets: Any, scratch: _Scratch) -> None:
        stretch = _Stretch(rule, operands)
        runs = operands.cuts.starts.at[stretch.item, pl.ds(stretch.index * THREADS, THREADS)]
        starts = load(runs, _PER_THREAD)

        def run(is_cut: bool) -> None:
            place, entries = stretch.read(0, STRETCH)

            def total(n: int, x: Array) -> Array:
                head, tail = stretch.ends[n]
                if not is_cut:
                    return head
                local = _local_totals(_TOTALS[rule.totals[n]][0], x, starts, tail, scratch)
                return jnp.where(place < stretch.first, head, local)

            result = inlined(lambda: stretch.evaluate(place, entries, total))()
            stretch.access(lambda ref: store(ref, result, None), targets, 0, STRETCH)

        lax.cond(stretch.first < STRETCH, lambda: run(True), lambda: run(False))

    targets = {
        name: jax.ShapeDtypeStruct(x[0].shape, wanted.dtype) for name, x in operands.sources.items()
    }
    scratch = _Scratch(
        plgpu.SMEM((THREADS, RUN), jnp.float32), plgpu.SMEM((2, 2, 2 * THREADS), jnp.float32)
    )
    found = launch(body, operands, targets, scratch, name="spans", blocks=operands.cuts.first.size)
    # XLA (as of JAX 0.11.2) would fuse the update below into the call that it depends on.
    found = lax.optimization_barrier(found)
    result, left = found.get("whole"), wanted.shape[-1] % STRETCH
    if left:
        short = found["short"][:, :left]
        result = short if result is None else result.at[:, -left:].set(short)
    return result.reshape(wanted.shape)


def _local_totals(
    operation: _Operation, x: Array, starts: Array, tail: Array, scratch: _Scratch
) -> Array:
    """Each entry's total over its span. It is arbitrary before the stretch's first start."""
    sync()
    scratch.runs[...] = x.reshape(THREADS, RUN)
    sync()
    values = [load(scratch.runs.at[:, i], _PER_THREAD) for i in range(RUN)]
    flags = [starts & (1 << i) != 0 for i in range(RUN)] + [starts < 0]
    is_last_thread = (
        plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=_PER_THREAD) == THREADS - 1
    )
    rings = itertools.cycle([scratch.ring.at[0], scratch.ring.at[1]])
    values = _scan(operation, values, flags[:-1], 1, rings)
    values[-1] = jnp.where(is_last_thread, tail, values[-1])
    flags[-1] |= is_last_thread
    values = _scan(lambda later, _: later, values[::-1], flags[:0:-1], -1, rings)[::-1]
    for i, value in enumerate(values):
        scratch.runs[:, i] = value
    sync()
    return load(scratch.runs, strided((THREADS, RUN))).reshape(STRETCH)


def _scan(
    operation: _Operation, values: list[Array], resets: list[Array], direction: int, rings: Any
) -> list[Array]:
    """An inclusive scan within runs and across threads (in `direction`), restarting at `resets`."""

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
