"""The lists of back ends, and the choice of one, and of a schedule, for each call.

Back ends are tried in order. By default, one declines where a later one is faster. If the caller
named one, the others before the last are passed over, and its `declines` raises if it cannot run.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxloss._backends.base import DenseBackend, Device, HeadBackend, Result, device_of, lacks
from jaxloss._backends.hopper import sequences
from jaxloss._backends.hopper.dense import HopperDense
from jaxloss._backends.hopper.head import HopperHead, check_named
from jaxloss._backends.planner import Planner, Sizes
from jaxloss._backends.report import report_choice
from jaxloss._backends.xla.dense import XlaDense
from jaxloss._backends.xla.head import XlaHead
from jaxloss._math.options import Inputs
from jaxloss._math.stats import Form
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Axes
from jaxloss._sharding.layout import explicit_spec
from jaxloss.typing import Implementation, Schedule

__all__ = ["check_named"]

# The last of each list declines nothing.
HEAD_BACKENDS: list[Callable[[Device], HeadBackend]] = [HopperHead, XlaHead]
DENSE_BACKENDS: list[DenseBackend] = [HopperDense(), XlaDense()]

Backend = TypeVar("Backend", bound=HeadBackend | DenseBackend)


def _first(
    backends: Iterable[Backend], asked: Implementation | None, declines: Callable[[Backend], Any]
) -> tuple[Backend, dict[str, str]]:
    """The first back end that takes the call, and why each earlier one did not."""
    *earlier, last = backends
    reasons: dict[str, str] = {}
    for backend in earlier:
        reason = declines(backend) if asked in (None, backend.name) else "was not asked for"
        if not reason:
            return backend, reasons
        reasons[backend.name] = reason
    return last, reasons


def _logged_name(name: str, asked: Implementation | None) -> str:
    """Under "autodiff" the definition runs, whichever back end was found."""
    return "autodiff" if asked == "autodiff" else name


def with_head_backend(
    function: Callable[[HeadBackend, Schedule | None], Result],
    tile: Tile,
    sizes: Sizes,
    is_lean: bool,
) -> Result:
    """`function` with the back end and the schedule for a device's `tile`.

    The schedule is None if all the logits are to be formed at once, by the definition.
    """
    options, hidden, device = tile.options, tile.head.hidden, device_of(tile.head.hidden)

    def declines(backend: HeadBackend) -> str | None:
        reason = backend.declines(tile)
        if reason or options.implementation or not (least := _lacks_memory(backend, sizes)):
            return reason
        return f"needs a memory_budget of {least}"

    candidates = (build(device) for build in HEAD_BACKENDS)
    backend, reasons = _first(candidates, options.implementation, declines)
    schedule: Schedule | None
    schedule, why, autodiff = None, "", options.implementation == "autodiff"
    if not autodiff and all(x.hidden.size != 0 for x in tile.heads):
        if least := _lacks_memory(backend, sizes):
            raise ValueError(
                f"memory_budget={sizes.budget} is too small for {sizes.classes} classes on a "
                f"device; it counts bytes, and must be at least {least}"
            )
        summed = options.reduction != "none"
        schedule, why = ("lean", "") if is_lean else _schedule(backend.planner(sizes), summed)
    shown = jax.typeof(hidden).update(dtype=tile.head.matmuls.dtype)
    name = _logged_name(backend.name, options.implementation)
    details = f', schedule "{schedule or "unfused"}"{why}'
    report_choice(f"head of {sizes.classes} classes on", shown, name, reasons, details)
    if schedule is None:
        return function(backend, None)
    # Each branch of a `cond` returns the residuals of both, so the other one must store nothing.
    portable: Any = XlaHead(Device("gpu")), "lean" if schedule == "stored" else schedule
    return backend.where_it_runs(
        tile, lambda: function(backend, schedule), lambda: function(*portable)
    )


def differentiable_backend(tile: Tile) -> HeadBackend:
    """The back end whose `pull_back` is plain JAX, as a second derivative needs."""
    return XlaHead(device_of(tile.head.hidden))


def _lacks_memory(backend: HeadBackend, sizes: Sizes) -> int | None:
    """The least budget, if the caller gave a smaller one and nothing that wins over it."""
    if sizes.budget is None or sizes.schedule or sizes.chunk or sizes.tokens == 0:
        return None
    least = backend.planner(sizes).least_budget
    return least if sizes.budget < least else None


def _schedule(planner: Planner, summed: bool) -> tuple[Schedule, str]:
    """The schedule for a result that is `summed` over the tokens or not, and the reason for it."""
    sizes = planner.sizes
    if (asked := sizes.schedule) == "fast" and not summed:
        return "lean", ", since each token has a result"
    if asked is not None:
        return asked, ""
    other: Schedule = "fast" if summed and planner.rows_pay else "lean"
    if not isinstance(sizes.tokens, int):
        return other, ", since the number of tokens is symbolic"
    if sizes.has_rounds and other == "fast":
        return other, ", since it gathers the tokens in rounds"
    if sizes.chunk and not sizes.budget:
        return "stored" if sizes.tokens <= sizes.chunk else other, ", for the memory of one chunk"
    plan = planner.plan("stored")
    if plan.leaves_out(sizes.tokens):
        hint = f"; memory_budget={planner.budget_for_all} would store all {sizes.tokens} tokens"
        if summed or not plan.parts:
            return other, hint
        return "stored", f" for {sum(plan.parts)} tokens, with the rest formed again{hint}"
    if summed and not plan.in_one_step and (len(plan.parts) > 1 or plan.chunk < sizes.tokens):
        return other, ', since in XLA it is as fast as "stored", and holds less'
    return "stored", ""


def dense_backend(values: Any, form: Form, implementation: Implementation | None) -> DenseBackend:
    """The back end for a block whose classes lie on one device."""
    backend, reasons = _first(
        DENSE_BACKENDS, implementation, lambda x: x.declines(values, form, implementation)
    )
    report_choice(form.kind, values, _logged_name(backend.name, implementation), reasons)
    return backend


def faster_than_xla(inputs: Inputs) -> DenseBackend | None:
    """The back end that a traced call may get, unless that is the last. It reports nothing."""
    values, options = inputs.values, inputs.options
    if options.shards is not None or not isinstance(values, jax.core.Tracer):
        return None
    asked = options.implementation
    backend, _ = _first(DENSE_BACKENDS, asked, lambda x: x.declines(values, options.form, asked))
    return None if backend is DENSE_BACKENDS[-1] else backend


def one_pass_backend(inputs: Inputs) -> DenseBackend | None:
    """The back end that is to write the gradient of the logits in the forward pass, if any."""
    if (backend := faster_than_xla(inputs)) is None or backend.one_pass is None:
        return None
    logits, options = inputs.values, inputs.options
    reason = lacks(backend.one_pass, options.wants)
    if options.reduction == "none":
        reason = "needs a sum or a mean"
    elif options.vocab_axes or explicit_spec(logits)[options.form.axis]:
        reason = "needs whole rows on each device"
    elif not set(options.batch_axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        reason = "cannot sum over the axis of a vmap, whose name its backward pass may outlive"
    details = ", with a one-pass gradient if the cotangent is 1"
    details = f"; the one-pass gradient declined, since it {reason}" if reason else details
    report_choice("logits", logits, backend.name, {}, details)
    return None if reason else backend


def softmax_of_spans(
    implementation: Implementation | None,
    axes: Axes,
    portable: Callable[[], Array],
    x: Array,
    offsets: Array,
    bad: Array,
) -> Array:
    """The softmax within the spans of `offsets`, by the kernel or else by `portable`."""
    reason: str | None = "was not asked for"
    if implementation in (None, sequences.NAME):
        reason = sequences.declines(implementation, x, axes)
    if reason:
        report_choice("sequences", x, _logged_name("xla", implementation), {sequences.NAME: reason})
        return portable()
    report_choice("sequences", x, sequences.NAME, {})
    return sequences.softmax(implementation, x, offsets, bad, portable)
