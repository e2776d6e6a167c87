"""Mesh axes inside a `shard_map`, and the layouts of global arrays. Nothing here knows a loss."""
