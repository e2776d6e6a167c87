"""One of two processes that share a vocabulary, or a head under FSDP.

Arguments: its rank, a port, a folder.
"""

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


def own_part(x):
    """This process's shards of `x`, with zeros elsewhere."""
    whole = np.zeros(x.shape, np.float32)
    for shard in x.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def on_loopback(rank, port, devices):
    """Returns a `jax.distributed.initialize` that stays on 127.0.0.1 and looks for no cluster."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # Gloo listens on the address of the host's name, and JAX has no option to change that.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    return functools.partial(
        jax.distributed.initialize,
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,  # The default listens on every interface.
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )


def main(rank, port, folder):
    on_loopback(rank, port, devices=2)()
    inputs, results = np.load(folder / "inputs.npz"), {}
    devices = np.reshape(jax.devices(), (2, 2)).T
    assert [device.process_index for device in devices[0]] == [0, 1]

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = Mesh(devices, ("data", "model"), axis_types=(kind, kind))

        def placed(name, *spec, mesh=mesh):
            sharding = NamedSharding(mesh, P(*spec))
            return jax.make_array_from_callback(
                inputs[name].shape, sharding, inputs[name].__getitem__
            )

        x, labels = placed("x", "data", "model"), placed("labels", "data")
        styles = {
            "plain": lambda x, y: jaxloss.cross_entropy(x, y, **OPTIONS),
            "sharded": lambda x, y, m=mesh: jaxloss.sharded_cross_entropy(x, y, mesh=m, **OPTIONS),
        }
        for style, loss in styles.items():
            (value, metrics), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(x, labels)
            name = f"{kind.name} {style}"
            results |= {f"{name} loss": value, f"{name} correct": metrics.correct}
            results[f"{name} gradient"] = own_part(gradient)

        # "model" crosses the processes, and splits both the tokens and the weight.
        for style, spec in (("by feature", ("model", None)), ("by class", (None, "model"))):
            weight = placed("weight", *spec)
            names = {"batch_axis_name": "model", "vocab_axis_name": spec[1]}
            step = jax.value_and_grad(functools.partial(jaxloss.linear_cross_entropy, **names), 1)
            step = jax.jit(step, out_shardings=(None, weight.sharding))
            value, gradient = step(placed("x", "model"), weight, placed("labels", "model"))
            name = f"{kind.name} {style}"
            results |= {f"{name} loss": value, f"{name} gradient": own_part(gradient)}
    np.savez(folder / f"results{rank}.npz", **results)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
