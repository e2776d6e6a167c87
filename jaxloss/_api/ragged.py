"""Softmax and cross entropy on ragged data, normalised along axis 0."""

from typing import get_args

from jax import Array

from jaxloss import _checks as checks
from jaxloss._api.ragged_checks import (
    check_entries,
    check_label_signs,
    check_segment_denominator,
    check_segment_weights,
    check_segments,
    check_spans,
    wants_autodiff,
)
from jaxloss._checks import ArrayInput, Scalar, errors_of
from jaxloss._math.reduction import divides_by_weights
from jaxloss._ragged.losses import (
    loss_of_segments,
    softmax_of_segments,
    softmax_of_sequences,
)
from jaxloss._sharding.axes import (
    AxisName,
    bound_size,
    without_reductions,
)
from jaxloss.typing import Implementation, PortableImplementation, Reduction


def sequence_softmax(
    x: ArrayInput,
    offsets: ArrayInput | None = None,
    *,
    lengths: ArrayInput | None = None,
    batch_axis_name: AxisName = None,
    implementation: Implementation | None = None,
) -> Array:
    """The softmax within each of several sequences that lie end to end along axis 0.

        result[start:end] = softmax(x[start:end], axis=0)    for each sequence

    Args:
        x: `[T]`, `[T, 1]` or `[T, heads, ...]`. Trailing positions are normalised separately.
        offsets: `B + 1` ascending integers; sequence `i` is `x[offsets[i]:offsets[i + 1]]`.
        lengths: `B` integers, in place of `offsets`. Either may be traced.
        batch_axis_name: Inside a `shard_map`, the mesh axes that split axis 0, so that a
            sequence may cross shards. Every shard then takes the same global offsets or lengths.
        implementation: `"xla"` is portable. `"mosaic_gpu"` is a kernel for Hopper GPUs, and
            raises where it cannot run. None picks the faster. `"autodiff"` has no custom rule, for
            `jax.jvp` and `jax.jacfwd`.

    Returns:
        Probabilities with the shape and type of `x`. Positions outside all sequences, and
        sequences that are all -inf, get probability 0 and gradient 0.

    Raises:
        ValueError: If concrete offsets decrease or leave `[0, T]`. Traced ones make the whole
            result and its gradient NaN.

    Examples:
        >>> import jaxloss
        >>> print(jaxloss.sequence_softmax([3.0, 3.0, 7.0, 9.0], lengths=[2, 0, 1]))
        [0.5 0.5 1.  0. ]
    """
    with errors_of("sequence_softmax"):
        checks.one_of("implementation", implementation, (None, *get_args(Implementation)))
        x, axes = check_entries("x", x, batch_axis_name)
        if (offsets is None) == (lengths is None):
            raise ValueError("pass exactly one of offsets and lengths")
        name = "lengths" if offsets is None else "offsets"
        table = checks.index_array(name, lengths if offsets is None else offsets)
        if table.ndim != 1 or (name == "offsets" and table.shape[0] == 0):
            wanted = "B + 1" if name == "offsets" else "B"
            raise ValueError(f"{name} must have shape [{wanted}], got {table.shape}")
        checks.check_size("sequences", table.shape[0] - (name == "offsets"))
        if (known := checks.concrete(table)) is not None:
            check_spans(name, known, checks.at_most(x.shape[0] * bound_size(axes)))
    return softmax_of_sequences(x, table, axes, offsets is None, implementation)


def segment_softmax(
    x: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int | None = None,
    *,
    mask: ArrayInput | None = None,
    indices_are_sorted: bool = False,
    batch_axis_name: AxisName = None,
    implementation: PortableImplementation | None = None,
) -> Array:
    """The softmax over the entries along axis 0 that share a segment id.

        result[i] = exp(x[i]) / sum(exp(x[segment_ids == segment_ids[i]]), axis=0)

    Args:
        x: `[T]`, `[T, 1]` or `[T, heads, ...]`. Trailing positions are normalised separately.
        segment_ids: `[T]` integers in any order. Ids outside `[0, num_segments)` are padding.
        num_segments: A static count. Segments may be empty. None takes the largest id plus 1,
            which needs concrete ids.
        mask: False or 0 for entries to leave out: `[T]`, or more leading dimensions of `x`.
        indices_are_sorted: Promises ascending ids, which saves some work. A broken promise
            costs speed and rounding accuracy on long segments, and nothing else.
        batch_axis_name: Inside a `shard_map`, the mesh axes that split axis 0, so that a
            segment may cross shards. Ids and `num_segments` are then global.
        implementation: None or `"xla"`, or `"autodiff"` for `jax.jvp` and `jax.jacfwd`.

    Returns:
        Probabilities with the shape and type of `x`. Padding, masked entries and segments
        that are all -inf get probability 0 and gradient 0, whatever they hold.

    Examples:
        >>> import jaxloss
        >>> print(jaxloss.segment_softmax([1.0, 200.0, 1.0, 5.0], [0, 2, 0, -1], 3))
        [0.5 1.  0.5 0. ]
    """
    with errors_of("segment_softmax"):
        x, axes = check_entries("x", x, batch_axis_name)
        ids, count, mask = check_segments("x", x, segment_ids, num_segments, mask)
        are_sorted, autodiff = bool(indices_are_sorted), wants_autodiff(implementation)
    return softmax_of_segments(x, ids, mask, count, axes, are_sorted, autodiff, log=False)


