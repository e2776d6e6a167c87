"""The shapes that are measured, and the targets on them: ratios of times within one run."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bench import calls, classifiers, dense, edges, head, jax_peers, post_training, ragged, trained
from bench.harness import FLOOR, PORTABLE, Contest

SIZES = ("gpu", "cpu", "tiny")

_WIDE: dict[str, list[tuple[dense.Shape, str]]] = {
    "gpu": [
        ((16384, 32768), "bfloat16"),
        ((8192, 50257), "bfloat16"),
        ((8192, 128256), "bfloat16"),
        ((4096, 262144), "bfloat16"),
        ((8192, 128256), "float32"),
        ((2048, 262144), "float32"),
        ((262144, 1000), "bfloat16"),
    ],
    "cpu": [((1023, 38512), "float32"), ((32768, 1000), "float32")],
    "tiny": [((16, 100), "float32")],
}
_FEW: dict[str, list[dense.Shape]] = {
    "gpu": [(16, 19, 1024, 1024), (16, 150, 512, 512), (16777216, 19)],
    "cpu": [(4, 19, 512, 512), (1048576, 19)],
    "tiny": [(2, 3, 4, 4)],
}
_OTHER: dict[str, list[dense.Shape]] = {
    "gpu": [(8192, 50257), (8192, 128256), (262144, 1000), (16, 19, 1024, 1024)],
    "cpu": [(32768, 1000)],
    "tiny": [(16, 10)],
}
_HEADS: dict[str, list[tuple[int, int, int]]] = {
    "gpu": [(16384, 768, 50257), (8192, 2304, 256000), (16384, 4096, 128256)],
    "cpu": [(2048, 256, 32000)],
    "tiny": [(16, 8, 100)],
}
_BY_HAND: dict[str, list[dense.Shape]] = {
    "gpu": [(8192, 128256), (16, 19, 1024, 1024)],
    "cpu": [(4096, 1000)],
    "tiny": [(16, 10)],
}
# A classifier's logits, wide rows, images, and the numbers of lists and of a graph's edges.
_CPU_SIZES: dict[str, Any] = {
    "cpu": ((256, 1000), (1023, 38512), (2, 19, 128, 128), 256, 100000),
    "tiny": ((16, 10), (16, 100), (2, 3, 4, 4), 3, 50),
}
_ENTRIES = {"gpu": 2**25, "cpu": 2**22, "tiny": 2**9}


@dataclasses.dataclass(frozen=True)
class Target:
    """`subject` takes at most `limit` times the best of `against`, here or in case `within`."""

    against: tuple[str, ...]
    limit: float
    subject: str = "jaxloss"
    within: str | None = None
    of: str = "median_ms"  # The field of the results that is compared.


@dataclasses.dataclass(frozen=True)
class MemoryTarget:
    """`ratio`, of the contestants' temporaries and the `"input"` in bytes, is at most `limit`."""

    what: str
    ratio: Callable[[dict[str, int]], float]
    limit: float


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    name: str
    build: Callable[[], Contest]
    targets: tuple[Target, ...] = ()
    memory: tuple[MemoryTarget, ...] = ()


def _label(shape: dense.Shape, dtype: str) -> str:
    return f"{' x '.join(map(str, shape))} {dtype}"


def _call(call: calls.Call, suite: str, size: str) -> Case:
    sequences, length, *others = call.resized(suite, size)
    name = f"{call.name}, {' x '.join(map(str, (sequences * length, *others)))}"
    case = Case(suite, name, partial(calls.contest, call, suite, size))
    if size != "gpu":
        return case
    targets, memory = [Target((calls.PLAIN,), call.time)], []
    if call.fused:
        targets.append(Target((calls.PLAIN,), 2, of="compile_seconds"))
        memory.append(MemoryTarget("temporaries / GiB", lambda b: b["jaxloss"] / 2**30, 2.5))
    if call.name == "head, masked afterwards":
        targets.append(Target((FLOOR,), 1.05))
    if call.memory:
        memory.append(MemoryTarget("temporaries / plain JAX's", _over_plain, call.memory))
    return dataclasses.replace(case, targets=tuple(targets), memory=tuple(memory))


