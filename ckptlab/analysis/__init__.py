"""Questions asked of a table of pieces, answered as dataframes. No tensor data is read, and no format is known."""
