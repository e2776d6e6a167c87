"""The driver for logits, probabilities and log-probabilities that exist as an array."""
