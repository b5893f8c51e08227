"""Small parts that any floor may use."""
