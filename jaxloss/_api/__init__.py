"""The public functions: their signatures, their docstrings and the checks of their arguments."""
