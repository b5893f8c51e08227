"""Paddle's formats, in the order in which they are tried."""

from ckptlab.formats.paddle import distcp, fleet, group_sharded, saved, static

FORMATS = (distcp.FORMAT, fleet.FORMAT, group_sharded.FORMAT, saved.FORMAT, static.FORMAT)
