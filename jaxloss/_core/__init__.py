"""Holds only the names that old pickles refer to."""
