"""A block's statistics and their gradient in plain XLA, in the formulation for its platform.

Which platform a program is for is not known until it is lowered, so the formulations stand side by
side in a `lax.platform_dependent`. Small calls in a process on a CPU trace only the CPU's, which
any platform can run. A TPU gets the definition.

`parts` is a number of equal ranges of classes, none of which crosses devices (see `Parts`).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.base import LossVjp, device_of, lacks
from jaxloss._backends.xla import cpu, gradient, sweep
from jaxloss._backends.xla.slabs import is_innermost
from jaxloss._math import stats
from jaxloss._math.merge import as_a_whole, from_class, merge_stacked
from jaxloss._math.numerics import poison
from jaxloss._math.stats import Block, Form, RowStats, Sums, Want
from jaxloss._sharding.layout import Parts, explicit_spec, fold
from jaxloss.typing import Implementation

_FEWEST_FOR_GPU = 2**22  # On a GPU, a smaller block takes microseconds in any formulation.
_FEWEST_IN_SLABS = 2**17  # A smaller temporary stays in a CPU's cache.
_NARROWEST_PART = 64
# What the formulations for a CPU and a GPU can do. Any other flag gets the definition.
_ABILITIES = Want.CLASS_WEIGHTS | Want.ARGMAX | Want.SMOOTHING | Want.ENTROPY | Want.FORMULA
_ABILITIES |= Want.SOFTMAX | Want.SOFT_LABELS | Want.CLASS_MASK | Want.WHOLE_ROWS
_ABILITIES |= Want.WEIGHTED_SMOOTHING | Want.WEIGHTED_SOFT_LABELS | Want.SCALE_SLOPE


@dataclasses.dataclass(frozen=True)
class XlaDense:
    """A `DenseBackend`."""

    name: ClassVar[str] = "xla"
    one_pass: ClassVar[Want | None] = None

    def declines(self, values: Any, form: Form, implementation: Implementation | None) -> None:
        return None

    def measure(
        self,
        block: Block,
        parts: Parts,
        implementation: Implementation | None,
        loss_vjp: LossVjp | None = None,
        others: Any = None,
    ) -> tuple[RowStats, None]:
        return measure(parts, block), None


def measure(parts: Parts, block: Block) -> RowStats:
    on_gpu: Any = None
    if _sweeps(block, parts):
        on_gpu = sweep.sweep if parts == 1 else functools.partial(_sweep_parts, parts)
    portable = functools.partial(stats.definition, masked=parts != 1)
    return _by_platform(portable, block, cuda=on_gpu, cpu=_on_cpu(cpu.measure, parts, block))


def values_gradient(parts: Parts, block: Block, row: RowStats, d_sums: Sums) -> Array:
    """Sums over all probabilities are left to autodiff, where XLA fuses loss and gradient."""
    looked_up = parts == 1 and block.soft is None and not block.form.smooths
    written = (block.form.kind == "logits" or looked_up) and not lacks(_ABILITIES, block.form.wants)
    on_gpu = functools.partial(gradient.gradient, parts) if written else None
    portable, on_cpu = functools.partial(_by_autodiff, parts), _on_cpu(cpu.gradient, parts, block)
    return _by_platform(portable, block, row, d_sums, cuda=on_gpu, cpu=on_cpu)


def sums_alone(parts: Parts, block: Block, row: RowStats) -> Sums:
    """The sums that `measure` put in `row`, formed anew where that pays without a gradient."""
    if not (_on_cpu(cpu.measure, parts, block) and _is_large_for_cpu(block.values)):
        return row.sums
    return _by_platform(lambda _, row: row.sums, block, row, cpu=cpu.sums_alone)


def soft_total(parts: Parts, block: Block) -> Array:
    """The sum of `stats.soft_terms` over all entries."""

    def portable(block: Block) -> Array:
        return stats.soft_terms(block).sum()

    if parts == 1 and _is_large_for_cpu(block.values):
        return _by_platform(portable, block, cpu=cpu.soft_total)
    return portable(block)


def for_counting(mask: Array, parts: Parts) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """Functions that prepare an operand of a loop over `mask`, and that sum along an axis."""
    if parts == 1 and _is_large_for_cpu(mask):
        return cpu.materialize, cpu.sum_in_slabs
    return lambda x: x, functools.partial(jnp.sum, promote_integers=False)


def _by_platform(portable: Callable[..., Any], block: Block, *args: Any, **routes: Any) -> Any:
    """Calls the route of the program's platform, where `routes` has one that is not None."""
    size = block.values.size
    if _is_for_cpu(block.values) and isinstance(size, int) and size < _FEWEST_FOR_GPU:
        return (routes["cpu"] or portable)(block, *args)
    routes = {platform: route for platform, route in routes.items() if route is not None}
    if not routes:
        return portable(block, *args)
    return lax.platform_dependent(block, *args, default=portable, **routes)


def _is_for_cpu(x: Array) -> bool:
    return device_of(x).platform == "cpu"


def _is_large_for_cpu(x: Array) -> bool:
    """Whether `x` is on a CPU, and large enough for the extra steps of `cpu.py` to pay."""
    return isinstance(x.size, int) and x.size >= _FEWEST_IN_SLABS and _is_for_cpu(x)


def _on_cpu(function: Callable[..., Any], parts: Parts, block: Block) -> Callable[..., Any] | None:
    able = block.form.kind == "logits" and not lacks(_ABILITIES, block.form.wants)
    if not (able and parts == 1 and _is_for_cpu(block.values)):
        return None
    return functools.partial(function, _is_large_for_cpu(block.values))


def _sweeps(block: Block, parts: Parts) -> bool:
    """Whether XLA on a GPU finds the statistics in one read, in `parts` runs of classes.

    Over many classes on an inner axis, or in narrow runs, two plain passes are faster. JAX cannot
    look up a label in runs that an Explicit axis splits.
    """
    form, values = block.form, block.values
    if form.kind != "logits" or parts is None or lacks(_ABILITIES, form.wants):
        return False
    if parts != 1 and explicit_spec(values)[form.axis]:
        return False
    most = sweep.MOST_CLASSES if is_innermost(values, form.axis) else sweep.MOST_SLABS
    return (1 if parts == 1 else _NARROWEST_PART) <= values.shape[form.axis] // parts <= most


def _sweep_parts(parts: Any, block: Block) -> RowStats:
    """The ranges of classes are stacked along a new axis, which the compiler is left to shard."""
    axis, classes = block.form.axis, block.values.shape[block.form.axis]
    axes = jax.tree.map(lambda x: axis if x.ndim and x.shape[axis] == classes else None, block)
    folded = jax.tree.map(lambda x, at: x if at is None else fold(x, at, parts), block, axes)
    first = jnp.arange(0, classes, classes // parts, dtype=jnp.int32)
    rows = jax.vmap(functools.partial(from_class, sweep.sweep), (0, axes))(first, folded)
    return as_a_whole(block, merge_stacked(rows, block.scale, block.form.needs_tanh_tie_fix))


def _by_autodiff(parts: Parts, block: Block, row: RowStats, d_sums: Sums) -> Array:
    values = stats.block_gradient(block, row, d_sums, masked=parts != 1).values
    if d_sums.sum_exp_others is None and d_sums.shifted_target is not None:
        # Probabilities have no softmax to carry an invalid row's NaN to all of its entries.
        return poison(values, jnp.isnan(d_sums.shifted_target))
    return values
