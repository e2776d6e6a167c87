"""Softmax and cross entropy over segments, with their sharding and their kernel."""
