"""The head for Flax NNX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.spmd import get_var_pspec
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxloss.flax._head import Head, Weight
from jaxloss.flax._placement import AxisName, BatchAxes
from jaxloss.typing import Implementation, Schedule

_LECUN_NORMAL = initializers.lecun_normal()


class CrossEntropyHead(Head, nnx.Module):
    """A final `nnx.Linear` fused with its cross entropy.

    Its parameters are `kernel`, `[H, V]`, and `bias`, `[V]`. They are named, shaped and
    initialised as in `nnx.Linear`, so each loads the other's checkpoints.

    Args:
        in_features: `H`, the width of the hidden states.
        out_features: `V`, the number of classes with any padding.
        tied: Whether to go without a kernel, and take an embedding table on each call. The table
            stays where it is in the checkpoint.
        use_bias: None gives a bias unless the head is tied.
        dtype: The type of the matmuls. None takes that of a tied `Embed` module, or
            promotes the hidden states and the parameters, as Flax does. Logits, sums and the loss
            are at least float32.
        param_dtype: The type of the parameters.
        precision: That of the matmuls. It does not widen `dtype`, so with bfloat16 the kernel is
            rounded even at `"highest"`. Its gradient is summed in float32.
        kernel_init: As in `nnx.Linear`, with or without `nnx.with_partitioning`.
        bias_init: Likewise.
        kernel_metadata: As in `nnx.Linear`, for instance `{"out_sharding": (None, "model")}`.
        bias_metadata: Likewise.
        num_classes: The number of real classes, if `out_features` is padded.
        mesh: None takes that of `jax.set_mesh`, or the one that the arrays lie on.
        vocab_axis_name: The mesh axes that split the classes. None follows the annotation of the
            kernel or the table, except inside your own `shard_map`.
        dot_general: Replaces the matmul, as in `nnx.Linear`. The head then holds all its logits.
            It checks its arguments as a fused head does. A head that must call a tied module's own
            `attend` refuses this and the next two, which `attend` does not take.
        promote_dtype: As in `nnx.Linear`, and called as there. The head stays fused.
        preferred_element_type: As in `nnx.Linear`: the type that the product is rounded to. The
            bias is then rounded to `dtype`, and their sum is at least float32.
        rngs: Needed if the head has parameters.

    The other arguments are those of `jaxloss.linear_cross_entropy`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jaxloss.flax import CrossEntropyHead
        >>> head = CrossEntropyHead(16, 1000, rngs=nnx.Rngs(0))
        >>> hidden, labels = jnp.zeros((2, 3, 16)), jnp.array([[5, 7, -100], [1, 0, 999]])
        >>> print(f"{head(hidden, labels):.4f}", head.logits(hidden).shape)
        6.9078 (2, 3, 1000)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        tied: bool = False,
        use_bias: bool | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        reduce_dtype: DTypeLike | None = None,
        kernel_init: initializers.Initializer = _LECUN_NORMAL,
        bias_init: initializers.Initializer = initializers.zeros,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
        num_classes: int | None = None,
        softcap: float | None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        chunk_size: int | None = None,
        memory_budget: int | None = None,
        schedule: Schedule | None = None,
        implementation: Implementation | None = None,
        mesh: Mesh | AbstractMesh | None = None,
        vocab_axis_name: AxisName = None,
        batch_axis_name: BatchAxes = None,
        dot_general: Callable[..., Array] | None = None,
        promote_dtype: Callable[..., Any] | None = None,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        def param(wanted: bool, init: Any, shape: tuple[int, ...], metadata: Any) -> Any:
            if not wanted:
                return nnx.data(None)
            if rngs is None:
                raise TypeError("CrossEntropyHead needs rngs= to initialise its parameters")
            return nnx.Param(init(rngs.params(), shape, param_dtype), **(metadata or {}))

        self.in_features, self.out_features, self.tied = in_features, out_features, tied
        self.use_bias = not tied if use_bias is None else use_bias
        self.kernel = param(not tied, kernel_init, (in_features, out_features), kernel_metadata)
        self.bias = param(self.use_bias, bias_init, (out_features,), bias_metadata)
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision
        self.num_classes, self.softcap = num_classes, softcap
        self.ignore_index, self.label_smoothing, self.z_loss = ignore_index, label_smoothing, z_loss
        self.chunk_size, self.memory_budget = chunk_size, memory_budget
        self.schedule, self.implementation = schedule, implementation
        self.mesh, self.reduce_dtype = mesh, reduce_dtype
        self.dot_general, self.promote_dtype = dot_general, promote_dtype
        self.preferred_element_type = preferred_element_type
        self.vocab_axis_name, self.batch_axis_name = vocab_axis_name, batch_axis_name

    def _parameters(self, hidden: Array, embedding: Any) -> tuple[Weight, Array | None, int]:
        source = getattr(embedding, "embedding", embedding) if self.tied else self.kernel
        weight = Weight(_value(source), dot_general=self.dot_general)
        if isinstance(source, nnx.Variable):
            annotation, mesh = get_var_pspec(source) or (), source.get_metadata().get("mesh")
            weight = weight._replace(annotation=tuple(annotation), mesh=mesh)
        if isinstance(embedding, nnx.Embed):
            weight = weight._replace(dtype=embedding.dtype)
        return weight, _value(self.bias), self.out_features

    def _promoted(self, arrays: tuple[Any, ...], dtype: Any) -> Any:
        return self.promote_dtype(arrays, dtype=dtype)


def _value(parameter: Any) -> Any:
    """Reads it as `nnx.Linear` does, through any hook."""
    return parameter[...] if isinstance(parameter, nnx.Variable | jax.Ref) else parameter
