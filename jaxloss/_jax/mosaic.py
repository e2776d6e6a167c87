"""Launch settings and thin, version-independent wrappers of Mosaic GPU for the kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._jax.wanted import filled

# The axis names for clusters in the grid, blocks in a cluster and warpgroups in a block.
BLOCK, PART, GROUP = "jaxloss_block", "jaxloss_cluster", "jaxloss_warpgroup"

_plgpu: Any = plgpu  # For names that JAX 0.10 lacks.
# One thread runs all interpreted kernels, because the interpreter's state is global to the process.
# That thread is also free of the caller's contexts, such as a mesh or the axis name of a `vmap`.
_interpreter = ThreadPoolExecutor(1)


def launch(
    body: Callable[[Any, Any, Any], None],
    operands: Any,
    results: Any,
    scratch: Any,
    *,
    name: str,
    blocks: int,
    parts: int = 1,
    groups: int = 1,
) -> Any:
    """Runs `body(operands, results, scratch)` on refs, in `blocks` clusters of `parts` blocks.

    Each block has `groups` warpgroups. A scalar operand is passed as a value, not as a ref. Each
    result is given as a `ShapeDtypeStruct`, or as an array that the kernel updates in place.
    """
    inputs, operand_tree = jax.tree.flatten(operands)
    outputs, result_tree = jax.tree.flatten(results)
    buffers, scratch_tree = jax.tree.flatten(scratch)
    new = [x if isinstance(x, jax.ShapeDtypeStruct) else None for x in outputs]
    cluster: Any = {"cluster": (parts,), "cluster_names": (PART,)} if parts * groups > 1 else {}
    threads: Any = {"num_threads": groups, "thread_name": GROUP} if groups > 1 else {}
    mesh = plgpu.Mesh(grid=(blocks,), grid_names=(BLOCK,), **cluster, **threads)
    parameters = plgpu.CompilerParams(
        approx_math=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        # Mosaic would put two barriers on each store. The kernels call `sync` instead.
        unsafe_no_auto_barriers=True,
    )

    def join(created: Any, updated: Any) -> Any:
        both = filled(jax.tree.unflatten(jax.tree.structure(new), created), updated)
        return jax.tree.unflatten(result_tree, both)

    def run(updated: Any) -> Any:
        def kernel(*refs: Any) -> None:
            def in_block(*allocated: Any) -> None:
                given = [ref if x.ndim else ref[0] for ref, x in zip(refs, inputs, strict=False)]
                body(
                    jax.tree.unflatten(operand_tree, given),
                    join(refs[len(inputs) :], updated),
                    jax.tree.unflatten(scratch_tree, allocated),
                )

            pl.run_scoped(in_block, *buffers, collective_axes=mesh.thread_name or ())

        # `plgpu.kernel` would do, but in JAX 0.10 it cannot write to a ref from outside.
        invariant = jax.sharding.ManualAxisType()  # As the operands are; see `deferred._lower`.
        types = tuple(x.update(manual_axis_type=invariant) for x in jax.tree.leaves(new))
        call = pl.kernel(kernel, types, mesh=mesh, compiler_params=parameters, name=name)
        return call(*map(jnp.atleast_1d, inputs))

    with jax.enable_x64(False):
        updated = [None if x else jax.new_ref(y) for x, y in zip(new, outputs, strict=True)]
        return join(run(updated), jax.tree.map(jax.freeze, updated))


@jax.make_jaxpr
def _probe() -> Array:
    result = jax.ShapeDtypeStruct((1,), jnp.float32)
    return launch(lambda *_: None, (), result, (), name="probe", blocks=1)


@jax.make_jaxpr
def _callbacks() -> None:
    for ordered in (False, True):
        io_callback(lambda: None, None, ordered=ordered)


def is_interpreted() -> bool:
    """Whether JAX's interpreter is switched on, which runs a kernel in callbacks to the host.

    The interpreter needs no barriers, so a wrong answer would be a silent race on the GPU. Effects
    that fit neither case therefore raise.
    """
    effects = set(_probe().effects)
    if unknown := effects - set(_callbacks().effects):
        raise RuntimeError(
            f"jaxloss cannot tell whether JAX {jax.__version__} interprets its kernels, since they "
            f'have the effects {unknown}; pass implementation="xla"'
        )
    return bool(effects)


def interpret(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` on host arrays, with its kernels in the interpreter."""
    program = jax.jit(function)

    def run(*arrays: Any) -> Any:
        with _plgpu.force_gpu_interpret_mode():
            return jax.device_get(program(*jax.device_get(arrays)))

    return lambda *arrays: _interpreter.submit(run, *arrays).result()


def block_index() -> Array:
    return lax.axis_index(BLOCK)


def sync() -> None:
    """Waits for the warpgroup, so that its threads see each other's stores."""
    if not is_interpreted():  # The interpreter runs a warpgroup as one thread.
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def strided(shape: tuple[int, ...], vector: int = 1) -> Any:
    """The layout that assigns entries to threads round-robin, `vector` adjacent ones at a time."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=vector)


def full(shape: tuple[int, ...], value: Any, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value), layout)


def load(ref: Any, layout: Any) -> Array:
    index = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def store(ref: Any, x: Any, layout: Any) -> None:
    x = jnp.broadcast_to(jnp.asarray(x, ref.dtype), ref.shape)
    x = x if layout is None else plgpu.layout_cast(x, layout)
    if jax.__version_info__ < (0, 12) or is_interpreted():
        ref[...] = x
    else:  # From JAX 0.12, an assignment rejects a layout that it cannot prove to be fast.
        _plgpu.store(ref, x, optimized=False)


def union(*views: Any) -> Any:
    """One region of shared memory that can be accessed as any of `views`."""
    home: Any = pl if hasattr(pl, "RefUnion") else plgpu
    return home.RefUnion(*views)


def side_by_side(pieces: list[Array]) -> Array:
    """Concatenates pieces of a matmul's result along their columns."""
    if jax.__version_info__ >= (0, 11):
        return jnp.concatenate(pieces, 1)
    layout, (rows, width) = plgpu.Layout.WGMMA, pieces[0].shape
    result = plgpu.ShapeDtypeStruct((rows, width * len(pieces)), pieces[0].dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(pieces), return_type=result)
    def join(_: Any, *parts: Any) -> Any:
        zero = mgpu.c(0, parts[0].mlir_dtype)
        whole = mgpu.FragmentedArray.splat(zero, result.shape, parts[0].layout)
        for i, part in enumerate(parts):
            whole[:, i * width : (i + 1) * width] = part
        return whole

    return join(*pieces)
