"""Reads communication and memory off a compiled program."""

import math
import re
from typing import NamedTuple

from jax.stages import Compiled

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    r"|collective-broadcast)(?:-start)?\((.*)"
)
_ARRAY = re.compile(r"(pred|[a-z]+(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
    """`name` is the HLO operation, or for an all-reduce its `add`, `maximum` or `minimum`."""

    name: str
    entries: int  # In the largest array of the result, on one device.
    nbytes: int  # Of the whole result, on one device.
    nested: bool = False  # In a loop or a branch.


def collectives(program: Compiled) -> list[Collective]:
    text, found = program.as_text() or "", []
    for match in _COLLECTIVE.finditer(text):
        result, name, rest = match.groups()
        if name == "all-reduce":
            reducer = re.escape(re.findall(r"to_apply=%?([\w.-]+)", rest)[0])
            root = rf"^%?{reducer} \(.*?ROOT [^\n]*? ([a-z]+)\("
            name = re.findall(root, text, re.DOTALL | re.MULTILINE)[0]
        arrays = [
            (math.prod(int(size) for size in shape.split(",") if size), int(bits or 8) // 8)
            for _, bits, shape in _ARRAY.findall(result)
        ]
        nbytes, nested = (
            sum(n * width for n, width in arrays),
            match.start() < text.index("\nENTRY"),
        )
        found.append(Collective(name, max(arrays)[0], nbytes, nested))
    return found


def bytes_held(program: Compiled) -> int:
    """The arguments, results and temporaries on one device."""
    memory = program.memory_analysis()
    assert memory is not None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
