"""Runs calls in the real Paddle, in a process of its own: its CPU kernels can hang or abort.

Reads `{key: (name, x, label, options)}` from the first file. Writes to the second, for each key,
the results and the gradient of their `cotangent`-weighted sum in `x`, or the error's text.
"""

import pickle
import sys
from pathlib import Path

import numpy as np


def cotangent(shape):
    return np.cos(np.arange(np.prod(shape))).reshape(shape).astype(np.float32)


def eagerly(paddle, name, x, label, options):
    x = paddle.to_tensor(x, stop_gradient=False)
    options = {k: paddle.to_tensor(v) if k == "weight" else v for k, v in options.items()}
    results = getattr(paddle.nn.functional, name)(x, paddle.to_tensor(label), **options)
    results = results if isinstance(results, tuple) else (results,)
    results[0].backward(paddle.to_tensor(cotangent(results[0].shape)))
    return *(each.numpy() for each in results), x.grad.numpy()


def as_program(paddle, name, x, lod, options):
    """LoD tensors exist only in the old static graph."""
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        given, pull = (paddle.static.data(n, x.shape, x.dtype, lod_level=1) for n in "xc")
        given.stop_gradient = False
        result = getattr(paddle.static.nn, name)(given, **options)
        fetch = [result, *paddle.static.gradients([result], [given], [pull])]
        feed = {"x": paddle.base.core.DenseTensor(), "c": paddle.base.core.DenseTensor()}
        for tensor, values in zip(feed.values(), (x, cotangent(x.shape)), strict=True):
            tensor.set(values, paddle.CPUPlace())
            tensor.set_lod(lod)
        executor = paddle.static.Executor(paddle.CPUPlace())
        return tuple(map(np.array, executor.run(feed=feed, fetch_list=fetch, return_numpy=False)))


if __name__ == "__main__":
    import paddle

    answers = {}
    for key, call in pickle.loads(Path(sys.argv[1]).read_bytes()).items():
        try:
            answers[key] = (as_program if call[0] == "sequence_softmax" else eagerly)(paddle, *call)
        except Exception as error:
            answers[key] = repr(error)
    Path(sys.argv[2]).write_bytes(pickle.dumps(answers))
