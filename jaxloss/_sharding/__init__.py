"""Loss-independent helpers for `shard_map` axes and for the sharding of global arrays."""
