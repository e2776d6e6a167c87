"""What several test modules share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss._backends.hopper import common
from jaxloss._backends.planner import HARDWARE
from jaxloss._backends.xla import dense

INF, NAN = np.inf, np.nan
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
PUBLIC_MODULES = ("jaxloss", "jaxloss.compat.optax", "jaxloss.compat.paddle", "jaxloss.flax")

own_error_first = pytest.mark.xfail(
    jax.config.values.get("jax_custom_vjp3", False), reason="JAX raises its own error first"
)
axis_types = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda kind: kind.name)

REFUSED = "the kernel refuses, as documented"
KERNEL_PARAM = pytest.param("mosaic_gpu", marks=pytest.mark.kernel)


def slow(*values):
    """Parameters that the quick tests leave out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def typed_routes(
    routes=("stored", "fast", "lean", "autodiff"), dtypes=("float32", "bfloat16"), kernel=()
):
    """The head's `route` fixture in each `dtype`, and the kernel in the one that it takes.

    The quick tests take only `"fast"`. `kernel` holds more markers for the kernel's cases.
    """
    cases = [
        pytest.param(route, dtype, marks=[] if route == "fast" else [pytest.mark.slow])
        for route in routes
        for dtype in dtypes
    ]
    cases += [
        pytest.param(f"mosaic_gpu {schedule}", "bfloat16", marks=[pytest.mark.kernel, *kernel])
        for schedule in ("stored", "fast", "lean")
    ]
    return pytest.mark.parametrize(("route", "dtype"), cases, indirect=["route"])


def f32(x):
    return np.asarray(x, np.float32)


def close(got, want, rtol=1e-5, atol=1e-6):
    got = np.asarray(got).astype(np.float64)
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, equal_nan=False)


def cpu_mesh(shape=(2, 4), kind=AUTO, names=None):
    """`kind` is one axis type, or a tuple with one for each axis."""
    names = names or (("data", "seq", "model") if len(shape) == 3 else ("data", "model"))
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return jax.make_mesh(shape, names, kinds, devices=jax.devices("cpu")[: np.prod(shape)])


