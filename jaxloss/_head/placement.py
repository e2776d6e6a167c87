"""Chooses which mesh axes split the fused head's tokens, and which its classes.

The head runs in a `shard_map`, because the compiler would gather the batch for its loops, or sum
the weight's gradient at each step. Every axis of the mesh should split something, or its devices
repeat each other's work. Types show what Explicit axes split, and hide what Auto axes do.

A device needs its tokens' hidden states and its classes' vectors, and returns a gradient for each.
All are rows of `H` entries. So however they lie at first, what it sends and receives is a small
multiple of its tokens plus its classes, and the split with the fewest of those cannot be much worse
than the one that the arrays really have. An axis's name only breaks a tie.
"""

import itertools
import math
import re
from typing import Any, NamedTuple

from jax.sharding import AxisType

from jaxloss._backends.base import max_auto_shards
from jaxloss._checks import warn
from jaxloss._jax.mapped import Mapping
from jaxloss._sharding.axes import Axes
from jaxloss._sharding.layout import (
    AnyMesh,
    Layout,
    axes_of,
    count_shards,
    explicit_spec,
)

# The names that frameworks give to the axes of data, context and tensor parallelism.
_DATA = re.compile(r"data|batch|replica|dp|zero|expert|(^|_)ep($|_)")
_SEQUENCE = re.compile(r"(^|_)(context|sequence|seq|cp|sp)($|_)")
_TENSOR = re.compile(r"tensor|model|vocab|tp")
_FEWEST_CLASSES = 512  # A shard with fewer saves too little to split the classes on a guess.
# A split within this factor of the best is as good, if the names suggest it.
_TIE = 1.25


class Named(NamedTuple):
    """What the caller said. None is for an argument that was left out."""

    vocab: Axes | None = None
    batch: Axes | None = None
    batch_layout: Layout = ()  # If the caller also said which dimension each of `batch` splits.
    guesses_classes: bool = True  # Whether an Auto axis may split the classes without being named.


class Placement(NamedTuple):
    """Axes of size 1 appear nowhere. A dimension is padded if its axes do not divide it."""

    mesh: AnyMesh
    tokens: Layout  # For each batch dimension.
    classes: Axes
    # Those of `classes` that split each batch dimension too.
    gather_tokens_over: Layout
    # Those of `tokens` that split each dimension of the weight too.
    gather_weight_over: Layout
    # JAX cannot check varying axes in a `shard_map` that a `vmap` with an `spmd_axis_name` maps.
    check_vma: bool

    @property
    def taken(self) -> Axes:
        """The axes that a `vmap` can no longer give to its examples by `spmd_axis_name`."""
        if self.check_vma:
            return tuple(name for name in self.mesh.axis_names if self.mesh.shape[name] > 1)
        return sum(self.tokens, ()) + self.classes


def choose_placement(
    mesh: AnyMesh, hidden: Any, weight: Any, class_axis: int, named: Named, mapping: Mapping
) -> Placement | None:
    """Returns None if the head gets no `shard_map`. `mapping` tells of enclosing `vmap`s."""
    if mesh.manual_axes:
        # JAX cannot differentiate one `shard_map` inside another.
        if left := [n for n in mesh.axis_names if n not in mesh.manual_axes and mesh.shape[n] > 1]:
            warn(unshared(f"your shard_map leaves out {left}", "add them to axis_names"))
        return None

    by_spmd_name = set(mapping.axes) & set(axes_of(mesh, AxisType.Auto))
    if set(mapping.axes) == set(mesh.axis_names) and not by_spmd_name:
        return None  # A `vmap` has taken every axis.

    def usable(axes: Any) -> Axes:
        return tuple(n for n in axes if mesh.shape[n] > 1 and n not in mapping.axes)

    batch, width = hidden.shape[:-1], weight.shape[class_axis]
    shown, in_weight = (list(map(usable, explicit_spec(x))) for x in (hidden, weight))
    shown, auto = shown[:-1], usable(axes_of(mesh, AxisType.Auto))
    if not all(isinstance(size, int) for size in batch):
        if any(shown) or auto or any(in_weight) or (named.vocab, named.batch) != (None, None):
            # The export would succeed, and JAX would then fail to call it.
            raise ValueError(f"on a mesh, hidden needs a fixed batch shape; got {hidden.shape}")
        return None
    of_tokens = tuple(dict.fromkeys(sum(shown, ()) + usable(named.batch or ())))

    classes = in_weight[class_axis] if named.vocab is None else usable(named.vocab)
    guesses = named.vocab is None and named.guesses_classes
    free = tuple(n for n in auto if n not in of_tokens) if guesses else ()
    tensor = tuple(n for n in free if _TENSOR.fullmatch(n))
    unnamed = named.vocab is None and named.batch is None and not classes and not any(shown)
    if unnamed and auto and not tensor and mapping.examples % count_shards(mesh, auto) == 0:
        # Those axes probably split the examples, which XLA can follow. Splitting each example's
        # tokens would sum each example's gradient of the weight over the devices.
        return None
    sharing = of_tokens + tensor if named.batch == () else usable(mesh.axis_names)
    free = tuple(n for n in free if n in sharing)
    guessed = _class_axes(mesh, free, classes, sharing, math.prod(batch), width)

    # An axis that takes the classes on a guess may well split the model's tokens. If so, they
    # should stay split up to the head.
    idle = () if named.batch == () else sharing
    taken = of_tokens + classes + tuple(n for n in guessed if n in tensor)
    layout = _split_batch(
        mesh,
        batch,
        shown,
        list(map(usable, named.batch_layout)),
        of_tokens,
        tuple(n for n in idle if n not in taken),
    )

    both = tuple(n for n in classes if n in sum(layout, ()))
    # Classes that the caller named stay split, unless the caller named the axis for tokens too.
    may_gather = named.vocab is None or set(both) & set(named.batch or ())
    sizes = math.prod(batch), sum(layout, ()), width, classes + guessed
    if may_gather and _weight_is_smaller(mesh, *sizes):
        classes = tuple(n for n in classes if n not in both)
    classes += guessed
    both = tuple(n for n in classes if n in sum(layout, ()))
    tokens = tuple(tuple(n for n in axes if n not in both) for axes in layout)
    for_tokens = tuple(tuple(n for n in axes if n in both) for axes in layout)
    for_weight = [tuple(n for n in axes if n in sum(tokens, ())) for axes in in_weight]
    if width % count_shards(mesh, classes + for_weight[class_axis]):
        for_weight[class_axis] = ()

    typed = any(explicit_spec(hidden)) or any(explicit_spec(weight)) or named.vocab or named.batch
    if not (any(layout) or classes or typed or by_spmd_name) and max_auto_shards(mesh) == 1:
        return None
    # A caller who keeps the tokens off some Auto axes may be saving those for a hidden `vmap`.
    spare = set(axes_of(mesh, AxisType.Auto)) - set(classes) if named.batch == () else set()
    return Placement(
        mesh, tokens, classes, for_tokens, tuple(for_weight), not (by_spmd_name or spare)
    )


