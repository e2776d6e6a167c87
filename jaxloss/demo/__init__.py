"""Trains a small Flax language model through jaxloss. Run `python -m jaxloss.demo --help`."""
