"""The language-model head fused with its loss, so that memory does not grow with all the logits."""

from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss._api.keywords import HeadKeywords, HeadLossKeywords
from jaxloss._api.linear_checks import Running, check_head, check_labels, prepare_head
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._head import losses
from jaxloss._head.call import run_head
from jaxloss._math.metrics import Metrics
from jaxloss._math.stages import public
from jaxloss._sharding.axes import AxisName, BatchAxes
from jaxloss._sharding.layout import AnyMesh
from jaxloss.typing import Implementation, Reduction, Schedule, WeightLayout


@overload
def linear_cross_entropy(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[HeadLossKeywords],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: Literal[True],
    **options: Unpack[HeadLossKeywords],
) -> tuple[Array, Metrics]: ...
@overload
def linear_cross_entropy(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    return_metrics: bool,
    **options: Unpack[HeadLossKeywords],
) -> Array | tuple[Array, Metrics]: ...
def linear_cross_entropy(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    adapter: tuple[ArrayInput, ArrayInput] | None = None,
    layout: WeightLayout | None = None,
    chunk_size: int | None = None,
    memory_budget: int | None = None,
    schedule: Schedule | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: BatchAxes = None,
    implementation: Implementation | None = None,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    softcap: float | None = None,
    temperature: ArrayInput | None = None,
    z_loss: Scalar = 0.0,
    num_classes: int | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
) -> Any:
    """`cross_entropy(hidden @ weight + bias, labels)`, in less time and bounded memory.

    Ignored tokens are skipped. So are the matmuls for gradients that nobody asks for, and for those
    of tokens whose cotangent is exactly 0.

    Args:
        hidden: `[..., H]`. If it is bfloat16 or float16, the matmuls take that type,
            and `weight` is cast to it, unless you raise `precision`.
        weight: `[H, V]` or `[V, H]`. Its gradient is summed in float32.
        labels: Integer class indices, shaped like `hidden` without its last dimension. They are
            not shifted: each belongs to the hidden state at its own position.
        bias: `[V]`.
        adapter: `(a, b)`, with `a` `[H, r]` and `b` `[r, V]` whatever the weight's layout, adds
            `hidden @ a @ b` to the logits (LoRA). Put any scale on `a`. Both are rounded to the
            matmuls' type, and `hidden @ a` is not, except on a TPU at the default `precision`.
        layout: `"hv"` for a Dense kernel, `"vh"` for an embedding table. Needed only if
            `weight` is square.
        chunk_size: The tokens in a chunk on each device. None chooses it from the sizes. With
            one given and no `memory_budget`, the default schedule holds one such chunk. With
            neither, `"stored"` and `"fast"` keep at least 128 tokens in a chunk. With the kernel,
            `"stored"` needs no chunks, and a pass without gradients takes up to 32768 tokens.
        memory_budget: The bytes of logits, in any form, that the call may hold on each device. None
            is 2.5 GiB on an accelerator and 128 MiB on a CPU. Beside it, the call holds arrays of
            the size of `hidden`, a float32 gradient of `weight`, and any cast or padded copy of
            that. The bound is on this total, so logits may use that gradient's memory before it
            exists. A `schedule` or a `chunk_size` wins over it. If it is too small for one tile, a
            `ValueError` names the least.
        schedule: `"stored"` keeps one half-precision matrix of tokens x classes for the backward
            pass: three matmuls, for any cotangent. `"fast"` forms the gradients in the forward
            pass: three matmuls and a chunk's memory, for a sum or a mean only. `"lean"` forms the
            logits again in the backward pass: four matmuls and the least memory. It stands in for
            `"fast"` if each token has a result. None takes the fastest within `memory_budget`: it
            stores what fits and forms only the rest again, or takes `"fast"` where that can serve.
        precision: That of the matmuls, as in `jax.lax.dot_general`. None takes the
            `jax.default_matmul_precision` in force at this call, for the backward pass too. If you
            pass one above the default, the matmuls take the widest type of `hidden`, `weight` and
            `adapter`.
        preferred_element_type: The type of the logits. None is float32, a narrower type rounds
            them, and float64 needs x64.
        reduce_dtype: The type in which devices sum the gradients of `weight` and of `hidden`. None
            is float32, and bfloat16 sends half the bytes.
        mesh: The mesh of global arrays. None takes that of `jax.set_mesh` or of the arrays, unless
            an enclosing `shard_map` binds the axis names.
        vocab_axis_name: The mesh axes that split the classes of `weight`. With None, an Auto axis
            takes the classes only if they divide into shards of at least 512. Among splits that are
            about as good, a name like `tensor`, `model`, `tp` or `vocab` decides.
        batch_axis_name: The mesh axes that split the tokens, or a `PartitionSpec` that also says
            which dimension each splits. Without one, an Auto axis goes to the first dimension that
            it divides, or one is padded; a name like `context` or `sequence` tries the second
            dimension first. Over an axis in both arguments, devices exchange the hidden states or
            the weight, whichever is smaller. `()` leaves the Auto axes to a `vmap`.
        implementation: `"xla"` is portable. `"mosaic_gpu"` forms the logits in a kernel for Hopper
            GPUs, from bfloat16 or float16 hidden states. None picks the faster of the two.
            `"autodiff"` has no custom rule and holds all the logits in float32; it
            serves `jax.jvp` and `grad` of `grad`.
        temperature: A scalar, or an array that broadcasts to the shape of `labels`.

    The other arguments, the result and the errors are those of `cross_entropy`.

    Examples:
        >>> import jaxloss
        >>> table = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]
        >>> print(f"{jaxloss.linear_cross_entropy([[1.0, 0.0]], table, [0]):.4f}")
        0.8620
    """
    with errors_of("linear_cross_entropy"):
        head = check_head(hidden, weight, bias, adapter, layout, precision, preferred_element_type)
        running = Running(
            chunk_size,
            memory_budget,
            schedule,
            reduce_dtype,
            mesh,
            vocab_axis_name,
            batch_axis_name,
            implementation,
        )
        inputs, settings = prepare_head(
            head,
            running,
            labels=check_labels(labels, head.hidden),
            ignore_index=ignore_index,
            mask=mask,
            weights=weights,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            softcap=softcap,
            temperature=temperature,
            z_loss=z_loss,
            num_classes=num_classes,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
        )
    (each, _), totals = run_head(losses.cross_entropy, head, inputs, settings)
    return public(each, *totals)


