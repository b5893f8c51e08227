"""Jobs for PyTorch, transformers and PEFT, which run on a CPU as they are."""
