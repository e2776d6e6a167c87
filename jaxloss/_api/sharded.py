"""Cross entropy on global arrays whose class axis is split over a mesh."""

from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxloss._api.dense_checks import prepare
from jaxloss._api.keywords import LogitKeywords
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._dense.loss import dense_loss
from jaxloss._math.metrics import Metrics
from jaxloss._sharding.axes import Axes, AxisName, check_disjoint
from jaxloss._sharding.layout import (
    Layout,
    Shards,
    axes_of,
    check_mesh,
    count_shards,
    explicit_spec,
    mesh_axes,
)
from jaxloss.typing import Implementation, Reduction


@overload
def sharded_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    mesh: Mesh | AbstractMesh,
    return_softmax: Literal[False] = False,
    return_metrics: Literal[False] = False,
    **options: Unpack[LogitKeywords],
) -> Array: ...
@overload
def sharded_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    mesh: Mesh | AbstractMesh,
    return_softmax: Literal[False] = False,
    return_metrics: Literal[True],
    **options: Unpack[LogitKeywords],
) -> tuple[Array, Metrics]: ...
@overload
def sharded_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    mesh: Mesh | AbstractMesh,
    return_softmax: Literal[True],
    return_metrics: Literal[False] = False,
    **options: Unpack[LogitKeywords],
) -> tuple[Array, Array]: ...
@overload
def sharded_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    mesh: Mesh | AbstractMesh,
    return_softmax: Literal[True],
    return_metrics: Literal[True],
    **options: Unpack[LogitKeywords],
) -> tuple[Array, Array, Metrics]: ...
@overload
def sharded_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    mesh: Mesh | AbstractMesh,
    return_softmax: bool = False,
    return_metrics: bool = False,
    **options: Unpack[LogitKeywords],
) -> Any: ...
def sharded_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    mesh: Mesh | AbstractMesh,
    vocab_axis_name: AxisName = "model",
    batch_axis_name: AxisName = None,
    return_softmax: bool = False,
    axis: int = -1,
    ignore_index: int | None = -100,
    mask: ArrayInput | None = None,
    class_mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    softcap: float | None = None,
    temperature: Scalar | None = None,
    z_loss: Scalar = 0.0,
    num_classes: int | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`cross_entropy` with the classes split over a mesh, so that no device needs whole rows.

    It opens a `shard_map`, in which shards exchange a few numbers for each row through
    `lax.pmax` and `lax.psum`. A class count that does not divide is padded inside. Within
    your own `shard_map`, call `cross_entropy(..., vocab_axis_name=...)` instead.

    Args:
        logits: A global array.
        labels: Global class ids, or soft labels shaped like `logits`.
        mesh: The device mesh, with Auto or Explicit axes.
        vocab_axis_name: The mesh axis or axes that split the classes.
        batch_axis_name: The mesh axis or axes that split the leading batch dimension. None
            takes them from the type of `logits` where that shows them, else uses the mesh's
            other Auto axis if there is just one and it divides. Over unnamed Auto axes the
            rows stay as they lie, so pass `()` if such an axis splits a later dimension. Names
            cannot be checked against Auto axes, and logits that lie otherwise are exchanged between
            devices to match. Under Explicit axes the logits never move.
        return_softmax: Whether to return the softmax too, split by class if the count divides.

    The other arguments are those of `cross_entropy`. `implementation="autodiff"` opens no
    `shard_map`, so logits that are not split yet stay unsplit.

    Returns:
        The loss, followed in a tuple by the softmax and the metrics if they were asked for.

    Examples:
        >>> import jax, jaxloss
        >>> mesh = jax.make_mesh((jax.device_count(),), ("model",))
        >>> loss = jaxloss.sharded_cross_entropy([[0.0, 1.0, 2.0, 5.0]], [0], mesh=mesh)
        >>> print(f"{loss:.4f}")
        5.0722
    """
    with errors_of("sharded_cross_entropy"):
        inputs = prepare(
            "logits",
            logits,
            labels,
            return_softmax=return_softmax,
            axis=axis,
            ignore_index=ignore_index,
            mask=mask,
            class_mask=class_mask,
            weights=weights,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            softcap=softcap,
            temperature=temperature,
            z_loss=z_loss,
            num_classes=num_classes,
            reduction=reduction,
            normalizer=normalizer,
            return_metrics=return_metrics,
            implementation=implementation,
        )
        axis = inputs.options.form.axis
        layout = _choose_layout(inputs.values, axis, mesh, vocab_axis_name, batch_axis_name)
    return dense_loss(inputs._replace(options=inputs.options.replace(shards=Shards(mesh, layout))))


def _choose_layout(
    logits: Any, axis: int, mesh: Any, vocab_axis_name: AxisName, batch_axis_name: AxisName
) -> Layout:
    check_mesh(mesh, logits, "call cross_entropy(..., vocab_axis_name=...)")
    vocab_axes = mesh_axes("vocab_axis_name", vocab_axis_name, mesh)
    batch_axes = mesh_axes("batch_axis_name", batch_axis_name, mesh)
    check_disjoint(vocab_axes, batch_axes)
    shown = explicit_spec(logits)
    taken = sum(shown, ())

    def extended(dimension: int, named: Axes) -> Axes:
        """Named axes only add to what the type shows, so that the logits need not move."""
        own = shown[dimension]
        if tuple(name for name in named if name in taken) == own:
            return named
        return own + tuple(name for name in named if name not in taken)

    layout = list(shown)
    layout[axis] = extended(axis, vocab_axes)
    if logits.ndim == 1:
        if batch_axes:
            raise ValueError(f"logits {logits.shape} have no batch dimension for batch_axis_name")
        return tuple(layout)

    leading = int(axis == 0)
    if batch_axis_name is None and not any(shown[:axis] + shown[axis + 1 :]):
        # With several other axes, only the compiler knows which splits what, and in which order.
        others = [n for n in axes_of(mesh, AxisType.Auto) if mesh.shape[n] > 1]
        others = [name for name in others if name not in vocab_axes]
        if len(others) == 1 and logits.shape[leading] % mesh.shape[others[0]] == 0:
            batch_axes = tuple(others)
    layout[leading] = extended(leading, batch_axes)
    if logits.shape[leading] % (count := count_shards(mesh, layout[leading])):
        raise ValueError(
            f"the {logits.shape[leading]} rows of logits {logits.shape} do not divide over the "
            f"{count} shards of batch_axis_name={batch_axis_name!r}; pad them with ignored "
            "rows, or pass batch_axis_name=()"
        )
    return tuple(layout)
