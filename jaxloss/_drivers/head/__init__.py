"""The driver for the fused head, which forms the logits one tile at a time."""
