"""Questions asked of a checkpoint, answered as dataframes. Only checks, statistics and diffs read tensor data."""
