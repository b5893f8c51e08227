"""Jobs: filling output from a table of pieces, in tasks of bounded size."""
