"""The kernels, which alone use experimental JAX. They are imported when one is first lowered."""
