"""Chooses the back end and the schedule of each call. No other module makes that choice.

Each back end lists what it can compute and differentiate exactly, and declines all else. So a new
`Want` runs on the definitions in `_math.stats` until a back end adds it to its list. A kernel runs
on request wherever it can, and by default only where it is also faster.

Which platform a program is for is not known until it is lowered. A back end that is chosen here
therefore has a portable one beside it, in a `lax.platform_dependent` or as a kernel's `Fallback`.
Small calls in a process on a CPU trace only the CPU's formulation, which any platform can run.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

from jaxloss._backends.hopper.common import THREADS
from jaxloss._backends.report import report
from jaxloss._backends.xla_gpu.slabs import is_innermost
from jaxloss._backends.xla_gpu.sweep import MOST_CLASSES, MOST_SLABS
from jaxloss._checks import MOSAIC_GPU, MOST_ALONG_AXIS, cannot_run
from jaxloss._jax.origin import IN_MEMORY, SPLIT, UNKNOWN
from jaxloss._math.options import Inputs, Options
from jaxloss._math.product import Matmuls
from jaxloss._math.stats import Block, Form, Want
from jaxloss._sharding.axes import Axes
from jaxloss._sharding.layout import (
    Parts,
    axes_of,
    count_shards,
    mesh_of,
    shown_accelerator,
    shown_layout,
)

_FEWEST_ENTRIES = 2**24  # Below this a kernel saves microseconds, and takes seconds to compile.
_FEWEST_ROWS, _MOST_INNER_CLASSES = 64, 256
_FEWEST_TOKENS, _FEWEST_CLASSES = 512, 1024
_FEWEST_EXPORTED = 2**25  # From this many logits, a CPU takes longer to run than to trace twice.
_FEWEST_FOR_GPU = 2**22  # On a GPU, a smaller block takes microseconds in any formulation.
_FEWEST_IN_SLABS = 2**17  # A smaller temporary stays in a CPU's cache.
_NARROWEST_PART = 64
_HOPPER = re.compile(r"\bG?H\d{2,3}(?!\d)")  # "NVIDIA H20", "NVIDIA GH200", "GRID H100XM-80C".

# What each back end can do beyond the cross entropy of a class index.
_ALL_CAN = Want.CLASS_WEIGHTS | Want.ARGMAX
# These losses of the head read whole rows of float32 logits, which even the kernel must store.
NEEDS_LOGITS = Want.TEACHER | Want.PICKS | Want.TOP_K
_HEAD_KERNEL = _ALL_CAN | Want.SMOOTHING | Want.ENTROPY | Want.FORMULA | NEEDS_LOGITS
_DENSE_KERNEL = _ALL_CAN | Want.SMOOTHING | Want.SOFTMAX | Want.FORMULA
_DENSE_KERNEL |= Want.ENTROPY | Want.SOFT_LABELS
# This kernel also differentiates the loss itself, with a `log1p` that is accurate enough for the
# gradient of cross entropy, but not for an arbitrary formula.
_ONE_PASS_KERNEL = _ALL_CAN | Want.SMOOTHING | Want.SOFT_LABELS
_BY_CLASS = Want.WEIGHTED_SMOOTHING | Want.WEIGHTED_SOFT_LABELS
# Off the label, the gradient must be the exponential times one factor for each row.
_SCALED_EXP = _ALL_CAN | Want.FORMULA
_XLA = _DENSE_KERNEL | _HEAD_KERNEL | _BY_CLASS | Want.CLASS_MASK

_REFUSALS = {
    Want.SOFT_LABELS: "takes class indices, not soft labels",
    Want.CLASS_MASK: "takes no class_mask",
    Want.WEIGHTED_SOFT_LABELS: "takes class_weights or soft labels, but not both",
    Want.WEIGHTED_SMOOTHING: "takes class_weights or label_smoothing, but not both",
}


@dataclasses.dataclass(frozen=True)
class HeadChoice:
    """How one device runs its part of the fused head. `"unfused"` forms all logits at once."""

    schedule: str
    kernel: bool
    scaled_exp: bool  # Whether its gradients come from `_backends.scaled_exp`.
    on_cpu: bool  # Whether its tiles are sized for a CPU's caches.


class Held(NamedTuple):
    """About how many bytes each schedule of the head would hold, and what the default may hold."""

    stored: int
    fast: int
    lean: int
    budget: int


def may_use_dense_kernel(inputs: Inputs) -> bool:
    """Whether a traced call can get the kernel on logits. `uses_dense_kernel` reports why not."""
    logits, options = inputs.values, inputs.options
    if options.shards is not None or not isinstance(logits, jax.core.Tracer):
        return False
    return not _dense_kernel_declines(options.implementation, logits, options.form)


def leaves_to_xla(logits: Any, *origins: str) -> bool:
    """Whether the kernel on logits steps back, once the `_jax.origin` of its inputs is known.

    XLA fuses a cast, a slice or any arithmetic on the logits into its own loss, and their
    derivatives into its gradient. For a kernel it would have to write each of them to memory, which
    costs more than the kernel saves. The same goes for soft labels that are computed on the way.
    """
    pairs = zip(("logits", "soft labels"), origins, strict=False)
    name, origin = next((pair for pair in pairs if pair[1] not in IN_MEMORY), (None, None))
    if origin is None:
        return False
    if origin == SPLIT:
        _report("logits", logits, "cannot see that the program's devices leave the classes whole")
        return True
    made = "the caller of this function" if origin == UNKNOWN else f'a "{origin}"'
    _report("logits", logits, f"might make XLA copy {name} that come from {made}")
    return True


def uses_one_pass(inputs: Inputs) -> bool:
    """Whether the kernel on logits should write their gradient in the forward pass."""
    if not may_use_dense_kernel(inputs):
        return False
    logits, options = inputs.values, inputs.options
    reason = _lacks(_ONE_PASS_KERNEL, options.wants)
    if options.reduction == "none":
        reason = "needs a sum or a mean"
    elif options.vocab_axes or shown_layout(logits)[options.form.axis]:
        reason = "needs whole rows on each device"
    elif not set(options.batch_axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        reason = "cannot sum over the axis of a vmap, whose name its backward pass may outlive"
    if reason:
        report(f"logits {_describe(logits)}: the one-pass gradient declined, since it {reason}")
    else:
        _report("logits", logits, None, ", with a one-pass gradient if the cotangent is 1")
    return not reason


def uses_dense_kernel(implementation: str | None, block: Block) -> bool:
    """Whether the kernel finds the statistics of a block whose classes lie on one device."""
    reason = _dense_kernel_declines(implementation, block.values, block.form)
    _report(block.form.kind, block.values, reason)
    return not reason


def is_for_cpu(x: Any) -> bool:
    """Whether neither this process nor the mesh of `x` has an accelerator."""
    return not shown_accelerator(mesh_of(x)) and jax.default_backend() == "cpu"


def traces_for_gpu(block: Block) -> bool:
    """Whether to trace XLA's GPU formulation. On a CPU, that serves only an exported program."""
    size = block.values.size
    return not is_for_cpu(block.values) or not isinstance(size, int) or size >= _FEWEST_FOR_GPU


