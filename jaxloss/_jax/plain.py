"""Restates a caller's jaxpr as a program that can run inside our loops and our `shard_map`.

A jaxpr is tied to the mesh and the varying axes that it was traced with, and its inner jaxprs
compare by identity. A `Plain` program has no such types, and equal ones compare equal, so it can be
a static argument of `jit` that a new lambda does not compile again.

Only operations that are known to be safe are taken. They have no effect, involve no other device,
and have a derivative that is linear in the cotangent. The last matters because the "fast" schedule
differentiates for a cotangent of 1 and scales afterwards, and it rules out every `custom_vjp`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxloss._sharding.axes import vary_alike

_OPERATIONS = frozenset(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp concatenate convert_element_type copy cos cosh cumlogsumexp
    cummax cummin cumprod cumsum digamma div dot_general dynamic_slice dynamic_update_slice eq eq_to
    erf erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jaxloss_fault le
    le_to lgamma log log1p logistic lt lt_to max min mul ne neg not one_minus_square
    optimization_barrier or pad pow reduce_and reduce_max reduce_min reduce_or reduce_precision
    reduce_prod reduce_sum rem reshape rev round rsqrt scatter scatter-add scatter-max scatter-min
    scatter-mul select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice
    sort split sqrt square squeeze stack stop_gradient sub tan tanh tile top_k transpose unstack xor
    """.split()  # noqa: SIM905
)
_RETYPINGS = (
    "pvary",
    "reshard",
    "sharding_constraint",
    "jaxloss_mapped_alike",
)  # These change no value.
# A `custom_jvp` rule may call its own function again, so it is followed for this many derivatives.
_ORDERS = 3


class NotPlainError(Exception):
    """Its argument names the operation that cannot be restated."""


