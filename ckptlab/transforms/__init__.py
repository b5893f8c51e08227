"""Transforms, each of which makes a view from a view."""