def place(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def in_context(mesh, wanted):
    return jax.set_mesh(mesh) if wanted else contextlib.nullcontext()


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile()


def plain_loss(*args, return_softmax=False, reduction="mean", **options):
    """`cross_entropy`, taking `return_softmax=` as the sharded form does."""
    function = jaxloss.softmax_with_cross_entropy if return_softmax else jaxloss.cross_entropy
    return function(*args, reduction=reduction, **options)


def loss_and_gradient(function, x, *args, **options):
    """The loss and the gradient of its sum, from one compiled program."""

    def total(x):
        loss = function(x, *args, **options)
        return jnp.sum(loss), loss

    (_, loss), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(x)
    return np.asarray(loss), np.asarray(gradient)


def problem(shape, axis=-1, soft=False, seed=0, classes=None):
    """Random logits and labels. Soft labels do not sum to 1, and some entries are 0."""
    rng = np.random.default_rng(seed)
    x = f32(rng.normal(size=shape) * 2)
    if soft:
        return x, f32(rng.random(shape) * (rng.random(shape) < 0.7) * 3 / shape[axis])
    return x, rng.integers(classes or shape[axis], size=np.delete(shape, axis).astype(int))


def head_problem(batch, features, width, classes=None, dtype=np.float32, seed=0):
    """Hidden states, a `[V, H]` table, a bias and labels, of which every fifth is ignored."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(*batch, features)).astype(dtype)
    table = (rng.normal(size=(width, features)) * 2 / features**0.5).astype(dtype)
    bias = f32(rng.normal(size=width))
    labels = rng.integers(classes or width, size=batch)
    # Every other label is the top class, so that the accuracy is neither 0 nor 1.
    top = (f32(hidden) @ f32(table).T + bias)[..., :classes].argmax(-1)
    position = np.arange(labels.size).reshape(batch)
    return (
        hidden,
        table,
        bias,
        np.where(position % 5 == 4, -100, np.where(position % 2, top, labels)),
    )


def near(got, want, bound=1e-5):
    """`close` for sums that may cancel: the bound is relative to the largest entry."""
    close(got, want, rtol=0, atol=bound * np.abs(want).max(where=np.isfinite(want), initial=0))


def every_option(batch, width, classes=None):
    rng = np.random.default_rng(1)
    return {
        "mask": rng.random(batch) < 0.8,
        "weights": f32(abs(rng.random(batch) * 2 - 0.2)),
        "class_weights": f32(rng.random(classes or width) + 0.2),
        "label_smoothing": 0.1,
        "softcap": 5.0,
        "temperature": 0.7,
        "z_loss": 0.01,
        "num_classes": classes,
    }


@contextlib.contextmanager
def gpu_formulation():
    """Makes the CPU run the formulation that CUDA gets."""

    def on_cuda(*args, default=None, cuda=None, **_):
        return (cuda or default)(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", on_cuda)
        patch.setattr(dense, "_FEWEST_FOR_GPU", 0)
        patch.setattr(dense, "_FEWEST_IN_SLABS", INF)
        jax.clear_caches()
        yield
    jax.clear_caches()


@contextlib.contextmanager
def without_a_gpu():
    """Makes a host with a GPU plan and run as one without."""
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setattr(jax, "default_backend", lambda: "cpu")
        patch.setattr(common, "gpu_generations", set)
        jax.clear_caches()
        yield
    jax.clear_caches()


@contextlib.contextmanager
def cpu_slabs():
    """Gives small arrays the formulation that large ones get on a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "_FEWEST_IN_SLABS", 1)
        jax.clear_caches()
        yield
    jax.clear_caches()


def patch_head_bytes(patch, *, budget=None, tile=None):
    """Gives every back end of the head another budget, or tiles of another size."""
    for name, usual in HARDWARE.items():
        changed = usual._replace(budget=budget or usual.budget, tile_bytes=tile or usual.tile_bytes)
        patch.setitem(HARDWARE, name, changed)


def on_hopper():
    return jax.default_backend() == "gpu" and jax.devices()[0].compute_capability == "9.0"


def running_kernels():
    """A context in which the kernels run: on the GPU, or else in JAX's interpreter."""
    if on_hopper():
        return contextlib.nullcontext()
    from jax.experimental.pallas import mosaic_gpu

    if jax.default_backend() != "cpu" or not hasattr(mosaic_gpu, "force_gpu_interpret_mode"):
        pytest.skip("needs a Hopper GPU, or the interpreter of JAX 0.11 or later on a CPU")
    return mosaic_gpu.force_gpu_interpret_mode()


def kernel_loss(logits, labels, **options):
    """`plain_loss` by the kernel. The test is skipped at input that it is documented to refuse.

    A refusal of any other input fails the test.
    """
    try:
        return plain_loss(logits, labels, implementation="mosaic_gpu", **options)
    except ValueError as error:
        smoothing = options.get("label_smoothing", 0)
        smooths = isinstance(smoothing, jax.core.Tracer) or smoothing
        weighs = options.get("class_weights") is not None
        documented = {
            "or soft labels, but not both": weighs and np.shape(labels) == np.shape(logits),
            "or label_smoothing, but not both": weighs and smooths,
            "no class_mask": options.get("class_mask") is not None,
            "got float64": jnp.asarray(logits).dtype == np.float64,
        }
        if not any(applies and reason in str(error) for reason, applies in documented.items()):
            raise
        pytest.skip(f"{REFUSED}: {error}")


def options_for(loss, options, spare="class_weights"):
    """The kernel takes class weights or smoothing but not both, so it goes without `spare`."""
    return {k: v for k, v in options.items() if loss is not kernel_loss or k != spare}
