"""`linear_distillation_loss`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests import oracle
from tests.helpers import NAN, close, f32, head_problem, near, typed_routes

divergences = pytest.mark.parametrize("name", ["kl", "reverse_kl", "js"])


@divergences
def test_values_and_gradients(name, route):
    hidden, table, _, _ = head_problem((2, 5), 3, 8)
    teacher, teacher_table, _, _ = head_problem((2, 5), 6, 9, seed=1)
    mask, weights = np.arange(5) != 1, f32([[1], [0.5]])
    reduction = "none" if name == "js" else "mean"

    def reference(hidden, table, temperature):
        logits = (
            h @ t[:7].T / temperature
            for h, t in ((oracle.wide(teacher), teacher_table), (hidden, table))
        )
        rows = oracle.divergence(name, *logits) * mask * weights
        return rows if reduction == "none" else rows.sum() / (mask * weights).sum()

    def ours(hidden, table, temperature, teacher):
        options = {"mask": mask, "weights": weights, "num_classes": 7, "chunk_size": 3, **route}
        loss = jaxloss.linear_distillation_loss(
            hidden,
            table,
            teacher,
            teacher_table.T,
            divergence=name,
            temperature=temperature,
            reduction=reduction,
            **options,
        )
        return loss.sum(), loss

    inputs = [hidden, table, 1.5]
    spoiled = np.where(mask[:, None], hidden, NAN), np.where(np.arange(8)[:, None] < 7, table, NAN)
    both = jax.jit(jax.grad(ours, (0, 1, 2, 3), has_aux=True))
    gradients, value = both(*spoiled, 1.5, np.where(mask[:, None], teacher, NAN))
    close(value, reference(*inputs))
    for i, got in enumerate(gradients[:3]):
        near(
            got,
            oracle.derivative(
                lambda v, i=i: reference(*inputs[:i], v, *inputs[i + 1 :]).sum(), inputs[i]
            ),
        )
    assert not gradients[3].any()


@divergences
def test_a_divergence_near_zero(name):
    # Multiples of 2**-14, so that the logits are exact and any error is the loss's own.
    rng = np.random.default_rng(0)
    teacher = f32(rng.integers(-(2**16), 2**16, size=(1, 2111)) / 2**14)
    student = teacher + f32(rng.integers(-16, 17, size=teacher.shape) / 2**14)
    one = f32([[1]])
    both = jax.jit(
        jax.value_and_grad(jaxloss.linear_distillation_loss, 1), static_argnames="divergence"
    )
    value, gradient = both(one, student, one, teacher, divergence=name)
    want = oracle.divergence(name, teacher, student)[0]
    assert want < 2e-7
    close(value, want, 1e-3, 0)
    step = oracle.wide(student) - teacher
    close(
        (gradient * step).sum(),
        oracle.divergence(name, teacher, student + 1e-20j * step)[0].imag * 1e20,
        1e-3,
        0,
    )
    value, gradient = both(one, teacher, one, teacher, divergence=name)
    assert value == 0 and abs(gradient).max() < 1e-9


@divergences
@typed_routes(["stored", "fast"], ["bfloat16", "float16"])
@pytest.mark.slow
def test_a_half_precision_student_close_to_its_teacher(name, route, dtype):
    """Rounding each softmax before the subtraction would leave no digit of this gradient."""
    hidden, table, _, _ = head_problem((5,), 8, 200, dtype=jnp.dtype(dtype))
    teacher = np.concatenate([hidden, np.full((5, 1), 2.0**-9, hidden.dtype)], 1)
    teacher_table = np.concatenate([table, table[::-1, :1]], 1)
    mask, logits = np.arange(5) != 1, oracle.wide(teacher) @ oracle.wide(teacher_table).T

    def reference(hidden):
        return 2**20 * (oracle.divergence(name, logits, hidden @ oracle.wide(table).T) * mask).sum()

    def ours(hidden, table):
        options = {"divergence": name, "mask": mask, "reduction": "sum", "chunk_size": 3, **route}
        arrays = hidden, table, teacher, teacher_table.T
        return 2**20 * jaxloss.linear_distillation_loss(*arrays, **options)

    value, (gradient, _) = jax.jit(jax.value_and_grad(ours, (0, 1)))(hidden, table)
    close(value, reference(oracle.wide(hidden)), 2e-3)
    near(gradient, oracle.derivative(reference, hidden), 2**-7)


@divergences
def test_distributions_far_apart(name):
    one = jnp.ones((1, 1), jnp.bfloat16)
    student, teacher = jnp.bfloat16([[0, 256]]), jnp.bfloat16([[256, 0]])
    both = jax.value_and_grad(jaxloss.linear_distillation_loss, 1)
    value, gradient = both(one, student, one, teacher, divergence=name)
    close(value, np.log(2) if name == "js" else 256)
    close(gradient, [[-1, 1] if name == "kl" else [0, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"divergence": "l2"}, "divergence must be one of"),
        ({"teacher_hidden": np.ones((3, 2))}, "must hold the same tokens"),
        ({"teacher_weight": np.ones((4, 2))}, "has 4 classes and weight has 3; .* num_classes"),
        ({"teacher_weight": np.ones((2, 2))}, r"teacher_weight \(2, 2\) is square"),
    ],
)
def test_errors(change, message):
    arrays = {"hidden": np.ones((1, 2)), "weight": np.ones((3, 2))}
    arrays |= {f"teacher_{name}": value for name, value in arrays.items()}
    with pytest.raises(ValueError, match=f"^linear_distillation_loss: .*{message}"):
        jaxloss.linear_distillation_loss(**arrays | change)


@divergences
@pytest.mark.slow
def test_classes_that_both_biases_ban(name, route):
    hidden, table, _, _ = head_problem((5,), 3, 8)
    bias, options = f32([0] * 6 + [-np.inf] * 2), {"divergence": name, "beta": 0.2, **route}

    def loss(hidden, **given):
        return jaxloss.linear_distillation_loss(hidden, table, hidden, -table, **given, **options)

    got = jax.value_and_grad(loss)(hidden, bias=bias, teacher_bias=bias)
    jax.tree.map(near, got, jax.value_and_grad(loss)(hidden, num_classes=6))
    assert (loss(hidden, bias=bias) == np.inf) == (name == "kl")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"beta": 0, "divergence": "js"}, "beta must be between"),
        ({"teacher_softcap": -1}, "teacher_softcap must be finite"),
        ({"teacher_bias": np.zeros(7)}, r"teacher_bias must have shape \(8,\)"),
    ],
)
def test_bad_options(options, words):
    hidden, table, _, _ = head_problem((5,), 3, 8)
    with pytest.raises(ValueError, match=words):
        jaxloss.linear_distillation_loss(hidden, table, hidden, table, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("student", "teacher"), [("float32", "float64"), ("float64", "float32")])
def test_the_teachers_logits_take_the_students_type(student, teacher):
    """Their products are exact, and differ by so little that float32 would lose the divergence."""
    hidden, ours, theirs = [[1.0]], [[0, 1, 2]], [[2**-12, 1, 2]]
    log_q, log_p = (np.subtract(x, np.log(np.exp(x).sum())) for x in (ours, theirs))
    with jax.enable_x64():
        arrays = map(
            np.asarray, (hidden, ours, hidden, theirs), (student, student, teacher, teacher)
        )
        value, gradient = jax.value_and_grad(jaxloss.linear_distillation_loss, 1)(*arrays)
    assert value.dtype == student
    near(gradient, np.exp(log_q) - np.exp(log_p), 1e-2 if student == "float32" else 1e-9)
