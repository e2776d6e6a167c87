"""Faster ways to compute what `_math.stats` defines, and the choice between them."""
