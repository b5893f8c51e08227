"""Paddle's static sharding programs: what the ranks exchange, who owns what, and whether the order is safe."""
