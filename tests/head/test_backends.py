"""The protocol of `HeadBackend`, once for each back end, on one tile and against the definition.

The tile has all that the loops can put into one: rows that only pad it, and masked classes.
"""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxloss._api.option_checks import check_arguments
from jaxloss._backends.base import Device, Save
from jaxloss._backends.hopper.head import HopperHead
from jaxloss._backends.xla.head import XlaHead
from jaxloss._math import stats
from jaxloss._math.head import Head, Matmuls, WeightSum
from jaxloss._math.rows import Rows
from jaxloss._math.stages import Columns
from jaxloss._math.tile import Tile
from tests.head import test_every_option
from tests.head.recomputing import Recomputing, first_in_the_list
from tests.helpers import close, f32, head_problem, near
from tests.properties.checks import Split
from tests.properties.head import NAMES

pytestmark = pytest.mark.slow

ROWS, USED, FEATURES, WIDTH, CLASSES, FIRST = 8, 6, 64, 128, 121, 1000
F32 = np.dtype("float32")
BUILDERS = {
    "xla on a CPU": lambda: XlaHead(Device("cpu")),
    "xla on a TPU": lambda: XlaHead(Device("tpu")),
    "recomputing": lambda: Recomputing(Device("cpu")),
    "mosaic_gpu": lambda: HopperHead(Device("gpu")),
}
# Each takes another way through the back ends: exponentials, those with a term of rank one, and
# logits in 16 bits with a gradient that is scaled into range.
FORMS = {
    "metrics": ("bfloat16", 0, {"return_metrics": True, "softcap": 9.0, "temperature": 0.7}),
    "smoothing": ("bfloat16", 1, {"label_smoothing": 0.1}),
    "entropy": ("float16", 0, {"return_entropy": True, "temperature": 2.0}),
}


@pytest.fixture(
    params=[
        *list(BUILDERS)[:-1],
        pytest.param("mosaic_gpu", marks=[pytest.mark.kernel, pytest.mark.every_jax]),
    ]
)
def backend(request):
    return BUILDERS[request.param]()


def tile_for(backend, form):
    dtype, axis, keywords = FORMS[form]
    hidden, table, bias, labels = head_problem((ROWS,), FEATURES, WIDTH, CLASSES, jnp.dtype(dtype))
    counts, real = np.arange(ROWS)[:, None] < USED, np.arange(WIDTH)[None] < CLASSES
    hidden, table = hidden * counts, table * real.T
    matmuls = Matmuls(axis, hidden.dtype, F32, F32, "highest")
    adapter = f32(table[:FEATURES, :4]), f32(table.T[:4])
    head = Head(hidden, table.T if axis else table, bias[None], adapter, matmuls)
    labels = np.int32(abs(labels)[:, None] + FIRST) * counts
    labels[1] = 5  # Another device holds this class.
    rows = Rows(labels, None, counts, np.zeros_like(counts), None)
    implementation = "mosaic_gpu" if backend.name == "mosaic_gpu" else None
    keywords |= {"reduction": "sum", "implementation": implementation}
    options = check_arguments("logits", hidden, 1, WIDTH, **keywords).options
    tile = Tile(head, rows, Columns(np.int32(FIRST), real, None), options)
    return jax.tree.map(jnp.asarray, tile)


def widened(tile):
    head = jax.tree.map(lambda x: x.astype(F32), tile.head)
    return head.replace(matmuls=head.matmuls.wide)


def result(tile, row):
    """A function of every sum that does not depend on the shift."""
    sums = row.sums
    total = sums.sum_exp_others + sums.has_target * jnp.exp(
        stats.exponent(sums.shifted_target, scale := tile.block(tile.head).scale)
    )
    total, scale = jnp.where(tile.rows.row_mask, total, 1), 1 if scale is None else scale
    found = jnp.log(total) + scale * row.shift - (sums.shifted_target + row.shift) * sums.has_target
    if sums.smoothing_sum is not None:
        found += (sums.smoothing_sum + row.shift * sums.smoothing_mass) / 100
    if sums.entropy_sum is not None:
        at_target = (total - sums.sum_exp_others) * sums.shifted_target
        found += (sums.entropy_sum + at_target) / total + row.shift
    return jnp.where(tile.rows.row_mask, found * np.arange(1, ROWS + 1)[:, None], 0)


