"""Mosaic GPU kernels for Hopper GPUs. A `*_call` module imports its kernel on first use."""
