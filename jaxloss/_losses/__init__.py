"""The public functions, and the argument handling that they share."""
