"""An overridden head accepts, refuses, warns and gives NaN exactly where the fused one does."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

from tests.flax.heads import linen_head, nnx_head
from tests.helpers import close, head_problem

HIDDEN, TABLE, BIAS, _ = head_problem((3, 3), 4, 12)
LABELS = np.int32([[0, -100, 9], [3, 4, 5], [6, 7, 8]])
IDS = np.stack([LABELS, np.where(LABELS == 3, -100, 2)], -1)
KEPT, IGNORED, MASKED = (0, 0), (0, 1), (0, 2)
A, B = HIDDEN[0, :2].T, TABLE.T[:2]
METHODS = {
    "loss": lambda head, labels=LABELS, **x: head(HIDDEN, labels, return_metrics=True, **x),
    "log_probs": lambda head, labels=LABELS, **x: head.log_probs(
        HIDDEN, labels, return_entropy=True, **x
    ),
    "token_loss": lambda head, labels=LABELS, advantage=2.0, **x: head.token_loss(
        lambda *xs: (jnp.multiply(*xs), xs[0] < -2),
        HIDDEN,
        labels,
        advantage,
        return_log_probs=True,
        has_aux=True,
        **x,
    ),
    "token_stats": lambda head, labels=LABELS, **x: head.token_stats(
        HIDDEN, labels, with_entropy=True, with_argmax=True, **x
    ),
    "row_loss": lambda head, **x: head.row_loss(
        lambda z, y: (z[y] - z.sum(), z.argmax()), HIDDEN, abs(LABELS[:1]) % 10, has_aux=True, **x
    ),
    "log_probs_at": lambda head, ids=IDS, **x: head.log_probs_at(HIDDEN, ids, **x),
    "top_k": lambda head, **x: head.top_k(HIDDEN, 2, **x),
}


def ones(*shape):
    return np.ones(shape, "float32")


def with_value(x, value, at=KEPT):
    x = np.array(x)
    x[at] = value
    return x


SHAPES = {
    "mask by slot": {"mask": ones(3, 3, 2)},
    "temperature by class": {"temperature": ones(3, 3, 12)},
    "boolean temperature": {"temperature": ones(3, 3) > 0},
    "adapter that broadcasts": {"adapter": (A, B[:, :1])},
    "adapter of integers": {"adapter": (A.astype(int), B)},
    "soft labels": {"labels": ones(3, 3, 12) / 12},
    "one-hot labels": {"labels": np.eye(12, dtype=int)[abs(LABELS) % 10]},
    "weights by class": {"weights": ones(3, 3, 12)},
    "shared ids": {"ids": np.arange(3)},
    "floating ids": {"ids": IDS.astype("float32")},
}
# Each value replaces one of `GOOD`, so that a method is compiled once for all.
GOOD = {"labels": LABELS, "ids": IDS, "mask": with_value(ones(3, 3, 1), 0, MASKED)}
GOOD |= {"temperature": 2 * ones(3, 3, 1), "weights": ones(3, 3)}
VALUES = {"labels": 10, "ids": 10, "mask": 0.5, "temperature": -1, "weights": -1}
AMBIGUOUS = {name: {name: np.int32([1, 1, 1])} for name in ("mask", "temperature", "weights")}
AMBIGUOUS["advantage"] = {"advantage": ones(3)}
TAKEN_BY = {
    "labels": {"loss", "log_probs", "token_loss", "token_stats"},
    "weights": {"loss", "token_loss", "row_loss"},
    "advantage": {"token_loss"},
    "ids": {"log_probs_at"},
}


def cases(table):
    """Each case with each method that takes its arguments."""
    return [
        pytest.param(METHODS[method], given, id=f"{method}-{name}")
        for name, given in table.items()
        for method in METHODS
        if all(method in TAKEN_BY.get(key, METHODS) for key in given)
    ]


def heads(make, **options):
    """A fused head and one with the same product. The pair shares its parameters."""
    parameters = options.pop("parameters", {"kernel": TABLE.T, "bias": BIAS})
    build = functools.partial(make, parameters, 4, 12, num_classes=10, softcap=6.0, **options)
    return build(), build(dot_general=functools.partial(lax.dot_general))


def outcome(function, given):
    """What it said, and its result."""
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            return jax.tree.leaves(function(**given)), [str(each.message) for each in said]
        except (TypeError, ValueError) as error:
            return [], repr(error)


def check_alike(functions, given):
    (want, wanted), (got, said) = (outcome(function, given) for function in functions)
    assert said == wanted
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
    return said


@pytest.mark.parametrize(("method", "given"), cases(SHAPES))
def test_shapes_and_types(method, given):
    for make in (nnx_head, linen_head):
        assert "Error" in check_alike([functools.partial(method, x) for x in heads(make)], given)


@pytest.mark.parametrize(("method", "given"), cases(AMBIGUOUS))
@pytest.mark.slow
def test_warnings(method, given):
    def traced(head, **given):
        jax.eval_shape(lambda: method(head, **given))

    (said,) = check_alike([functools.partial(traced, x) for x in heads(nnx_head)], given)
    assert "fits its first ones too" in said


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_values(method):
    good = {name: x for name, x in GOOD.items() if method in TAKEN_BY.get(name, METHODS)}
    functions = [functools.partial(METHODS[method], head) for head in heads(nnx_head)]
    compiled = [jax.jit(function) for function in functions]
    check_alike(compiled, good)
    for name in good:
        for at in (IGNORED, MASKED, KEPT):
            given = good | {name: with_value(good[name], VALUES[name], at)}
            check_alike(compiled, given)
        assert "Error" in check_alike(functions, jax.tree.map(jnp.asarray, given))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["labels", "ids"])
def test_wide_integers_on_the_host_do_not_wrap(name):
    method = METHODS["token_loss" if name == "labels" else "log_probs_at"]
    wide = with_value({"labels": LABELS, "ids": IDS}[name].astype("int64"), 2**32 + 1)
    functions = (jax.jit(functools.partial(method, x, **{name: wide})) for x in heads(linen_head))
    check_alike(functions, {"mask": ones(3, 3)})


@pytest.mark.parametrize("option", [{"chunk_size": 0}, {"schedule": "?"}, {"implementation": "?"}])
def test_options_that_only_a_fused_head_uses(option):
    functions = (functools.partial(METHODS["top_k"], x) for x in heads(nnx_head, **option))
    assert next(iter(option)) in check_alike(functions, {})


@pytest.mark.parametrize("make", [nnx_head, linen_head])
def test_the_logits_check_their_adapter(make):
    for head in heads(make):
        with pytest.raises(ValueError, match="adapter must be a pair"):
            head.logits(HIDDEN, adapter=(A, B[:, :1]))


@pytest.mark.slow
def test_checkify_reports_a_bad_temperature():
    step = checkify.checkify(jax.jit(lambda x: heads(nnx_head)[1](HIDDEN, LABELS, temperature=x)))
    assert "temperature must be" in step(with_value(ones(3, 3), -1))[0].get()


@pytest.mark.parametrize("make", [nnx_head, linen_head])
def test_the_cap_of_the_logits_keeps_a_ban(make):
    bias = with_value(BIAS, -np.inf, 1)

    def sampled(parameters, overridden):
        logits = heads(make, parameters=parameters)[overridden].logits(HIDDEN)
        return jax.nn.log_softmax(logits)[..., 0].sum(), logits

    for overridden in (False, True):
        step = jax.jit(jax.grad(sampled, has_aux=True), static_argnums=1)
        gradients, logits = step({"kernel": TABLE.T, "bias": bias}, overridden)
        want = 6 * np.tanh((HIDDEN @ TABLE.T + BIAS) / 6)
        close(logits, with_value(want, -np.inf, (..., [1, 10, 11])), atol=1e-5)
        assert all(np.isfinite(x).all() for x in gradients.values())


@pytest.mark.slow
def test_a_temperature_for_each_token_beside_a_ban_and_nan_that_nothing_reads():
    hidden, bias = with_value(HIDDEN, np.nan, IGNORED), with_value(BIAS, -np.inf, 1)
    parameters = {"kernel": TABLE.T, "bias": with_value(bias, np.nan, 11)}

    def loss(overridden, parameters, temperature):
        head = heads(nnx_head, parameters=parameters)[overridden]
        return head(hidden, LABELS, temperature=temperature)

    step = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    want, got = (jax.tree.leaves(step(x, parameters, 2 * ones(3, 3))) for x in (False, True))
    for ours, theirs in zip(got, want, strict=True):
        assert np.isfinite(ours).all()
        close(ours, theirs, atol=1e-5)