def uses_cpu_formulation(block: Block, parts: Parts) -> bool:
    """Whether `xla_cpu` gives the statistics and their gradient, if the program is for a CPU."""
    able = block.form.kind == "logits" and not _lacks(_XLA, block.form.wants)
    return able and parts == 1 and is_for_cpu(block.values)


def is_large_for_cpu(x: Any) -> bool:
    """Whether `x` is on a CPU, and large enough for the extra steps of `xla_cpu` to pay."""
    return isinstance(x.size, int) and x.size >= _FEWEST_IN_SLABS and is_for_cpu(x)


def uses_sweep(block: Block, parts: Parts) -> bool:
    """Whether XLA on a GPU finds the statistics in one read, in `parts` runs of classes.

    Over many classes on an inner axis, or in narrow runs, two plain passes are faster. JAX cannot
    look up a label in runs that an Explicit axis splits.
    """
    form, values = block.form, block.values
    if form.kind != "logits" or parts is None or _lacks(_XLA, form.wants):
        return False
    if parts != 1 and shown_layout(values)[form.axis]:
        return False
    most = MOST_CLASSES if is_innermost(values, form.axis) else MOST_SLABS
    return (1 if parts == 1 else _NARROWEST_PART) <= values.shape[form.axis] // parts <= most


def uses_written_gradient(block: Block, parts: Parts) -> bool:
    """Whether XLA on a GPU takes the gradient from `xla_gpu.gradient`, and not from autodiff.

    Sums over all probabilities are left to autodiff, where XLA fuses the loss and its gradient.
    """
    looked_up = parts == 1 and block.soft is None and not block.form.smooths
    return (block.form.kind == "logits" or looked_up) and not _lacks(_XLA, block.form.wants)


