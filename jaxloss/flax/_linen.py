"""The head for Flax Linen."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxloss.flax._head import Head, Weight
from jaxloss.flax._placement import AxisName, BatchAxes
from jaxloss.typing import Implementation, Schedule


class LinenCrossEntropyHead(Head, nn.Module):
    """A final `nn.Dense` fused with its cross entropy.

    Its parameters are `kernel`, `[H, features]`, and `bias`, `[features]`, as in `nn.Dense`. Give
    it the `name` of the layer that it replaces, and the checkpoint loads. The initialisers may
    carry `nn.with_partitioning` or `nn.with_logical_partitioning`.

    `dot_general_cls`, as in `nn.Dense`, builds a module that serves as `dot_general`.
    `promote_dtype` is called as there too, with the arrays as separate arguments.

    The other fields, and the methods, are those of `CrossEntropyHead`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxloss.flax import LinenCrossEntropyHead
        >>> head = LinenCrossEntropyHead(1000)
        >>> hidden, labels = jnp.zeros((2, 16)), jnp.array([5, 999])
        >>> variables = head.init(jax.random.key(0), hidden, labels)
        >>> print(f"{head.apply(variables, hidden, labels):.4f}")
        6.9078
        >>> head.apply(variables, hidden, method="logits").shape
        (2, 1000)
    """

    features: int
    _: dataclasses.KW_ONLY
    tied: bool = False
    use_bias: bool | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    reduce_dtype: DTypeLike | None = None
    kernel_init: initializers.Initializer = initializers.lecun_normal()
    bias_init: initializers.Initializer = initializers.zeros
    num_classes: int | None = None
    softcap: float | None = None
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    chunk_size: int | None = None
    memory_budget: int | None = None
    schedule: Schedule | None = None
    implementation: Implementation | None = None
    mesh: Mesh | AbstractMesh | None = None
    vocab_axis_name: AxisName = None
    batch_axis_name: BatchAxes = None
    dot_general: Callable[..., Array] | None = None
    dot_general_cls: Any = None
    promote_dtype: Callable[..., Any] | None = None
    preferred_element_type: DTypeLike | None = None

    # Linen tracks only the methods that a class itself holds.
    __call__ = Head.__call__
    log_probs = Head.log_probs
    token_stats = Head.token_stats
    token_loss = Head.token_loss
    row_loss = Head.row_loss
    log_probs_at = Head.log_probs_at
    top_k = Head.top_k
    logits = Head.logits

    @nn.compact
    def _parameters(self, hidden: Array, embedding: Any) -> tuple[Weight, Array | None, int]:
        if not self.tied:
            shape = (hidden.shape[-1], self.features)
            kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
            weight = _annotated(kernel, _box_of(self.kernel_init, shape))
        elif isinstance(embedding, nn.Embed):
            table = embedding.embedding
            weight = _annotated(table, _box_of(embedding.embedding_init, table.shape))
            weight = weight._replace(dtype=embedding.dtype)
        else:
            weight = _annotated(nn.unbox(embedding), embedding)
        bias = None
        if not self.tied if self.use_bias is None else self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        dot_general = self.dot_general if self.dot_general_cls is None else self.dot_general_cls()
        return weight._replace(dot_general=dot_general), bias, self.features

    @nn.nowrap
    def _promoted(self, arrays: tuple[Any, ...], dtype: Any) -> Any:
        assert self.promote_dtype is not None
        return self.promote_dtype(*arrays, dtype=dtype)


def _box_of(init: Any, shape: tuple[int, ...]) -> Any:
    """Parameters often come unboxed, but their initialiser still has the annotation."""
    try:
        return jax.eval_shape(lambda: init(jax.random.key(0), shape, jnp.float32))
    except jax.errors.JAXTypeError:  # It needs a concrete key, as one built on NumPy does.
        return None


def _annotated(array: Any, box: Any) -> Weight:
    if not isinstance(box, nn.Partitioned):
        return Weight(array)
    axes: Any = box.names
    if isinstance(box, nn.LogicallyPartitioned):
        axes = nn.logical_to_mesh_axes(axes, box.rules)
    return Weight(array, tuple(axes), box.mesh)
