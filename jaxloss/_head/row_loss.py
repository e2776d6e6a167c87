"""A caller's own loss of each token's logits.

A `Plain` function runs in the head's loops, as a reader of whole rows. Any other is tied to the
types that it was traced with, or needs its true cotangent. So it stays in the caller's program, in
`over_chunks`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jaxloss._backends.planner import Footprint, Purpose
from jaxloss._backends.report import report
from jaxloss._checks import MOSAIC_GPU, cannot_run
from jaxloss._head import schedules
from jaxloss._head.call import Settings, Shard, run_head, run_in_place
from jaxloss._head.chunk_map import over_chunks
from jaxloss._head.reader import Reading
from jaxloss._head.whole_rows import WholeRows, sum_of_shares
from jaxloss._jax.closure import derived_equations, has_rule_on_constants
from jaxloss._jax.plain import NotPlainError, Plain, reads_an_entry, restate
from jaxloss._math.formula import frozen_unless, harmless
from jaxloss._math.head import Head
from jaxloss._math.numerics import times
from jaxloss._math.options import Inputs
from jaxloss._math.stages import with_shares
from jaxloss._math.stats import keep, score
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import (
    Arrays,
    Axes,
    bound_size,
    shard_start,
    vary_alike,
    without_reductions,
)
from jaxloss._sharding.layout import pad_to

# XLA writes the results of these to memory.
_NOT_FUSED = ("dot_general", "sort", "cum", "scatter", "gather", "top_k", "scan", "while", "conv_")

_Callable = Callable[..., Sequence[Array]]


def run_row_loss(
    function: _Callable, traced: ClosedJaxpr, head: Head, inputs: Inputs, settings: Settings
) -> tuple[Array, list[Array]]:
    """The loss and the leaves of the aux. `traced` is the closed jaxpr of `function`."""
    options, plain = inputs.options, None
    settings = dataclasses.replace(settings, footprint=_footprint(traced.jaxpr))
    try:
        if options.implementation != "autodiff":
            plain = restate(traced.jaxpr, options.classes)
    except NotPlainError as error:
        if options.implementation == MOSAIC_GPU:
            raise cannot_run(f"takes no row_loss that holds {error}") from None
        report(f"row_loss cannot run inside the head's loop, since it holds {error}")
    if plain is None:
        (each, aux), total = _run_in_a_map(function, traced.jaxpr, head, inputs, settings)
    else:
        widths = tuple(x.size for x in traced.in_avals[1:])
        constants = tuple(map(without_reductions, traced.consts))
        inputs = inputs._replace(options=options.replace(constants=constants))
        (each, aux), total = run_head(_InTheLoop(plain, widths), head, inputs, settings)
    return total if each is None else each, aux


def _run_in_a_map(
    function: _Callable, jaxpr: Any, head: Head, inputs: Inputs, settings: Settings
) -> tuple[Arrays, Arrays]:
    footprint, options = settings.footprint.differentiated(), inputs.options
    settings = dataclasses.replace(settings, placement=None, footprint=footprint, is_lean=True)
    # Such a rule must see the cotangent of all tokens at once, or chunks would change it.
    at_once = options.implementation == "autodiff" or has_rule_on_constants(jaxpr)
    options = options.replace(implementation="autodiff" if at_once else "xla")
    on_shard = functools.partial(_in_a_map, function)
    return run_in_place(on_shard, head, inputs._replace(options=options), settings)


def _footprint(jaxpr: Any) -> Footprint:
    """An estimate from the sizes of the values that the function computes for each token."""
    logits, *extras = (x.aval for x in jaxpr.invars)
    held, entries = list(extras), 0  # A chunk's arguments are gathered.
    for equation in derived_equations(jaxpr, jaxpr.invars):
        name, values = equation.primitive.name, [x.aval for x in equation.outvars]
        # A sort's derivative carries the positions along, and then gathers and scatters by them.
        held += values * (4 if name == "sort" else name.startswith(_NOT_FUSED))
        reads = name in ("gather", "dynamic_slice", "top_k") and not reads_an_entry(
            equation, logits.size
        )
        if reads and equation.invars[0].aval.shape == logits.shape:
            held.append(logits)  # Its transpose scatters into an array of that shape.
        entries += sum(x.size for x in values)
        if name == "scan":  # Autodiff keeps the values of every step.
            body = equation.params["jaxpr"].jaxpr
            inner = [x.aval for y in derived_equations(body, body.invars) for x in y.outvars]
            held += [
                jax.ShapeDtypeStruct((equation.params["length"], x.size), np.float32) for x in inner
            ]
    written = sum(x.size * x.dtype.itemsize for x in held) / logits.dtype.itemsize
    return Footprint(written / logits.size, entries / logits.size)


@dataclasses.dataclass(frozen=True)
class _InTheLoop:
    plain: Plain
    widths: tuple[int, ...]

    def __call__(self, shard: Shard) -> tuple[Arrays, Arrays]:
        reader = _Function(shard.backend, self.plain, shard.tile.head.classes, self.widths)
        return _reduced(shard, *shard.losses(reader, sum_of_shares))


def _in_a_map(function: _Callable, shard: Shard) -> tuple[Arrays, Arrays]:
    tile, sizes = shard.tile, shard.sizes
    widths = tuple(x.shape[1] for x in tile.rows.extras)
    reader = _Function(shard.backend, function, tile.head.classes, widths, tile.options.batch_axes)
    chunk = shard.backend.planner(sizes).plan("lean").chunk if shard.schedule else sizes.tokens

    def on_chunk(tile: Tile) -> Arrays:
        return sum_of_shares(tile, *schedules.at_once(reader, tile)[:2])

    return _reduced(shard, *over_chunks(on_chunk, tile, chunk))


def _reduced(shard: Shard, loss: Array, aux: list[Array]) -> tuple[Arrays, Array | None]:
    each, (total, _) = shard.reduced(with_shares(loss, None, shard.tile.rows))
    return (each, [lax.stop_gradient(x[:, 0]) for x in aux]), total


@dataclasses.dataclass(frozen=True)
class _Function(WholeRows):
    """Its one part is the loss, and it fixes the aux.

    Devices that split the classes exchange their logits, so that each has whole rows for some of a
    chunk's tokens. It gives 0 for the others.
    """

    function: _Callable  # Of the constants, and then of one token's arrays.
    width: int  # The device's columns. A tile may have more.
    widths: tuple[int, ...]  # Of the function's other arguments. The tile's may be split by class.
    donors: Axes = ()  # The devices that may lend a row to stand in for an ignored one.

    def axes(self, tile: Tile) -> Axes:
        return tile.options.vocab_axes

    def serves(self, purpose: Purpose, need: Tile) -> bool:
        beside = need.rows.extras, need.options.constants
        return super().serves(purpose, need) and not jax.tree.leaves(beside)

    def define(self, tile: Tile, logits: Array, fixed: Arrays = None) -> Reading:
        return self._evaluate(tile, logits, guarded=True)

    def read(self, tile: Tile, purpose: Purpose, need: Tile | None) -> Reading:
        if need is not None:
            return super().read(tile, purpose, need)
        # The function need not have a derivative.
        return self._evaluate(tile, self.backend.logits(tile, measured=False)[0], guarded=False)

    def examine(self, tile: Tile, fixed: Arrays = None) -> Reading:
        loss, pull_back, aux = jax.vjp(
            lambda x: self._evaluate(tile, x, guarded=False)[:2],
            self.backend.logits(tile, measured=False)[0],
            has_aux=True,
        )
        (unit,), weights = pull_back(jnp.ones_like(loss)), tile.rows.weights
        if weights is not None:  # Whether or not such a row is skipped, it must give no NaN.
            unit = keep((weights != 0) | jnp.isnan(loss), unit)
        return Reading(loss, aux, tile.head.matmuls.rounded(unit))

    def _evaluate(self, tile: Tile, logits: Array, *, guarded: bool) -> Reading:
        """An ignored row must be `guarded` if a NaN in its derivative could reach the constants."""
        block, axes, (rows, _) = tile.block(logits), self.axes(tile), logits.shape
        logits = score(keep(block.row_mask, keep(block.class_mask, block.values)), block.form)
        logits = (
            logits
            if block.scale is None
            else times(jnp.broadcast_to(block.scale, logits.shape), logits)
        )
        shards, constants = bound_size(axes), tile.options.constants or ()
        row_mask, *given = (
            pad_to(x, 0, shards)
            for x in (tile.rows.row_mask, logits[:, : self.width], *tile.rows.extras)
        )
        if guarded:
            used, given = harmless(row_mask, tuple(given), self.donors)
            constants = frozen_unless(used, constants)
        share = row_mask.shape[0] // shards

        def whole_rows(x: Array, width: int, is_split: bool) -> Array:
            if axes and is_split:
                x = lax.all_to_all(x, axes, 0, 1, tiled=True)
            elif axes:
                x = lax.dynamic_slice_in_dim(x, shard_start(share, axes), share)
            return x[:, :width]

        logits = whole_rows(given[0], tile.options.classes, True)
        extras = [
            whole_rows(x, n, x.shape[1] != n) for x, n in zip(given[1:], self.widths, strict=True)
        ]
        found = jax.vmap(functools.partial(self.function, *constants))(
            *vary_alike([logits, *extras])
        )

        def placed(x: Array) -> Array:
            if axes:
                zeros = jnp.zeros(row_mask.shape[0], x.dtype)
                x = lax.dynamic_update_slice_in_dim(zeros, x, shard_start(share, axes), 0)
            return keep(tile.rows.row_mask, x[:rows, None], jnp.zeros((), x.dtype))

        loss, *aux = map(placed, vary_alike(found, logits))
        return Reading(loss, aux)
