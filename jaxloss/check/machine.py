"""Describes the software and the devices that a run has."""

import importlib.metadata
import os
import platform
from collections.abc import Iterable
from typing import Any

import jax

import jaxloss


def versions(packages: Iterable[str]) -> dict[str, str]:
    """The version of jaxloss, and of each of `packages` that is installed."""
    found = {
        name: next(iter(importlib.metadata.distributions(name=name)), None) for name in packages
    }
    return {"jaxloss": jaxloss.__version__} | {n: d.version for n, d in found.items() if d}


def device_name() -> str:
    if jax.default_backend() == "cpu":
        return f"{platform.machine()} CPU, {os.cpu_count()} cores"
    return jax.devices()[0].device_kind


def is_hopper() -> bool:
    """Whether the devices can run the library's kernels."""
    return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


def device_gib() -> float:
    """The memory that JAX may use on a device, or 0 if it does not say, as on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) / 2**30


def is_cpu_mesh(shardings: Any) -> bool:
    devices = set().union(*(x.device_set for x in jax.tree.leaves(shardings)))
    return len(devices) > 1 and all(device.platform == "cpu" for device in devices)
