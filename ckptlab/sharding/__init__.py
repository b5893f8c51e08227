"""Sharding plans, which say how a model is cut for a grid of ranks."""