def segment_log_softmax(
    x: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int | None = None,
    *,
    mask: ArrayInput | None = None,
    indices_are_sorted: bool = False,
    batch_axis_name: AxisName = None,
    implementation: PortableImplementation | None = None,
) -> Array:
    """The logarithm of `segment_softmax`, accurate near 0 and far below it.

        result[i] = x[i] - logsumexp(x[segment_ids == segment_ids[i]], axis=0)

    The arguments are those of `segment_softmax`.

    Returns:
        Log-probabilities with the shape and type of `x`. What has probability 0 there gets -inf
        here, and gradient 0.

    Examples:
        >>> import jaxloss
        >>> print(jaxloss.segment_log_softmax([0.0, 200.0, 5.0], [0, 0, -1], 1))
        [-200.    0.  -inf]
    """
    with errors_of("segment_log_softmax"):
        x, axes = check_entries("x", x, batch_axis_name)
        ids, count, mask = check_segments("x", x, segment_ids, num_segments, mask)
        are_sorted, autodiff = bool(indices_are_sorted), wants_autodiff(implementation)
    return softmax_of_segments(x, ids, mask, count, axes, are_sorted, autodiff, log=True)


def segment_cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int | None = None,
    *,
    mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    reduction: Reduction = "mean",
    normalizer: Scalar | None = None,
    batch_axis_name: AxisName = None,
    implementation: PortableImplementation | None = None,
) -> Array:
    """One loss for each segment: `-sum(labels * segment_log_softmax(logits))` over its entries.

    Args:
        logits: `[T]` or `[T, heads, ...]`.
        labels: A non-negative weight for each entry, shaped like `logits`; not class indices.
        segment_ids: As for `segment_softmax`.
        num_segments: As for `segment_softmax`.
        mask: As for `segment_softmax`. The labels of masked entries and of padding are dropped.
        weights: A factor for each segment's loss: `[num_segments]`, or with more leading
            dimensions of `[num_segments, heads, ...]`. Those of empty segments are not read. A
            negative one needs a sum or a `normalizer`.
        reduction: `"none"` gives `[num_segments, heads, ...]`. `"mean"` divides the `"sum"` by
            the number, or the total weight, of those losses that have any label mass.
        normalizer: Replaces the mean's denominator. May be traced.
        batch_axis_name: As for `segment_softmax`. Every shard takes all the `weights`, and gets
            the whole result.
        implementation: As for `segment_softmax`.

    Returns:
        The loss in float32, or in float64 for float64 logits.

    Raises:
        ValueError: For a concrete negative label. A traced one makes its segment's loss and
            gradient NaN.

    Examples:
        >>> import jaxloss
        >>> loss = jaxloss.segment_cross_entropy([0.0, 0.0, 4.0], [1, 0, 0], [0, 0, 1], 2)
        >>> print(f"{loss:.4f}")
        0.6931
    """
    with errors_of("segment_cross_entropy"):
        normalizer = checks.past_the_guard(checks.normalizer_for(reduction, normalizer))
        autodiff = wants_autodiff(implementation)
        logits, axes = check_entries("logits", logits, batch_axis_name)
        ids, count, mask = check_segments("logits", logits, segment_ids, num_segments, mask)
        labels = without_reductions(checks.real_array("labels", labels))
        if labels.shape != logits.shape:
            raise ValueError(
                f"labels {labels.shape} must have the shape of logits {logits.shape}: "
                "a weight for each entry, such as 1 at the right one and 0 elsewhere"
            )
        check_label_signs(labels, ids, mask, count)
        if weights is not None:
            weights = check_segment_weights(weights, (count, *logits.shape[1:]))
            if divides_by_weights(reduction, normalizer) and not axes:
                check_segment_denominator(weights, labels, ids, mask, count)
    weights, normalizer = without_reductions(weights), without_reductions(normalizer)
    return loss_of_segments(
        logits, labels, ids, mask, weights, normalizer, count, axes, reduction, autodiff
    )
