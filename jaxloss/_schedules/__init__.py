"""The loops of the fused head and their place on a mesh. They know no loss."""
