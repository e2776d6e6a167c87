"""The maths of the losses over a dense class axis, each piece written once in `jax.numpy`."""
