"""The groups of keywords that the overloads of the public functions take.

An overload tells a type checker which result a flag such as `return_metrics` brings. These groups
spare each overload a copy of the whole signature, and mypy checks them against it.
"""

from typing import TypedDict

from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxloss._checks import ArrayInput, Scalar
from jaxloss._sharding.axes import AxisName, BatchAxes
from jaxloss._sharding.layout import AnyMesh
from jaxloss.typing import Implementation, PortableImplementation, Reduction, Schedule, WeightLayout


class _Unlabelled(TypedDict, total=False):
    mask: ArrayInput | None
    vocab_axis_name: AxisName


class _Rows(_Unlabelled, total=False):
    ignore_index: int | None


class _Reduce(TypedDict, total=False):
    weights: ArrayInput | None
    reduction: Reduction
    normalizer: Scalar | None


class _Loss(_Reduce, total=False):
    class_weights: ArrayInput | None
    label_smoothing: Scalar


class _Logits(TypedDict, total=False):
    softcap: float | None
    temperature: ArrayInput | None
    num_classes: int | None
    implementation: Implementation | None


class _Dense(_Rows, total=False):
    axis: int


class LikelihoodKeywords(_Dense, _Loss, total=False):
    batch_axis_name: AxisName
    implementation: PortableImplementation | None


class LogProbKeywords(_Dense, _Logits, total=False):
    class_mask: ArrayInput | None


class FocalKeywords(LogProbKeywords, _Reduce, total=False):
    gamma: Scalar
    class_weights: ArrayInput | None
    batch_axis_name: AxisName


class LogitKeywords(LogProbKeywords, _Loss, total=False):
    z_loss: Scalar
    batch_axis_name: AxisName


class _Head(_Unlabelled, _Logits, total=False):
    bias: ArrayInput | None
    adapter: tuple[ArrayInput, ArrayInput] | None
    layout: WeightLayout | None
    chunk_size: int | None
    memory_budget: int | None
    schedule: Schedule | None
    precision: PrecisionLike
    preferred_element_type: DTypeLike | None
    reduce_dtype: DTypeLike | None
    mesh: AnyMesh | None
    batch_axis_name: BatchAxes


class HeadKeywords(_Head, _Rows, total=False):
    pass


class RowLossKeywords(_Head, _Reduce, total=False):
    pass


class TokenLossKeywords(HeadKeywords, _Reduce, total=False):
    with_entropy: bool


class HeadLossKeywords(HeadKeywords, _Loss, total=False):
    z_loss: Scalar
