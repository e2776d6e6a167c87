"""Where a call runs: on one device, or on a mesh of all of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxloss.check.problems import Shape


class Place(NamedTuple):
    mesh: Mesh

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Place":
        """The mesh is as square as it can be, and its longer axis splits the classes."""
        data = max(n for n in range(1, math.isqrt(len(devices)) + 1) if len(devices) % n == 0)
        grid = np.reshape(devices, (data, -1))
        return cls(Mesh(grid, ("data", "model"), axis_types=(AxisType.Explicit,) * 2))

    @property
    def is_alone(self) -> bool:
        return self.mesh.size == 1

    def fit(self, shape: Shape) -> Shape:
        """Rounds the tokens and the classes up to sizes that the mesh divides."""
        return shape._replace(
            tokens=shape.tokens + -shape.tokens % self.mesh.size,
            classes=shape.classes + -shape.classes % self.mesh.shape["model"],
        )

    def put(self, x: np.ndarray, spec: P) -> jax.Array:
        """An array on one device shows no mesh, as in a program that has never heard of one."""
        if self.is_alone:
            return jax.device_put(x, self.mesh.devices.item())
        return jax.make_array_from_callback(x.shape, NamedSharding(self.mesh, spec), x.__getitem__)


def places() -> list[Place]:
    """Each process works alone on its first device. With several devices, all then share a mesh."""
    alone = Place.of(jax.local_devices()[:1])
    return [alone, Place.of(jax.devices())] if jax.device_count() > 1 else [alone]
