"""Mosaic GPU kernels for Hopper GPUs.

`dense`, `head` and `sequences` are the back ends. Each prepares its kernel's operands and finishes
its results in XLA, and imports the kernel on first use. All kernels launch through `_jax.mosaic`.
"""