def uses_sequence_kernel(implementation: str | None, x: Any, axes: Axes) -> bool:
    cannot = "takes an x that no mesh axis splits" if axes or any(shown_layout(x)) else None
    slower = None if x.size == x.shape[0] else "would have to transpose several heads"
    reason = _kernel_declines(implementation, x, x.size, cannot, slower)
    _report("sequences", x, reason, portable=_portable(implementation))
    return not reason


def head_kernel_cannot(
    options: Options, matmuls: tuple[Matmuls, ...], precision: Any
) -> str | None:
    """Why the head's kernel cannot take these arguments on any device. Raises if it was named."""
    reason = _lacks(_HEAD_KERNEL, options.wants)
    try:
        for each in precision if isinstance(precision, tuple | list) else [precision]:
            jax.lax.Precision(each)  # All of these are alike in half precision.
    except ValueError:
        reason = reason or f"has one algorithm for its matmuls, got precision={precision!r}"
    for each in matmuls:
        if each.dtype not in (jnp.bfloat16, jnp.float16):
            reason = reason or f"takes bfloat16 or float16 hidden states, got {each.dtype} matmuls"
        if (asked := each.logits_dtype) != jnp.float32:
            reason = reason or f"keeps the logits in float32, but they are asked for in {asked}"
    if reason and options.implementation == MOSAIC_GPU:
        raise cannot_run(reason)
    return reason


def choose_for_head(
    hiddens: tuple[Any, ...],
    classes: int,
    dtype: Any,
    options: Options,
    *,
    asked: str | None,
    cannot: str | None,
    held: Callable[[HeadChoice], Held],
) -> tuple[HeadChoice, HeadChoice | None]:
    """The choice for one device's `[tokens, features]`, and any for the other platforms.

    The first is for the accelerator that the mesh shows, or else for this process's. A kernel needs
    the second, and so does a large call on a CPU, which may be exported for an accelerator.

    `asked` is the caller's schedule, and `cannot` comes from `head_kernel_cannot`.
    """
    hidden, slower = hiddens[0], None
    tokens = hidden.shape[0]
    if isinstance(tokens, int) and (tokens < _FEWEST_TOKENS or classes < _FEWEST_CLASSES):
        slower = f"is slower below {_FEWEST_TOKENS} tokens or {_FEWEST_CLASSES} classes"
    reason = _kernel_declines(options.implementation, hidden, tokens * classes, cannot, slower)

    on_cpu = bool(reason) and is_for_cpu(hidden)

    def on(kernel: bool, schedule: str, on_cpu: bool = on_cpu) -> HeadChoice:
        # Without a soft-cap, the kernel's matmuls can add smoothing's part of the gradient.
        adds = Want.SMOOTHING if kernel and options.form.softcap is None else Want(0)
        scaled = dtype == jnp.bfloat16 and not _lacks(_SCALED_EXP | adds, options.wants)
        return HeadChoice(schedule, kernel, scaled, on_cpu)

    schedule, why, summed = "unfused", "", options.reduction != "none"
    if options.implementation != "autodiff" and all(x.size != 0 for x in hiddens):
        sizes = held(on(not reason, "stored"))
        schedule, why = _head_schedule(asked, summed, not reason, sizes)
    name = _portable(options.implementation)
    _report(f"head of {classes} classes on", hidden, reason, f', schedule "{schedule}"{why}', name)
    large = not isinstance(tokens, int) or tokens * classes >= _FEWEST_EXPORTED
    if schedule == "unfused" or (reason and not (on_cpu and large)):
        return on(not reason, schedule), None
    # Each branch of a `cond` returns the residuals of both, so the other one must store nothing.
    other = "lean" if schedule == "stored" else schedule
    return on(not reason, schedule), on(False, other, on_cpu=False)


def _head_schedule(asked: str | None, summed: bool, kernel: bool, held: Held) -> tuple[str, str]:
    """The schedule for a result that is `summed` over the tokens or not, and the reason for it."""
    if asked == "fast" and not summed:
        return "lean", ", since each token has a result"
    if asked is not None:
        return asked, ""
    other, allowed = ("fast", held.fast) if summed else ("lean", held.lean)
    if held.stored > max(allowed, held.budget):
        return other, f', since "stored" would hold {held.stored / 2**20:.0f} MiB'
    # With the kernel, "stored" is the fastest. XLA has to copy each chunk into the matrix and out
    # again, which beats the fourth matmul of "lean" but not the three of "fast".
    if summed and not kernel and held.stored > allowed:
        return other, ', since in XLA it is faster than "stored"'
    return "stored", ""


