"""The way from a view to an output: lay out, run, verify and publish."""
