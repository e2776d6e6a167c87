"""Keeps the processes of several hosts in step. All must call these functions in the same order."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax.experimental import multihost_utils

Result = TypeVar("Result")

_MESSAGE_BYTES = 8192


class CallError(Exception):
    """Some process raised. The first line of the message says what, and the rest is a traceback."""


def from_all(x: Any) -> np.ndarray:
    """Each process's `x`, along a new first axis."""
    return multihost_utils.process_allgather(np.asarray(x))


def together(action: Callable[[], Result]) -> Result:
    """Returns `action()`, or raises a `CallError` in every process if it raised in any.

    Otherwise the others would wait for ever in their next collective.
    """
    message = b""
    try:
        result = action()
    except Exception as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        end = traceback.format_exc().encode(errors="replace")[-_MESSAGE_BYTES // 2 :]
        message = summary.encode(errors="replace") + b"\n" + end
    for row in from_all(np.frombuffer(message.ljust(_MESSAGE_BYTES), np.uint8)):
        if text := row.tobytes().decode(errors="replace").strip():
            raise CallError(text)
    return result
