"""DeepSpeed: ZeRO stages 0 to 3, tensor and pipeline parallelism, and universal checkpoints."""
