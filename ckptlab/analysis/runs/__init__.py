"""A run as a series of steps: what each one measures, how they move, and where they leave their trend."""
