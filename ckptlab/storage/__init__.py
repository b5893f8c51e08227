"""Files and the containers inside them, read by offset. Nothing here imports torch or runs code from a file."""
