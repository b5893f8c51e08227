"""What readers are built from. Nothing here belongs to one framework."""
