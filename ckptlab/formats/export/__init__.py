"""What a merge writes: weight files and their index, Hugging Face folders, and LoRA adapters."""
