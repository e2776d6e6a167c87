"""The methods that the NNX and Linen heads share."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax import Array, lax

import jaxloss
from jaxloss.flax import _on_logits, _overrides
from jaxloss.flax._placement import AxisName, BatchAxes, bound_vocab_axes, placement
from jaxloss.typing import Implementation, Reduction, Schedule


class Weight(NamedTuple):
    """A kernel, `[H, V]`, or a tied table, `[V, H]`."""

    array: Any
    annotation: tuple[AxisName, ...] = ()  # The mesh axes of each dimension.
    mesh: Any = None  # If the annotation names one.
    dtype: Any = None  # That of the matmuls, if a tied table's module sets it.
    dot_general: Callable[..., Array] | None = None  # If the head was given one.


class Call(NamedTuple):
    """What a method works on. The options are keywords of the fused head's functions."""

    hidden: Array
    weight: Any
    options: dict[str, Any]
    logits: Callable[[], Array] | None = None  # If the matmul is overridden, and so is not fused.

    def run(self, function: Any, *args: Any, before: tuple[Any, ...] = (), **options: Any) -> Any:
        """Calls a function of the fused head, or what stands in for it on whole logits."""
        if self.logits is None:
            return function(*before, self.hidden, self.weight, *args, **options, **self.options)
        self.check(function, *args, before=before, **options)
        options |= _on_logits.own_options(self.options)
        return _on_logits.STAND_INS[function](*before, self.logits(), *args, **options)

    def check(self, function: Any, *args: Any, before: tuple[Any, ...] = (), **given: Any) -> None:
        """Raises and warns as `function` does, by tracing it. Nothing is computed."""
        if not isinstance(lax.iota(jnp.int32, 1), jax.core.Tracer):
            # An eager call checks values, which the trace would hide once it had reshaped them.
            args, given = jax.tree.map(_on_host, (args, given))
        options = given | self.options
        if options["implementation"] in (None, *get_args(Implementation)):
            options["implementation"] = "autodiff"  # The quickest to trace.

        def call() -> Any:
            weight = self.weight
            if not (isinstance(weight, Array) and jnp.issubdtype(weight.dtype, jnp.floating)):
                weight = lax.pcast(jnp.zeros(weight.shape), bound_vocab_axes(options), to="varying")
            hidden, weight = (x.astype(_on_logits.wide_type(x)) for x in (self.hidden, weight))
            return function(*before, hidden, weight, *args, **options)

        jax.eval_shape(call)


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
    schedule: Schedule | None
    implementation: Implementation | None
    mesh: Any
    vocab_axis_name: AxisName
    batch_axis_name: BatchAxes
    # A head that an earlier version pickled has none of these of its own.
    memory_budget: int | None = None
    reduce_dtype: Any = None
    dot_general: Any = None
    promote_dtype: Any = None
    preferred_element_type: Any = None

    def _parameters(self, hidden: Array, embedding: Any) -> tuple[Weight, Array | None, int]:
        """The weight, the bias, and the number of classes that the head was built for."""
        raise NotImplementedError

    def _promoted(self, arrays: tuple[Any, ...], dtype: Any) -> Any:
        """The head's own `promote_dtype`, called as the replaced layer calls it."""
        raise NotImplementedError

    def __call__(
        self,
        hidden: Any,
        labels: Any = None,
        *,
        embedding: Any = None,
        adapter: Any = None,
        mask: Any = None,
        weights: Any = None,
        class_weights: Any = None,
        label_smoothing: Any = None,
        z_loss: Any = None,
        temperature: Any = None,
        reduction: Reduction = "mean",
        normalizer: Any = None,
        return_metrics: bool = False,
    ) -> Any:
        """The cross entropy between the head's logits and `labels`, by the fused head.

        Args:
            hidden: `[..., H]`.
            labels: `[...]` class indices. They are not shifted: each belongs to the hidden state
                at its own position.
            embedding: For a tied head, the `Embed` module or its `[V, H]` table.
            adapter: A low-rank `(a, b)` to add to the weight. It is no parameter of the head.
            label_smoothing: Replaces the head's own, and may be traced.
            z_loss: Likewise.

        The other arguments and the result are those of `jaxloss.linear_cross_entropy`.
        """
        if labels is None:
            raise TypeError(
                f"{type(self).__name__} gives the loss, and needs labels; "
                "for the logits, call its logits method"
            )
        return self._prepare(hidden, embedding, adapter).run(
            jaxloss.linear_cross_entropy,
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
        )

    def log_probs(
        self,
        hidden: Any,
        labels: Any,
        *,
        embedding: Any = None,
        adapter: Any = None,
        mask: Any = None,
        temperature: Any = None,
        return_entropy: bool = False,
    ) -> Any:
        """Each label's log-probability, `[...]`, as `jaxloss.linear_log_probs` gives it."""
        options = {"mask": mask, "temperature": temperature, "return_entropy": return_entropy}
        return self._prepare(hidden, embedding, adapter).run(
            jaxloss.linear_log_probs, labels, **options
        )

    def token_stats(
        self,
        hidden: Any,
        labels: Any,
        *,
        embedding: Any = None,
        adapter: Any = None,
        with_entropy: bool = False,
        with_argmax: bool = False,
        mask: Any = None,
        temperature: Any = None,
    ) -> jaxloss.TokenStats:
        """Each token's statistics from one pass, as `jaxloss.linear_token_stats` gives them."""
        return self._prepare(hidden, embedding, adapter).run(
            jaxloss.linear_token_stats,
            labels,
            with_entropy=with_entropy,
            with_argmax=with_argmax,
            mask=mask,
            temperature=temperature,
        )

    def token_loss(
        self,
        token_loss: Callable[..., Any],
        hidden: Any,
        labels: Any,
        *token_args: Any,
        embedding: Any = None,
        adapter: Any = None,
        with_entropy: bool = False,
        mask: Any = None,
        weights: Any = None,
        temperature: Any = None,
        reduction: Reduction = "mean",
        normalizer: Any = None,
        return_log_probs: bool = False,
        has_aux: bool = False,
    ) -> Any:
        """Your own loss of each label's log-probability, as `jaxloss.linear_token_loss` gives it.

        The head's `label_smoothing` and `z_loss` do not apply.
        """
        if not callable(token_loss):
            raise TypeError(f"{type(self).__name__}.token_loss takes your function first")
        return self._prepare(hidden, embedding, adapter).run(
            jaxloss.linear_token_loss,
            labels,
            *token_args,
            before=(token_loss,),
            with_entropy=with_entropy,
            mask=mask,
            weights=weights,
            temperature=temperature,
            reduction=reduction,
            normalizer=normalizer,
            return_log_probs=return_log_probs,
            has_aux=has_aux,
        )

    def row_loss(
        self,
        row_loss: Callable[..., Any],
        hidden: Any,
        *token_args: Any,
        embedding: Any = None,
        adapter: Any = None,
        has_aux: bool = False,
        mask: Any = None,
        weights: Any = None,
        temperature: Any = None,
        reduction: Reduction = "mean",
        normalizer: Any = None,
    ) -> Any:
        """Your own loss of each token's logits, as `jaxloss.linear_row_loss` gives it.

        The head's `ignore_index`, `label_smoothing` and `z_loss` do not apply.
        """
        if not callable(row_loss):
            raise TypeError(f"{type(self).__name__}.row_loss takes your function first")
        call = self._prepare(hidden, embedding, adapter)
        call.options.pop("ignore_index")
        return call.run(
            jaxloss.linear_row_loss,
            *token_args,
            before=(row_loss,),
            has_aux=has_aux,
            mask=mask,
            weights=weights,
            temperature=temperature,
            reduction=reduction,
            normalizer=normalizer,
        )

    def log_probs_at(
        self,
        hidden: Any,
        ids: Any,
        *,
        embedding: Any = None,
        adapter: Any = None,
        mask: Any = None,
        temperature: Any = None,
    ) -> Array:
        """The log-probabilities at `ids`, `[..., K]`, from `jaxloss.linear_log_probs_at`."""
        call = self._prepare(hidden, embedding, adapter)
        return call.run(jaxloss.linear_log_probs_at, ids, mask=mask, temperature=temperature)

    def top_k(
        self,
        hidden: Any,
        k: int,
        *,
        embedding: Any = None,
        adapter: Any = None,
        mask: Any = None,
        temperature: Any = None,
    ) -> tuple[Array, Array]:
        """`(log_probs, ids)` of the `k` most likely classes, from `jaxloss.linear_top_k`."""
        call = self._prepare(hidden, embedding, adapter)
        call.options.pop("ignore_index")
        return call.run(jaxloss.linear_top_k, k, mask=mask, temperature=temperature)

    def logits(
        self, hidden: Any, *, embedding: Any = None, adapter: Any = None, out_sharding: Any = None
    ) -> Array:
        """The logits that the loss sees, `[..., V]`, for sampling.

        They are at least float32 and soft-capped, and are -inf in the columns past `num_classes`.
        `out_sharding` is that of `jax.lax.dot_general`, for Explicit mesh axes.
        """
        call = self._prepare(hidden, embedding, adapter, out_sharding)
        hidden, options = call.hidden, call.options
        if adapter is not None:
            call.options.pop("ignore_index")
            call.check(jaxloss.linear_top_k, 1)
        if call.logits is not None:
            return _on_logits.capped(call.logits(), options)
        wide, asked = _on_logits.wide_type(hidden), self.preferred_element_type
        logits = lax.dot(
            hidden,
            call.weight.astype(hidden.dtype),
            dimension_numbers=self._contraction(hidden),
            precision=self.precision,
            preferred_element_type=wide if asked is None else asked,
            out_sharding=out_sharding,
        )
        logits = logits.astype(wide) if logits.dtype.itemsize < 4 else logits
        adapter = adapter and [jnp.asarray(x).astype(hidden.dtype) for x in adapter]
        logits = _add_adapter(logits, hidden, adapter, options["precision"])
        return _on_logits.capped(_add_bias(logits, options["bias"]), options)

    def _prepare(self, hidden: Any, embedding: Any, adapter: Any, out_sharding: Any = None) -> Call:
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
        dtype = weight.dtype if self.dtype is None else self.dtype
        promotes = self.promote_dtype not in _overrides.PLAIN_PROMOTIONS
        if promotes:
            hidden, array, bias = self._promoted((hidden, weight.array, bias), dtype)
            weight, dtype = weight._replace(array=array), None
        weight = weight._replace(dtype=dtype)
        placed = {} if out_sharding is None else {"out_sharding": out_sharding}
        matmul = self._overridden_matmul(hidden, embedding, weight, bias, **placed)
        self._check_parameters(embedding, bias, adapter, fused=matmul is None)
        array = weight.array if matmul else _overrides.plain_array(name, weight.array)
        axis = 0 if self.tied else 1
        on_mesh = placement(
            weight.mesh if self.mesh is None else self.mesh,
            self.vocab_axis_name,
            self.batch_axis_name,
            weight.annotation[axis] if len(weight.annotation) > axis else None,
            (hidden,) if matmul else (array, hidden),
        )
        self._check_sizes(hidden, array, classes, bound_vocab_axes(on_mesh))
        as_the_layer = matmul or self.preferred_element_type is not None
        if as_the_layer and bias is not None and dtype is not None:
            bias = bias.astype(dtype)
        options = on_mesh | {
            "bias": bias,
            "adapter": adapter,
            "layout": "vh" if self.tied else "hv",
            "num_classes": self.num_classes,
            "softcap": self.softcap,
            "ignore_index": self.ignore_index,
            "reduce_dtype": self.reduce_dtype,
            "chunk_size": self.chunk_size,
            "memory_budget": self.memory_budget,
            "schedule": self.schedule,
            "implementation": self.implementation,
        }
        if matmul:

            def product(hidden: Array) -> Array:
                return _add_adapter(matmul(hidden), hidden, adapter, self.precision)

            def logits() -> Array:
                return _add_bias(_overrides.on_finite_rows(product, hidden), bias)

            return Call(hidden, array, options, logits)

        if dtype is None:
            operands = (hidden, array) if promotes or bias is None else (hidden, array, bias)
            dtype = jnp.result_type(*operands)
        hidden = hidden.astype(dtype)
        array, options["precision"] = _kept_narrow(array, hidden.dtype, self.precision)
        options["preferred_element_type"] = self.preferred_element_type
        return Call(hidden, array, options)

    def _contraction(self, hidden: Array) -> lax.DotDimensionNumbers:
        return ((hidden.ndim - 1,), (int(self.tied),)), ((), ())

    def _dense(self, hidden: Array, weight: Weight, bias: Array | None, **keywords: Any) -> Array:
        """The matmul as `nnx.Linear` and `nn.Dense` call it."""
        kernel = weight.array
        if self.promote_dtype in _overrides.PLAIN_PROMOTIONS:  # Another has been applied by now.
            hidden, kernel, _ = promote_dtype(hidden, kernel, bias, dtype=weight.dtype)
        dot_general, contraction = weight.dot_general or lax.dot_general, self._contraction(hidden)
        return dot_general(hidden, kernel, contraction, precision=self.precision, **keywords)

    def _overridden_matmul(
        self, hidden: Array, embedding: Any, weight: Weight, bias: Array | None, **placed: Any
    ) -> Callable[[Array], Array] | None:
        """The matmul of the layer that the head replaces, unless that is a plain one."""
        name, asked = type(self).__name__, self.preferred_element_type
        typed = {} if asked is None else {"preferred_element_type": asked}
        own_dot = weight.dot_general not in (None, lax.dot_general)
        attends = hasattr(embedding, "attend")
        layer = embedding if attends else self

        def matmul(layer: Any, hidden: Array = hidden, **typed: Any) -> Array:
            if attends and not own_dot:
                return layer.attend(hidden, **placed)
            return (self if attends else layer)._dense(hidden, weight, bias, **placed, **typed)

        if _overrides.has_own_attend(embedding):
            reason = f"{type(embedding).__name__} has an attend of its own"
            fix = "pass the table, if that attend is a plain matmul"
        elif own_dot:
            return functools.partial(matmul, layer, **typed)
        elif _overrides.is_intercepted(matmul, layer):
            reason = "a library such as Qwix changes its matmul"
            fix = "leave it out of that library's rules"
        else:
            return None
        if attends and (own_dot or typed or self.promote_dtype not in _overrides.PLAIN_PROMOTIONS):
            raise ValueError(
                f"{name} must call attend, because {reason}, and attend takes no dot_general, "
                "promote_dtype or preferred_element_type; leave those out, or pass the table"
            )
        _overrides.log_unfused(name, reason, fix)
        return functools.partial(matmul, layer, **typed)

    def _check_parameters(self, embedding: Any, bias: Any, adapter: Any, *, fused: bool) -> None:
        """Raises if the head or its `Embed` holds parameters that this call would not read."""
        if adapter is not None or (not fused and _overrides.is_patched()):
            return  # The caller or the library reads them.
        read = ["kernel"] * (not self.tied) + ["bias"] * (bias is not None)
        stock = fused and type(self).__module__ == "jaxloss.flax"
        unread = _overrides.unread_parameters(self, [*read, "promote_dtype"], stock)
        if not _overrides.has_own_attend(embedding):
            stock = fused and type(embedding) in _overrides.EMBEDS
            unread += _overrides.unread_parameters(embedding, ["embedding"], stock)
        if unread:
            raise ValueError(
                f"{type(self).__name__} would pass over the parameters {', '.join(unread)}. "
                f"{_overrides.INSIDE_QWIX}, or pass a low-rank pair as adapter=(scale * a, b). "
                "Move any other parameter to another module"
            )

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
        if self.softcap is not None and not 0 <= self.softcap < jnp.inf:
            raise ValueError(
                f"{name}: softcap must be finite and positive, or 0 for no cap, got {self.softcap}"
            )


