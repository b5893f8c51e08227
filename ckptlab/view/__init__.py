"""Expressions over stored tensors, and their lowering to reads."""
