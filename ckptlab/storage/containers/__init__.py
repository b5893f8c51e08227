"""What lies inside one file: torch.save, safetensors and Paddle's, and the pickles and zips that they are made of."""
