"""The methods that the NNX and Linen heads share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxloss
from jaxloss.flax._placement import AxisName, names, placement


class Weight(NamedTuple):
    """A kernel, `[H, V]`, or a tied table, `[V, H]`."""

    array: Any
    annotation: tuple[AxisName, ...] = ()  # The mesh axes of each dimension.
    mesh: Any = None  # If the annotation names one.
    dtype: Any = None  # That of the products, if a tied table's module sets it.


class Head:
    """The options are attributes, and a subclass supplies the parameters."""

    tied: bool
    dtype: Any
    precision: Any
    num_classes: int | None
    softcap: float | None
    ignore_index: int | None
    label_smoothing: float
    z_loss: float
    chunk_size: int | None
    schedule: str | None
    implementation: str | None
    mesh: Any
    vocab_axis_name: AxisName
    batch_axis_name: AxisName

    def _parameters(self, hidden: Array, embedding: Any) -> tuple[Weight, Array | None, int]:
        """The weight, the bias, and the number of classes that the head was built for."""
        raise NotImplementedError

    def __call__(
        self,
        hidden: Any,
        labels: Any = None,
        *,
        embedding: Any = None,
        mask: Any = None,
        weights: Any = None,
        class_weights: Any = None,
        label_smoothing: Any = None,
        z_loss: Any = None,
        temperature: Any = None,
        reduction: str = "mean",
        normalizer: Any = None,
        return_metrics: bool = False,
    ) -> Any:
        """The cross entropy between the head's logits and `labels`, without all the logits.

        Args:
            hidden: `[..., H]`.
            labels: `[...]` class indices. They are not shifted: each belongs to the hidden state
                at its own position.
            embedding: For a tied head, the `Embed` module or its `[V, H]` table.
            label_smoothing: Replaces the head's own, and may be traced.
            z_loss: Likewise.

        The other arguments and the result are those of `jaxloss.linear_cross_entropy`.
        """
        if labels is None:
            raise TypeError(
                f"{type(self).__name__} gives the loss, and needs labels; "
                "for the logits, call its logits method"
            )
        hidden, weight, options = self._operands(hidden, embedding)
        return jaxloss.linear_cross_entropy(
            hidden,
            weight,
            labels,
            mask=mask,
            weights=weights,
            class_weights=class_weights,
            label_smoothing=self.label_smoothing if label_smoothing is None else label_smoothing,
            z_loss=self.z_loss if z_loss is None else z_loss,
            temperature=temperature,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
            **options,
        )

    def log_probs(
        self,
        hidden: Any,
        labels: Any,
        *,
        embedding: Any = None,
        mask: Any = None,
        temperature: Any = None,
        return_entropy: bool = False,
    ) -> Any:
        """Each label's log-probability, `[...]`, as `jaxloss.linear_log_probs` gives it."""
        hidden, weight, options = self._operands(hidden, embedding)
        return jaxloss.linear_log_probs(
            hidden,
            weight,
            labels,
            mask=mask,
            temperature=temperature,
            return_entropy=return_entropy,
            **options,
        )

    def logits(self, hidden: Any, *, embedding: Any = None, out_sharding: Any = None) -> Array:
        """The logits that the loss sees, `[..., V]`, for sampling.

        They are at least float32 and soft-capped, and are -inf in the columns past `num_classes`.
        `out_sharding` is that of `jax.lax.dot_general`, for Explicit mesh axes.
        """
        hidden, weight, options = self._operands(hidden, embedding)
        wide = jnp.float64 if hidden.dtype == jnp.float64 else jnp.float32
        logits = lax.dot_general(
            hidden,
            weight.astype(hidden.dtype),
            (((hidden.ndim - 1,), (int(self.tied),)), ((), ())),
            self.precision,
            wide,
            out_sharding=out_sharding,
        )
        if options["bias"] is not None:
            logits += lax.broadcast_to_rank(options["bias"].astype(wide), logits.ndim)
        if self.softcap is not None:
            logits = self.softcap * jnp.tanh(logits / self.softcap)
        if self.num_classes is None:
            return logits
        column = lax.broadcast_to_rank(jnp.arange(logits.shape[-1], dtype=jnp.int32), logits.ndim)
        if axes := _bound_vocab_axes(options):
            column += lax.axis_index(axes) * logits.shape[-1]
        return jnp.where(column < self.num_classes, logits, -jnp.inf)

    def _operands(self, hidden: Any, embedding: Any) -> tuple[Array, Array, dict[str, Any]]:
        """The hidden states in the products' type, the weight, and the options of every call."""
        name = type(self).__name__
        if self.tied and embedding is None:
            raise TypeError(
                f"{name} is tied, so each call needs embedding=, the Embed module or its table"
            )
        if not self.tied and embedding is not None:
            raise TypeError(f"{name} has a kernel of its own; to use embedding=, set tied=True")
        hidden = jnp.asarray(hidden)
        if hidden.ndim == 0 or not jnp.issubdtype(hidden.dtype, jnp.floating):
            raise TypeError(
                f"{name} takes floating hidden states [..., H] first, "
                f"got {hidden.dtype} {hidden.shape}"
            )
        weight, bias, classes = self._parameters(hidden, embedding)
        if not hasattr(weight.array, "shape"):
            raise TypeError(
                f"{name}: embedding must be an Embed module or its [V, H] table, "
                f"got {type(embedding).__name__}"
            )
        array, axis = jnp.asarray(weight.array), 0 if self.tied else 1
        options = placement(
            weight.mesh if self.mesh is None else self.mesh,
            self.vocab_axis_name,
            self.batch_axis_name,
            weight.annotation[axis] if len(weight.annotation) > axis else None,
            (array, hidden),
        )
        self._check_sizes(hidden, array, classes, _bound_vocab_axes(options))

        dtype = weight.dtype if self.dtype is None else self.dtype
        if dtype is None:
            dtype = jnp.result_type(*(x for x in (hidden, array, bias) if x is not None))
        options.update(
            bias=bias,
            layout="vh" if self.tied else "hv",
            precision=self.precision,
            num_classes=self.num_classes,
            softcap=self.softcap,
            ignore_index=self.ignore_index,
            chunk_size=self.chunk_size,
            schedule=self.schedule,
            implementation=self.implementation,
        )
        return hidden.astype(dtype), array, options

    def _check_sizes(
        self, hidden: Array, weight: Array, classes: int, bound: tuple[str, ...]
    ) -> None:
        name, shards = type(self).__name__, lax.axis_size(bound) if bound else 1
        # In a `shard_map`, a head may have been built for one shard or for all.
        shapes = [(hidden.shape[-1], width) for width in (classes, classes // shards)]
        if (weight.shape[::-1] if self.tied else weight.shape) not in shapes:
            what, wanted = ("embedding", shapes[0][::-1]) if self.tied else ("kernel", shapes[0])
            inside = jax.sharding.get_abstract_mesh().manual_axes and not bound
            hint = "; if your shard_map splits its classes, set vocab_axis_name" if inside else ""
            raise ValueError(
                f"{name}: hidden {hidden.shape} and {classes} classes need the {what} to be "
                f"{wanted}, got {weight.shape}{hint}"
            )
        total = weight.shape[0 if self.tied else 1] * shards
        if self.num_classes is not None and not 1 <= self.num_classes <= total:
            raise ValueError(
                f"{name}: num_classes must lie between 1 and the head's {total} columns, "
                f"got {self.num_classes}"
            )
        if self.softcap is not None and not 0 < self.softcap < jnp.inf:
            raise ValueError(f"{name}: softcap must be finite and positive, got {self.softcap}")


def _bound_vocab_axes(options: dict[str, Any]) -> tuple[str, ...]:
    """The axes of the caller's `shard_map` that split the classes."""
    return names(options["vocab_axis_name"]) if options["mesh"] is None else ()
