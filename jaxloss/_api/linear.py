"""The language-model head fused with cross entropy, so that the logits never exist whole."""

from typing import Any

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss import _checks as checks
from jaxloss._api.linear_checks import check_teacher, prepare_head
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._drivers.head import losses
from jaxloss._drivers.head.distillation import Distillation
from jaxloss._drivers.head.run import run_head
from jaxloss._drivers.stages import public
from jaxloss._math.divergences import DIVERGENCES
from jaxloss._sharding.axes import AxisName
from jaxloss._sharding.layout import AnyMesh


def linear_cross_entropy(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    layout: str | None = None,
    chunk_size: int | None = None,
    schedule: str | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: str | None = None,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    softcap: float | None = None,
    temperature: Scalar | None = None,
    z_loss: Scalar = 0.0,
    num_classes: int | None = None,
    reduction: str = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
) -> Any:
    """`cross_entropy(hidden @ weight + bias, labels)`, a chunk of tokens at a time.

    Ignored tokens are skipped, and so are the products for gradients that nobody asks for.

    Args:
        hidden: `[..., H]`. If it is bfloat16 or float16, the matrix products take that type,
            and `weight` is cast to it.
        weight: `[H, V]` or `[V, H]`. Its gradient is summed in float32.
        labels: Integer class indices, shaped like `hidden` without its last dimension.
        bias: `[V]`.
        layout: `"hv"` for a Dense kernel, `"vh"` for an embedding table. Needed only if
            `weight` is square.
        chunk_size: The tokens in a chunk on each device. None picks by the sizes.
        schedule: `"fast"`, which None picks, forms the gradients in the forward pass: three
            matrix products. `"lean"` forms the logits again in the backward pass: four products
            and the least memory. Results for each token always take `"lean"`.
        precision: That of the matrix products, as in `jax.lax.dot_general`. None takes the
            `jax.default_matmul_precision` in force at this call, for the backward pass too.
        preferred_element_type: The type of the logits. None is float32, a narrower type rounds
            them, and float64 needs x64.
        mesh: The mesh of global arrays, which the axis names then refer to. Without it, they
            refer to an enclosing `shard_map`, and global arrays show their own mesh.
        vocab_axis_name: The mesh axes that split the classes of `weight`.
        batch_axis_name: The mesh axes that split the tokens.
        implementation: `"xla"` is portable. `"mosaic_gpu"` forms the logits in a kernel for Hopper
            GPUs, from bfloat16 hidden states; with `label_smoothing` it always takes `"lean"`.
            None picks the faster of the two. `"autodiff"` has no custom rule and holds all the
            logits; it serves `jax.jvp` and `grad` of `grad`.

    The other arguments, the result and the errors are those of `cross_entropy`.

    Examples:
        >>> import jaxloss
        >>> table = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]
        >>> print(f"{jaxloss.linear_cross_entropy([[1.0, 0.0]], table, [0]):.4f}")
        0.8620
    """
    arguments = dict(locals())
    pair = arguments.pop("hidden"), arguments.pop("weight")
    with errors_of("linear_cross_entropy"):
        request = prepare_head({"": pair}, **arguments)
    each, totals = run_head(losses.cross_entropy, *request)
    return public(each, *totals)


def linear_log_probs(
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    layout: str | None = None,
    chunk_size: int | None = None,
    schedule: str | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: str | None = None,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    temperature: Scalar | None = None,
    softcap: float | None = None,
    num_classes: int | None = None,
    return_entropy: bool = False,
) -> Any:
    """`log_softmax(hidden @ weight + bias)` at each token's label, without all the logits.

    The arguments are those of `linear_cross_entropy`. The schedule is always `"lean"`.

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
    arguments = dict(locals())
    pair = arguments.pop("hidden"), arguments.pop("weight")
    with errors_of("linear_log_probs"):
        request = prepare_head({"": pair}, reduction="none", **arguments)
    return public(*run_head(losses.log_probs, *request)[0])


def linear_distillation_loss(
    hidden: ArrayInput,
    weight: ArrayInput,
    teacher_hidden: ArrayInput,
    teacher_weight: ArrayInput,
    *,
    layout: str | None = None,
    chunk_size: int | None = None,
    schedule: str | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: str | None = None,
    divergence: str = "kl",
    temperature: Scalar | None = None,
    mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    reduction: str = "mean",
    normalizer: Scalar | None = None,
) -> Array:
    """A divergence between `p`, the teacher's softmax, and `q`, the student's, for each token.

        "kl"          sum(p * log(p / q))
        "reverse_kl"  sum(q * log(q / p))
        "js"          (kl(p, m) + kl(q, m)) / 2,  with m = (p + q) / 2

    Args:
        hidden: The student's, `[..., H]`.
        weight: The student's, `[H, V]` or `[V, H]`.
        teacher_hidden: The same tokens, with any number of features. It gets no gradient.
        teacher_weight: The same classes. It gets no gradient. With `num_classes`, it may be
            padded to another width than `weight`.
        layout: That of both weights. None infers each one's.
        divergence: One of the three above.
        temperature: Divides the logits of both. No factor of its square is applied.

    The other arguments and the result are those of `linear_cross_entropy`. There is no kernel.

    Examples:
        >>> import jaxloss
        >>> loss = jaxloss.linear_distillation_loss([[1.0]], [[0.0, 0.0]], [[1.0]], [[0.0, 99.0]])
        >>> print(f"{loss:.4f}")
        0.6931
    """
    arguments = dict(locals())
    pairs = {
        p: (arguments.pop(f"{p}hidden"), arguments.pop(f"{p}weight")) for p in ("", "teacher_")
    }
    with errors_of("linear_distillation_loss"):
        checks.one_of("divergence", arguments.pop("divergence"), tuple(DIVERGENCES))
        arrays, inputs, plan, head = prepare_head(pairs, None, **arguments)
        check_teacher(arrays, plan, head, num_classes)
    return public(*run_head(Distillation(divergence), arrays, inputs, plan, head))
