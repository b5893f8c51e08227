"""What users hold and call: a module for each public object or verb. `ckptlab/__init__.py` hands on their names."""
