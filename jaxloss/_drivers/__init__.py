"""The jitted path from checked arguments to a loss, with its `custom_vjp` rules."""
