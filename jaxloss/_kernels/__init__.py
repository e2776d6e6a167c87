"""Decides when a Mosaic GPU kernel runs, and gives it the interface of the XLA code it replaces."""
