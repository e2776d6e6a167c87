"""Cross entropy on global arrays whose class axis is split over a mesh."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxloss._core.checks import ArrayInput, Scalar, errors_of
from jaxloss._core.mesh import Axes, AxisName, axis_names, check_disjoint
from jaxloss._core.targets import Targets
from jaxloss._losses.dense import Canonical, Result, canonicalise, dense_loss, evaluate
from jaxloss._losses.request import Inputs, Plan, prepare

Layout = tuple[Axes, ...]
"""For each dimension of the logits, the mesh axes that split it."""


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
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    softcap: float | None = None,
    temperature: Scalar | None = None,
    z_loss: Scalar = 0.0,
    num_classes: int | None = None,
    reduction: str = "mean",
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    implementation: str | None = None,
) -> Any:
    """`cross_entropy` with the classes split over a mesh, so that no device holds whole rows.

    It opens a `shard_map`, in which shards exchange a few numbers for each row through one
    `lax.pmax` and one `lax.psum`. A class count that does not divide is padded inside. Within
    your own `shard_map`, call `cross_entropy(..., vocab_axis_name=...)` instead.

    Args:
        logits: A global array.
        labels: Global class ids, or soft labels shaped like `logits`.
        mesh: The device mesh, with Auto or Explicit axes.
        vocab_axis_name: The mesh axis or axes that split the classes.
        batch_axis_name: The mesh axis or axes that split the leading batch dimension. None
            takes them from the arrays' types where those show them, else uses the mesh's
            other axes if they divide that dimension.
        return_softmax: Whether to return the softmax too, split as the logits are.

    The other arguments are those of `cross_entropy`.

    Returns:
        The loss, followed in a tuple by the softmax and the metrics if they were asked for.

    Example:
        >>> import jax, jaxloss
        >>> mesh = jax.make_mesh((jax.device_count(),), ("model",))
        >>> loss = jaxloss.sharded_cross_entropy([[0.0, 1.0, 2.0, 5.0]], [0], mesh=mesh)
        >>> print(f"{loss:.4f}")
        5.0722
    """
    arguments = dict(locals())
    for name in ("mesh", "vocab_axis_name", "batch_axis_name"):
        del arguments[name]
    with errors_of("sharded_cross_entropy"):
        inputs, plan = prepare("logits", arguments.pop("logits"), **arguments)
        layout = _choose_layout(inputs, plan.axis, mesh, vocab_axis_name, batch_axis_name)
    if inputs.values.size == 0:
        return dense_loss(inputs, plan)  # XLA rejects a shard_map whose operands are all empty.
    batch_axes = sum(layout[: plan.axis] + layout[plan.axis + 1 :], ())
    plan = dataclasses.replace(plan, vocab_axes=layout[plan.axis], batch_axes=batch_axes)
    return _sharded_loss(inputs, plan, mesh, layout)


def _size(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def _mesh_axes(name: str, value: AxisName, mesh: Mesh | AbstractMesh) -> Axes:
    axes = axis_names(name, value)
    if not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"{name}={value!r} must be among the mesh's axes {mesh.axis_names}")
    return axes


def _shown_layout(x: Any) -> Layout:
    """The layout that an array's type shows, which covers Explicit mesh axes only."""
    if not isinstance(x, jax.Array):
        return ((),) * x.ndim
    return tuple(axis_names("sharding", entry) for entry in jax.typeof(x).sharding.spec)


def _choose_layout(
    inputs: Inputs, axis: int, mesh: Any, vocab_axis_name: AxisName, batch_axis_name: AxisName
) -> Layout:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}")
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError("inside a shard_map, call cross_entropy(..., vocab_axis_name=...)")
    vocab_axes = _mesh_axes("vocab_axis_name", vocab_axis_name, mesh)
    batch_axes = _mesh_axes("batch_axis_name", batch_axis_name, mesh)
    check_disjoint(vocab_axes, batch_axes)

    shape = inputs.values.shape
    batch = shape[:axis] + shape[axis + 1 :]
    split: list[Axes] = []
    for x in (inputs.values, inputs.labels):
        shown = _shown_layout(x)
        shown = shown[:axis] + shown[axis + 1 :] if x.ndim == len(shape) else shown
        if not any(split):
            split = [tuple(n for n in axes if n not in vocab_axes + batch_axes) for axes in shown]

    if batch_axes:
        if not batch or batch[0] % _size(mesh, batch_axes):
            raise ValueError(
                f"the batch shape {batch} does not divide over the {_size(mesh, batch_axes)} "
                f"shards of batch_axis_name={batch_axis_name!r}; pad it with ignored rows"
            )
        split[0] = batch_axes
    elif batch_axis_name is None and batch and not any(split):
        others = tuple(name for name in mesh.axis_names if name not in vocab_axes)
        if batch[0] % _size(mesh, others) == 0:
            split[0] = others
    return (*split[:axis], vocab_axes, *split[axis:])


def _spec(layout: Layout) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in layout))


def _place(x: Array, layout: Layout, mesh: Mesh | AbstractMesh) -> Array:
    """Gives `x` the Explicit part of `layout`, which `shard_map` demands of its operands."""
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    if AxisType.Explicit not in kinds.values():
        return x
    explicit = tuple(tuple(n for n in axes if kinds[n] == AxisType.Explicit) for axes in layout)
    return jax.sharding.reshard(x, NamedSharding(mesh, _spec(explicit)))


@functools.partial(jax.jit, static_argnames=("plan", "mesh", "layout"))
def _sharded_loss(inputs: Inputs, plan: Plan, mesh: Mesh | AbstractMesh, layout: Layout) -> Any:
    axis, vocab = plan.axis, plan.vocab_axes
    before, after = layout[:axis], layout[axis + 1 :]
    by_row = (*before, (), *after)
    width = inputs.values.shape[axis]
    padded = width + -width % _size(mesh, vocab)

    def split_classes(x: Array, layout: Layout, axis: int) -> Array:
        if x.shape[axis] != padded:
            x = _place(x, (*layout[:axis], (), *layout[axis + 1 :]), mesh)
            x = jnp.pad(x, [(0, padded - n if i == axis else 0) for i, n in enumerate(x.shape)])
        return _place(x, layout, mesh)

    values, targets, class_weights, scalars = canonicalise(inputs, plan)
    soft = None if targets.soft is None else split_classes(targets.soft, layout, axis)
    targets = jax.tree.map(lambda x: _place(x, by_row, mesh), targets._replace(soft=None))
    operands = Canonical(
        split_classes(values, layout, axis),
        targets._replace(soft=soft),
        None if class_weights is None else split_classes(class_weights, (vocab,), 0),
        scalars,
    )
    whole, row, scalar = _spec(layout), _spec(by_row), PartitionSpec()
    in_specs: Any = (whole, Targets(row, whole, row, row, row), _spec((vocab,)), scalar)  # type: ignore[arg-type]
    result = jax.shard_map(
        functools.partial(evaluate, plan=plan),
        mesh=mesh,
        in_specs=(Canonical(*in_specs),),
        out_specs=Result(
            _spec(before + after) if plan.reduction == "none" else scalar, whole, scalar
        ),
    )(operands)

    if plan.return_softmax and padded != width:
        softmax = jax.lax.slice_in_dim(_place(result.softmax, by_row, mesh), 0, width, axis=axis)
        result = result._replace(softmax=softmax)
    return result.public()
