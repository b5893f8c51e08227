"""Megatron's two formats: a file per model-parallel rank (legacy), and torch_dist."""
