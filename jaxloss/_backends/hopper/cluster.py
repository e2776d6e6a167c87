"""An all-gather of a few scalars among the thread blocks of a cluster.

It uses asynchronous stores that signal a barrier in the receiving block. Pallas offers those only
for large tiles, so they are written in PTX. Plain stores with a `ClusterBarrier` are a race, in
which an H100 occasionally reads a stale value. Fences cure that, but cost a sixth of the time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxloss._jax.mosaic import PART, block_index, is_interpreted

# Initialises this block's barrier, $0, and tells the cluster that it is ready.
_OPEN = """{
.reg .pred leads;
.reg .b32 thread;
mov.u32 thread, %tid.x;
setp.eq.u32 leads, thread, 0;
@leads mbarrier.init.shared::cta.b64 [$0], 1;
fence.mbarrier_init.release.cluster;
barrier.cluster.arrive.relaxed.aligned;
}"""

_STORE = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"


def _exchange(words: int) -> str:
    """Thread n writes to block n, and then all threads wait for the words of every block.

    $0 is the barrier, $1 this block's slot and $2 the number of blocks. The words follow, and go in
    stores of four.
    """
    stores = "\n".join(
        f"@sends {_STORE} [slot+{4 * i}], {{${i + 3}, ${i + 4}, ${i + 5}, ${i + 6}}}, [signal];"
        for i in range(0, words, 4)
    )
    return f"""{{
.reg .pred leads, sends, done;
.reg .b32 thread, bytes, slot, signal;
barrier.cluster.wait.aligned;
mov.u32 thread, %tid.x;
setp.eq.u32 leads, thread, 0;
mul.lo.u32 bytes, $2, {4 * words};
@leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], bytes;
setp.lt.u32 sends, thread, $2;
@sends mapa.shared::cluster.u32 signal, $0, thread;
@sends mapa.shared::cluster.u32 slot, $1, thread;
{stores}
waiting:
mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], 0;
@!done bra waiting;
}}"""


class Post(NamedTuple):
    """The scratch memory of `gather`: a slot for each block's words, and a barrier.

    JAX's interpreter runs no PTX, so there the slots are an extra result of the kernel.
    """

    slots: Any
    barrier: Any


def allocate(clusters: int, parts: int, words: int) -> tuple[Any, Post | None]:
    """The types of the extra result and the scratch that `gather` needs. Either may be None.

    Each block can send up to `words` 32-bit scalars, which must be a multiple of 4.
    """
    if parts == 1:
        return None, None
    if is_interpreted():
        slots = jax.ShapeDtypeStruct((clusters, parts, words), jnp.int32)
        return slots, Post(None, plgpu.ClusterBarrier(collective_axes=(PART,)))
    return None, Post(plgpu.SMEM((parts, words), jnp.int32), plgpu.SMEM((2,), jnp.int32))


def prepare(post: Post | None) -> None:
    """Sets up the barrier. Call it early, so that all blocks are ready by the time of `gather`."""
    if post is not None and post.slots is not None:
        _ptx(_OPEN, [post.barrier], [])


def gather(tree: Any, result: Any, post: Post) -> list[Any]:
    """Returns every block's `tree`, of 32-bit scalars.

    No block accesses another's memory after this, so each is free to exit.
    """
    leaves, structure = jax.tree.flatten(tree)
    words = [lax.bitcast_convert_type(x, jnp.int32) for x in leaves]
    slots = post.slots if result is None else result.at[block_index()]
    own, (parts, room) = slots.at[lax.axis_index(PART)], slots.shape
    assert len(words) <= room
    if result is None:
        filler = words[:1] * (room - len(words))
        _ptx(_exchange(room), [post.barrier, own], [jnp.int32(parts), *words, *filler])
    else:
        for i, word in enumerate(words):
            own[i] = word
        plgpu.barrier_arrive(post.barrier)
        plgpu.barrier_wait(post.barrier)

    def letter(part: int) -> list[Array]:
        return [lax.bitcast_convert_type(slots[part, i], x.dtype) for i, x in enumerate(leaves)]

    return [jax.tree.unflatten(structure, letter(part)) for part in range(parts)]


def _ptx(code: str, shared: list[Any], numbers: list[Array]) -> None:
    """Runs PTX whose operands are the addresses of `shared`, followed by the int32 `numbers`."""
    types = ([plgpu.RefType()] * len(shared), [plgpu.Layout.WG_SPLAT(())] * len(numbers))

    @plgpu.inline_mgpu(arg_types=types)
    def emit(_: Any, shared: list[Any], numbers: list[Any]) -> None:
        operands = [*map(mgpu.utils.memref_ptr, shared), *(x.registers.item() for x in numbers)]
        void, constraints = ir.Type.parse("!llvm.void"), "r," * len(operands) + "~{memory}"
        llvm.inline_asm(void, operands, code, constraints, has_side_effects=True)

    emit(shared, numbers)
