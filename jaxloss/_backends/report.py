"""Tells the `jaxloss` logger, at DEBUG level, which back end each call gets and why."""

import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax

_logger = logging.getLogger("jaxloss")
_lines: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("lines", default=None)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Report:
    lines: tuple[str, ...]


def report(line: str) -> None:
    """Logs `line`, or inside a `reporting_jit` keeps it for each call of that function."""
    if (lines := _lines.get()) is None:
        _logger.debug("%s", line)
    else:
        lines.append(line)


def report_choice(
    what: str, x: Any, chosen: str, declined: dict[str, str], details: str = ""
) -> None:
    """`declined` holds the reason of each back end that was tried before the `chosen` one."""
    reasons = "".join(f'; "{name}" declined, since it {why}' for name, why in declined.items())
    report(
        f'{what} {x.dtype}[{", ".join(map(str, x.shape))}]: back end "{chosen}"{details}{reasons}'
    )


def reporting_jit(
    *static: str, inline: Any = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` with these static arguments, which repeats what it reported on every call.

    A cached `jit` does not run its function again. So the lines leave the function as a static
    result, which JAX caches with the structure of the others.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.partial(jax.jit, static_argnames=static, inline=inline)
        @functools.wraps(function)
        def jitted(*args: Any) -> tuple[Any, _Report]:
            lines: list[str] = []
            token = _lines.set(lines)
            try:
                return function(*args), _Report(tuple(dict.fromkeys(lines)))
            finally:
                _lines.reset(token)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            result, kept = jitted(*args)
            for line in kept.lines:
                report(line)
            return result

        return call

    return decorate
