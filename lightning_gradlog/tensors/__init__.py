"""How a live tensor becomes numbers, on any device or shard."""
