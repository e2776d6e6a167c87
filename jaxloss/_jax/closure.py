"""Traces a caller's Python function to a jaxpr and the arrays that it closes over.

That happens at the call. A derivative rule may be traced long after it, when the function's own
tracers are dead and its other variables have changed.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import AbstractMesh

from jaxloss._sharding.axes import varying


def trace_on_scalars(
    function: Callable[..., Array], dtypes: Sequence[Any], mesh: AbstractMesh
) -> Any:
    """The closed jaxpr, for scalars that differ on every device of a `shard_map` over `mesh`."""
    with jax.sharding.use_abstract_mesh(mesh):
        axes = varying([lax.axis_index(name) for name in mesh.manual_axes])
        kind: Any = {"manual_axis_type": jax.sharding.ManualAxisType(varying=axes)} if axes else {}
        kind |= {} if mesh.empty else {"sharding": jax.NamedSharding(mesh, jax.P())}
        scalars = (jax.ShapeDtypeStruct((), dtype, **kind) for dtype in dtypes)
        return jax.make_jaxpr(lambda *xs: function(*xs))(*scalars)  # A new lambda is never cached.


def at_each_entry(function: Callable[..., Any], *arrays: Array) -> Any:
    """A function of scalars, on arrays of one shape."""
    for _ in arrays[0].shape:
        function = jax.vmap(function)
    return function(*arrays)


def has_collective(jaxpr: Any) -> bool:
    return any(map(_communicates, jaxpr.eqns))


def sends(jaxpr: Any, inputs: Iterable[Any]) -> bool:
    """Whether a collective may take a value that depends on these of the jaxpr's variables."""
    derived = set(inputs)
    for equation in jaxpr.eqns:
        if not any(reached := [isinstance(x, Var) and x in derived for x in equation.invars]):
            continue
        inner = list(jaxprs_in_params(equation.params))
        if inner and equation.primitive.name not in ("scan", "while"):  # Those feed values back.
            # The last operands are the inputs of a call, or of each branch.
            found = any(sends(x, compress(x.invars[::-1], reached[::-1])) for x in inner)
        else:
            found = _communicates(equation)
        if found:
            return True
        derived.update(equation.outvars)
    return False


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
