"""A caller's own loss of each token's log-probability.

The function belongs after the head, in the caller's program, where it gets its true cotangent and
can do whatever JAX allows. That costs a fourth matmul if the logits are too many to store. So a
`Plain` function is offered to the head as well, which takes it into its loop if it chooses "fast".
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxloss._backends.report import report
from jaxloss._head import losses
from jaxloss._head.call import Settings, Shard, run_head
from jaxloss._jax.closure import at_each_entry, has_collective, sends
from jaxloss._jax.plain import NotPlainError, Plain, restate
from jaxloss._math.formula import Formula, frozen_unless, harmless
from jaxloss._math.head import Head
from jaxloss._math.numerics import poison
from jaxloss._math.options import Inputs, Options
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.rows import Rows
from jaxloss._math.stages import canonicalise, weighted, with_shares
from jaxloss._math.stats import keep
from jaxloss._sharding.axes import vary_alike, without_reductions
from jaxloss._sharding.layout import follow, mesh_of, on_mesh, place


def run_token_loss(
    function: Callable[..., list[Array]],
    traced: ClosedJaxpr,
    head: Head,
    inputs: Inputs,
    settings: Settings,
) -> tuple[Array, Array, list[Array]]:
    """The loss, the log-probabilities and the aux. `traced` is the closed jaxpr of `function`."""
    options, plain, total = inputs.options, None, None
    try:
        plain = None if options.implementation == "autodiff" else restate(traced.jaxpr)
    except NotPlainError as error:
        report(f"token_loss cannot run inside the head's loop, since it holds {error}")
    constants = None if plain is None else tuple(map(without_reductions, traced.consts))

    if plain is not None and options.reduction != "none":
        formula = Formula(_OnArrays(plain), options.form.wants_entropy)
        offered = inputs._replace(options=options.replace(formula=formula, constants=constants))
        (log_p, entropy), total = run_head(_in_the_loop_if_fast, head, offered, settings)
        if total is not None and len(traced.out_avals) == 1:
            return total, log_p, []
    else:
        bare = options.replace(reduction="none", normalizer=None)
        bare_inputs = inputs._replace(weights=None, options=bare, arguments=())
        (log_p, entropy), _ = run_head(losses.log_probs, head, bare_inputs, settings)

    # A collective hands a token's values to other tokens, so stand-ins would change the result.
    guarded = plain is not None or not sends(traced.jaxpr, traced.jaxpr.invars)
    gathered = plain is None or not plain.scalar
    log_p, given, used, rows, options = _before(log_p, entropy, inputs, guarded, gathered)
    if plain is None:
        closed = jax.make_jaxpr(functools.partial(at_each_entry, function))(*given)
        # A collective brings the constants a gradient from the tokens of other devices.
        shared = has_collective(closed.jaxpr)
        constants = closed.consts if shared else frozen_unless(used, closed.consts)
        with jax.transfer_guard_host_to_device("allow"):  # For the function's Python numbers.
            loss, *aux = jax.core.eval_jaxpr(closed.jaxpr, constants, *given)
    else:
        loss, *aux = _apply(plain, used, constants, given)
    loss, log_p, aux = _after(loss, aux, log_p, rows, options)
    return loss if total is None else total, log_p, aux


@dataclasses.dataclass(frozen=True)
class _OnArrays:
    """A `Plain` function of its constants and a token's scalars, as a `Formula` calls it."""

    plain: Plain

    def __call__(self, constants: Any, *given: Array) -> Array:
        return at_each_entry(functools.partial(self.plain, *constants), *given)[0]


def _in_the_loop_if_fast(shard: Shard) -> tuple[tuple[Array, Array | None], Array | None]:
    """The log-probabilities and any entropy, and the loss if the schedule is "fast"."""
    if shard.schedule == "fast":
        (_, given), (total, _) = losses.cross_entropy(shard)
        return given, total
    # The weights stay only for the order in which the tokens are packed.
    weights = jax.lax.stop_gradient(shard.tile.rows.weights)
    tile = shard.tile.with_rows(weights=weights, arguments=())
    bare = tile.options.replace(formula=None, constants=None)
    return losses.log_probs(shard.with_tile(tile._replace(options=bare)))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _before(
    log_p: Array, entropy: Array | None, inputs: Inputs, guarded: bool, gathered: bool
) -> tuple[Array, Any, Array, Rows, Options]:
    """The log-probabilities, the function's arguments, whether any token counts, and the rest.

    JAX cannot look up a table by tokens that Explicit axes split, so those may be `gathered`.
    """
    with on_mesh(mesh := mesh_of(log_p)):
        values = [x[..., None] for x in (log_p, entropy) if x is not None]
        rows, _, options = canonicalise(
            inputs._replace(values=values[0], temperature=None), log_p.dtype, 1
        )
        values = [poison(x, rows.invalid) for x in values]
        given: Any = *values, *rows.arguments
        used, stand_ins = harmless(rows.row_mask, given, options.batch_axes)
        given = stand_ins if guarded else given
        given = [(place(x, (), mesh) if gathered else x).squeeze(-1) for x in given]
        return values[0], given, used, rows._replace(arguments=()), options


@functools.partial(jax.jit, static_argnums=0)
def _apply(plain: Plain, used: Array, constants: Any, given: Any) -> list[Array]:
    with on_mesh(mesh := mesh_of(given)):
        constants = vary_alike([place(x, (), mesh) for x in constants], used)
        return at_each_entry(functools.partial(plain, *frozen_unless(used, constants)), *given)


@jax.jit
def _after(loss: Array, aux: list[Array], log_p: Array, rows: Rows, options: Options) -> Any:
    with on_mesh(mesh_of(log_p)):
        loss = poison(follow(loss[..., None], log_p), jnp.isnan(log_p))
        losses = jax.tree.map(
            lambda x: x.squeeze(-1), with_shares(weighted(loss, rows), None, rows)
        )
        total, _ = reduce_rows(losses, options.reduction, options.normalizer, options.batch_axes)
        aux = [
            keep(rows.row_mask, follow(x[..., None], log_p), jnp.zeros((), x.dtype)) for x in aux
        ]
        return total, *jax.lax.stop_gradient(jax.tree.map(lambda x: x.squeeze(-1), (log_p, aux)))
