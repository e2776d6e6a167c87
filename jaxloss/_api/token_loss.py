"""The caller's own loss of a token, fused with the head."""

from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss._api.keywords import TokenLossKeywords
from jaxloss._api.linear_checks import (
    Running,
    check_by_token,
    check_head,
    check_labels,
    prepare_head,
)
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._head.token_loss import run_token_loss
from jaxloss._jax.closure import trace_on_scalars
from jaxloss._math.numerics import at_least
from jaxloss._math.stats import Want
from jaxloss._sharding.axes import AxisName, BatchAxes
from jaxloss._sharding.layout import AnyMesh, mesh_of
from jaxloss.typing import Implementation, Reduction, Schedule, WeightLayout


@overload
def linear_token_loss(
    token_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *token_args: ArrayInput,
    return_log_probs: Literal[False] = False,
    **options: Unpack[TokenLossKeywords],
) -> Array: ...
@overload
def linear_token_loss(
    token_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *token_args: ArrayInput,
    return_log_probs: Literal[True],
    **options: Unpack[TokenLossKeywords],
) -> tuple[Array, Array]: ...
@overload
def linear_token_loss(
    token_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *token_args: ArrayInput,
    return_log_probs: bool,
    **options: Unpack[TokenLossKeywords],
) -> Array | tuple[Array, Array]: ...
def linear_token_loss(
    token_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *token_args: ArrayInput,
    with_entropy: bool = False,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    return_log_probs: bool = False,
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
    """Any loss of a token's own log-probability, such as PPO's or GRPO's, fused with the head.

    A sum or a mean takes three matmuls and bounded memory for any number of tokens, as in
    `linear_cross_entropy`. The same loss on the result of `linear_log_probs` takes four once the
    logits are too large to store. So does a function that holds a `custom_vjp`, a collective, an
    effect, a loop or random numbers, since it must run after the head. The result is the same.

    Args:
        token_loss: `token_loss(log_prob, *args)` returns the loss of one token. It is called on
            scalars under `jax.vmap`, so it cannot mix tokens. It may close over traced values,
            which get their gradients.
        hidden: `[..., H]`.
        weight: `[H, V]` or `[V, H]`.
        labels: The class whose log-probability each token takes, `[...]`.
        *token_args: Arrays that broadcast to the shape of `labels`, so `[B, 1]` for an advantage
            of each sequence. Floating ones arrive in at least float32, and get their gradients.
            PRNG keys are valid too, and None is passed on as it is.
        with_entropy: Whether to call `token_loss(log_prob, entropy, *args)`.
        return_log_probs: Whether to return `(loss, log_probs)`. Those are 0 where ignored, and
            carry no gradient.

    The other arguments and the result are those of `linear_cross_entropy`, which is the case
    `token_loss=lambda log_prob: -log_prob`.

    Examples:
        >>> import jaxloss
        >>> def reinforce(log_prob, advantage):
        ...     return -advantage * log_prob
        >>> table, hidden = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]], [[0.0, 0.0], [0.0, 0.0]]
        >>> print(f"{jaxloss.linear_token_loss(reinforce, hidden, table, [0, 2], [3.0, -1.0]):.4f}")
        1.0986
    """
    with errors_of("linear_token_loss"):
        if not callable(token_loss):
            got = type(token_loss).__name__
            raise TypeError(f"the first argument, token_loss, must be a function; got {got}")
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
            wants=Want.FORMULA | (Want.ENTROPY if with_entropy else Want(0)),
            ignore_index=ignore_index,
            mask=mask,
            temperature=temperature,
            softcap=softcap,
            num_classes=num_classes,
            weights=weights,
            reduction=reduction,
            normalizer=normalizer,
        )
        batch, dtype = head.hidden.shape[:-1], head.dtype
        arguments = [
            check_by_token(f"token_args[{i}]", x, batch)
            for i, x in enumerate(token_args)
            if x is not None
        ]
        pattern: list[Any] = ["log_prob", *["entropy"] * bool(with_entropy)]
        pattern += [None if x is None else f"token_args[{i}]" for i, x in enumerate(token_args)]
        types = [dtype] * (2 if with_entropy else 1) + [at_least(x.dtype, dtype) for x in arguments]
        checked = _checked(token_loss, pattern, dtype)
        mesh = jax.sharding.get_abstract_mesh()
        traced = trace_on_scalars(checked, types, mesh_of((head, inputs)) if mesh.empty else mesh)
    inputs = inputs._replace(arguments=tuple(arguments))
    loss, log_probs = run_token_loss(checked, traced, head, inputs, settings)
    return (loss, log_probs) if return_log_probs else loss


def _checked(
    token_loss: Callable[..., Any], pattern: list[Any], dtype: np.dtype
) -> Callable[..., Array]:
    """`pattern` names the arguments of `token_loss`, with None for those that are None."""

    def call(*scalars: Array) -> Array:
        given = iter(scalars)
        try:
            result = token_loss(*(name and next(given) for name in pattern))
        except TypeError as error:
            called = ", ".join(map(str, pattern))
            error.add_note(f"jaxloss called token_loss({called}) on traced scalars.")
            raise
        numeric = isinstance(result, Array | np.ndarray | np.number | float | int)
        if not numeric or jnp.iscomplexobj(result):
            raise TypeError(f"token_loss must return one real scalar, got {type(result).__name__}")
        if jnp.ndim(result):
            raise ValueError(
                f"token_loss must return a scalar for one token, got shape {jnp.shape(result)}; "
                "pass arrays that have a value for each token as token_args, after labels"
            )
        return jnp.asarray(result, dtype)

    return call