def _post_training(size: str) -> Iterator[Case]:
    post, sizes = post_training, post_training.SIZES[size]

    def like_baseline(time: float, memory: float) -> tuple[tuple[Target, ...], MemoryTarget]:
        what = "temporaries / cross entropy's"
        held = MemoryTarget(what, lambda b: b["jaxloss"] / b[post.BASELINE], memory)
        return (Target((post.BASELINE,), time),), held

    def at_most(mebibytes: int) -> MemoryTarget:
        return MemoryTarget("temporaries / MiB", lambda b: b["jaxloss"] / 2**20, mebibytes)

    work: dict[str, Any] = {
        "GRPO": (partial(post.grpo, sizes, False), *like_baseline(1.05, 1.1)),
        "GRPO with entropy": (partial(post.grpo, sizes, True), *like_baseline(1.2, 1.1)),
        f"top-{post.SLOTS} distillation": (
            partial(post.distillation, sizes),
            *like_baseline(1.2, 1.25),
        ),
        f"rank-{post.RANK} adapter, frozen weight": (
            partial(post.adapter, sizes),
            *like_baseline(1.1, 1.1),
        ),
        "top-1": (partial(post.top_k, sizes, 1), (Target((FLOOR,), 1.15),), at_most(256)),
        f"top-{post.SLOTS}": (
            partial(post.top_k, sizes, post.SLOTS),
            (Target((FLOOR,), 2), Target((calls.PLAIN,), 1)),
            at_most(1536),
        ),
    }
    shape = " x ".join(map(str, (sizes.sequences * sizes.length, *sizes[2:])))
    for name, (build, targets, memory) in work.items():
        goals = (targets, (memory,)) if size == "gpu" else ()
        yield Case(post.SUITE, f"{name}, {shape}", build, *goals)


def _edges(size: str) -> Iterator[Case]:
    real = edges.TRAINED if size == "gpu" and trained.is_available() else ()
    for edge in (*edges.EDGES, *real):
        sizes = edge.sizes if size == "gpu" else calls.Sizes(2, 8, 16, 100)
        name = f"{edge.name}, {' x '.join(map(str, (sizes.sequences * sizes.length, *sizes[2:])))}"
        case = Case(edges.SUITE, name, partial(edges.contest, edge, sizes))
        targets = tuple(Target((calls.PLAIN,), x, subject) for subject, x in edge.targets.items())
        allowed = 2560 * 2**20 + 4 * sizes.features * (
            sizes.classes + 4 * sizes.sequences * sizes.length
        )
        memory = [MemoryTarget("temporaries / bound", partial(_held, allowed), 1)]
        if edge.memory:
            memory.append(MemoryTarget("temporaries / plain JAX's", _over_plain, edge.memory))
        yield (
            dataclasses.replace(case, targets=targets, memory=tuple(memory))
            if size == "gpu"
            else case
        )


def _held(allowed: int, sizes: dict[str, int]) -> float:
    return sizes["jaxloss"] / allowed


def _over_plain(sizes: dict[str, int]) -> float:
    return sizes["jaxloss"] / sizes[calls.PLAIN]


