"""A kernel call that is built only when its program is lowered, after every transformation.

By then it is known which results are used, so a gradient that nothing reads is never written. The
`vmap` axes, the shards of Explicit mesh axes and the platform are known too, and so is the
operation that computes the kernel's input.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import AxisType

from jaxloss._checks import cannot_run
from jaxloss._jax.origin import SPLIT, origin, split_by_rows
from jaxloss._jax.target import count_devices
from jaxloss._sharding.layout import (
    Layout,
    axes_of,
    count_shards,
    explicit_spec,
    mesh_of,
    on_mesh,
    place,
    spec_for,
)

Builder = Callable[..., Any]
"""Runs a kernel, given the types of its results (None for unused ones) and then its operands."""

_call = Primitive("jaxloss_kernel")
# What `_call` is lowered through, once it is settled whether the kernel or its fallback runs.
_settled = Primitive("jaxloss_settled_kernel")
_call.multiple_results = _settled.multiple_results = True


class _Like(NamedTuple):
    """The type of a result: that of an operand, with this dtype and any last dimensions given."""

    operand: int
    dtype: Any
    last: tuple[int, ...]

    def shape(self, operands: Any) -> tuple[int, ...]:
        shape = operands[self.operand].shape
        return (*shape[: len(shape) - len(self.last)], *self.last)


class _Spec(NamedTuple):
    # The user asked for the kernel by name. If not, the call has a fallback, or is in a branch that
    # only CUDA runs.
    named: bool
    kernel: Builder
    rank: int | None
    fallback: Any
    operands: Any  # This and `results` are pytree structures.
    results: Any
    like: tuple[_Like | None, ...]  # For each result, or None if it is unused.
    rows: Layout = ()  # How Auto axes split the operands, once that is known.


def call(
    named: bool, kernel: Builder, rank: int | None, fallback: Any, results: Any, *operands: Any
) -> Any:
    """Calls `kernel`, which has no derivative.

    `results` is a tree of `(operand, dtype, *last)` tuples; see `_Like`.

    Under `vmap`, each mapped axis is put in front of every operand except unmapped scalars. If
    `rank` is given, the kernel accepts only a first operand of that rank, and is called once per
    example. On a mesh, all operands are sharded like the first, whose rows must be independent.

    A `hopper.common.Fallback` runs in place of the kernel on other platforms, and where it asks to.
    """
    leaves, operand_tree = jax.tree.flatten(operands)
    pairs, result_tree = jax.tree.flatten(results, is_leaf=lambda x: type(x) is tuple)
    position = {id(x): i for i, x in enumerate(leaves)}
    like = tuple(_Like(position[id(x)], jnp.dtype(dtype), tuple(last)) for x, dtype, *last in pairs)
    spec = _Spec(named, kernel, rank, fallback, operand_tree, result_tree, like)
    found = _call.bind(*leaves, spec=spec)
    return jax.tree.unflatten(result_tree, found)


def _types(*operands: Any, spec: _Spec, declined: bool = False) -> list[Any]:
    return [
        operands[x.operand].update(shape=x.shape(operands), dtype=x.dtype, weak_type=False)
        for x in filter(None, spec.like)
    ]


@_call.def_impl
def _eagerly(*operands: Array, spec: _Spec) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call.bind, spec=spec))(*operands)


def _drop_unused(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    equation = others[-1]  # JAX 0.12 passes one more argument.
    if not any(used):
        return [False] * len(equation.invars), None
    spec, flags = equation.params["spec"], iter(used)
    like = tuple(x if x and next(flags) else None for x in spec.like)
    results = [x for x, is_used in zip(equation.outvars, used, strict=True) if is_used]
    smaller = equation.replace(params={"spec": spec._replace(like=like)}, outvars=results)
    return [True] * len(equation.invars), smaller


def _map(axis: Any, operands: Any, dimensions: Any, *, spec: _Spec) -> tuple[Any, list[Any]]:
    if all(at is None for at in dimensions):
        results = _call.bind(*operands, spec=spec)
        return results, [None] * len(results)
    models = {0, *(x.operand for x in filter(None, spec.like))}

    def in_front(index: int, x: Array, at: int | None) -> Array:
        if at is None and spec.rank is not None and index not in models:
            return x[None]  # Shared by the examples, and not copied for each.
        return batching.bdim_at_front(x, at, axis.size, axis.explicit_mesh_axis)

    pairs = enumerate(zip(operands, dimensions, strict=True))
    operands = [in_front(i, x, at) if jnp.ndim(x) else x for i, (x, at) in pairs]
    results = _call.bind(*operands, spec=spec)
    return results, [0] * len(results)


def _local_types(spec: _Spec, operands: Any) -> list[Any]:
    return [x and jax.ShapeDtypeStruct(x.shape(operands), x.dtype) for x in spec.like]


def _blanks(*operands: Array, spec: _Spec) -> list[Array]:
    """Zeros, for results that are empty or belong to a branch that never runs."""
    return [jnp.zeros(x.shape, x.dtype) for x in jax.tree.leaves(_local_types(spec, operands))]


def _compiled(spec: _Spec, *operands: Array) -> list[Array]:
    shape = operands[0].shape
    symbolic = not all(isinstance(size, int) for size in shape)  # Only `vmap` axes can be.
    if symbolic or len(shape) > (spec.rank or len(shape)):

        def on_slices(slices: list[Any]) -> list[Array]:
            pairs = zip(slices, operands, strict=True)
            return _compiled(spec, *(x.reshape(x.shape[1:]) if y is None else y for y, x in pairs))

        return lax.map(on_slices, [x if x.shape[:1] == shape[:1] else None for x in operands])
    wanted = jax.tree.unflatten(spec.results, _local_types(spec, operands))
    return jax.tree.leaves(spec.kernel(wanted, *jax.tree.unflatten(spec.operands, operands)))


def _without_kernel(spec: _Spec, *operands: Array) -> list[Array]:
    if operands[0].ndim > spec.fallback.rank:
        axes = tuple(0 if x.ndim else None for x in operands)
        return jax.vmap(functools.partial(_without_kernel, spec), axes)(*operands)
    results = jax.tree.leaves(spec.fallback.run(*jax.tree.unflatten(spec.operands, operands)))
    return [x for x, used in zip(results, spec.like, strict=True) if used]


def _interpreted(spec: _Spec, *operands: Array) -> list[Array]:
    """Interprets the kernel in a callback, as its side effects would block most transformations."""
    from jaxloss._jax.mosaic import interpret

    run = interpret(functools.partial(_compiled, spec))
    return jax.pure_callback(run, jax.tree.leaves(_local_types(spec, operands)), *operands)


def _on_shards(run: Callable[..., list[Array]], *operands: Array, spec: _Spec) -> list[Array]:
    if operands[0].size == 0:  # A `vmap` over an empty axis.
        return _blanks(*operands, spec=spec)
    mesh, layout = mesh_of(operands), spec.rows or explicit_spec(operands[0])
    if not (manual := mesh.axis_names if spec.rows else axes_of(mesh, AxisType.Explicit)):
        return run(spec, *operands)
    with on_mesh(mesh):
        return jax.shard_map(
            functools.partial(run, spec),
            mesh=mesh,
            in_specs=tuple(spec_for(x, layout) for x in operands),
            out_specs=[spec_for(operands[x.operand], layout) for x in filter(None, spec.like)],
            axis_names=set(manual),
            check_vma=False,
        )(*(place(x, layout, mesh) for x in operands))


def _elsewhere(context: Any, *operands: Any, spec: _Spec, declined: bool) -> Any:
    """The lowering for platforms other than CUDA."""
    from jaxloss._jax.mosaic import is_interpreted

    if spec.named and not is_interpreted():
        platforms = " and ".join(context.platforms or context.module_context.platforms)
        raise cannot_run(f"runs on a CUDA GPU, but this program is compiled for {platforms}")
    if spec.fallback:
        return _lower(_without_kernel, context, operands, spec._replace(rows=()))
    if spec.named:
        return _lower(_interpreted, context, operands, spec)
    # Before JAX 0.12, an export for several platforms lowers each branch for all of them.
    return mlir.lower_fun(_blanks)(context, *operands, spec=spec)


def _settle(context: Any, *operands: Any, spec: _Spec) -> Any:
    declined, mesh = False, context.avals_in[0].sharding.mesh
    rows: Layout = ()
    split = (
        count_devices(context) if mesh.empty else count_shards(mesh, axes_of(mesh, AxisType.Auto))
    ) > 1
    if split and not spec.named:
        # The compiler cannot split a kernel, so we must know how it will split the operands.
        if spec.fallback and not mesh.empty and not axes_of(mesh, AxisType.Explicit):
            rows = split_by_rows(operands[0], spec.fallback.class_axis, mesh)
        declined = not rows
    if spec.fallback:
        origins = [SPLIT] if declined else map(origin, operands[: spec.fallback.large])
        declined = spec.fallback.is_better(*origins)
    spec = spec._replace(rows=() if declined else rows)
    settled = functools.partial(_settled.bind, spec=spec, declined=declined)
    return mlir.lower_fun(settled)(context, *operands)


def _on_cuda(context: Any, *operands: Any, spec: _Spec, declined: bool) -> Any:
    if declined and not spec.fallback:  # It is in a branch that only a single GPU runs.
        return mlir.lower_fun(_blanks)(context, *operands, spec=spec)
    return _lower(_without_kernel if declined else _compiled, context, operands, spec)


def _lower(run: Callable[..., list[Array]], context: Any, operands: Any, spec: _Spec) -> Any:
    # Pallas refuses to update an array in place if its type varies over the axes of a `shard_map`.
    # That part of a type matters only to transformations, and those are over.
    plain: Any = {"manual_axis_type": jax.sharding.ManualAxisType()}
    context = context.replace(
        avals_in=[x.update(**plain) for x in context.avals_in],
        avals_out=[x.update(**plain) for x in context.avals_out],
    )
    return mlir.lower_fun(functools.partial(_on_shards, run))(context, *operands, spec=spec)


_call.def_abstract_eval(_types)
_settled.def_abstract_eval(_types)
partial_eval.dce_rules[_call] = _drop_unused
batching.fancy_primitive_batchers[_call] = _map
# JAX would build a cached lowering in a function of its own, which hides the operands' origins.
# JAX 0.10 cannot export a rule that is both uncached and particular to a platform.
mlir.register_lowering(_call, _settle, cacheable=False)
mlir.register_lowering(_settled, _elsewhere)
mlir.register_lowering(_settled, _on_cuda, "cuda")
