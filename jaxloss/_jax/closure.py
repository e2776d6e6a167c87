"""Traces a caller's Python function to a jaxpr and the arrays that it closes over.

That happens at the call. A derivative rule may be traced long after it, when the function's own
tracers are dead and its other variables have changed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Var, jaxprs_in_params

from jaxloss._sharding.axes import varying
from jaxloss._sharding.layout import mesh_of


def trace_on_token(
    function: Callable[..., Any], types: Sequence[tuple[tuple[int, ...], Any]], arrays: Any
) -> Any:
    """The closed jaxpr, for arguments of these shapes and dtypes on the mesh of the `arrays`.

    In a `shard_map`, the arguments differ on every device.
    """
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh := mesh_of(arrays) if mesh.empty else mesh):
        axes = varying([lax.axis_index(name) for name in mesh.manual_axes])
        kind: Any = {"manual_axis_type": jax.sharding.ManualAxisType(varying=axes)} if axes else {}
        kind |= {} if mesh.empty else {"sharding": jax.NamedSharding(mesh, jax.P())}
        given = (jax.ShapeDtypeStruct(*each, **kind) for each in types)
        return jax.make_jaxpr(lambda *xs: function(*xs))(*given)  # A new lambda is never cached.


def derived_equations(jaxpr: Any, inputs: Iterable[Any]) -> Iterator[Any]:
    """The equations that depend on these variables, at any depth, less those that only call."""
    for equation, is_derived in _equations(jaxpr, inputs):
        calls = any(jaxprs_in_params(equation.params)) and not _is_loop(equation)
        if is_derived and (not calls or equation.primitive.name.startswith("scatter")):
            yield equation


def has_rule_on_constants(jaxpr: Any) -> bool:
    """Whether a `custom_vjp` reads no input, and so under `vmap` gets a summed cotangent."""
    names = (
        x.primitive.name for x, is_derived in _equations(jaxpr, jaxpr.invars) if not is_derived
    )
    return any("custom_vjp" in name or "hi_primitive" in name for name in names)


def _equations(jaxpr: Any, inputs: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """Each equation at any depth, and whether it depends on these variables."""
    derived = set(inputs)
    for equation in jaxpr.eqns:
        reached = [isinstance(x, Var) and x in derived for x in equation.invars]
        derived.update(equation.outvars if any(reached) else ())
        yield equation, any(reached)
        for inner in jaxprs_in_params(equation.params):
            # The last operands are the inputs of a call, or of each branch. A loop feeds values
            # back, so any of its inputs may come to depend on them.
            spreads = any(reached) and _is_loop(equation)
            found = inner.invars if spreads else compress(inner.invars[::-1], reached[::-1])
            yield from _equations(inner, found)


def _is_loop(equation: Any) -> bool:
    return equation.primitive.name in ("scan", "while")


def at_each_entry(function: Callable[..., Any], *arrays: Array) -> Any:
    """A function of scalars, on arrays of one shape."""
    for _ in arrays[0].shape:
        function = jax.vmap(function)
    return function(*arrays)


def has_collective(jaxpr: Any) -> bool:
    return any(map(_communicates, jaxpr.eqns))


def sends(jaxpr: Any, inputs: Iterable[Any]) -> bool:
    """Whether a collective may take a value that depends on these of the jaxpr's variables."""
    return any(map(_communicates, derived_equations(jaxpr, inputs)))


def _communicates(equation: Any) -> bool:
    params = equation.params
    names = jax.tree.leaves((params.get("axes"), params.get("axis_name")))
    if (
        equation.invars
        and equation.primitive.name != "pvary"
        and any(isinstance(x, str) for x in names)
    ):
        return True
    return any(map(has_collective, jaxprs_in_params(params)))