def _classifiers(size: str) -> Iterator[Case]:
    dtype = "bfloat16" if size == "gpu" else "float32"

    def case(
        name: str, build: Any, shape: dense.Shape, limit: float | None, **options: Any
    ) -> Case:
        targets = (Target((classifiers.PLAIN,), limit),) if limit and size != "tiny" else ()
        build = partial(build, shape, dtype, **options)
        return Case(classifiers.SUITE, f"{name}, {_label(shape, dtype)}", build, targets)

    for shape in _BY_HAND[size]:
        limit = 0.8 if size == "gpu" else None
        yield case("class_mask", classifiers.class_mask, shape, limit)
        yield case("log_probs and entropy", classifiers.policy, shape, limit)
        yield case("focal_loss", classifiers.focal, shape, limit)
    if size == "gpu":
        return

    small, wide, images, lists, edges = _CPU_SIZES[size]
    yield case("class indices", classifiers.mean, (128, 10), 1.15)
    yield case("soft labels, smoothing", classifiers.smoothing, small, 1.15, soft=True)
    yield case("void and class weights", classifiers.segmentation, images, 1.15, last=False)
    yield case("the same, classes last", classifiers.segmentation, images, 1.15, last=True)
    no_copy = MemoryTarget("temporaries / input", lambda b: b["jaxloss"] / b["input"], 0.25)
    for each in (
        case("smoothing", classifiers.smoothing, wide, 1, soft=False),
        case("soft-cap", classifiers.softcap, wide, 1),
    ):
        yield dataclasses.replace(each, memory=(no_copy,) if size == "cpu" else ())
    targets = (Target((classifiers.PLAIN,), 1.15),) if size == "cpu" else ()
    for name, build in {
        f"segment_cross_entropy, {lists} lists": partial(classifiers.ranking, lists),
        f"segment_softmax, {edges} x 8": partial(classifiers.attention, edges, edges // 10),
    }.items():
        yield Case(classifiers.SUITE, name, build, targets)


def cases(size: str) -> Iterator[Case]:
    def on_gpu(*targets: Any) -> tuple[Any, ...]:
        return targets if size == "gpu" else ()

    if size != "cpu":
        for suite in (calls.DENSE, calls.TABLE, calls.ODD)[: 3 if size == "gpu" else 1]:
            yield from (_call(call, suite, size) for call in calls.CALLS)
        yield from _post_training(size)
        yield from _edges(size)

    for shape, dtype in _WIDE[size]:
        targets = on_gpu(
            Target((FLOOR,), 1.15 if shape[1] <= 50257 else 1.25),
            Target((FLOOR,), 1.7, subject=PORTABLE),
            Target((PORTABLE,), 1, subject=dense.SCALED),
            Target(("optax", "torch.compile", "Liger", "quack"), 1),
            Target(("jaxloss",), 1.25, subject=dense.ALL_OPTIONS),
        )
        targets += (Target(("optax", "torch", "Paddle"), 1),) if size == "cpu" else ()
        build = partial(dense.contest, shape, dtype, full=True)
        memory = on_gpu(
            MemoryTarget("temporaries / input", lambda b: b["jaxloss"] / b["input"], 0.1)
        )
        yield Case("wide", _label(shape, dtype), build, targets, memory)

    for shape, dtype in _WIDE[size]:
        targets = on_gpu(Target((FLOOR,), 1.15), Target((PORTABLE, "optax"), 1))
        yield Case("alone", _label(shape, dtype), partial(dense.loss_alone, shape, dtype), targets)

    dtype = "bfloat16" if size == "gpu" else "float32"
    no_slower = on_gpu(Target(("optax", "jax.numpy"), 1))
    for shape in _FEW[size]:
        targets = no_slower + on_gpu(Target((FLOOR,), 2), Target((PORTABLE,), 1))
        yield Case(
            "few", _label(shape, dtype), partial(dense.contest, shape, dtype, few=True), targets
        )

    for name, form, soft in (
        ("soft labels", "logits", True),
        ("nll_loss", "log_probs", False),
        ("probabilities", "probs", False),
        ("probabilities, soft labels", "probs", True),
    ):
        for shape in _OTHER[size]:
            build = partial(dense.contest, shape, dtype, form=form, soft=soft)
            targets = no_slower
            if name == "soft labels" and len(shape) == 2:
                targets += on_gpu(Target(("optax",), 0.75))
            yield Case("other", f"{name}, {_label(shape, dtype)}", build, targets)

    yield from _classifiers(size)

    for sizes in _HEADS[size]:
        targets = on_gpu(
            Target((FLOOR,), 1.25 if sizes[1] <= 768 else 1.05),
            Target((FLOOR,), 1.05, subject=head.STORED),
            Target((PORTABLE,), 1),
            Target(head.PEERS, 1),
            Target(("optax", head.PADDED, calls.MASKED_SUM, *jax_peers.NAMES), 1, subject=PORTABLE),
            Target(("jaxloss",), 0.6, subject=head.HALF),
            Target(("jaxloss",), 1.4, subject=head.LEAN),
            Target(("jaxloss",), 10.5, subject=head.TENFOLD),
        )
        memory = on_gpu(
            MemoryTarget("temporaries / optax's", lambda b: b["jaxloss"] / b["optax"], 0.4),
            MemoryTarget("temporaries / GiB", lambda b: b["jaxloss"] / 2**30, 2.5),
            MemoryTarget("lean temporaries / GiB", lambda b: b[head.LEAN] / 2**30, 1),
            # The input is the hidden states, whose gradient is held in float32.
            MemoryTarget(
                "more temporaries / more hidden states",
                lambda b: (b[head.TENFOLD] - b["jaxloss"]) / (9 * b["input"]),
                2.1,
            ),
        )
        yield Case(
            "head", _label(sizes, dtype), partial(head.contest, sizes, dtype), targets, memory
        )

    ours = ("jaxloss", head.LOG_PROBS)
    targets = on_gpu(*(Target((FLOOR,), 1.1, subject=name) for name in ours))
    memory = on_gpu(
        MemoryTarget("temporaries / MiB", lambda b: max(b[n] for n in ours) / 2**20, 256)
    )
    for sizes in _HEADS[size]:
        build = partial(head.without_gradients, sizes, dtype)
        yield Case("head, no gradient", _label(sizes, dtype), build, targets, memory)

    entries = _ENTRIES[size]
    for mean in (8,) if size == "tiny" else (8, 512, 32768):
        build = partial(ragged.sequences, entries, mean)
        targets = on_gpu(
            Target(("PyG index", "PyG ptr"), 0.6), Target((FLOOR,), 2.5), Target((PORTABLE,), 1)
        )
        yield Case("ragged", f"{entries} entries, mean length {mean}", build, targets)

    edges = entries // 8
    uniform = f"{edges} x 8 unsorted, uniform"
    yield Case("ragged", uniform, partial(ragged.graph, edges, False))
    no_cliff = on_gpu(Target(("jaxloss",), 1.25, within=uniform))
    yield Case(
        "ragged", f"{edges} x 8 unsorted, power law", partial(ragged.graph, edges, True), no_cliff
    )