def check_gradient(got, want, tile):
    assert jax.tree.structure(got) == jax.tree.structure(tile.head)
    near(got.hidden[:USED], want.hidden[:USED], 2**-7)
    real = [
        np.s_[:, :CLASSES] if tile.head.matmuls.class_axis else np.s_[:CLASSES],
        *[np.s_[:]] * 3,
    ]
    for x, y, at in zip(*(jax.tree.leaves(x)[1:] for x in (got, want)), real, strict=True):
        near(x[at], y[at], 2**-7)


@pytest.mark.parametrize("save", list(Save), ids=lambda save: save.name)
@pytest.mark.parametrize("form", FORMS)
def test_the_statistics_and_their_gradient(backend, form, save):
    tile = tile_for(backend, form)
    assert backend.declines(tile) is None

    @jax.jit
    def by_backend(tile):
        row, saved = backend.forward(tile, save)
        d_sums = jax.grad(lambda sums: result(tile, row.with_sums(sums)).sum())(row.sums)
        need, row = (
            jax.tree.map(lambda _: True, tile.head),
            row._replace(target=tile.block(tile.head).label),
        )
        return row, saved, backend.backward(tile, row, d_sums, saved, need, WeightSum(F32))

    def by_definition(head):
        row = stats.definition(tile.block(head.logits()))
        return result(tile, row).sum(), row

    row, saved, gradient = by_backend(tile)
    want, defined = jax.jit(jax.grad(by_definition, has_aux=True))(widened(tile))
    close(result(tile, row), result(tile, defined), atol=1e-4)
    if defined.argmax is not None:
        np.testing.assert_array_equal(row.argmax.column[:USED], defined.argmax.column[:USED])
    assert all(len(x) == ROWS for x in jax.tree.leaves(saved))
    assert save is not Save.NOTHING or saved == backend.empty
    check_gradient(gradient, want, tile)


@pytest.mark.parametrize("form", ["metrics", "smoothing"])
def test_whole_rows(backend, form):
    tile = tile_for(backend, form)
    matrix = f32(np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(jnp.bfloat16))
    matrix = matrix * tile.rows.row_mask * tile.columns.class_mask

    @jax.jit
    def by_backend(tile, earlier):
        need = jax.tree.map(lambda _: True, tile.head)
        into = WeightSum(F32, earlier, jnp.asarray(False))
        gradient = backend.pull_back(tile, tile.head.matmuls.rounded(matrix), need, into)
        return *backend.logits(tile, measured=True), gradient.replace(
            weight=gradient.weight - earlier
        )

    logits, row, gradient = by_backend(tile, jnp.ones_like(tile.head.weight, F32))
    want, pull_back = jax.vjp(Head.logits, widened(tile))
    near(logits[:USED, :CLASSES], want[:USED, :CLASSES])
    close(result(tile, row), result(tile, stats.definition(tile.block(want))), atol=1e-4)
    near(backend.row_sums(matrix, strided=True), matrix.sum(1, keepdims=True))
    check_gradient(gradient, pull_back(matrix)[0], tile)


class TestAThirdBackEnd:
    """One class and one entry in the list, with the driver as it is."""

    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def listed():
        with first_in_the_list():
            yield

    @pytest.fixture(autouse=True)
    def chosen(self, caplog):
        caplog.set_level(logging.DEBUG, "jaxloss")
        yield
        assert any('back end "recomputing"' in x.message for x in caplog.get_records("call"))

    @pytest.mark.parametrize("name", [NAMES[0], *NAMES[1::2]])
    @pytest.mark.parametrize("schedule", ["stored", "fast", "lean"])
    def test_every_option(self, name, schedule):
        frozen = test_every_option.FROZEN * (name != NAMES[0])
        test_every_option.check(name, "bfloat16", frozen=frozen, schedule=schedule)

    def test_a_frozen_weight(self):
        frozen = "weight", "bias", "adapter", "a", "b"
        test_every_option.check(NAMES[0], "float32", frozen=frozen, reduction="none", softcap=None)

    @pytest.mark.parametrize(
        ("way", "schedule"), [("arrays", "fast"), ("mesh", "stored"), ("shard_map", "lean")]
    )
    def test_on_a_mesh(self, way, schedule):
        split = Split(way, 2, 4, way != "mesh")
        test_every_option.check(NAMES[0], "float32", split=split, schedule=schedule)
