"""The explorer. Its widgets hold no logic: each control calls the public API and shows the answer."""

from ckptlab.widgets.explorer import Explorer, explore

__all__ = ["Explorer", "explore"]
