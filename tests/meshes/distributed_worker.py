"""One of two processes that share a vocabulary. Arguments: its rank, a port, a folder."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import jaxloss

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "return_metrics": True}


def main(rank, port, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # Gloo listens on the address of the host's name, and JAX has no option to change that.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,  # The default listens on every interface.
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    inputs, results = np.load(folder / "inputs.npz"), {}
    devices = np.reshape(jax.devices(), (2, 2)).T
    assert [device.process_index for device in devices[0]] == [0, 1]

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = Mesh(devices, ("data", "model"), axis_types=(kind, kind))
        specs = P("data", "model"), P("data")
        x, labels = (
            jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), a.__getitem__)
            for a, spec in zip((inputs["x"], inputs["labels"]), specs, strict=True)
        )
        styles = {
            "plain": lambda x, y: jaxloss.cross_entropy(x, y, **OPTIONS),
            "sharded": lambda x, y, m=mesh: jaxloss.sharded_cross_entropy(x, y, mesh=m, **OPTIONS),
        }
        for style, loss in styles.items():
            (value, metrics), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(x, labels)
            mine = np.zeros(x.shape, np.float32)
            for shard in gradient.addressable_shards:
                mine[shard.index] = shard.data
            name = f"{kind.name} {style}"
            results |= {f"{name} loss": value, f"{name} correct": metrics.correct}
            results[f"{name} gradient"] = mine
    np.savez(folder / f"results{rank}.npz", **results)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
