"""Code that depends on parts of JAX that may change in any release."""