def report_autodiff(block: Block) -> None:
    _report(block.form.kind, block.values, "was not asked for", portable="autodiff")


def gpu_generations() -> set[str]:
    """The compute capabilities of this process's GPUs."""
    return {d.compute_capability for d in jax.local_devices() if hasattr(d, "compute_capability")}


def _lacks(abilities: Want, wants: Want) -> str | None:
    """The first of `wants` that a back end does not list, as the reason why it declines."""
    for want in wants & ~abilities:
        return _REFUSALS.get(want, f"does not support {str(want.name).lower().replace('_', ' ')}")
    return None


def _dense_kernel_declines(implementation: str | None, logits: Any, form: Form) -> str | None:
    if form.kind != "logits":
        return "takes only logits"
    cannot, slower, shape, axis = _lacks(_DENSE_KERNEL, form.wants), None, logits.shape, form.axis
    if isinstance(logits.size, int):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if outer * inner > MOST_ALONG_AXIS:
            cannot = cannot or "takes at most 2**30 rows"
        if inner == 1 and outer < _FEWEST_ROWS:
            slower = f"cannot fill the GPU with under {_FEWEST_ROWS} rows"
        elif inner != 1 and (inner < THREADS or shape[axis] > _MOST_INNER_CLASSES):
            slower = "would have to transpose the class axis"
    # Whether Auto axes leave the classes whole is found out when the program is lowered.
    return _kernel_declines(implementation, logits, logits.size, cannot, slower, tries_auto=True)


def _kernel_declines(
    implementation: str | None,
    x: Any,
    entries: Any,
    cannot: str | None,
    slower: str | None,
    tries_auto: bool = False,
) -> str | None:
    """Why a kernel does not get `x`, if so. The caller says if its own `cannot` or is `slower`."""
    if implementation not in (None, MOSAIC_GPU):
        return "was not asked for"
    generations = _target_generations(x)
    if implementation is None and not generations:
        return "needs a Hopper GPU, and there is none"
    mesh = mesh_of(x)
    count = count_shards(mesh, auto := axes_of(mesh, AxisType.Auto))
    cannot = cannot or _no_kernel_can(x, generations)
    if count > 1 and not (tries_auto and implementation is None):
        cannot = cannot or (
            f"would gather its input over the Auto mesh axes {auto}, which Explicit axes or a "
            "jax.shard_map avoid"
        )
    if cannot:
        if implementation == MOSAIC_GPU:
            raise cannot_run(cannot)
        return cannot
    if x.size == 0:
        return "has nothing to do"
    if implementation == MOSAIC_GPU:
        return None
    if entries < _FEWEST_ENTRIES * count:
        return f"is not worth compiling for under {_FEWEST_ENTRIES} entries"
    return slower


def _target_generations(x: Any) -> set[str]:
    """The accelerator that the mesh of `x` shows, or else the GPUs of this process.

    A mesh has only the device's name. That decides only if the process has no such device to ask.
    """
    kind = shown_accelerator(mesh_of(x))
    if kind is None:
        return gpu_generations()
    if all(d.device_kind == kind for d in jax.local_devices()) and (own := gpu_generations()):
        return own
    return {"9.0" if _HOPPER.search(kind) else kind}


def _no_kernel_can(x: Any, generations: set[str]) -> str | None:
    if others := generations - {"9.0"}:
        return f"needs a Hopper GPU (compute capability 9.0, such as an H100), got {min(others)}"
    if jax.typeof(x).dtype == np.float64:
        return "takes float16, bfloat16 or float32, got float64"
    if not all(isinstance(size, int) for size in x.shape):
        return f"needs a fixed shape, got {x.shape}"
    if jax.check_tracer_leaks.value:
        return "cannot run under jax.checking_leaks, which every Pallas GPU kernel fails"
    return None


def _portable(implementation: str | None) -> str:
    return "autodiff" if implementation == "autodiff" else "xla"


def _describe(x: Any) -> str:
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def _report(
    what: str, x: Any, declined: str | None, details: str = "", portable: str = "xla"
) -> None:
    line = f'{what} {_describe(x)}: back end "{portable if declined else MOSAIC_GPU}"{details}'
    report(f'{line}; "{MOSAIC_GPU}" declined, since it {declined}' if declined else line)
