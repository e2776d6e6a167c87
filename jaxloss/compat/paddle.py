"""PaddlePaddle's five operators, with its argument names, defaults, shapes and weighting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxloss
from jaxloss._api.label_checks import EveryRow
from jaxloss._jax.borrow import borrow_derivative
from jaxloss.compat._arguments import array, errors_as, is_floating, is_traced
from jaxloss.typing import Reduction

__all__ = [
    "c_softmax_with_cross_entropy",
    "cross_entropy",
    "nll_loss",
    "sequence_softmax",
    "softmax_with_cross_entropy",
]

_WORDS = {
    r"; for a weight on each row.*": "",
    r"; for signed ones.*normalizer=": "",
    r"pass mask= or ": "",
    r"; pass the rows to keep as mask=": "",
    r"\. If these are lengths.*": ". If these are lengths, pass their running sum, from 0",
    r"on global arrays leave it out.*": "put global arrays on the mesh, or use jax.set_mesh",
    r"\bclass_weights\b": "weight",
    r"\bvocab_axis_name\b": "group",
    r"^(logits|probs|log_probs|x) must": "the input must",
}


def _label_or_target(function: Callable[..., Array]) -> Callable[..., Array]:
    """Lets `target=` stand for `label=`, which stays a required argument in the signature."""

    @functools.wraps(function)
    def renamed(*args: Any, **keywords: Any) -> Array:
        if "target" in keywords:
            if "label" in keywords or len(args) > 1:
                raise TypeError(f"{function.__name__}: pass label or its alias target, not both")
            keywords["label"] = keywords.pop("target")
        return function(*args, **keywords)

    return renamed


@_label_or_target
def cross_entropy(
    input: Any,
    label: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: Any = 0.0,
    name: str | None = None,
    *,
    clip: float | None = None,
) -> Array:
    """`paddle.nn.functional.cross_entropy`: `-sum(q * log_softmax(input))` for each row.

    `q` is the one-hot or soft label after smoothing. With `weight`, a row is multiplied by
    `sum(q * weight)`, and the mean divides by the sum of those factors.

    Args:
        input: Logits, or probabilities if `use_softmax` is false.
        label: Class indices, shaped like `input` without the class axis or with it at size 1.
            With `soft_label` or smoothing, it may be shaped like `input`. As in Paddle, its
            keyword may be `target`.
        weight: `[C]`.
        ignore_index: Rows with this class index are left out, of the mean's denominator too.
        reduction: `"mean"`, `"sum"` or `"none"`.
        label_smoothing: In `[0, 1]`. May be traced.
        name: Has no effect.
        clip: Raises each logit to at least its row's maximum less this, as Paddle's CPU kernel
            does at 64. That caps the loss, but the gradient passes through unclipped.

    Returns:
        The loss in at least float32. For `"none"` it has the shape of `label`, except that soft
        labels and smoothing give the shape of `input` with the class axis at size 1.

    Examples:
        >>> from jaxloss.compat.paddle import cross_entropy
        >>> print(cross_entropy([[0.0, 200.0]], [[0]], reduction="none"))
        [[200.]]
        >>> print(cross_entropy([[0.0, 200.0]], [[0]], reduction="none", clip=64))
        [[64.]]
    """
    with errors_as("cross_entropy", _WORDS):
        input, label = array(input), array(label)
        smoothed = is_traced(label_smoothing) or bool(label_smoothing != 0)
        if not smoothed or label.shape != input.shape:
            _check_kind(label, input, axis, soft_label and not smoothed)
        target = {"axis": axis, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
        weighting = {"class_weights": weight}
        if weight is not None and (soft_label or smoothed):
            # sum(q * weight) is the weighted loss of log-probabilities that are all -1.
            ones = jnp.ones_like(input)
            factors = jaxloss.nll_loss(
                -ones, EveryRow(label), reduction="none", **target, **weighting
            )
            weighting = {"weights": factors}
        function = jaxloss.cross_entropy if use_softmax else jaxloss.cross_entropy_from_probs
        input = _clipped(input, clip, axis, use_softmax)
        loss = function(input, EveryRow(label), reduction=reduction, **target, **weighting)
    if reduction == "none" and (smoothed or label.ndim == input.ndim):
        return jnp.expand_dims(loss, axis)
    return loss


def softmax_with_cross_entropy(
    logits: Any,
    label: Any,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    *,
    use_softmax: bool = True,
    clip: float | None = None,
) -> Any:
    """`paddle.nn.functional.softmax_with_cross_entropy`: the loss of each row, and the softmax.

    Args:
        numeric_stable_mode: Has no effect, since the result is always the stable one.
        use_softmax: The kernel's switch. If false, `logits` are probabilities, and come back as
            the softmax.

    The other arguments are those of `cross_entropy`.

    Returns:
        The loss, shaped like `logits` with the class axis at size 1. With `return_softmax`,
        `(loss, softmax)`.

    Examples:
        >>> from jaxloss.compat.paddle import softmax_with_cross_entropy
        >>> loss, softmax = softmax_with_cross_entropy([[0.0, 0.0]], [[1]], return_softmax=True)
        >>> print(loss.round(2), softmax)
        [[0.69]] [[0.5 0.5]]
    """
    with errors_as("softmax_with_cross_entropy", _WORDS):
        logits, label = array(logits), array(label)
        _check_kind(label, logits, axis, soft_label)
        options: Any = {"axis": axis, "ignore_index": None if soft_label else ignore_index}
        given = _clipped(logits, clip, axis, use_softmax)
        if use_softmax:
            return _by_row(_on_logits(return_softmax), logits, given, label, options)
        loss = _by_row(jaxloss.cross_entropy_from_probs, logits, given, label, options)
    return (loss, jnp.asarray(logits)) if return_softmax else loss


def c_softmax_with_cross_entropy(
    logits: Any,
    label: Any,
    group: str | tuple[str, ...] | None = None,
    return_softmax: bool = False,
    ignore_index: int = -100,
    *,
    clip: float | None = None,
) -> Any:
    """Paddle's model-parallel `softmax_with_cross_entropy`, with the classes split over a mesh.

    Args:
        logits: Inside a `shard_map`, this device's `[..., V / n]`. Outside, the global array,
            on a mesh or under `jax.set_mesh`.
        label: Global class ids, `[...]` or `[..., 1]`.
        group: The mesh axis or axes that split the classes. None means that they are whole; inside
            a `shard_map`, say that with `()`.
        clip: As for `cross_entropy`. Paddle's kernel for custom devices clips at 64, and its CUDA
            kernel does not clip.

    Returns:
        The loss, `[..., 1]`. With `return_softmax`, `(loss, softmax)`, shaped like `logits`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jax.sharding import PartitionSpec as P
        >>> from jaxloss.compat.paddle import c_softmax_with_cross_entropy
        >>> mesh = jax.make_mesh((jax.device_count(),), ("model",), (jax.sharding.AxisType.Auto,))
        >>> @jax.shard_map(mesh=mesh, in_specs=(P(None, "model"), P()), out_specs=P())
        ... def loss(logits, label):
        ...     return c_softmax_with_cross_entropy(logits, label, group="model")
        >>> print(jax.jit(loss)(jnp.zeros((1, 1024)), jnp.array([[700]])).round(2))
        [[6.93]]
    """
    with errors_as("c_softmax_with_cross_entropy", _WORDS):
        logits, label = array(logits), array(label)
        if _is_soft(label, logits, -1):
            raise TypeError(f"label must hold integer class ids, got {label.dtype} {label.shape}")
        context = jax.sharding.get_abstract_mesh()
        if group is None and any(context.shape[name] > 1 for name in context.manual_axes):
            raise ValueError(
                f"inside a shard_map, group must say which of {context.manual_axes} split the "
                "classes; pass group=() if none does"
            )
        names = tuple(group) if isinstance(group, tuple | list) else (group,) * (group is not None)
        options: Any = {"axis": -1, "ignore_index": ignore_index, "vocab_axis_name": names}
        mesh = jax.typeof(logits).sharding.mesh if context.empty else context
        function: Any = _on_logits(return_softmax)
        if set(names) & (set(mesh.axis_names) - set(mesh.manual_axes)):
            function, names = jaxloss.sharded_cross_entropy, ()
            options.update(mesh=mesh, return_softmax=return_softmax)
        elif clip is not None:  # The loss names a group that is not bound, where the clip cannot.
            jax.eval_shape(lambda: function(logits, label, **options))
        return _by_row(function, logits, _clipped(logits, clip, -1, True, names), label, options)


def nll_loss(
    input: Any,
    label: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    name: str | None = None,
) -> Array:
    """`paddle.nn.functional.nll_loss`: `-weight[label] * input[label]` for each position.

    Args:
        input: Log-probabilities, `[N, C]` or `[N, C, d1, ...]`.
        label: Class indices, `[N]` or `[N, d1, ...]`, which is also the shape for `"none"`.

    The other arguments are those of `cross_entropy`.

    Examples:
        >>> from jaxloss.compat.paddle import nll_loss
        >>> print(nll_loss([[-1.0, -2.0], [-3.0, -5.0]], [0, 1], weight=[1.0, 3.0]))
        4.0
    """
    with errors_as("nll_loss", _WORDS):
        input, label = array(input), array(label)
        if input.ndim < 2:
            raise ValueError(f"input must be [N, C] or [N, C, d1, ...], got {input.shape}")
        if _is_soft(label, input, 1):
            raise TypeError(
                f"label must hold integer class indices, got {label.dtype} {label.shape}"
            )
        return jaxloss.nll_loss(
            input,
            label,
            axis=1,
            class_weights=weight,
            ignore_index=ignore_index,
            reduction=reduction,
        )


def sequence_softmax(
    input: Any, lod: Any, use_cudnn: bool = False, name: str | None = None
) -> Array:
    """`paddle.static.nn.sequence_softmax`: the softmax of each `input[lod[i]:lod[i + 1]]`.

    Args:
        input: `[T]` or `[T, 1]`, which is also the result's shape.
        lod: Offsets from 0 to `T`, which a JAX array cannot carry as a LoD tensor does. Of a list
            of levels, as `tensor.lod()` gives it, the last is used.
        use_cudnn: Has no effect.
        name: Has no effect.

    Raises:
        ValueError: If concrete offsets do not ascend from 0 to `T`. Traced ones give NaN.

    Examples:
        >>> from jaxloss.compat.paddle import sequence_softmax
        >>> print(sequence_softmax([1000.0, 1000.0, 7.0], [[0, 2, 3]]))
        [0.5 0.5 1. ]
    """
    with errors_as("sequence_softmax", _WORDS):
        input = array(input)
        if input.ndim == 0 or math.prod(input.shape[1:]) != 1:
            raise ValueError(
                f"input must be [T] or [T, 1], got {input.shape}; "
                "jaxloss.sequence_softmax takes more columns"
            )
        if isinstance(lod, Sequence) and lod and array(lod[-1]).ndim:
            lod = lod[-1]
        offsets = array(lod)
        offsets = offsets[-1] if offsets.ndim == 2 and offsets.size else offsets
        if offsets.ndim != 1 or offsets.size == 0 or is_floating(offsets):
            raise ValueError(
                "lod must hold integer offsets, or a list of such levels; "
                f"got {offsets.dtype} {offsets.shape}"
            )
        ends = offsets if is_traced(offsets) else np.asarray(offsets)
        covers = (ends[0] == 0) & (ends[-1].astype(int) == input.shape[0])
        if is_traced(covers):
            # Offsets that decrease make the result and its gradient NaN.
            offsets = jnp.append(offsets.astype(int), jnp.where(covers, input.shape[0], -1))
        elif not covers:
            raise ValueError(
                f"lod must run from 0 to the {input.shape[0]} rows of input, got {ends[0]} to "
                f"{ends[-1]}. If these are lengths"
            )
        return jaxloss.sequence_softmax(input, offsets)


def _is_soft(label: Any, input: Any, axis: int) -> bool:
    """Whether jaxloss would take `label` for one-hot or soft labels."""
    classes = input.shape[axis] if -input.ndim <= axis < input.ndim else 0
    return is_floating(label) or (label.shape == input.shape and classes > 1)


def _check_kind(label: Any, input: Any, axis: int, soft: bool) -> None:
    if soft and not _is_soft(label, input, axis):
        raise TypeError(
            f"soft_label=True needs a floating label or one shaped like the input {input.shape}, "
            f"got {label.dtype} {label.shape}"
        )
    if not soft and _is_soft(label, input, axis):
        raise TypeError(
            f"label is {label.dtype} {label.shape}; cast class indices to an integer type, or pass "
            "soft_label=True with a label shaped like the input"
        )


def _on_logits(return_softmax: bool) -> Any:
    return jaxloss.softmax_with_cross_entropy if return_softmax else jaxloss.cross_entropy


def _by_row(function: Any, logits: Any, clipped: Any, label: Any, options: dict[str, Any]) -> Any:
    """The losses with a class axis of size 1, and any softmax in the type of `logits`."""
    result = function(clipped, EveryRow(label), reduction="none", **options)
    if not isinstance(result, tuple):
        return jnp.expand_dims(result, options["axis"])
    return jnp.expand_dims(result[0], options["axis"]), result[1].astype(jnp.result_type(logits))


def _clipped(
    logits: Any, clip: float | None, axis: int, use_softmax: bool, group: tuple[Any, ...] = ()
) -> Any:
    if clip is None:
        return logits
    if not use_softmax:
        raise ValueError("clip applies to logits, and so needs use_softmax=True")
    if not clip > 0:
        raise ValueError(f"clip must be positive, such as Paddle's 64; got {clip}")
    if not is_floating(logits):
        return logits  # The loss names the fault.
    logits = jnp.asarray(logits)
    logits = logits if logits.dtype == np.float64 else logits.astype(np.float32)
    top = lax.stop_gradient(logits).max(axis, keepdims=True, initial=-np.inf)
    shifted = logits - (lax.pmax(top, group) if group else top)
    return borrow_derivative(jnp.maximum(shifted, -float(clip)), lambda x: x, shifted)
