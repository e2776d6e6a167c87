"""`python -m jaxloss.check`: the library against float64 and plain JAX, on your own devices."""