class _Number(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes  # So that NaN equals NaN, and -0.0 differs from 0.0.


@dataclasses.dataclass(frozen=True)
class Plain:
    """Values are numbered as they arise: first the inputs, and then the results of each step."""

    inputs: tuple[np.dtype, ...]
    steps: tuple[tuple[Callable[..., Any], tuple[int | _Number, ...]], ...]
    results: tuple[int | _Number, ...]
    scalar: bool  # Every value is a scalar, so under `vmap` it keeps any sharding.

    def __call__(self, *inputs: Array) -> list[Array]:
        """The results vary over all the axes that any input varies over."""
        values = [jnp.asarray(x, dtype) for x, dtype in zip(inputs, self.inputs, strict=True)]

        def read(atom: int | _Number) -> Array:
            if isinstance(atom, int):
                return values[atom]
            return jnp.asarray(np.frombuffer(atom.data, atom.dtype).reshape(atom.shape))

        for function, operands in self.steps:
            values += function(*vary_alike([read(x) for x in operands]))
        return vary_alike([read(x) for x in self.results], inputs)


@dataclasses.dataclass(frozen=True)
class _Operation:
    primitive: Any
    params: tuple[tuple[str, Any], ...]

    def __call__(self, *operands: Array) -> list[Array]:
        found = self.primitive.bind(*operands, **dict(self.params))
        return list(found) if self.primitive.multiple_results else [found]


@dataclasses.dataclass(frozen=True)
class _Entry:
    """Reads one entry of a row. Its tangent is a masked sum, as that of `stats.pick` is.

    That transposes to a select, which XLA fuses. A scatter needs the row's gradient in memory.
    """

    read: _Operation

    def __call__(self, *operands: Array) -> list[Array]:
        wrapped = jax.custom_jvp(lambda *operands: self.read(*operands))
        wrapped.defjvp(self._tangents)
        return wrapped(*operands)

    def _tangents(self, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        row, *indices = primals
        column = vary_alike(lax.iota(row.dtype, len(row)), row)
        (at,) = self.read(column, *indices)
        return self(*primals), [
            jnp.where(column == at.ravel(), tangents[0], 0).sum().reshape(at.shape)
        ]


def reads_an_entry(equation: Any, width: int | None) -> bool:
    """Whether it reads one entry from a row of this `width`, whose columns float32 can number."""
    if equation.primitive.name not in ("gather", "dynamic_slice") or not width or width > 2**24:
        return False
    row, fill = equation.invars[0].aval, equation.params.get("fill_value")
    is_row = row.shape == (width,) and row.dtype in (np.float32, np.float64)
    return is_row and equation.outvars[0].aval.size == 1 and (fill is None or np.isnan(fill))


@dataclasses.dataclass(frozen=True)
class _Switch:
    branches: tuple[Plain, ...]

    def __call__(self, index: Array, *operands: Array) -> list[Array]:
        return vary_alike(lax.switch(index, self.branches, *operands), index)


@dataclasses.dataclass(frozen=True)
class _CustomJvp:
    """`rule` is `_with_tangents` of the original, or None past `_ORDERS`."""

    function: Plain
    rule: Plain | None

    def __call__(self, *operands: Array) -> list[Array]:
        wrapped = jax.custom_jvp(lambda *operands: self.function(*operands))
        wrapped.defjvp(self._tangents)
        return wrapped(*operands)

    def _tangents(self, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        if self.rule is None:
            raise ValueError(
                f"jaxloss: past {_ORDERS} derivatives of a function that has a custom_jvp, "
                'pass implementation="autodiff"'
            )
        found = self.rule(*primals, *(x for x in tangents if _is_floating(x)))
        return found[: len(found) // 2], found[len(found) // 2 :]


def restate(jaxpr: Any, width: int | None = None, orders: int = _ORDERS) -> Plain:
    """A program of the jaxpr's constants and then its inputs. Raises `NotPlainError`.

    `width` is that of the rows of logits in it, if it has any.
    """
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    if odd := [x.aval for x in inputs if not _is_number(x.aval)]:
        raise NotPlainError(f"a value of type {odd[0].str_short()}")
    atoms: dict[Any, int | _Number] = {x: i for i, x in enumerate(inputs)}
    steps, count, scalar = [], len(inputs), all(x.aval.shape == () for x in inputs)

    def read(atom: Any) -> int | _Number:
        if not isinstance(atom, Literal):
            return atoms[atom]
        aval: Any = atom.aval
        return _Number(aval.dtype, aval.shape, np.asarray(atom.val, aval.dtype).tobytes())

    for equation in jaxpr.eqns:
        operands = tuple(map(read, equation.invars))
        if equation.primitive.name in _RETYPINGS:
            atoms.update(zip(equation.outvars, operands, strict=True))
            continue
        function, inner = _step(equation, width, orders)
        steps.append((function, operands))
        atoms.update((x, count + i) for i, x in enumerate(equation.outvars))
        count += len(equation.outvars)
        scalar &= all(x.scalar for x in inner) and all(x.aval.shape == () for x in equation.outvars)
    results = tuple(map(read, jaxpr.outvars))
    return Plain(tuple(x.aval.dtype for x in inputs), tuple(steps), results, scalar)


def _step(
    equation: Any, width: int | None, orders: int
) -> tuple[Callable[..., Any], Sequence[Plain]]:
    """The equation as a function of its operands, and the programs inside that."""
    name, params = equation.primitive.name, equation.params

    def inner(closed: Any, orders: int = orders) -> Plain:
        if closed.consts:
            raise NotPlainError(f"an array inside a {name}")
        return restate(closed.jaxpr, width, orders)

    if name in _OPERATIONS:
        untyped = ((key, None if key.endswith("sharding") else x) for key, x in params.items())
        operation = _Operation(equation.primitive, tuple(untyped))
        return _Entry(operation) if reads_an_entry(equation, width) else operation, ()
    if name == "jit":
        return (program := inner(params["jaxpr"])), (program,)
    if name == "cond" and params.get("branches_platforms") is None:
        return _Switch(branches := tuple(map(inner, params["branches"]))), branches
    floating = all(_is_floating(x.aval) for x in equation.outvars)
    if (
        name == "custom_jvp_call"
        and floating
        and not params["symbolic_zeros"]
        and not params["num_consts"]
    ):
        function = inner(params["call_jaxpr"], 0)
        rule = inner(_with_tangents(equation), orders - 1) if orders else None
        return _CustomJvp(function, rule), (function, rule or function)
    raise NotPlainError(f'"{name}"')


def _with_tangents(equation: Any) -> Any:
    """A jaxpr from its operands and the tangents of the floating ones, to both of its results."""
    types = [x.aval for x in equation.invars]
    moving = [i for i, x in enumerate(types) if _is_floating(x)]

    def bind(operands: Sequence[Array], *some: Array) -> list[Array]:
        operands = list((dict(enumerate(operands)) | dict(zip(moving, some, strict=True))).values())
        return equation.primitive.bind(
            *operands, **equation.primitive.get_bind_params(equation.params)
        )

    def both(operands: Sequence[Array], tangents: Sequence[Array]) -> Any:
        return jax.jvp(functools.partial(bind, operands), [operands[i] for i in moving], tangents)

    try:
        return jax.make_jaxpr(both)(types, [types[i] for i in moving])
    except Exception as error:  # The caller may never need this derivative.
        raise NotPlainError(f"a custom_jvp whose rule raises {type(error).__name__}") from None


def _is_floating(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _is_number(aval: Any) -> bool:
    """False for a PRNG key or a `Ref`."""
    return type(aval) is jax.core.ShapedArray and isinstance(aval.dtype, np.dtype)
