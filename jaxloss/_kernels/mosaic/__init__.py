"""The kernels, which alone use Pallas. They are imported when one is first lowered."""
