"""Regions, the table of pieces, topology, hints, and the index that a reader builds from them."""
