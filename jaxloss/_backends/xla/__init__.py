"""The back ends in plain XLA, which every platform can run, with a formulation for each.

Their constants rest on traits of XLA's fusion, which the comments name. After a change, check with
`python -m bench` that the time holds: a stray intermediate can hide in the gradient's buffer, where
the count of temporaries misses it.
"""
