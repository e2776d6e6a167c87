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
        arrays = _arrays(result)
        nbytes, nested = (
            sum(n * width for n, width in arrays),
            match.start() < text.index("\nENTRY"),
        )
        found.append(Collective(name, max(arrays)[0], nbytes, nested))
    return found


def _arrays(result: str) -> list[tuple[int, int]]:
    """The entries of each array, and the bytes of one entry."""
    return [
        (math.prod(int(size) for size in shape.split(",") if size), int(bits or 8) // 8)
        for _, bits, shape in _ARRAY.findall(result)
    ]


def group_size(attributes: str) -> int:
    """XLA writes the groups as lists, as a shape, or as some axes of a mesh."""
    if found := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return found[1].count(",") + 1
    if found := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(found[1])
    if found := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", found[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    assert "source_target_pairs" in attributes, attributes
    return 2


def bytes_sent(program: Compiled) -> float:
    """What one device sends, as a ring. A loop of unknown length is taken to run once."""
    text, total = program.as_text() or "", 0.0
    for match in _COLLECTIVE.finditer(text):
        result, name, rest = match.groups()
        arrays, group = _arrays(result), group_size(rest)
        if "-start(" in match[0] and (name != "all-reduce" or "((" in result):
            arrays = [x for x in arrays if x[0] > 1]
            arrays = arrays[len(arrays) // 2 :]  # The first half are the operands.
        share = (group - 1) / group
        factors = {"all-reduce": 2 * share, "reduce-scatter": group - 1, "collective-permute": 1}
        nbytes = sum(entries * width for entries, width in arrays)
        total += _runs(text, match.start()) * factors.get(name, share) * nbytes
    return total


def _runs(text: str, position: int) -> int:
    """How often the instruction at `position` runs, from the lengths of the loops around it."""
    start = text.rfind("\n\n", 0, position)
    name = re.escape(text[start:position].split()[0])  # That of its computation.
    caller = re.search(rf"[={{ ]{name}(?![\w.-]).*", text[position:])
    if name == "ENTRY" or caller is None:
        return 1
    length = re.search(r'"known_trip_count":\{"n":"(\d+)"', caller[0])
    return (int(length[1]) if length else 1) * _runs(text, position + caller.start())


def bytes_held(program: Compiled) -> int:
    """The arguments, results and temporaries on one device."""
    memory = program.memory_analysis()
    assert memory is not None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
