"""Every public function under JAX's transformations and debugging modes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxloss
from tests.calls import BY_ROW, NAMES, arguments, call, scalar
from tests.helpers import (
    EXPLICIT,
    close,
    cpu_mesh,
    gpu_formulation,
    head_problem,
    near,
    place,
    problem,
)

pytestmark = pytest.mark.slow

OPTIONS = {"label_smoothing": 0.1, "softcap": 9.0, "temperature": 2.0, "z_loss": 0.1}
X, Y = problem((2, 70, 40))

every_function = pytest.mark.parametrize("name", NAMES)


@functools.cache
def step(name):
    """The jitted value and gradients. The property tests compare such a call with the oracle."""
    return jax.jit(jax.value_and_grad(scalar(name)))


def alike(got, want):
    """A gradient in an option is a difference of sums as large as the value, which comes first."""
    got, want = (jax.tree.leaves(jax.device_get(tree)) for tree in (got, want))
    for a, b in zip(got, want, strict=True):
        if b.shape == want[0].shape and b.ndim < 2:
            a, b = np.append(a, want[0]), np.append(b, want[0])
        near(a, b)


def stacked(*trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


@every_function
@pytest.mark.sampled
def test_eagerly_with_debug_nans_and_a_warm_cache(name, caplog):
    """Every array and every traced option changes between the calls."""
    eager = jax.value_and_grad(scalar(name))
    with jax.debug_nans(True), jax.log_compiles():
        eager(*arguments(name))
        assert "Compiling" in caplog.text
        caplog.clear()
        got = eager(*arguments(name, seed=1))
    assert "Compiling" not in caplog.text
    alike(got, step(name)(*arguments(name, seed=1)))


@every_function
def test_vmap_over_each_argument(name):
    """Each argument has a `vmap` of its own, which sees all the others unmapped."""
    first, second = (
        floats | others for floats, others in map(arguments, [name] * 2, (70, 70), (0, 1))
    )
    keys, floating = list(first), arguments(name)[0]

    def of_list(*values):
        given = dict(zip(keys, values, strict=True))
        return step(name)({key: given.pop(key) for key in floating}, given)

    mapped = of_list
    for key in reversed(keys):
        mapped = jax.vmap(mapped, [0 if other == key else None for other in keys])
    found = jax.device_get(jax.jit(mapped)(*map(stacked(first, second).get, keys)))
    for changed in keys:
        index = tuple(int(key == changed) for key in keys)
        want = of_list(*((second if key == changed else first)[key] for key in keys))
        alike(jax.tree.map(lambda x, index=index: x[index], found), want)


@every_function
@pytest.mark.sampled
def test_checkpoint_in_a_shard_map(name):
    pair = arguments(name), arguments(name, seed=1)
    function = jax.vmap(jax.value_and_grad(jax.checkpoint(scalar(name))))
    if name != "sharded_cross_entropy":
        mesh = cpu_mesh((2, 1))
        function = jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    alike(jax.jit(function)(*stacked(*pair)), stacked(*(step(name)(*each) for each in pair)))


@every_function
@pytest.mark.sampled
def test_checkify_finds_no_fault_in_clean_input(name):
    """The others leave entries out by indexing past the end, which `index_checks` reports."""
    by_index = name.startswith(("linear", "se"))
    errors = checkify.user_checks | checkify.float_checks if by_index else checkify.all_checks
    error, got = jax.jit(checkify.checkify(step(name), errors))(*arguments(name))
    assert error.get() is None
    alike(got, step(name)(*arguments(name)))


@every_function
@pytest.mark.every_jax
@pytest.mark.sampled
def test_second_derivatives_through_nested_scans(name):
    """A product with the Hessian in all floating arguments, against differences of the gradient."""
    with jax.enable_x64(True):
        floats, others = arguments(name, rows=6)
        floats, direction = jax.tree.map(np.float64, (floats, arguments(name, 6, seed=1)[0]))
        direction = {
            key: x * (floats[key] != 0) * ("teacher" not in key) for key, x in direction.items()
        }

        def scanned(floats):
            looped = functools.partial(
                lax.map, functools.partial(lax.map, lambda a: scalar(name)(*a))
            )
            return looped(jax.tree.map(lambda x: x[None, None], (floats, others))).sum()

        @jax.jit
        def along(distance):
            point = jax.tree.map(lambda x, v: x + distance * v, floats, direction)
            return jax.jvp(jax.grad(scanned), (point,), (direction,))

        want = jax.tree.map(lambda a, b: (a - b) / 2e-6, along(1e-6)[0], along(-1e-6)[0])
        jax.tree.map(functools.partial(near, bound=1e-6), along(0.0)[1], want)


@every_function
def test_strict_promotion_with_and_without_64_bits(name):
    for x64, dtype in ((False, jnp.bfloat16), (True, np.float32)):
        floats, others = arguments(name, dtype=dtype)
        with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
            results, (gradients,) = jax.eval_shape(functools.partial(pulled, name, others), floats)
        assert {x.dtype for x in jax.tree.leaves(results)} <= {*map(jnp.dtype, (dtype, "f", "i"))}
        assert {k: x.dtype for k, x in gradients.items()} == {k: x.dtype for k, x in floats.items()}


def pulled(name, others, floats):
    def first(floats):
        results = call(name, floats, others)
        return jax.tree.leaves(results)[0], results

    result, pull_back, results = jax.vjp(first, floats, has_aux=True)
    return results, pull_back(result)


@every_function
def test_the_transfer_guard(name):
    floats, others = jax.device_put(arguments(name))
    # Options may be numbers too.
    mixed = floats | {key: 0.5 for key in ("temperature", "label_smoothing") if key in floats}
    with jax.transfer_guard("disallow"):
        got = call(name, mixed, others)
        gradients = step(name)(floats, others)
    alike((got, gradients), (call(name, mixed, others), step(name)(*arguments(name))))


@every_function
def test_export_for_every_platform_with_a_symbolic_batch(name):
    assert "custom_vjp" in str(jax.make_jaxpr(scalar(name))(*arguments(name)))
    (rows,) = jax.export.symbolic_shape("rows")
    shapes = [
        {
            key: jax.ShapeDtypeStruct((rows, *x.shape[1:]) if key in BY_ROW else x.shape, x.dtype)
            for key, x in some.items()
        }
        for some in arguments(name)
    ]
    exported = jax.export.export(step(name), platforms=["cpu", "cuda", "tpu"])(*shapes)
    alike(exported.call(*arguments(name)), step(name)(*arguments(name)))


def test_a_head_on_a_mesh_refuses_a_symbolic_batch():
    hidden, table, _, labels = head_problem((8,), 3, 6)
    arrays = hidden, table, np.int32(labels)
    shapes = jax.export.symbolic_args_specs(arrays, ("2 * n, _", None, "2 * n"))
    with pytest.raises(ValueError, match="needs a fixed batch shape"):
        jax.eval_shape(functools.partial(jaxloss.linear_log_probs, mesh=cpu_mesh((2, 1))), *shapes)


def test_wide_host_integers_do_not_wrap_beside_a_symbolic_size():
    shape, wide = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32"), 2**32
    with pytest.raises(ValueError, match="offsets must ascend"):
        jax.eval_shape(lambda x: jaxloss.sequence_softmax(x, np.array([0, 2, wide + 4])), shape)
    softmax = jax.jit(lambda x: jaxloss.segment_softmax([0.0] * 3, [0, 0, wide], x.shape[0]))
    close(jax.export.export(softmax)(shape).call(jnp.zeros(2)), [0.5, 0.5, 0])


def test_export_with_a_symbolic_number_of_segments():
    def both(x, ids, lengths):
        return jaxloss.segment_softmax(x, ids, lengths.shape[0]), jaxloss.sequence_softmax(
            x, lengths=lengths
        )

    entries, segments = jax.export.symbolic_shape("entries, segments")
    shapes = [((entries,), "float32"), ((entries,), "int32"), ((segments,), "int32")]
    exported = jax.export.export(jax.jit(both))(*(jax.ShapeDtypeStruct(*each) for each in shapes))
    for lengths in (np.int32([1]), np.int32([1500, 0, 3])):
        ids = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        for got in exported.call(np.zeros(len(ids), np.float32), ids, lengths):
            close(got, 1 / lengths[ids])


def test_vmap_of_a_padded_head_over_an_explicit_axis():
    mesh, (hidden, table, _, labels) = cpu_mesh(kind=EXPLICIT), head_problem((8,), 4, 32, 30)
    loss = functools.partial(jaxloss.linear_cross_entropy, num_classes=30)
    with jax.set_mesh(mesh):
        placed = place(mesh, hidden, "data"), place(mesh, table), place(mesh, labels, "data")
        got = jax.jit(jax.vmap(loss, (0, None, 0)))(*placed)
    close(got, loss(hidden, table, labels, reduction="none", precision="highest"))


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("shared", ["class mask", "logits too"])
def test_vmap_over_an_explicit_axis_with_shared_rows(shared, soft):
    mesh, (x, labels) = cpu_mesh(kind=EXPLICIT), problem((8, 3, 6), soft=soft, classes=5)
    has, axes = np.tile(np.arange(6) < 5, (3, 1)), (0 if shared == "class mask" else None, 0)
    step = jax.value_and_grad(functools.partial(jaxloss.cross_entropy, class_mask=has))
    step, x = jax.jit(jax.vmap(step, axes)), x if axes[0] == 0 else x[0]
    want = step(x, labels)
    with jax.set_mesh(mesh):
        got = step(place(mesh, x, *["data"] * (axes[0] == 0)), place(mesh, labels, "data"))
    jax.tree.map(close, got, want)


def test_vmap_over_nothing():
    value, gradient = jax.vmap(jax.value_and_grad(jaxloss.cross_entropy))(X[:0], Y[:0])
    assert (value.shape, gradient.shape) == ((0,), X[:0].shape)


def test_with_jit_disabled():
    """Here `debug_nans` sees every intermediate value, as it does when it looks for a NaN."""
    x, lengths = X[0, :3, :2], [1, 2]

    def both():
        dense = jaxloss.cross_entropy(x, [0, 1, 1], **OPTIONS)
        return dense, jaxloss.sequence_softmax(x, lengths=lengths)

    want = both()
    with jax.disable_jit(), jax.debug_nans(True):
        jax.tree.map(close, both(), want)


def test_gpu_reducers_hold_no_call():
    """XLA's GPU compiler crashes on such a reduction when its result is unused."""

    def loss(x, y):
        return jaxloss.cross_entropy(x, y, return_metrics=True, **OPTIONS)

    with gpu_formulation():
        text = jax.export.export(jax.jit(loss), platforms=["cuda"])(X[0], Y[0]).mlir_module()
    reducers = re.findall(r"reducer\(.*?stablehlo.return", text, re.DOTALL)
    assert len(reducers) >= 2
    assert not any("call @" in body for body in reducers)


def test_forward_mode_needs_autodiff():
    def loss(x, implementation):
        return jaxloss.cross_entropy(x, Y[0], implementation=implementation, **OPTIONS)

    _, tangent = jax.jvp(lambda x: loss(x, "autodiff"), (X[0],), (X[1],))
    close(tangent, (jax.grad(loss)(X[0], "xla") * X[1]).sum())
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(lambda x: loss(x, "xla"), (X[0],), (X[1],))


@pytest.mark.gpu  # A property of XLA's GPU fusion.
@pytest.mark.parametrize("options", [{}, OPTIONS | {"return_metrics": True}], ids=["plain", "all"])
def test_no_temporary_of_the_logits_size(options):
    def loss(x, y):
        result = jaxloss.cross_entropy(x, y, **options)
        return result if options else (result, None)

    x, y = jax.ShapeDtypeStruct((2048, 50257), jnp.bfloat16), jax.ShapeDtypeStruct((2048,), "int32")
    compiled = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(x, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * 2 / 20