@overload
def linear_log_probs(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[HeadKeywords],
) -> Array: ...
@overload
def linear_log_probs(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    return_entropy: Literal[True],
    **options: Unpack[HeadKeywords],
) -> tuple[Array, Array]: ...
@overload
def linear_log_probs(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    return_entropy: bool,
    **options: Unpack[HeadKeywords],
) -> Array | tuple[Array, Array]: ...
def linear_log_probs(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    adapter: tuple[ArrayInput, ArrayInput] | None = None,
    layout: WeightLayout | None = None,
    chunk_size: int | None = None,
    memory_budget: int | None = None,
    schedule: Schedule | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: BatchAxes = None,
    implementation: Implementation | None = None,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    temperature: ArrayInput | None = None,
    softcap: float | None = None,
    num_classes: int | None = None,
    return_entropy: bool = False,
) -> Any:
    """`log_softmax(hidden @ weight + bias)` at each token's label, in bounded memory.

    The arguments are those of `linear_cross_entropy`.

    Returns:
        The log-probabilities in float32, shaped like `hidden` without its last dimension. With
        `return_entropy`, `(log_probs, entropy)`. Both are differentiable, and 0 where ignored.

    Examples:
        >>> import jaxloss
        >>> table = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]
        >>> log_p, entropy = jaxloss.linear_log_probs([[0.0, 0.0]], table, [2], return_entropy=True)
        >>> print(f"{log_p[0]:.4f} {entropy[0]:.4f}")
        -1.0986 1.0986
    """
    with errors_of("linear_log_probs"):
        head = check_head(hidden, weight, bias, adapter, layout, precision, preferred_element_type)
        running = Running(
            chunk_size,
            memory_budget,
            schedule,
            reduce_dtype,
            mesh,
            vocab_axis_name,
            batch_axis_name,
            implementation,
        )
        inputs, settings = prepare_head(
            head,
            running,
            labels=check_labels(labels, head.hidden),
            reduction="none",
            ignore_index=ignore_index,
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            return_entropy=return_entropy,
        )
    return public(*run_head(losses.log_probs, head, inputs, settings)[0])
