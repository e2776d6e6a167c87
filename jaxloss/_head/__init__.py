"""The driver for the fused head, which computes the logits one tile at a time."""