def _class_axes(
    mesh: AnyMesh, free: Axes, classes: Axes, sharing: Axes, tokens: int, width: int
) -> Axes:
    """Which `free` axes join those of the `classes`. The others of `sharing` split the tokens."""
    suggested = tuple(filter(_TENSOR.fullmatch, free))
    if len(sharing) > 1 and not (classes or suggested):
        # Of several axes, the last may be a tensor axis by another name. To miss that costs more
        # than to assume it: XLA makes no reduce-scatter for a weight that is split both ways, and
        # so would send the whole float32 gradient twice.
        suggested = tuple(n for n in free[-1:] if not (_DATA.search(n) or _SEQUENCE.search(n)))

    def rows(more: Axes) -> float:
        count = count_shards(mesh, classes + more)
        if more and (width % count or width < _FEWEST_CLASSES * count):
            return math.inf
        others = tuple(n for n in sharing if n not in classes + more)
        found = tokens / count_shards(mesh, others) + width / count
        return found / _TIE if more == suggested else found

    # On a tie the later axes win, since a mesh has its nearest devices along those.
    counts = range(len(free) + 1)
    return min((x[::-1] for n in counts for x in itertools.combinations(free[::-1], n)), key=rows)


def _weight_is_smaller(
    mesh: AnyMesh, tokens: int, of_tokens: Axes, classes: int, of_classes: Axes
) -> bool:
    """Compares what a device would gather over the axes that split both tokens and classes.

    Either way it gathers one operand and scatters its gradient, and both have rows of `H` entries.
    The shared axes enlarge the two alike, so the shards can be compared as they are.
    """
    return classes * count_shards(mesh, of_tokens) <= tokens * count_shards(mesh, of_classes)


def _split_batch(
    mesh: AnyMesh,
    batch: tuple[int, ...],
    shown: list[Axes],
    said: list[Axes],
    known: Axes,
    idle: Axes,
) -> list[Axes]:
    """The axes of each batch dimension: first those `shown` or `said` of it, then all others."""
    said = [tuple(n for n in axes if n not in sum(shown, ())) for axes in said]
    layout = [axes + (said[i] if i < len(said) else ()) for i, axes in enumerate(shown)]
    # Axes that share a dimension lie in the mesh's order, unless the `known` ones have another.
    names = tuple(sorted(known + idle, key=mesh.axis_names.index))
    if known != tuple(n for n in names if n in known):
        names = known + idle
    for name in names:
        if batch and name not in sum(layout, ()):
            layout[_dimension_for(name, layout, batch, mesh)] += (name,)
    return layout


def _dimension_for(name: str, layout: list[Axes], batch: tuple[int, ...], mesh: AnyMesh) -> int:
    """The first dimension that the axis `name` divides, or else the longest, which gets padded."""
    order = list(range(len(batch)))
    order = [*order[1:], 0] if _SEQUENCE.search(name) else order
    fitting = (i for i in order if batch[i] % count_shards(mesh, (*layout[i], name)) == 0)
    return next(fitting, max(order, key=lambda i: batch[i] / count_shards(mesh, layout[i])))


def unshared(reason: str, fix: str) -> str:
    return f"devices repeat the fused head's work, since {reason}; {fix}"