def _kept_narrow(weight: Array, dtype: Any, precision: Any) -> tuple[Array, Any]:
    """The weight and the precision with which the fused head multiplies in `dtype`, as Flax does.

    Given a high precision, it would take the type of a wider weight. All levels of precision are
    alike for 16-bit operands, so there it gets none, and rounds the weight but not its gradient.
    """
    if dtype.itemsize == 2:
        with contextlib.suppress(ValueError):  # A dot algorithm is no level, and has to stay.
            for each in precision if isinstance(precision, tuple | list) else [precision]:
                lax.Precision(each)
            return weight, None
    return weight if weight.dtype.itemsize < dtype.itemsize else weight.astype(dtype), precision


def _on_host(x: Any) -> Any:
    known = isinstance(x, Array) and not isinstance(x, jax.core.Tracer) and x.is_fully_addressable
    return jax.device_get(x) if known else x


def _add_adapter(logits: Array, hidden: Array, adapter: Any, precision: Any) -> Array:
    if adapter is None:
        return logits
    hidden, a, b = (jnp.asarray(x).astype(logits.dtype) for x in (hidden, *adapter))
    dot = functools.partial(jnp.matmul, precision=precision)
    return logits + dot(dot(hidden, a), b)


def _add_bias(logits: Array, bias: Array | None) -> Array:
    if bias is None:
        return logits
    with jax.numpy_dtype_promotion("standard"):
        return logits + lax.broadcast_to_rank(bias, logits.ndim)
