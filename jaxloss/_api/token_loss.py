"""The caller's own loss of a token, fused with the head."""

from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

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
from jaxloss._api.user_function import UserFunction, check_callable, names_of
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._head.token_loss import run_token_loss
from jaxloss._jax.closure import trace_on_token
from jaxloss._math.numerics import at_least
from jaxloss._math.stats import Want
from jaxloss._sharding.axes import AxisName, BatchAxes
from jaxloss._sharding.layout import AnyMesh
from jaxloss.typing import Implementation, Reduction, Schedule, WeightLayout


@overload
def linear_token_loss(
    token_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *token_args: ArrayInput,
    return_log_probs: Literal[False] = False,
    has_aux: Literal[False] = False,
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
    has_aux: Literal[False] = False,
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
    has_aux: Literal[False] = False,
    **options: Unpack[TokenLossKeywords],
) -> Array | tuple[Array, Array]: ...
@overload
def linear_token_loss(
    token_loss: Callable[..., Any],
    hidden: ArrayInput,
    weight: ArrayInput,
    labels: ArrayInput,
    *token_args: ArrayInput,
    return_log_probs: bool = False,
    has_aux: bool,
    **options: Unpack[TokenLossKeywords],
) -> Any: ...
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
    has_aux: bool = False,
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
    `linear_cross_entropy`. The same loss on the result of `linear_log_probs` takes a fourth for
    the tokens past `memory_budget`. So does a function that holds a `custom_vjp`, a collective, an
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
            Keys from `jax.random.key` are valid too, and None is passed on as it is.
        with_entropy: Whether to call `token_loss(log_prob, entropy, *args)`.
        return_log_probs: Whether to return `(loss, log_probs)`. Those are 0 where ignored, and
            carry no gradient.
        has_aux: Whether the function returns `(loss, aux)`, where `aux` is a pytree of scalars. The
            call then returns `(loss, aux)` or `(loss, log_probs, aux)`. Each leaf has the shape of
            `labels`, is 0 where ignored and carries no gradient.

    The other arguments and the result are those of `linear_cross_entropy`, which is the case
    `token_loss=lambda log_prob: -log_prob`.

    In place of an ignored token, the function sees the values of one that counts, so that its own
    cannot spoil a gradient. If none counts, it sees a `log_prob` of -1 and arguments of 1. A
    function that passes a token's values to a collective sees a `log_prob` of 0 instead, and the
    arguments as you gave them. Eager calls whose functions trace to the same plain operations share
    a compiled program.

    After the head, each device applies the function to all tokens that Explicit axes split, unless
    it is plain and has no table. Under a `vmap` over an Explicit axis, JAX cannot look up a table
    in it, as `jnp.interp` does. Inside a `shard_map`, JAX raises on a `lax.cond` whose branch
    closes over an array that the devices share; use `jnp.where`.

    Examples:
        >>> import jaxloss
        >>> def reinforce(log_prob, advantage):
        ...     return -advantage * log_prob
        >>> table, hidden = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]], [[0.0, 0.0], [0.0, 0.0]]
        >>> print(f"{jaxloss.linear_token_loss(reinforce, hidden, table, [0, 2], [3.0, -1.0]):.4f}")
        1.0986
    """
    with errors_of("linear_token_loss"):
        check_callable("token_loss", token_loss)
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
        own = ["log_prob", *["entropy"] * bool(with_entropy)]
        checked = UserFunction("token_loss", token_loss, own + names_of(token_args), dtype, has_aux)
        types = [dtype] * len(own) + [at_least(x.dtype, dtype) for x in arguments]
        traced = trace_on_token(checked, [((), x) for x in types], (head, inputs))
    inputs = inputs._replace(arguments=tuple(arguments))
    loss, log_probs, aux = run_token_loss(checked, traced, head, inputs, settings)
    others = [log_probs] * bool(return_log_probs) + [checked.aux_from(aux)] * bool(has_aux)
    return (loss, *others) if others else loss
