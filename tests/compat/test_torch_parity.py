"""The translations from PyTorch that docs/migrating.md gives, and the differences that it lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from tests.helpers import INF, NAN, close, f32, head_problem, loss_and_gradient, near, problem

pytestmark = [pytest.mark.slow, pytest.mark.oldest_jax]

torch = pytest.importorskip("torch", reason='needs pip install ".[parity]"')
F = torch.nn.functional


def in_torch(function, x, y, **options):
    x = torch.tensor(x, requires_grad=True)
    options = {k: torch.tensor(v) if k == "weight" else v for k, v in options.items()}
    loss = function(x, torch.tensor(y), **options)
    loss.sum().backward()
    return loss.detach().numpy(), x.grad.numpy()


def in_jaxloss(function, x, y, weight=None, **options):
    return loss_and_gradient(function, x, y, axis=1, class_weights=weight, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(9, 5), (2, 5, 3, 4)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "soft", "options"),
    [
        ("cross_entropy", False, {}),
        ("cross_entropy", False, {"ignore_index": 2, "label_smoothing": 0.2}),
        ("cross_entropy", True, {"label_smoothing": 0.2}),
        ("nll_loss", False, {"ignore_index": 2}),
    ],
    ids=range(4),
)
def test_values_and_gradients(name, soft, options, weighted, shape, reduction):
    x, y = problem(shape, 1, soft)
    options = options | {"reduction": reduction}
    options |= {"weight": f32([1, 0.5, 2, 3, 0.1])} if weighted else {}
    want = in_torch(getattr(F, name), x, y, **options)
    if soft and weighted and reduction == "mean":
        assert abs(in_jaxloss(jaxloss.cross_entropy, x, y, **options)[0] / want[0] - 1) > 0.1
        options["normalizer"] = x.size // 5
    for got, wanted in zip(in_jaxloss(getattr(jaxloss, name), x, y, **options), want, strict=True):
        close(got, wanted)


def test_the_fused_head():
    hidden, table, bias, labels = head_problem((12,), 8, 30)
    tensors = [torch.tensor(x, requires_grad=True) for x in (hidden, table, bias)]
    want = F.cross_entropy(F.linear(*tensors), torch.tensor(labels))
    want.backward()

    def loss(hidden, table, bias):
        options = {"bias": bias, "layout": "vh", "precision": "highest"}
        return jaxloss.linear_cross_entropy(hidden, table, labels, **options)

    got, gradients = jax.value_and_grad(loss, (0, 1, 2))(hidden, table, bias)
    close(got, want.item())
    for gradient, tensor in zip(gradients, tensors, strict=True):
        near(gradient, tensor.grad.numpy())


@pytest.mark.parametrize(
    ("x", "y", "want"),
    [
        ([[1, 2, 3]], [-100], 0),
        ([[1, 2, 3], [NAN] * 3], [2, -100], 0.40760596),
        ([[1, -INF, 2]], f32([[0.25, 0, 0.75]]), 0.56326169),
    ],
    ids=["a mean of no rows", "NaN in an ignored row", "a zero label at -inf"],
)
def test_where_torch_gives_nan(x, y, want):
    assert any(np.isnan(each).any() for each in in_torch(F.cross_entropy, f32(x), y))
    loss, gradient = in_jaxloss(jaxloss.cross_entropy, f32(x), y)
    close(loss, want)
    assert np.isfinite(gradient).all()


def test_a_tiny_loss_keeps_its_digits():
    x = f32([[25, 0, 0]])
    assert in_torch(F.cross_entropy, x, [0])[0] == 0
    close(jaxloss.cross_entropy(x, [0]), 2.7775888e-11, atol=0)


def test_half_precision_gives_a_float32_loss():
    x = [[20.0, 17, 16]]
    assert F.cross_entropy(torch.tensor(x).bfloat16(), torch.tensor([0])).dtype == torch.bfloat16
    assert jaxloss.cross_entropy(jnp.array(x, jnp.bfloat16), [0]).dtype == jnp.float32


def test_the_class_axis_is_the_last_by_default():
    x, y = problem((2, 5, 3), 1)
    assert np.isfinite(in_torch(F.cross_entropy, x, y)[0])
    with pytest.raises(ValueError, match="on axis=1"):
        jaxloss.cross_entropy(x, y)
