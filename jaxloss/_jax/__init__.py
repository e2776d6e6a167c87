"""All that leans on parts of JAX which may change in any release."""
