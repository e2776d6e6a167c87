"""Replaces JAX's errors for unsupported derivatives with errors that say what to do.

While a tangent is traced, it is not known whether it will be evaluated (`jax.jvp`) or transposed
(`jax.grad`). So tangents pass through an identity that raises in the unsupported case. It is placed
so that JAX reaches it just before raising its own error, which would name our internals.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxloss._jax.identity import identity_primitive
from jaxloss._sharding.axes import Tree


def refusing_forward_mode(inputs: Tree) -> Tree:
    """Marks all the inputs of a `custom_vjp`, so that forward mode raises a helpful error.

    With `jax_custom_vjp3`, JAX's own error comes first. `jax_remat3` also keeps the mark in the
    forward pass that it repeats, where it would refuse a valid `jvp` of a gradient.
    """
    return inputs if jax.config.values.get("jax_custom_vjp3") else _through(_rule_inputs, inputs)


def refusing_reverse_mode(results: Tree) -> Tree:
    """Marks the results of a loop of traced length, so that reverse mode raises a helpful error."""
    return _through(_loop_results, results)


def _through(primitive: Primitive, tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, primitive.bind(*leaves))


def _each_tangent(primitive: Primitive, tangents: Any) -> list[Any]:
    return [x if isinstance(x, ad.Zero) else primitive.bind(x)[0] for x in tangents]


def _linear_identity(name: str, transpose: Callable[[Any], Any]) -> Primitive:
    primitive = identity_primitive(name)
    ad.primitive_jvps[primitive] = lambda primals, tangents: (
        primitive.bind(*primals),
        _each_tangent(primitive, tangents),
    )
    ad.primitive_transposes[primitive] = lambda cotangents, _: [transpose(*cotangents)]
    return primitive


def _no_forward_mode(*_: Any) -> Any:
    raise TypeError(
        "jaxloss: JAX has no forward mode (jax.jvp, jax.jacfwd) for this loss's custom_vjp; "
        'pass implementation="autodiff". jaxloss.compat.paddle has no such argument, so in its '
        "place call jaxloss's own function"
    )


def _not_mapped(axis: Any, operands: Any, dimensions: Any) -> Any:
    """Raises on batched tangents: `jax.jacfwd` would hit JAX's error before evaluating any."""
    if dimensions[0] is not None:
        _no_forward_mode()
    return _input_tangent.bind(*operands), dimensions


def _no_reverse_mode(cotangent: Any) -> Any:
    if isinstance(cotangent, ad.Zero):
        return cotangent
    raise ValueError(
        "jaxloss: Reverse-mode differentiation does not work through the fused head's backward "
        'pass. For grad of grad, pass implementation="autodiff", which holds all the logits, or '
        "take jax.jvp of the gradient"
    )


_input_tangent = _linear_identity("input_tangent", lambda cotangent: cotangent)
_input_tangent.def_impl(_no_forward_mode)
mlir.register_lowering(_input_tangent, _no_forward_mode)
batching.fancy_primitive_batchers[_input_tangent] = _not_mapped
_result_tangent = _linear_identity("result_tangent", _no_reverse_mode)

# Differentiating once replaces a `custom_vjp` by its rules, which support forward mode, so the JVP
# rule drops the marker from the primals. A loop remains a loop, so its results keep the marker.
_rule_inputs, _loop_results = map(identity_primitive, ("rule_inputs", "loop_results"))
ad.primitive_jvps[_rule_inputs] = lambda primals, tangents: (
    list(primals),
    _each_tangent(_input_tangent, tangents),
)
ad.primitive_jvps[_loop_results] = lambda primals, tangents: (
    _loop_results.bind(*primals),
    _each_tangent(_result_tangent, tangents),
)
