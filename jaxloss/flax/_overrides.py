"""Finds out whether the layer that a head replaces would do more than a plain matmul.

The fused head runs a matmul of its own on each chunk. It cannot stand in for one that quantises,
adds an adapter or scales, so such a head forms its logits whole, as that layer would.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jax import Array, lax

EMBEDS = (nn.Embed, nnx.Embed)
INSIDE_QWIX = (
    "Qwix acts only inside the methods of the model that it wraps (methods= of quantize_model), "
    "so call the head from one of those"
)
_PLAIN_ATTENDS = (nn.Embed.attend, nnx.Embed.attend)
PLAIN_PROMOTIONS = (None, nn.dtypes.promote_dtype, nnx.nn.dtypes.promote_dtype)
_KEEP_VALUES = ("transpose", "pvary", "reshard", "sharding_constraint")


def has_own_attend(embedding: Any) -> bool:
    """Whether it replaces Flax's `attend`, or the `promote_dtype` that `attend` applies."""
    if (attend := getattr(embedding, "attend", None)) is None:
        return False
    return (
        getattr(attend, "__func__", attend) not in _PLAIN_ATTENDS
        or getattr(embedding, "promote_dtype", None) not in PLAIN_PROMOTIONS
    )


def is_patched() -> bool:
    """Whether a library such as Qwix has replaced `lax.dot_general` for now."""
    code = getattr(lax.dot_general, "__code__", None)
    return code is None or code.co_filename != lax.dot.__code__.co_filename


def is_intercepted(matmul: Callable[[Any], Array], module: Any) -> bool:
    """Whether `nn.intercept_methods` or Qwix's patched `dot_general` changes `matmul(module)`.

    Either is in place for a whole model, and applies to some of its layers. So the matmul is
    traced to see what becomes of it. The library may create parameters or update statistics
    meanwhile, and gets a copy of the module for that.
    """
    # Flax has no public way to ask for the interceptors.
    interceptors = getattr(nn.module, "_global_interceptor_stack", ())
    if not (is_patched() or (interceptors and isinstance(module, nn.Embed))):
        return False

    def trace_linen(copy: Any) -> Any:
        copy.scope.rng_counters = dict(copy.scope.rng_counters)  # Leaves the module's keys undrawn.
        return jax.make_jaxpr(lambda: matmul(copy))()

    try:
        if isinstance(module, nn.Module):
            on_a_copy: Any = nn.map_variables(trace_linen, trans_out_fn=lambda _: {}, mutable=True)
            jaxpr = on_a_copy(module)
        else:
            jaxpr = jax.make_jaxpr(lambda: matmul(nnx.clone(module)))()
    except Exception:  # The real call then works, or raises, as the replaced layer's would.
        return True
    dtype = jaxpr.out_avals[0].dtype
    steps = [
        step.primitive.name
        for step in jaxpr.eqns
        if step.primitive.name not in _KEEP_VALUES and not _is_cast_to(dtype, step)
    ]
    return steps != ["dot_general"]


def _is_cast_to(dtype: Any, step: Any) -> bool:
    return step.primitive.name == "convert_element_type" and step.params["new_dtype"] == dtype


def unread_parameters(module: Any, read: list[str], stock: bool) -> list[str]:
    """The names of a module's parameters beyond those that are `read`.

    Unless it is a `stock` layer, other code may read them, so only Qwix's adapters are returned.
    """
    held: Any = ()
    if isinstance(module, nn.Module):
        held = module.variables.get("params", ())
        # After `nn.share_scope`, its parent's parameters lie beside its own.
        stock &= not (isinstance(module.parent, nn.Module) and module.parent.path == module.path)
    elif isinstance(module, nnx.Module):
        held = [name for name, value in vars(module).items() if _holds_parameters(value)]
    adapters = ("kernel_lora_", "embedding_lora_")
    return [name for name in held if name not in read and (stock or name.startswith(adapters))]


def _holds_parameters(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return any(isinstance(leaf, nnx.Param) for leaf in leaves)


def plain_array(head: str, weight: Any) -> Array:
    """Refuses a quantised weight, which only its library's matmul can read."""
    if not hasattr(weight, "__jax_array__") and not jax.tree_util.all_leaves([weight]):
        raise TypeError(f"{head} cannot multiply by a {type(weight).__name__}. {INSIDE_QWIX}")
    return jnp.asarray(weight)


def on_finite_rows(matmul: Callable[[Array], Array], hidden: Array) -> Array:
    """`matmul(hidden)`, where a row with NaN or infinity spoils no gradient if the loss ignores it.

    Its zero cotangent times NaN would be NaN in the weight's gradient. So the matmul gets zeros in
    that row, and the NaN is added afterwards.
    """
    nan_or_zero = lax.stop_gradient(hidden * 0).sum(-1, keepdims=True)
    logits = matmul(jnp.where(nan_or_zero == 0, hidden, 0))
    return logits + nan_or_zero.astype(logits.dtype)


@functools.cache
def log_unfused(head: str, reason: str, fix: str) -> None:
    logging.getLogger("jaxloss").warning(
        "%s holds all its logits, because %s. To fuse it, %s.", head, reason, fix
    )
