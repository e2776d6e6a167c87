"""Each function of the head with all its options at once, on each route, against the oracle.

Ignored tokens, empty slots and padded classes hold garbage. The drawn calls of `tests/properties`
vary the rest.
"""

import pytest

from tests.properties import checks
from tests.properties.checks import Split
from tests.properties.head import NAMES, TRACED, Head

pytestmark = pytest.mark.slow

OPTIONS = {
    "linear_cross_entropy": {"return_metrics": True},
    "linear_log_probs": {"return_entropy": True},
    "linear_distillation_loss": {"divergence": "js", "teacher_softcap": 3.0},
    "linear_token_loss": {"with_entropy": True},
    "linear_log_probs_at": {},
    "linear_top_k": {"k": 3},
    "linear_top_k_distillation_loss": {"divergence": "kl", "tail": "bucket"},
    "linear_token_stats": {"with_entropy": False},
    "linear_row_loss": {},
}
NEW = NAMES[3:]


def check(name, dtype, sizes=((2, 5), 5, 140), split=Split(), frozen=(), **given):  # noqa: B008
    """Options in `frozen` get no gradient, so that the call keeps to its fastest route."""
    traced = tuple(key for key in TRACED[name].split() if key != "class_weights")
    options = {"layout": "vh", "chunk_size": 4, "num_classes": sizes[2] - 9, "softcap": 5.0}
    options |= {"reduction": "mean"} if "weights" in traced else {}
    options |= (
        {} if name in ("linear_distillation_loss", "linear_top_k") else {"ignore_index": -100}
    )
    options |= OPTIONS[name] | given
    call = Head(name, *sizes, dtype, "float32", traced, options, split, options.get("k", 3), True)
    data = next(x for x in map(call.data, range(2, 99)) if 0.5 < x.others["mask"].mean() < 1)
    frozen += ("factor", "advantages") * bool(frozen and name == "linear_row_loss")
    for key in set(frozen) & set(data.floats):
        data.others[key] = data.floats.pop(key)
        data.garbage.pop(key, None)
    found, bound = call.program()(data), checks.bound_for(dtype)
    checks.against_the_oracle(found, call.reference, data, bound, call.product_bound)


FROZEN = ("temperature", "beta")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("schedule", "dtype"), [("stored", "float16"), ("fast", "bfloat16"), ("lean", "float32")]
)
def test_in_xla(name, schedule, dtype):
    check(name, dtype, frozen=FROZEN * (schedule != "lean"), schedule=schedule)


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize(
    ("way", "explicit"), [("arrays", True), ("mesh", False), ("shard_map", True)]
)
def test_on_a_mesh(name, way, explicit):
    schedule = "stored" if way == "mesh" else "fast"
    split = Split(way, 2, 4, explicit)
    check(name, "bfloat16", split=split, frozen=FROZEN, schedule=schedule, layout="hv")


@pytest.mark.parametrize("name", ["linear_log_probs", "linear_token_loss"])
def test_in_several_strips(name):
    check(name, "float32", ((2, 5), 3, 2200), schedule="lean")


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "schedule", "layout"),
    [
        ("linear_token_loss", "fast", "hv"),
        ("linear_top_k", None, "vh"),
        ("linear_row_loss", "fast", "hv"),
        ("linear_top_k_distillation_loss", "stored", "vh"),
    ],
)
def test_with_the_kernel(name, schedule, layout):
    options = {"schedule": schedule, "layout": layout, "chunk_size": None}
    check(name, "bfloat16", frozen=FROZEN, implementation="mosaic_gpu", **options)


@pytest.mark.kernel
@pytest.mark.gpu  # Too large for the interpreter.
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("schedule", "dtype", "layout", "features", "softcap"),
    [
        ("stored", "bfloat16", "vh", 72, None),
        ("fast", "bfloat16", "hv", 200, 5.0),
        ("lean", "bfloat16", "vh", 128, 5.0),
        ("stored", "float16", "hv", 64, None),
    ],
)
def test_with_the_kernel_in_several_chunks(name, schedule, dtype, layout, features, softcap):
    options = {"schedule": schedule, "layout": layout, "chunk_size": 128, "softcap": softcap}
    options |= {"k": 1 + 2 * (layout == "vh")} if name == "linear_top_k" else {}
    sizes = (2, 130), features, 300
    check(name, dtype, sizes, frozen=FROZEN, implementation="mosaic_gpu", **options)


@pytest.mark.kernel
@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["vh", "hv"])
def test_with_warpgroups_that_share_their_stages(layout):
    options = {"implementation": "mosaic_gpu", "layout": layout, "chunk_size": None}
    check("linear_token_loss", "bfloat16", ((2, 5), 2100, 300), frozen=FROZEN, **options)
