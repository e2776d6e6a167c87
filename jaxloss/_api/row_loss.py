"""The caller's own loss of a token's logits, fused with the head."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss import _checks as checks
from jaxloss._api.keywords import RowLossKeywords
from jaxloss._api.linear_checks import Running, check_head, prepare_head
from jaxloss._api.user_function import UserFunction, check_callable, names_of
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._head.row_loss import run_row_loss
from jaxloss._jax.closure import trace_on_token
from jaxloss._math.numerics import at_least
from jaxloss._math.stats import Want
from jaxloss._sharding.axes import AxisName, BatchAxes, without_reductions
from jaxloss._sharding.layout import AnyMesh, mesh_of, place
from jaxloss.typing import Implementation, Reduction, Schedule, WeightLayout


@overload
def linear_row_loss(
    row_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    *token_args: ArrayInput,
    has_aux: Literal[False] = False,
    **options: Unpack[RowLossKeywords],
) -> Array: ...
@overload
def linear_row_loss(
    row_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    *token_args: ArrayInput,
    has_aux: Literal[True],
    **options: Unpack[RowLossKeywords],
) -> tuple[Array, Any]: ...
@overload
def linear_row_loss(
    row_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    *token_args: ArrayInput,
    has_aux: bool,
    **options: Unpack[RowLossKeywords],
) -> Array | tuple[Array, Any]: ...
def linear_row_loss(
    row_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    *token_args: ArrayInput,
    has_aux: bool = False,
    mask: ArrayInput | None = None,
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
    temperature: ArrayInput | None = None,
    softcap: float | None = None,
    num_classes: int | None = None,
    weights: ArrayInput | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
) -> Any:
    """Any loss of a token's logits, in bounded memory.

    It saves memory and not time, since the function reads float32 logits. So prefer another
    function of the head where one fits. A sum or a mean takes three matmuls. A function that holds
    a `custom_vjp` of your own, a loop, an effect or random numbers takes four.

    Args:
        row_loss: `row_loss(logits, *args)` returns the loss of one token. It is called under
            `jax.vmap` on that token's final logits, `[num_classes]` in float32, after any soft-cap
            and temperature. It may close over arrays, and traced ones get their gradients. A
            product with such a weight becomes one matmul for each chunk.
        hidden: `[..., H]`.
        weight: `[H, V]` or `[V, H]`.
        *token_args: Arrays whose leading dimensions are those of the batch, or 1 to broadcast. The
            function gets a token's entry with any further dimensions, in the array's own type.
            Floating ones get their gradients. Scalars, PRNG keys and None are valid too.
        has_aux: Whether the function returns `(loss, aux)`, where `aux` is a pytree of scalars.
        mask: Broadcasts to `[...]`. Tokens where it is False are ignored. There are no labels
            here, so for an `ignore_index` pass `mask=labels != -100`.

    The other arguments are those of `linear_cross_entropy`.

    The chunk's size comes from an estimate of what the function holds. If that falls short, lower
    `memory_budget`. Beside the budget, a token argument takes a temporary of its own size if it has
    a gradient or has to be resharded. If a `custom_vjp` in the function reads only what it closes
    over, the function runs on all the logits at once.

    Where the classes are split, devices exchange a chunk's logits, and any token argument with a
    value for each class, so that each has whole rows. That is more traffic than gathering the
    weight, so an Auto axis splits the classes only if you name it. Each device gets all that the
    function closes over. Under Explicit axes such an array keeps its sharding while the function is
    traced, so replicate one that JAX could not index or contract as it lies. Explicit axes split
    none of the work of a function that takes four matmuls.

    Returns:
        The loss, or with `has_aux`, `(loss, aux)`. Each leaf of that has the batch shape, is 0 at
        ignored tokens and carries no gradient.

    Examples:
        >>> import jax, jaxloss
        >>> def brier(logits, label):
        ...     return ((jax.nn.softmax(logits) - jax.nn.one_hot(label, 2)) ** 2).sum()
        >>> print(f"{jaxloss.linear_row_loss(brier, [[1.0]], [[0.0, 0.0]], [1]):.4f}")
        0.5000
    """
    with errors_of("linear_row_loss"):
        check_callable("row_loss", row_loss)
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
        names, batch = names_of(token_args), head.hidden.shape[:-1]
        arguments = [_carried(n, x, batch) for n, x in zip(names, token_args, strict=True) if n]
        inputs, settings = prepare_head(
            head,
            running,
            extras=tuple(x.array for x in arguments),
            exchanges_logits=True,
            wants=Want.WHOLE_ROWS,
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            weights=weights,
            reduction=reduction,
            normalizer=normalizer,
        )
        checked = UserFunction("row_loss", row_loss, ["logits", *names], head.dtype, has_aux)

        def function(logits: Array, *rows: Array) -> list[Array]:
            with checks.in_plain_jax():
                return checked(logits, *(x.read(y) for x, y in zip(arguments, rows, strict=True)))

        types = [((inputs.options.classes,), head.dtype)]
        types += [((math.prod(x.shape[len(batch) :]),), x.dtype) for x in inputs.extras]
        traced = trace_on_token(function, types, (head, inputs))
    loss, aux = run_row_loss(function, traced, head, inputs, settings)
    return (loss, checked.aux_from(aux)) if has_aux else loss


class _Argument(NamedTuple):
    array: Any  # What travels with the tokens. Its leading dimensions broadcast to the batch.
    read: Callable[[Array], Array]  # The function's argument, from a token's flattened entry.


def _carried(name: str, value: ArrayInput, batch: tuple[int, ...]) -> _Argument:
    array, rank = without_reductions(checks.as_array(name, value)), len(batch)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data, kind = jax.random.key_data(array), jax.random.key_impl(array)
        _check_leading(name, array.shape, batch)
        found = _carried(
            name, data if array.ndim else data.reshape((1,) * rank + data.shape), batch
        )
        return found._replace(read=lambda x: jax.random.wrap_key_data(found.read(x), impl=kind))
    checks.not_complex(name, array)
    if isinstance(array, np.ndarray):
        given, array = array, array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if checks.is_integer(array) and (array != given).any():
            raise ValueError(f"{name} has integers beyond {array.dtype}; turn on jax_enable_x64")
    _check_leading(name, array.shape, batch)
    array = array if array.ndim else array.reshape((1,) * rank)
    leading, own = array.shape[:rank], array.shape[rank:]
    if leading == batch or math.prod(own) == 1:
        return _Argument(array, lambda x: x.reshape(own))
    # A copy for each token could be as large as the logits, so each gets an index instead.
    # The table is widened, so that the look-up's gradient is summed in float32.
    table = place(jnp.asarray(array, at_least(array.dtype, np.float32)), (), mesh_of(array))
    index = jnp.stack([lax.broadcasted_iota(jnp.int32, leading, i) for i in range(rank)], -1)
    return _Argument(index, lambda x: table[tuple(x[i] for i in range(rank))].astype(array.dtype))


def _check_leading(name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
    if shape and not (
        len(shape) >= len(batch) and checks.broadcasts_to(shape[: len(batch)], batch)
    ):
        raise ValueError(
            f"{name} {shape} must start with the batch shape {batch}, or with 1 for a dimension "
            "to broadcast; for an array that all tokens share, let row_loss close over it"
        )
