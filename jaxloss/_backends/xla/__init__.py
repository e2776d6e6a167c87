"""The back ends in plain XLA, which every platform can run, with a formulation for each."""
